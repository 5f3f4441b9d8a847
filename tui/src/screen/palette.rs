//! Fits a finished frame to a terminal that has no colour, or no Unicode.

use dltop_analysis::text;
use ratatui::buffer::Buffer;
use ratatui::style::Color;

use super::theme;

#[derive(Clone, Copy)]
pub struct Palette {
    has_colour: bool,
    is_ascii: bool,
}

impl Palette {
    pub fn new(is_ascii: bool) -> Self {
        Self { has_colour: crate::wants_colour(), is_ascii }
    }

    pub(super) fn apply(self, buffer: &mut Buffer) {
        for cell in &mut buffer.content {
            // Control characters are replaced where text is read. This catches any that were
            // missed.
            if cell.symbol().contains(text::is_command) {
                cell.set_char(char::REPLACEMENT_CHARACTER);
            }
            if !self.has_colour || self.is_ascii {
                // Shades tell the layers of a chart apart instead.
                match (cell.symbol().chars().next(), cell.fg) {
                    (Some('▄'..='█'), theme::WASTED) => _ = cell.set_char('▒'),
                    (Some('▄'..='█'), theme::ABSORBED | theme::WAITING | theme::UNSEEN) => {
                        _ = cell.set_char('░');
                    }
                    (Some('▁'..='▇'), _) if cell.bg != Color::Reset => _ = cell.set_char('█'),
                    _ => {}
                }
            }
            if !self.has_colour {
                cell.fg = Color::Reset;
                cell.bg = Color::Reset;
            }
            if self.is_ascii && !cell.symbol().is_ascii() {
                cell.set_char(cell.symbol().chars().next().map_or('?', to_ascii));
            }
        }
    }
}

fn to_ascii(character: char) -> char {
    match character {
        '─' | '╌' | '╸' => '-',
        '━' | '≡' => '=',
        '│' | '┃' | '╎' | '▏' => '|',
        '\u{2500}'..='\u{257f}' => '+',
        '▁'..='▂' => '_',
        '▃'..='█' | '■' => '#',
        '▒' => 'x',
        '░' => ':',
        '\u{2800}' => ' ',
        '\u{2801}'..='\u{28ff}' | '●' => '*',
        '▼' | '▾' | '↓' => 'v',
        '▴' | '↑' => '^',
        '▸' | '▶' | '›' | '→' => '>',
        '←' => '<',
        '↻' => '@',
        '×' => 'x',
        'µ' => 'u',
        '·' => '.',
        '…' => '~',
        ascii if ascii.is_ascii() => ascii,
        _ => '?',
    }
}
