//! Colours and shared shapes. Only the sixteen named colours are used, so the user's theme applies.

use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Padding};

pub const USEFUL: Color = Color::Blue;
pub const WASTED: Color = Color::Red;
pub const ABSORBED: Color = Color::Yellow;
pub const GOOD: Color = Color::Green;
pub const ACCENT: Color = Color::Cyan;

pub const SELECTED: Style = Style::new().reversed();

pub fn panel<'a>(title: impl Into<Span<'a>>) -> Block<'a> {
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Color::DarkGray)
        .padding(Padding::horizontal(1))
        .title(Line::from(vec![" ".into(), title.into().fg(Color::Reset).bold(), " ".into()]))
}

/// A panel's headline figure, for its top right corner.
pub fn corner<'a>(text: String) -> Line<'a> {
    Line::from(format!(" {text} ")).fg(Color::Reset).right_aligned()
}

/// A bar that fills `share` of `width` cells.
pub fn bar(share: f64, width: usize) -> String {
    let eighths = (share.clamp(0.0, 1.0) * width as f64 * 8.0).round() as usize;
    let tip = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
    format!("{:<width$}", "█".repeat(eighths / 8) + tip)
}
