//! The inspector: the op at which a program is paused, or one of a recorded step.
//!
//! ```text
//! the op, its line and why it stopped
//! its tensors, with their statistics
//! the selected tensor's values | its histogram
//!                              | the stack
//! ```

mod subject;
mod values;

use dltop_analysis::text;
use dltop_trace::debug::TensorReport;
use dltop_trace::{OpId, Statistics};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::{Outcome, Screen};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::widgets::{Column, Columns, Cursor, Table};
use crate::screen::work::Request;
use subject::{InspectedOp, slot_name};
use values::Values;

type Figure = (Column, fn(&Statistics) -> Line<'static>);

const FIGURES: [Figure; 7] = [
    (Column::figure("min", 9, 9), |it| finite(it, it.minimum)),
    (Column::figure("max", 9, 9), |it| finite(it, it.maximum)),
    (Column::figure("mean", 9, 5), |it| finite(it, it.mean)),
    (Column::figure("dev", 9, 3), |it| finite(it, it.deviation)),
    (Column::figure("NaN", 5, 20), |it| red_if_nonzero(it.nans)),
    (Column::figure("Inf", 5, 20), |it| red_if_nonzero(it.infs())),
    (Column::figure("zeros", 6, 4), |it| theme::figure(it.zeros, theme::count)),
];

#[derive(Default)]
pub struct Inspector {
    op: Option<OpId>,
    cursor: Cursor,
    values: Values,
    /// The selected tensor and a name for its file, while its values can be read.
    tensor: Option<(String, TensorReport)>,
}

impl Inspector {
    pub fn tensor(&self) -> Option<(String, &TensorReport)> {
        self.tensor.as_ref().map(|(name, tensor)| (name.clone(), tensor))
    }

    /// Takes the request for the values that the last frame needs from the paused program.
    pub fn take_request(&mut self) -> Option<Request> {
        self.values.request.take()
    }

    fn tensors(&mut self, canvas: &mut Canvas<'_>, area: Rect, tensors: &[TensorReport]) {
        let inner = canvas.panel(theme::panel("Tensors"), area);
        let kind =
            |tensor: &TensorReport| text::harmless(&format!("{}{:?}", tensor.dtype, tensor.shape));
        let widest = tensors.iter().map(|tensor| kind(tensor).len()).max().unwrap_or(0).min(30);
        let mut columns =
            vec![Column::text("", 9, u8::MAX), Column::filling("type", widest as u16)];
        columns.extend(
            [Column::text("strides", 20, 1)].into_iter().chain(FIGURES.map(|(column, _)| column)),
        );
        let cell = |row: usize, column: usize, _| match (column, &tensors[row].statistics) {
            (0, _) => slot_name(tensors[row].slot).into(),
            (1, _) => kind(&tensors[row]).into(),
            (2, _) => format!("{:?}", tensors[row].strides).dim().into(),
            (_, Some(statistics)) => FIGURES[column - 3].1(statistics),
            (_, None) => Line::default(),
        };
        Table {
            columns: &columns,
            rows: tensors.len(),
            sort: None,
            cursor: Some(&mut self.cursor),
        }
        .draw(canvas, inner, cell);
    }
}

impl Screen for Inspector {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        self.tensor = None;
        let Some(subject) = InspectedOp::of(model) else {
            let inner = canvas.panel(theme::panel("Inspector"), area);
            let why = if model.is_running() {
                "The program is running. x pauses it."
            } else {
                "Select an op on the Graph or the Timeline."
            };
            return canvas.message(if model.is_busy() { "Reading the step…" } else { why }, inner);
        };
        if self.op.replace(subject.op) != Some(subject.op) {
            let has_nans = |it: &TensorReport| it.statistics.is_some_and(|it| it.nans > 0);
            let is_result = |it: &TensorReport| !matches!(it.slot, dltop_trace::Slot::Input(_));
            let tensors = subject.tensors.iter();
            self.cursor.selected = tensors
                .clone()
                .rposition(has_nans)
                .or(tensors.clone().position(is_result))
                .unwrap_or(0);
            self.values = Values::default();
        }
        let mut heading = vec![Line::from(subject.context.clone())];
        if let Some(place) = &subject.place {
            let code = model
                .listings
                .of(place)
                .map(|listing| listing.statement(place.line))
                .unwrap_or_default();
            heading.push(
                [vec![place.to_string().fg(theme::ACCENT), "  ".into()], code.spans]
                    .concat()
                    .into(),
            );
        }
        let wrapped = subject
            .warnings
            .iter()
            .flat_map(|it| dltop_report::wrap(it, usize::from(area.width) - 4));
        heading.extend(wrapped.map(|line| Line::from(Span::styled(line, theme::WARNING))));
        let listed = (subject.tensors.len() as u16).clamp(1, area.height / 5) + 3;
        let [top, table, rest] =
            Layout::vertical([Length(heading.len() as u16 + 2), Length(listed), Fill(1)])
                .areas(area);
        let inner = canvas.panel(theme::panel(&*subject.title), top);
        canvas.lines(heading, inner);
        self.tensors(canvas, table, &subject.tensors);

        let [left, right] =
            Layout::horizontal([Fill(1), Length((area.width * 3 / 8).min(60))]).areas(rest);
        let tensor = subject.tensors.get(self.cursor.selected);
        let charted = tensor.filter(|tensor| !tensor.histogram.is_empty());
        let [chart, stack] =
            Layout::vertical([Length(charted.map_or(0, |_| rest.height.div_ceil(2))), Fill(1)])
                .areas(right);
        if let Some(tensor) = charted {
            histogram(canvas, chart, tensor);
        }
        let inner = canvas.panel(theme::panel("Stack"), stack);
        canvas.lines(subject.stack.iter().cloned(), inner);
        canvas.select(subject.place.as_ref(), format!("{}: {}", subject.title, subject.context));
        match (tensor, subject.pid) {
            (Some(tensor @ TensorReport { unreadable: None, .. }), Some(pid)) => {
                self.values.draw(canvas, left, (pid, tensor), model);
                let name = format!("{}-{}.npy", subject.name, slot_name(tensor.slot));
                let name =
                    name.replace(|it: char| !it.is_alphanumeric() && !"._".contains(it), "-");
                self.tensor = Some((name, tensor.clone()));
            }
            _ => {
                let inner = canvas.panel(theme::panel("Values"), left);
                let why = tensor.map_or("This op has no tensor.", |it| {
                    it.unreadable.as_deref().unwrap_or_default()
                });
                canvas.message(&text::harmless(why), inner);
            }
        }
    }

    fn act(&mut self, command: Command, _: &mut Model) -> Outcome {
        let choice = match command {
            Command::Next => Command::Down,
            Command::Previous => Command::Up,
            Command::Row(_) => command,
            _ if self.tensor.is_some() => return Outcome::done_if(self.values.act(command)),
            _ => command,
        };
        self.values = Values::default();
        Outcome::done_if(self.cursor.act(choice))
    }
}

