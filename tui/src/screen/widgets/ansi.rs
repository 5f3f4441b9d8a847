//! Shows text with terminal escapes in it, by running it through a terminal emulator.

use std::num::NonZero;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Modifier, Style};
use ratatui::widgets::Widget;

/// The rows of an emulated screen, from one of them on. Only characters and colours get through.
pub struct Emulated<'a> {
    pub screen: &'a vt100::Screen,
    pub first_row: u16,
}

impl Widget for Emulated<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        for at in area.positions() {
            let row = self.first_row.saturating_add(at.y - area.y);
            let Some(cell) = self.screen.cell(row, at.x - area.x) else { continue };
            let mut style = Style::new().fg(match cell.fgcolor() {
                vt100::Color::Default => Color::Reset,
                vt100::Color::Idx(index) => Color::Indexed(index),
                vt100::Color::Rgb(red, green, blue) => Color::Rgb(red, green, blue),
            });
            style.add_modifier.set(Modifier::BOLD, cell.bold());
            buffer.set_stringn(at.x, at.y, cell.contents(), (area.right() - at.x).into(), style);
        }
    }
}

/// An emulator of this size. It needs two cells each way for wide characters and for scrolling.
pub fn emulator(rows: u16, columns: u16) -> vt100::Parser {
    let cells = |count: u16| NonZero::<u16>::MIN.saturating_add(count.max(2) - 1);
    vt100::Parser::new(cells(rows), cells(columns), 0)
}

/// Writes to an emulator as a terminal's driver would, with a return before each line feed.
pub fn write(emulator: &mut vt100::Parser, bytes: &[u8]) {
    crate::escapes::feed(bytes, b"\r\n", |part| emulator.process(part));
}
