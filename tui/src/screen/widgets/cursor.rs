//! The selected row of a list, and the part of the list that is visible.

use std::ops::Range;

use crate::screen::keys::Command;

const WHEEL_ROWS: isize = 3;

#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub selected: usize,
    offset: usize,
    page: usize,
}

impl Cursor {
    /// Moves the selection, and returns whether the command was a move. [`Cursor::window`] clamps a
    /// move past the end.
    pub fn act(&mut self, command: Command) -> bool {
        let page = self.page.max(1) as isize;
        let by = match command {
            Command::Up => -1,
            Command::Down => 1,
            Command::PageUp => -page,
            Command::PageDown => page,
            Command::Top => isize::MIN,
            Command::Bottom => isize::MAX,
            Command::Wheel(turns) => isize::from(turns) * WHEEL_ROWS,
            Command::Row(row) => row as isize - self.selected as isize,
            _ => return false,
        };
        self.selected = self.selected.saturating_add_signed(by);
        true
    }

    /// A click on the row that is selected opens it.
    pub fn second_click(&self, command: Command) -> Command {
        if command == Command::Row(self.selected) { Command::Open } else { command }
    }

    /// Selects a row, with room above it.
    pub fn jump(&mut self, row: usize) {
        self.selected = row;
        self.offset = row.saturating_sub(self.page.max(12) / 3);
    }

    /// The rows to draw, of a list of `length` in an area of `height`.
    pub fn window(&mut self, length: usize, height: usize) -> Range<usize> {
        self.page = height;
        self.selected = self.selected.min(length.saturating_sub(1));
        let lowest = (self.selected + 1).saturating_sub(height.max(1));
        self.offset = self.offset.clamp(lowest, self.selected).min(length.saturating_sub(height));
        self.offset..length.min(self.offset + height)
    }
}
