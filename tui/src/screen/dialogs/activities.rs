//! The picker of the activity that the screens are narrowed to.

use std::collections::HashMap;

use dltop_analysis::text;
use ratatui::layout::{Constraint, Rect};
use ratatui::widgets::Clear;

use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::view::Pick;
use crate::screen::widgets::{ActivityRow, Cursor};

const MAX_WIDTH: u16 = 140;

/// The list is made once, so that no row of a live run moves from under the selection.
#[derive(Default)]
pub struct Picker {
    rows: Vec<(Option<Pick>, ActivityRow)>,
    pub filter: String,
}

impl Picker {
    /// Lists the run's activities, the longest first, and selects the one on show.
    pub fn new(model: &Model, cursor: &mut Cursor) -> Self {
        let shown = model.process().map(|process| process.stream);
        let mut processes: Vec<_> = model.view.run().processes.iter().collect();
        processes.retain(|process| model.narrowed.is_none_or(|only| only == process.stream));
        processes.sort_by_key(|process| Some(process.stream) != shown);
        // Ranks have the same activities, but the workers of a test suite have different ones.
        let (mut rows, mut owners) = (Vec::new(), HashMap::new());
        for process in processes {
            for activity in &process.activities {
                let row = ActivityRow::of(activity, process);
                let key = (row.kind.clone(), row.place.clone());
                if *owners.entry(key).or_insert(process.stream) == process.stream {
                    rows.push((Some((process.stream, activity.id)), row));
                }
            }
        }
        rows.sort_by_key(|(_, row)| !row.total_ns);
        rows.insert(0, (None, ActivityRow { kind: "all".to_owned(), ..ActivityRow::default() }));
        let picked = shown.and_then(|stream| Some((stream, model.view.only_in(stream)?)));
        cursor.jump(rows.iter().position(|(pick, _)| *pick == picked).unwrap_or(0));
        Self { rows, filter: String::new() }
    }

    fn listed(&self) -> impl Iterator<Item = &(Option<Pick>, ActivityRow)> {
        let filter = self.filter.to_lowercase();
        self.rows.iter().filter(move |(_, row)| {
            format!("{} {}", row.kind, row.place).to_lowercase().contains(&filter)
        })
    }

    /// The activity in a row, or `None` in the row for all.
    pub fn choice(&self, row: usize) -> Option<Option<Pick>> {
        self.listed().nth(row).map(|(pick, _)| *pick)
    }

    pub fn draw(&self, canvas: &mut Canvas<'_>, area: Rect, cursor: &mut Cursor) {
        let height = (self.rows.len() + 2).min(area.height.into()) as u16;
        let width = area.width.min(MAX_WIDTH);
        let area = area.centered(Constraint::Length(width), Constraint::Length(height));
        canvas.render(Clear, area);
        canvas.button(area, Command::Wheel(0));
        let (rows, all): (Vec<_>, _) =
            (self.listed().map(|(_, row)| row).collect(), self.rows.len() - 1);
        let count = match &*self.filter {
            "" => all.to_string(),
            filter => format!("/{}: {} of {all}", text::harmless(filter), rows.len()),
        };
        let panel = theme::panel("Show one activity").title(theme::corner(count));
        let inner = canvas.panel(panel.border_style(theme::ACCENT), area);
        if rows.is_empty() {
            return canvas.message("No activity matches the filter.", inner);
        }
        ActivityRow::table(&rows, canvas, inner, Some(cursor));
    }
}
