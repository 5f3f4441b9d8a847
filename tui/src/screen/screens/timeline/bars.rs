//! Draws a flame chart, one column at a time.

use dltop_analysis::text;
use dltop_explore::{Bar, Flame, Mark, Row, Tint};
use dltop_trace::Phase;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};

use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;

/// The columns between two times on the axis.
const TICK: u16 = 16;

#[derive(Clone, Copy)]
pub struct Viewport {
    pub start_ns: f64,
    pub length_ns: f64,
    /// The index of the selected row, and of the selected bar in it.
    pub selected: (usize, usize),
}

#[derive(Clone, Copy, PartialEq)]
enum ChartLine<'a> {
    Heading(&'a str),
    Row(usize),
}

pub fn legend() -> Line<'static> {
    let phases = [
        (Phase::Forward, "forward"),
        (Phase::Backward, "backward"),
        (Phase::Optimizer, "optimiser"),
        (Phase::Input, "wait"),
    ];
    let phases = phases.map(|(phase, name)| (("■", theme::phase(phase)), name));
    let marks = [Mark::Repeat, Mark::CacheHit].map(|mark| (theme::mark(mark), mark.name()));
    let key = |((sign, colour), name): ((&str, Color), &str)| {
        [format!(" {sign}").fg(colour), format!(" {name} ").into()]
    };
    phases.into_iter().chain(marks).flat_map(key).collect::<Line<'_>>().not_dim()
}

/// The height of a flame chart, including its axis.
pub fn height(flame: &Flame) -> u16 {
    let lanes = flame.rows.iter().filter(|row| row.heading.is_some()).count();
    (1 + flame.rows.len() + if lanes > 1 { lanes } else { 0 }).min(u16::MAX.into()) as u16
}

pub fn draw(canvas: &mut Canvas<'_>, area: Rect, flame: &Flame, view: Viewport, model: &Model) {
    let column_ns = view.length_ns / f64::from(area.width);
    let mut screen_rows = area.rows();
    let Some(axis) = screen_rows.next() else { return };
    for x in (0..area.width.saturating_sub(9)).step_by(TICK.into()) {
        // When zoomed in, label offsets from the left edge: absolute times would all look alike.
        let offset = text::duration(f64::from(x) * column_ns);
        let label = match (x, view.start_ns > 0.0) {
            (0, _) => format!("▏{}", text::duration(view.start_ns)),
            (_, true) => format!("▏+{offset}"),
            (_, false) => format!("▏{offset}"),
        };
        canvas.line(label.dim(), Rect { x: axis.x + x, width: TICK, ..axis }.intersection(axis));
    }
    let has_lanes = flame.rows.iter().filter(|row| row.heading.is_some()).count() > 1;
    let lines = flame.rows.iter().enumerate().flat_map(|(at, row)| {
        let heading = if has_lanes { row.heading.as_deref().map(ChartLine::Heading) } else { None };
        heading.into_iter().chain([ChartLine::Row(at)])
    });
    let selected =
        lines.clone().position(|line| line == ChartLine::Row(view.selected.0)).unwrap_or(0);
    let height = usize::from(area.height - 1);
    let first =
        (selected + 3).saturating_sub(height).min(lines.clone().count().saturating_sub(height));
    for (line, area) in lines.skip(first).zip(screen_rows) {
        match line {
            ChartLine::Heading(heading) => canvas.line(heading.bold(), area),
            ChartLine::Row(at) => row(canvas, area, (at, &flame.rows[at]), view, model),
        }
    }
}

fn row(
    canvas: &mut Canvas<'_>,
    area: Rect,
    (number, row): (usize, &Row),
    view: Viewport,
    model: &Model,
) {
    let column_ns = view.length_ns / f64::from(area.width);
    let edge = |column: u16| view.start_ns + f64::from(column) * column_ns;
    let selected = (number == view.selected.0).then_some(view.selected.1);
    // A column shows the bar that fills most of it, unless the selected one or a marked one is there.
    let shown = |column: u16| {
        let (left, right) = (edge(column), edge(column + 1));
        let first = row.bars.partition_point(|bar| (bar.start_ns as f64) < left).saturating_sub(1);
        let last = row.bars.partition_point(|bar| (bar.start_ns as f64) < right);
        let filled = |bar: &Bar| (bar.end_ns() as f64).min(right) - (bar.start_ns as f64).max(left);
        let busy: f64 = row.bars[first..last].iter().map(|bar| filled(bar).max(0.0)).sum();
        let rank = |&at: &usize| {
            let bar = &row.bars[at];
            let is_centred = (left..right).contains(&((bar.start_ns + bar.length_ns / 2) as f64));
            let stands_out = |does: bool| does && is_centred;
            (
                stands_out(selected == Some(at)),
                stands_out(matches!(bar.tint, Tint::Marked(_)) && filled(bar) > busy / 8.0),
                filled(bar) as u64,
            )
        };
        let best = (first..last).filter(|&at| filled(&row.bars[at]) >= 0.0).max_by_key(rank)?;
        let (is_selected, is_marked, _) = rank(&best);
        (is_selected || is_marked || busy > column_ns * 0.1)
            .then_some((best, busy < column_ns / 2.0))
    };
    let (columns, mut x): (Vec<_>, _) = ((0..area.width).map(shown).collect(), area.x);
    for run in columns.chunk_by(|a, b| a.map(|(at, _)| at) == b.map(|(at, _)| at)) {
        let cells = Rect { x, width: run.len() as u16, ..area };
        x = cells.right();
        let Some((at, is_sparse)) = run[0] else { continue };
        let bar = &row.bars[at];
        let (sign, style) = match bar.tint {
            _ if !model.matches([&*bar.label]) => ("", Style::new().dim()),
            Tint::Group => ("", Style::new().dim().reversed()),
            Tint::Work(phase) => ("", Style::new().fg(theme::phase(phase)).reversed()),
            Tint::Within(mark) => ("", Style::new().fg(theme::mark(mark).1).reversed()),
            Tint::Time(kind) => ("", Style::new().fg(theme::time(kind)).reversed()),
            Tint::Waiting => ("", Style::new().fg(theme::WAITING).reversed()),
            Tint::Marked(mark) => {
                (theme::mark(mark).0, Style::new().fg(theme::mark(mark).1).reversed())
            }
        };
        let name = dltop_frameworks::ops::short_name(&bar.label);
        let (label, style) = match (run.len(), sign) {
            (1, _) if selected == Some(at) => ("▶".to_owned(), theme::SELECTED),
            _ if selected == Some(at) => (format!("▶{sign}{name}"), theme::SELECTED.bold()),
            (1, "") if is_sparse => ("│".to_owned(), style.not_reversed()),
            (1, _) if is_sparse => (sign.to_owned(), style.not_reversed()),
            (1..=3, "") => ("▏".to_owned(), style),
            (_, "") => (format!("▏{name}"), style),
            _ => (format!("{sign}{name}"), style),
        };
        canvas.buffer.set_style(cells, style);
        canvas.render(Span::from(label), cells);
        let middle = (edge(cells.x - area.x).max(bar.start_ns as f64)
            + edge(x - area.x).min(bar.end_ns() as f64))
            / 2.0;
        canvas.button(cells, Command::FlamePoint(number, middle as u64));
    }
}
