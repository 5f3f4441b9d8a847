//! The watched program's output.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use ratatui::layout::Rect;

use super::canvas::Canvas;
use super::theme;
use super::widgets::ansi;

/// How much of the output's end the screen keeps. All of it is printed when the screen closes.
const TAIL_BYTES: u64 = 64 << 10;
const MAX_LOSSES: usize = 1024;
const EMULATOR_ROWS: u16 = 500;

pub struct Output {
    file: File,
    length: u64,
    tail: Vec<u8>,
    /// The tail as a terminal of the pane's width would show it.
    emulated: Option<vt100::Parser>,
    /// How many rows before the end the view is.
    pub scrolled_back: usize,
    /// The latest training losses that the program has printed.
    pub losses: Vec<f64>,
    /// How much of the output has been scanned for losses.
    scanned_bytes: u64,
}

impl Output {
    pub fn new(file: File) -> Self {
        Self {
            file,
            length: 0,
            tail: Vec::new(),
            emulated: None,
            scrolled_back: 0,
            losses: Vec::new(),
            scanned_bytes: 0,
        }
    }

    /// Reads any new output. Returns whether there was some.
    pub fn read_more(&mut self) -> bool {
        let length = self.file.metadata().map_or(self.length, |file| file.len());
        if length == self.length {
            return false;
        }
        self.length = length;
        self.emulated = None;
        self.tail.clear();
        let start = length.saturating_sub(TAIL_BYTES);
        let sought = self.file.seek(SeekFrom::Start(start));
        let _ = sought.and_then(|_| (&self.file).take(TAIL_BYTES).read_to_end(&mut self.tail));
        let is_end = |byte: &u8| b"\r\n".contains(byte);
        let whole = self.tail.iter().rposition(is_end).unwrap_or(0);
        let new = self
            .tail
            .get(self.scanned_bytes.saturating_sub(start) as usize..whole)
            .unwrap_or_default();
        self.losses.extend(
            new.split(is_end).filter_map(|line| parse_loss(&String::from_utf8_lossy(line))),
        );
        self.losses.drain(..self.losses.len().saturating_sub(MAX_LOSSES));
        self.scanned_bytes = start + whole as u64;
        true
    }

    pub fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect) {
        let panel = theme::panel("Output");
        let inner = panel.inner(area);
        canvas.render(panel, area);
        self.emulated.take_if(|emulated| emulated.screen().size().1.get() != inner.width.max(2));
        let emulated = self.emulated.get_or_insert_with(|| {
            let mut emulator = ansi::emulator(EMULATOR_ROWS, inner.width);
            ansi::write(&mut emulator, &self.tail);
            emulator
        });
        let (row, column) = emulated.screen().cursor_position();
        let last_view = (row + u16::from(column > 0)).saturating_sub(inner.height);
        self.scrolled_back = self.scrolled_back.min(last_view.into());
        let first_row = last_view - self.scrolled_back as u16;
        canvas.render(ansi::Emulated { screen: emulated.screen(), first_row }, inner);
    }
}

/// The training loss in a line such as `step 3, loss: 0.25`.
fn parse_loss(line: &str) -> Option<f64> {
    let line = line.to_lowercase();
    let mut words = line
        .split([' ', '\t', ':', '=', ',', '\'', '"', '[', ']', '(', ')', '{', '}', '|'])
        .filter(|word| !word.is_empty());
    let mut before = "";
    while let Some(word) = words.next() {
        let is_of_training = !["val", "valid", "validation", "eval", "test"].contains(&before);
        if ["loss", "train_loss", "train/loss"].contains(&word) && is_of_training {
            return words.find(|word| *word != "tensor")?.parse().ok();
        }
        before = word;
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_loss_is_read_as_programs_print_it() {
        let lines = [
            "step 3  loss 0.25",
            "{'loss': 0.25, 'epoch': 1}",
            " 5%|#  | 5/99 [00:01, Loss=2.5e-1]",
            "val loss: 9, train loss: tensor(0.25, grad_fn=<Mean>)",
        ];
        assert_eq!(lines.map(super::parse_loss), [Some(0.25); 4]);
        assert_eq!(["val_loss 3", "no loss of data", "loss"].map(super::parse_loss), [None; 3]);
    }
}
