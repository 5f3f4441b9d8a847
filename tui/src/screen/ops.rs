//! The Ops screen: calls and time for each op.

use dltop_analysis::{OpTotal, text};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::app::App;
use super::theme;

/// The column that the ops are sorted by.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    SelfTime,
    Inclusive,
    Calls,
    Redundant,
}

const COLUMNS: [(Order, &str); 4] = [
    (Order::SelfTime, "self"),
    (Order::Inclusive, "inclusive"),
    (Order::Calls, "calls"),
    (Order::Redundant, "redundant"),
];

impl Order {
    pub fn next(self) -> Self {
        COLUMNS[(self as usize + 1) % COLUMNS.len()].0
    }

    pub fn of(self, op: &OpTotal) -> u64 {
        match self {
            Self::SelfTime => op.self_ns,
            Self::Inclusive => op.inclusive_ns,
            Self::Calls => op.calls,
            Self::Redundant => op.redundant,
        }
    }

    fn cell(self, op: &OpTotal) -> Line<'static> {
        let cell = match (self, self.of(op)) {
            (Self::SelfTime | Self::Inclusive, time) => Line::from(text::duration(time as f64)),
            (Self::Redundant, 0) => Line::from("·").fg(Color::DarkGray),
            (Self::Redundant, count) => Line::from(count.to_string()).fg(theme::WASTED),
            (Self::Calls, count) => Line::from(count.to_string()),
        };
        cell.right_aligned()
    }
}

pub fn draw(frame: &mut Frame, area: Rect, app: &mut App) {
    let total: f64 = app.summary.ops.iter().map(|op| op.self_ns as f64).sum();
    let bar_width = (area.width.saturating_sub(80) / 2).min(30);
    let row = |op: &OpTotal| {
        let share = op.self_ns as f64 / total.max(1.0);
        let bar = theme::bar(share, bar_width.into()).fg(theme::USEFUL);
        let share = Line::from(vec![format!("{:>5} ", text::percent(share)).into(), bar]);
        let figures = COLUMNS.map(|(column, _)| column.cell(op));
        Row::new([Line::from(op.name.to_string()), share].into_iter().chain(figures))
    };
    let rows: Vec<_> = app.ops().into_iter().map(row).collect();
    let titles = COLUMNS.map(|(column, name)| {
        Line::from(format!("{}{name}", if column == app.order { "▾" } else { "" })).right_aligned()
    });
    let header = Row::new(["op".into(), "share".into()].into_iter().chain(titles)).bold();
    let widths = [Fill(1), Length(6 + bar_width), Length(8), Length(10), Length(8), Length(10)];
    let panel =
        theme::panel("Ops").title(theme::corner(text::plural(app.summary.totals.ops, "call")));
    let table = Table::new(rows, widths).header(header).block(panel).highlight_symbol("> ");
    app.op_rows.selected_mut().get_or_insert(0);
    let table = table.row_highlight_style(ratatui::style::Style::new().bold());
    frame.render_stateful_widget(table, area, &mut app.op_rows);
}
