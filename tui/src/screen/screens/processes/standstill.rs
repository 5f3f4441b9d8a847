//! The panel that says who holds a job up, and where each rank stands.

use dltop_analysis::ranks::{Party, Standstill};
use dltop_analysis::text;
use dltop_report::ranks::{frame_line, frames};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::screen::canvas::Canvas;
use crate::screen::theme;

/// The rows that it takes with a line for each party.
pub fn height(standstill: &Standstill) -> u16 {
    let rows = standstill.parties.iter().map(|party| 1 + usize::from(party.line().is_some()));
    (rows.sum::<usize>() + 3).min(u16::MAX.into()) as u16
}

pub fn draw(canvas: &mut Canvas<'_>, area: Rect, standstill: &Standstill) {
    let title = format!(
        "{}{}",
        if standstill.is_hang { "Hung" } else { "Standing still" },
        standstill.lasting()
    );
    let inner = canvas.panel(theme::panel(title), area);
    let headline = dltop_report::wrap(&standstill.headline(), inner.width.into());
    let mut lines = Vec::from_iter(headline.into_iter().map(|it| Line::from(it.bold())));
    for (party, shown) in standstill.parties.iter().zip(0..) {
        let left = standstill.parties.len() - shown;
        let needed = 1 + usize::from(party.line().is_some()) + usize::from(left > 1);
        if lines.len() + needed > inner.height.into() {
            lines.push(format!("and {}", text::plural(left as u64, "more group")).dim().into());
            break;
        }
        let who = party.who().bold();
        let who = if party.is_suspect { who.fg(theme::WASTED) } else { who };
        lines.push(vec![who, format!(" {}", party.doing()).into()].into());
        lines.extend(party.line().map(|line| Line::from(format!("  {}", frame_line(line)))));
    }
    canvas.lines(lines, inner);
}

/// The threads of the party that the selected process is in.
pub fn threads(canvas: &mut Canvas<'_>, area: Rect, party: &Party) {
    let inner = canvas.panel(theme::panel(format!("Threads of {}", party.first())), area);
    let lines = party.threads.iter().flat_map(|thread| {
        let heading = Line::from(format!("thread {} is {}", thread.id, thread.doing()).bold());
        [heading]
            .into_iter()
            .chain(frames(thread).into_iter().map(|it| Line::from(format!("  {it}"))))
    });
    canvas.lines(lines, inner);
}
