//! The Layers screen: each module's activations, gradients and weights over the run, under the loss.

mod charts;
mod rows;

use std::collections::BTreeSet;
use std::sync::Arc;

use dltop_analysis::text;
use dltop_analysis::training::{Layer, Metric, Training, Unusual};
use dltop_trace::Capabilities;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Outcome, Screen, Target};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::widgets::{Column, Cursor, Sort, Table, brief, trend};
use rows::{FIRST_METRIC, Listing, NAME, Row, UNUSUAL};

const NAME_WIDTH: u16 = 18;
const NOTE_WIDTH: u16 = 20;
const VALUE_WIDTH: u16 = 8;
/// A narrow screen drops the least important figures.
const IMPORTANCE: [u8; 5] = [50, 70, 30, 60, 20];
const SAMPLED: &str = "large tensors are sampled";

#[derive(Default)]
pub struct Layers {
    cursor: Cursor,
    sort: Sort,
    folded: BTreeSet<Arc<str>>,
    /// The layer that the user has gone to. Until then the selection follows the most unusual.
    chosen: Option<Arc<str>>,
    /// The layers of the rows that were last drawn.
    shown: Vec<Arc<Layer>>,
    is_open: bool,
}

impl Screen for Layers {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let Some(training) = model.process().map(|it| &it.training).filter(|it| !it.is_empty())
        else {
            self.shown.clear();
            let inner = canvas.panel(theme::panel("Layers"), area);
            return canvas.message(why_empty(model), inner);
        };
        let has_charts = !(training.losses.is_empty() && training.optimizers.is_empty());
        let has_room = area.height >= if self.is_open { 26 } else { 16 };
        let height = if has_charts && has_room { (area.height / 3).min(10) } else { 0 };
        let [top, rest] = Layout::vertical([Length(height), Fill(1)]).areas(area);
        let step = model.pinned.and_then(|_| model.interval()?.step);
        charts::of_run(canvas, top, training, step);

        let listing = Listing::new(training);
        let rows = match self.sort {
            Sort { column: NAME, is_reversed: false } if model.filter.is_empty() => {
                listing.tree(&self.folded)
            }
            sort => listing.list(sort, |name| model.matches([name])),
        };
        self.shown = rows.iter().map(|row| training.layers[row.layer].clone()).collect();
        let most_unusual = listing.most_unusual().map(|(at, it)| (&training.layers[at].name, it));
        let wanted = self.chosen.as_ref().or(most_unusual.map(|(name, _)| name));
        if let Some(at) = self.shown.iter().position(|layer| Some(&layer.name) == wanted) {
            self.cursor.selected = at;
        }
        self.cursor.selected = self.cursor.selected.min(rows.len().saturating_sub(1));
        let selected = self.shown.get(self.cursor.selected).cloned();
        if let Some(layer) = &selected {
            canvas.select(layer.call.places.last(), layer.name.to_string());
        }
        match selected.filter(|_| self.is_open) {
            Some(layer) => {
                let mut heading = Line::from(format!(" {}  ", layer.name).bold());
                heading.extend(note(rows[self.cursor.selected].unusual));
                heading.extend(layer.call.places.last().map(|place| format!("  {place}").dim()));
                canvas.line(heading, rest);
                charts::of_layer(
                    canvas,
                    Rect { y: rest.y + 1, height: rest.height - 1, ..rest },
                    &layer,
                    step,
                );
            }
            None => {
                let panel = match most_unusual {
                    Some((name, it)) => theme::headed(
                        "Layers",
                        &format!("look at {name}: {}", it.oddity),
                        rest.width,
                    ),
                    None => theme::panel("Layers"),
                };
                let inner = canvas.panel(panel.title_bottom(theme::corner(SAMPLED).dim()), rest);
                self.table(canvas, inner, training, &rows);
            }
        }
    }

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        let Some(layer) = self.shown.get(self.cursor.selected).cloned() else {
            return Outcome::Ignored;
        };
        match self.cursor.second_click(command) {
            Command::Open if !self.is_open => {
                (self.is_open, self.chosen) = (true, Some(layer.name.clone()));
            }
            Command::Open | Command::Dataflow => {
                let step = model.interval().and_then(|it| it.step).unwrap_or(u64::MAX);
                let op = layer.op_near(step).map(|(_, op)| Target::OpOfAnyStep(op));
                return Outcome::go(op, "no op of this layer was sampled");
            }
            Command::Back if self.is_open => self.is_open = false,
            Command::Left => {
                self.folded.insert(layer.name.clone());
                self.chosen = Some(layer.name.clone());
            }
            Command::Right => _ = self.folded.remove(&layer.name),
            command
                if self.sort.act(command, &Vec::from_iter(0..FIRST_METRIC + Metric::ALL.len())) =>
            {
                (self.cursor, self.chosen) = (Cursor::default(), None);
            }
            command if self.cursor.act(command) => {
                self.chosen = self
                    .shown
                    .get(self.cursor.selected)
                    .or(self.shown.last())
                    .map(|it| it.name.clone());
            }
            _ => return Outcome::Ignored,
        }
        Outcome::Done
    }
}

