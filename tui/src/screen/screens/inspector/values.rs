//! A window on the last two axes of a tensor of a paused program.

use dltop_analysis::text;
use dltop_trace::debug::{Number, TensorReport, Window};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::work::Request;

const CELL_WIDTH: usize = 10;

#[derive(Default)]
pub struct Values {
    row: u64,
    column: u64,
    /// A flat, row-major index into the axes before the last two.
    slice: u64,
    page: u64,
    requested: Option<Window>,
    pub request: Option<Request>,
}

impl Values {
    pub fn draw(
        &mut self,
        canvas: &mut Canvas<'_>,
        area: Rect,
        (pid, tensor): (u32, &TensorReport),
        model: &Model,
    ) {
        let (outer, plane) = tensor.shape.split_at(tensor.shape.len().saturating_sub(2));
        let (rows, columns) = match *plane {
            [rows, columns] => (rows, columns),
            [length] => (1, length),
            _ => (1, 1),
        };
        self.slice = self
            .slice
            .min(outer.iter().fold(1, |all: u64, &it| all.saturating_mul(it)).saturating_sub(1));
        let mut rest = self.slice;
        let place = |&length: &u64| {
            let index = rest % length.max(1);
            rest /= length.max(1);
            index
        };
        let mut leading: Vec<_> = outer.iter().rev().map(place).collect();
        leading.reverse();
        let axes: Vec<_> = leading
            .iter()
            .map(u64::to_string)
            .chain(plane.iter().map(|_| ":".to_owned()))
            .collect();
        let layout = text::harmless(&format!("{}, strides {:?}", tensor.device, tensor.strides));
        let panel = theme::panel(format!(
            "Values [{}] of {}",
            axes.join(", "),
            super::slot_name(tensor.slot)
        ))
        .title_bottom(theme::corner(layout));
        let inner = canvas.panel(panel, area);
        if tensor.shape.contains(&0) {
            return canvas.message("It has no elements.", inner);
        }
        let margin = rows.max(columns).to_string().len();
        let cells_per_line =
            (usize::from(inner.width).saturating_sub(margin) / CELL_WIDTH).max(1) as u64;
        self.page = u64::from(inner.height.saturating_sub(1)).max(1);
        // A vector wraps from line to line.
        let is_vector = plane.len() < 2;
        self.row = self.row.min(
            if is_vector { columns.div_ceil(cells_per_line) } else { rows }
                .saturating_sub(self.page),
        );
        self.column =
            if is_vector { 0 } else { self.column.min(columns.saturating_sub(cells_per_line)) };
        let (rows, columns) = match is_vector {
            true => (
                0..1,
                self.row * cells_per_line..columns.min((self.row + self.page) * cells_per_line),
            ),
            false => (
                self.row..rows.min(self.row + self.page),
                self.column..columns.min(self.column + cells_per_line),
            ),
        };
        let window = Window { leading, rows, columns };
        if self.requested.replace(window.clone()).as_ref() != Some(&window) {
            self.request = Some(Request::Window(pid, tensor.slot, window));
        }

        let Some((_, window, values)) =
            model.values.as_ref().filter(|(slot, ..)| *slot == tensor.slot)
        else {
            return;
        };
        let first = if is_vector { 0 } else { window.columns.start };
        let numbers = (first..).take(window.columns.clone().count().min(cells_per_line as usize));
        let header =
            numbers.fold(" ".repeat(margin), |all, number| format!("{all}{number:>CELL_WIDTH$}"));
        let labels = if is_vector {
            (window.columns.start..).step_by(cells_per_line as usize)
        } else {
            (window.rows.start..).step_by(1)
        };
        let line = |(values, label): (&[Number], u64)| {
            [format!("{label:>margin$}").dim()]
                .into_iter()
                .chain(values.iter().map(cell))
                .collect::<Line<'_>>()
        };
        let lines =
            values.iter().flat_map(|row| row.chunks(cells_per_line as usize)).zip(labels).map(line);
        canvas.lines([header.dim().into()].into_iter().chain(lines), inner);
    }

    pub fn act(&mut self, command: Command) -> bool {
        let page = self.page as i64;
        let (position, by) = match command {
            Command::Up => (&mut self.row, -1),
            Command::Down => (&mut self.row, 1),
            Command::PageUp => (&mut self.row, -page),
            Command::PageDown => (&mut self.row, page),
            Command::Top => (&mut self.row, i64::MIN),
            Command::Bottom => (&mut self.row, i64::MAX),
            Command::Wheel(turns) => (&mut self.row, i64::from(turns) * 3),
            Command::Left => (&mut self.column, -2),
            Command::Right => (&mut self.column, 2),
            Command::Less => (&mut self.slice, -1),
            Command::More => (&mut self.slice, 1),
            _ => return false,
        };
        *position = position.saturating_add_signed(by);
        true
    }
}

fn cell(number: &Number) -> Span<'static> {
    let written = match *number {
        Number::Float(number) => theme::number(number),
        Number::Int(number) if number.unsigned_abs() >= 100_000_000 => theme::number(number as f64),
        other => other.to_string(),
    };
    let cell = Span::from(format!("{written:>CELL_WIDTH$}"));
    match *number {
        Number::Float(number) if !number.is_finite() => cell.fg(theme::WASTED).bold(),
        Number::Float(0.0) | Number::Int(0) | Number::Bool(false) => cell.dim(),
        _ => cell,
    }
}
