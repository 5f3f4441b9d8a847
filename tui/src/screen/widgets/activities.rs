//! A table of activities, for the Overview and for the picker.

use dltop_analysis::{Activity, ProcessSummary, text};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::{Column, Cursor, Table};
use crate::screen::canvas::Canvas;
use crate::screen::{names, theme};

/// An activity, or some other part of a run.
#[derive(Default)]
pub struct ActivityRow {
    pub kind: String,
    pub place: String,
    pub steps: u64,
    pub step_ns: Option<f64>,
    pub percentiles: String,
    pub total_ns: u64,
    pub share: f64,
}

impl ActivityRow {
    pub fn of(activity: &Activity, process: &ProcessSummary) -> Self {
        let percentile = |percent: u8| {
            let time = activity.percentile(f64::from(percent) / 100.0)?;
            Some(format!("p{percent} {}", text::duration(time as f64)))
        };
        let wanted = [50, 95, 99].into_iter().filter(|_| activity.is_requests);
        Self {
            place: names::place(activity),
            steps: activity.steps,
            step_ns: activity.step_ns.filter(|&time| time > 0.0),
            percentiles: wanted.filter_map(percentile).collect::<Vec<_>>().join("  "),
            ..Self::part(&names::kind(activity), activity.total_ns, process)
        }
    }

    pub fn part(kind: &str, total_ns: u64, process: &ProcessSummary) -> Self {
        let share = process.share_of_run(total_ns);
        Self { kind: kind.to_owned(), total_ns, share, ..Self::default() }
    }

    pub fn table(rows: &[&Self], canvas: &mut Canvas<'_>, area: Rect, cursor: Option<&mut Cursor>) {
        let widest = |of: fn(&Self) -> &str| {
            rows.iter().map(|row| Span::from(of(row)).width()).max().unwrap_or(0).min(200) as u16
        };
        let (place, percentiles) = (widest(|row| &row.place), widest(|row| &row.percentiles));
        let columns = [
            Column::text("", 9, u8::MAX),
            Column::filling("", place.min(area.width * 3 / 5)),
            Column::figure("", 11, 8),
            Column::figure("", 12, 6),
            Column::figure("", percentiles + percentiles.min(1), 7),
            Column::figure("", 8, 2),
            Column::text("", if area.width >= place + 70 { area.width / 8 } else { 0 }, 1),
            Column::figure("", 5, u8::MAX),
        ];
        let cell = |row: usize, column, width| -> Line<'_> {
            let row = rows[row];
            match column {
                0 => row.kind.as_str().into(),
                1 => end_of(&row.place, width).fg(theme::ACCENT).into(),
                2 if row.steps == 1 => "1 step ".into(),
                2 if row.steps > 0 => format!("{} steps", theme::count(row.steps as f64)).into(),
                3 => row.step_ns.map(|it| text::duration(it) + "/step").unwrap_or_default().into(),
                4 => row.percentiles.as_str().into(),
                5 if row.total_ns > 0 => text::duration(row.total_ns as f64).dim().into(),
                6 => theme::bar(row.share, width).fg(theme::USEFUL).into(),
                7 if row.total_ns > 0 => text::percent(row.share).into(),
                _ => Line::default(),
            }
        };
        Table { columns: &columns, rows: rows.len(), sort: None, cursor }.draw(canvas, area, cell);
    }
}

/// As much of a name's end as fits, since tests differ there.
fn end_of(name: &str, width: usize) -> String {
    match name.chars().count().checked_sub(width) {
        Some(over @ 1..) => ['…'].into_iter().chain(name.chars().skip(over + 1)).collect(),
        _ => name.to_owned(),
    }
}