impl Layers {
    fn table(&mut self, canvas: &mut Canvas<'_>, area: Rect, training: &Training, rows: &[Row]) {
        if rows.is_empty() {
            let why = if Listing::new(training).tree(&self.folded).is_empty() {
                "No module has been measured."
            } else {
                "No layer matches."
            };
            return canvas.message(why, area);
        }
        let has =
            |metric| training.layers.iter().any(|layer| layer.series(metric).last().is_some());
        let count = Metric::ALL.into_iter().filter(|&it| has(it)).count().max(1) as u16;
        let has_notes =
            self.sort.column == UNUSUAL || rows.iter().any(|row| note(row.unusual).is_some());
        let note_width = if has_notes { NOTE_WIDTH } else { 0 };
        let longest =
            rows.iter().map(|row| name(row, training, false).len() as u16).max().unwrap_or(0);
        let name_width = longest.clamp(NAME_WIDTH, (area.width / 3).max(NAME_WIDTH));
        let width = (area.width.saturating_sub(name_width + note_width + 1) / count)
            .saturating_sub(1)
            .clamp(VALUE_WIDTH + 6, 40);
        let mut columns =
            vec![Column::filling("layer", name_width), Column::text("unusual", note_width, 90)];
        columns.extend(Metric::ALL.map(|it| {
            Column::figure(it.name(), if has(it) { width } else { 0 }, IMPORTANCE[it as usize])
        }));
        let steps = training.steps();
        let cell = |at: usize, column: usize, width: usize| {
            let (row, layer) = (&rows[at], &training.layers[rows[at].layer]);
            let metric = match column {
                NAME => return Line::from(name(row, training, self.folded.contains(&layer.name))),
                UNUSUAL => return note(row.unusual).into_iter().collect(),
                _ => Metric::ALL[column - FIRST_METRIC],
            };
            let Some(last) = layer.series(metric).last() else { return "·".dim().into() };
            let (is_share, room) = (metric == Metric::Zeros, usize::from(VALUE_WIDTH));
            let stands_out =
                row.unusual.is_some_and(|it| it.is_notable() && it.oddity.metric() == metric);
            let chart = trend(layer.series(metric), steps, is_share, width.saturating_sub(room));
            let value = if is_share { text::percent(last.into()) } else { brief(last) };
            Line::from(vec![
                chart.fg(if stands_out { theme::WASTED } else { theme::USEFUL }),
                format!("{value:>room$}").into(),
            ])
        };
        Table {
            columns: &columns,
            rows: rows.len(),
            sort: Some(self.sort),
            cursor: Some(&mut self.cursor),
        }
        .draw(canvas, area, cell);
    }
}

fn name(row: &Row, training: &Training, is_folded: bool) -> String {
    let path = &*training.layers[row.layer].name;
    let Some(depth) = row.depth else { return path.to_owned() };
    let sign = if !row.has_children {
        ' '
    } else if is_folded {
        '▸'
    } else {
        '▾'
    };
    format!("{}{sign} {}", " ".repeat(depth), path.rsplit('.').next().unwrap_or(path))
}

fn note<'a>(unusual: Option<Unusual>) -> Option<ratatui::text::Span<'a>> {
    Some(unusual.filter(Unusual::is_notable)?.oddity.to_string().fg(theme::WASTED))
}

fn why_empty(model: &Model) -> &'static str {
    match model.process() {
        _ if model.is_replay && !model.is_over() => model.why_no_ops(),
        Some(process) if model.summary.totals.ops > 0 => {
            match process.capabilities.contains(Capabilities::TRAINING) {
                true => "No model with parameters has run, and no backward pass.",
                false => "This trace has no statistics of layers.",
            }
        }
        _ => model.why_no_ops(),
    }
}
