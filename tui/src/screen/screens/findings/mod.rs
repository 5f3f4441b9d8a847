//! The Findings screen: the list, and beside or beneath it the selected one in full.

mod list;
mod page;
mod patch;

use dltop_analysis::Finding;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::text::Line;

use super::{Outcome, Screen};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
pub use list::List;

/// From this width on, the list stands beside the finding.
const WIDE: u16 = 120;

#[derive(Default)]
pub struct Findings {
    list: List,
    scroll: usize,
    page: usize,
    shows_patch: bool,
    /// The lines of the last patch that was drawn, with its finding and their width.
    patch: Option<(Finding, u16, Vec<Line<'static>>)>,
}

impl Findings {
    pub fn select(&mut self, finding: &Finding) {
        self.list.followed = Some(finding.clone());
        self.scroll = 0;
    }

    /// Writing a patch parses a file, which is too slow for every frame.
    fn patch(&mut self, finding: &Finding, width: u16) -> Vec<Line<'static>> {
        self.patch.take_if(|(known, old_width, _)| !known.is_like(finding) || *old_width != width);
        let new = || (finding.clone(), width, patch::lines(finding, width.into()));
        self.patch.get_or_insert_with(new).2.clone()
    }
}

impl Screen for Findings {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let count = model.findings().len() as u16;
        let [list, detail] = match area.width {
            _ if count == 0 => [area, Rect::default()],
            WIDE.. => {
                Layout::horizontal([Length((area.width * 3 / 8).min(58)), Fill(1)]).areas(area)
            }
            _ => Layout::vertical([Length(count.min(area.height / 5) + 2), Fill(1)]).areas(area),
        };
        self.list.draw(canvas, list, model, "Findings", true);
        let Some(finding) = self.list.selected(model).cloned() else { return };
        let title = finding.scope.as_deref().unwrap_or(finding.rule.name());
        let mut panel = theme::panel(if self.shows_patch { "Patch" } else { title });
        let inner = panel.inner(detail);
        let lines = match self.shows_patch {
            true => self.patch(&finding, inner.width),
            false => page::lines(&finding, inner, &mut model.listings),
        };
        self.page = inner.height.into();
        self.scroll = self.scroll.min(lines.len().saturating_sub(self.page));
        if self.scroll + self.page < lines.len() {
            panel = panel.title_bottom(theme::corner("pgdn for more"));
        }
        canvas.render(panel, detail);
        canvas.lines(lines.into_iter().skip(self.scroll), inner);
    }

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        match command {
            Command::NextView => (self.shows_patch, self.scroll) = (!self.shows_patch, 0),
            Command::PageDown => self.scroll += self.page / 2,
            Command::PageUp => self.scroll = self.scroll.saturating_sub(self.page / 2),
            Command::Wheel(turns) => self.scroll = self.scroll.saturating_add_signed(turns.into()),
            _ => {
                self.scroll = 0;
                return self.list.act(command, model, |finding| {
                    super::Target::Line(finding.site().place.clone())
                });
            }
        }
        Outcome::Done
    }
}
