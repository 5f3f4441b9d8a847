//! The surface that a screen draws on. It also records the clickable areas and the selection.

use crossterm::event::{MouseButton, MouseEvent, MouseEventKind};
use dltop_analysis::Place;
use dltop_trace::OpId;
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Position, Rect};
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, Widget};

use super::keys::Command;

pub struct Canvas<'a> {
    pub buffer: &'a mut Buffer,
    pub drawn: Drawn,
}

/// The clickable areas and the selection of the last frame, for the input that follows it.
#[derive(Default)]
pub struct Drawn {
    /// Later buttons lie on top of earlier ones.
    pub buttons: Vec<(Rect, Command)>,
    /// The line to edit.
    pub place: Option<Place>,
    /// The text to copy.
    pub text: Option<String>,
    pub op: Option<OpId>,
}

impl Drawn {
    pub fn command(&self, mouse: MouseEvent) -> Option<Command> {
        let at = Position::new(mouse.column, mouse.row);
        match (mouse.kind, self.buttons.iter().rfind(|(area, _)| area.contains(at))) {
            (MouseEventKind::ScrollUp, _) => Some(Command::Wheel(-1)),
            (MouseEventKind::ScrollDown, _) => Some(Command::Wheel(1)),
            (
                MouseEventKind::Down(_) | MouseEventKind::Drag(_),
                Some((area, Command::Scrub(_))),
            ) => {
                Some(Command::Scrub(f64::from(at.x - area.x) / f64::from((area.width - 1).max(1))))
            }
            (MouseEventKind::Down(MouseButton::Left), Some(&(_, command))) => Some(command),
            _ => None,
        }
    }
}

impl Canvas<'_> {
    pub fn render(&mut self, widget: impl Widget, area: Rect) {
        widget.render(area, self.buffer);
    }

    /// Draws a panel, and returns its inner area.
    pub fn panel(&mut self, panel: Block<'_>, area: Rect) -> Rect {
        let inner = panel.inner(area);
        self.render(panel, area);
        inner
    }

    /// Draws a line in the top row of `area`. One that is too long ends in an ellipsis.
    pub fn line<'l>(&mut self, line: impl Into<Line<'l>>, area: Rect) {
        let (line, area) = (line.into(), area.intersection(self.buffer.area));
        if area.is_empty() {
            return;
        }
        if line.width() <= area.width.into() {
            return self.render(line, Rect { height: 1, ..area });
        }
        let (end, _) = self.buffer.set_line(area.x, area.y, &line, area.width - 1);
        self.buffer[(end, area.y)].set_char('…');
    }

    pub fn lines<'l>(&mut self, lines: impl IntoIterator<Item = Line<'l>>, area: Rect) {
        lines.into_iter().zip(area.rows()).for_each(|(line, row)| self.line(line, row));
    }

    /// Draws a centred sentence that explains why an area is empty.
    pub fn message(&mut self, sentence: &str, area: Rect) {
        let width = if area.height > 2 { area.width.min(72) } else { area.width };
        let lines = dltop_report::wrap(sentence, width.into());
        let area = area.centered_vertically(Constraint::Length(lines.len() as u16));
        self.render(Paragraph::new(lines.join("\n")).centered(), area);
    }

    pub fn button(&mut self, area: Rect, command: Command) {
        self.drawn.buttons.push((area, command));
    }

    /// Makes a button of each span of `line`, which is drawn in the top right corner of `panel`.
    pub fn corner_buttons(&mut self, line: &Line<'_>, panel: Rect, command: fn(usize) -> Command) {
        let mut x = panel.right().saturating_sub(line.width() as u16 + 1);
        for (at, span) in line.iter().enumerate() {
            self.button(Rect::new(x, panel.y, span.width() as u16, 1), command(at));
            x += span.width() as u16;
        }
    }

    pub fn select(&mut self, place: Option<&Place>, text: String) {
        self.drawn.place = place.cloned();
        self.drawn.text = Some(text);
    }
}