fn histogram(canvas: &mut Canvas<'_>, area: Rect, tensor: &TensorReport) {
    let statistics = tensor.statistics.unwrap_or_default();
    let spread = format!(
        "mean {} dev {}",
        theme::number(statistics.mean),
        theme::number(statistics.deviation)
    );
    let mut panel =
        theme::panel(if area.width >= 46 { format!("Histogram: {spread}") } else { spread });
    panel = panel.title_bottom(theme::corner(theme::number(statistics.minimum)).left_aligned());
    let inner =
        canvas.panel(panel.title_bottom(theme::corner(theme::number(statistics.maximum))), area);
    let bins = &tensor.histogram;
    let count = Columns::<1>::room(inner).max(1);
    let column = |at: usize| {
        let first = at * bins.len() / count;
        let own = &bins[first..((at + 1) * bins.len() / count).max(first + 1)];
        [own.iter().map(|&count| count as f64).sum::<f64>() / own.len() as f64]
    };
    let columns = (0..count).map(column).map(Some).collect();
    canvas.render(
        Columns { columns, colours: [theme::USEFUL], write: theme::count, may_clip: false },
        inner,
    );
}

/// Formats a statistic of the finite elements, or a dot if there are none.
fn finite(statistics: &Statistics, figure: f64) -> Line<'static> {
    match figure {
        _ if statistics.finite == 0 => "·".dim().into(),
        whole if whole.fract() == 0.0 && whole.abs() < 1e8 => format!("{whole:.0}").into(),
        _ => theme::number(figure).into(),
    }
}

fn red_if_nonzero(count: u64) -> Line<'static> {
    let figure = theme::figure(count, theme::count);
    if count > 0 { figure.fg(theme::WASTED).bold() } else { figure }
}
