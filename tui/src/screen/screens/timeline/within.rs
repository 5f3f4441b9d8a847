//! Breaks down the time of a flame chart's selected bar.

use std::collections::HashMap;

use dltop_analysis::text;
use dltop_explore::{Bar, Flame, Row};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::screen::canvas::Canvas;
use crate::screen::theme;
use crate::screen::widgets::{Column, Table};

/// Summing more bars than this would take too long for one frame.
const MAX_BARS: usize = 50_000;

/// Lists the bars beneath `selected` by name and self time, which excludes their children's time.
pub fn draw(canvas: &mut Canvas<'_>, area: Rect, flame: &Flame, row: usize, selected: &Bar) {
    let lane = flame.rows[row + 1..].iter().take_while(|row| row.heading.is_none());
    let levels: Vec<_> =
        lane.map(|row| beneath(selected, row)).take_while(|bars| !bars.is_empty()).collect();
    if area.height < 3 || levels.is_empty() {
        return;
    }
    if levels.iter().map(|bars| bars.len()).sum::<usize>() > MAX_BARS {
        return canvas.line("Select a shorter bar to list what is in it.".dim(), area);
    }
    let mut sums = HashMap::<&str, (u64, u64)>::new();
    for (depth, bars) in levels.iter().enumerate() {
        let mut lower = levels.get(depth + 1).copied().unwrap_or_default().iter().peekable();
        for bar in *bars {
            let children = std::iter::from_fn(|| lower.next_if(|it| it.start_ns < bar.end_ns()));
            let children = children.filter(|it| it.start_ns >= bar.start_ns);
            let self_ns =
                children.fold(bar.length_ns, |left, it| left.saturating_sub(it.length_ns));
            let (count, sum) = sums.entry(&bar.label).or_default();
            *count += 1;
            *sum = sum.saturating_add(self_ns);
        }
    }
    let mut rows: Vec<_> = sums.into_iter().filter(|(_, (_, time))| *time > 0).collect();
    rows.sort_by_key(|&(name, (_, time))| (!time, name));
    let columns = [
        Column::figure("self", 8, u8::MAX),
        Column::figure("share", 6, u8::MAX),
        Column::text("", 12, 1),
        Column::figure("bars", 6, 2),
        Column::filling("within it", 30),
    ];
    let cell = |row: usize, column, width| {
        let (name, (count, time)) = rows[row];
        let share = theme::share(time, selected.length_ns);
        match column {
            0 => Line::from(text::duration(time as f64)),
            1 => text::percent(share).into(),
            2 => theme::bar(share, width).fg(theme::USEFUL).into(),
            3 => theme::count(count as f64).into(),
            _ => name.into(),
        }
    };
    Table { columns: &columns, rows: rows.len(), sort: None, cursor: None }
        .draw(canvas, area, cell);
}

fn beneath<'a>(bar: &Bar, row: &'a Row) -> &'a [Bar] {
    let position = |time| row.bars.partition_point(|other| other.start_ns < time);
    &row.bars[position(bar.start_ns)..position(bar.end_ns())]
}
