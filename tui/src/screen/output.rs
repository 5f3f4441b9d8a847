//! The watched program's output.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use ratatui::Frame;
use ratatui::layout::Rect;

use super::{ansi, theme};

/// The screen keeps this much of the end. All of it is printed when the screen closes.
const KEPT_BYTES: u64 = 64 << 10;
const KEPT_ROWS: u16 = 500;

pub struct Output {
    file: File,
    length: u64,
    tail: Vec<u8>,
    /// The tail as a terminal of the pane's width would show it.
    emulated: Option<vt100::Parser>,
    /// How many rows before the end the view is.
    pub scrolled_back: usize,
}

impl Output {
    pub fn new(file: File) -> Self {
        Self { file, length: 0, tail: Vec::new(), emulated: None, scrolled_back: 0 }
    }

    /// Whether there was more.
    pub fn read_more(&mut self) -> bool {
        let length = self.file.metadata().map_or(self.length, |file| file.len());
        if length == self.length {
            return false;
        }
        (self.length, self.emulated) = (length, None);
        self.tail.clear();
        let sought = self.file.seek(SeekFrom::Start(length.saturating_sub(KEPT_BYTES)));
        let _ = sought.and_then(|_| (&self.file).take(KEPT_BYTES).read_to_end(&mut self.tail));
        true
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect) {
        let panel = theme::panel("Output");
        let inner = panel.inner(area);
        frame.render_widget(panel, area);
        self.emulated.take_if(|emulated| emulated.screen().size().1.get() != inner.width.max(2));
        let emulated = self.emulated.get_or_insert_with(|| {
            let mut emulator = ansi::emulator(KEPT_ROWS, inner.width);
            ansi::write(&mut emulator, &self.tail);
            emulator
        });
        let (row, column) = emulated.screen().cursor_position();
        let last_view = (row + u16::from(column > 0)).saturating_sub(inner.height);
        self.scrolled_back = self.scrolled_back.min(last_view.into());
        let first_row = last_view - self.scrolled_back as u16;
        frame.render_widget(ansi::Emulated { screen: emulated.screen(), first_row }, inner);
    }
}
