//! Colours and shared shapes. Only the named colours are used, so the user's own theme applies,
//! dark or light. Yellow and grey fill areas but never colour words, which some themes would hide.

use dltop_explore::Mark;
use dltop_trace::{Phase, TimeKind};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Padding};

pub const USEFUL: Color = Color::LightBlue;
pub const WASTED: Color = Color::Red;
pub const ABSORBED: Color = Color::Green;
pub const WAITING: Color = Color::Yellow;
pub const MEMORY: Color = Color::Magenta;
/// Time of which nothing more is known.
pub const UNSEEN: Color = Color::DarkGray;
pub const GOOD: Color = Color::Green;
pub const ACCENT: Color = Color::Cyan;

pub const SELECTED: Style = Style::new().fg(Color::Reset).reversed().not_dim();
pub const WARNING: Style = Style::new().fg(Color::Black).bg(Color::Yellow);

pub fn phase(phase: Phase) -> Color {
    match phase {
        Phase::Backward => Color::Magenta,
        Phase::Optimizer => Color::Cyan,
        Phase::Input => WAITING,
        _ => USEFUL,
    }
}

pub fn time(kind: TimeKind) -> Color {
    match kind {
        TimeKind::Ops => USEFUL,
        TimeKind::Python => Color::Green,
        TimeKind::Collector | TimeKind::Compile => Color::LightRed,
        _ => WAITING,
    }
}

/// The sign and the colour of a mark.
pub fn mark(mark: Mark) -> (&'static str, Color) {
    match mark {
        Mark::Repeat => ("↻", WASTED),
        Mark::CacheHit => ("≡", ABSORBED),
        Mark::Dead => ("!", WASTED),
        Mark::Fused => ("&", ACCENT),
    }
}

pub fn panel<'a>(title: impl Into<Span<'a>>) -> Block<'a> {
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Style::new().dim())
        .padding(Padding::horizontal(1))
        .title(Line::from(vec![" ".into(), title.into().not_dim().bold(), " ".into()]))
}

/// A panel with a figure in its corner, and as much of the title as that leaves room for.
pub fn headed<'a>(title: &str, figure: &str, width: u16) -> Block<'a> {
    let room = usize::from(width).saturating_sub(figure.chars().count() + 6);
    let title = match title.chars().count() > room {
        true => title.chars().take(room.saturating_sub(1)).chain(['…']).collect(),
        false => title.to_owned(),
    };
    panel(title).title(corner(figure))
}

/// A panel's headline figure, for a corner on the right.
pub fn corner<'a>(text: impl std::fmt::Display) -> Line<'a> {
    Line::from(format!(" {text} ")).not_dim().right_aligned()
}

/// Names side by side, with the one that is chosen standing out.
pub fn choices<'a>(names: impl IntoIterator<Item = &'a str>, chosen: usize) -> Line<'a> {
    let span = |(at, name)| {
        let span = Span::from(format!(" {name} "));
        if at == chosen { span.style(SELECTED) } else { span.not_dim() }
    };
    names.into_iter().enumerate().map(span).collect::<Line<'_>>().right_aligned()
}

/// A bar that fills `share` of `width` cells.
pub fn bar(share: f64, width: usize) -> String {
    let halves = (share.clamp(0.0, 1.0) * width as f64 * 2.0).round() as usize;
    format!("{:<width$}", "━".repeat(halves / 2) + &"╸".repeat(halves % 2))
}

/// A figure for a table, where zero is shown as a dim dot.
pub fn figure<'a>(amount: u64, write: fn(f64) -> String) -> Line<'a> {
    if amount == 0 { "·".dim().into() } else { write(amount as f64).into() }
}

/// A count in five characters at most: `1234`, `56.7k`.
pub fn count(count: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match units.into_iter().find(|(unit, _)| count >= 1e5 && count >= unit * 0.9995) {
        Some((unit, letter)) => {
            format!("{:.1$}{letter}", count / unit, usize::from(count / unit < 99.95))
        }
        None => format!("{count:.0}"),
    }
}

/// A tensor's element or a metric, with about four significant digits.
pub fn number(number: f64) -> String {
    match number.abs() {
        0.0 => "0".to_owned(),
        1e-3..1.0 => format!("{number:.4}"),
        size @ 1.0..1e5 => format!("{number:.0$}", 4 - size.log10() as usize),
        _ => format!("{number:.2e}"),
    }
}

pub fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}
