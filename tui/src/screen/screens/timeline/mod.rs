//! The Timeline screen: one step as a flame chart, or the whole run as a flame graph.

mod bars;
mod within;

use dltop_analysis::{Place, text};
use dltop_explore::{Bar, Flame, Tint};
use dltop_trace::Capabilities;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Outcome, Screen, Target};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use bars::Viewport;

const VIEWS: [&str; 4] = ["step", "all time", "ops by stack", "ops by module"];
/// The view of the samples. The flame graphs of ops follow it.
const SAMPLED: usize = 1;
const MIN_VISIBLE_NS: f64 = 100.0;

#[derive(Default)]
pub struct Timeline {
    view: usize,
    positions: [Position; VIEWS.len()],
}

/// The selection and the zoom. Times are fractions of the chart's length, so that they stay valid
/// from step to step and as a run grows.
#[derive(Clone, Copy, Default)]
struct Position {
    row: usize,
    /// The selected bar is the one in `row` at this time.
    moment: f64,
    /// The start and the length of the visible range. `None` shows everything.
    zoom: Option<(f64, f64)>,
}

impl Position {
    fn bar<'a>(&self, flame: &'a Flame) -> Option<(usize, &'a Bar)> {
        let row = flame.rows.get(self.row)?;
        let at = row.nearest((self.moment * flame.length_ns as f64).round() as u64);
        Some((at, &row.bars[at]))
    }

    /// Selects a bar, and scrolls it into view.
    fn select(&mut self, flame: &Flame, row: usize, bar: &Bar) {
        self.row = row;
        self.moment = theme::share(bar.start_ns + bar.length_ns / 2, flame.length_ns);
        if let Some((start, length)) =
            self.zoom.filter(|&(start, length)| !(start..start + length).contains(&self.moment))
        {
            self.set_viewport(
                if self.moment < start {
                    self.moment - length / 4.0
                } else {
                    self.moment - length * 0.75
                },
                length,
                flame,
            );
        }
    }

    fn set_viewport(&mut self, start: f64, length: f64, flame: &Flame) {
        let length = length.max(MIN_VISIBLE_NS / flame.length_ns.max(1) as f64);
        self.zoom = (length < 1.0).then(|| (start.clamp(0.0, 1.0 - length), length));
    }

    fn zoom_by(&mut self, by: f64, flame: &Flame) {
        let (start, length) = self.zoom.unwrap_or((0.0, 1.0));
        self.set_viewport(self.moment - (self.moment - start) / by, length / by, flame);
    }
}

impl Timeline {
    pub fn shows_one_step(&self) -> bool {
        self.view == 0
    }

    pub fn show_one_step(&mut self) {
        self.view = 0;
    }

    fn flame<'a>(&self, model: &'a Model) -> Result<(String, &'a Flame), String> {
        match self.view {
            0 => model.step().map(|(interval, step)| {
                (format!("Timeline: {}", model.name_of(&interval)), &step.flame)
            }),
            SAMPLED => {
                let sampled = model.breakdown()?.sampled.as_ref();
                Ok((
                    "Flame graph".to_owned(),
                    &sampled.ok_or("This trace has no samples of Python.")?.flame,
                ))
            }
            view => Ok(("Flame graph".to_owned(), &model.breakdown()?.flames[view - SAMPLED - 1])),
        }
    }

    fn share(&self, bar: &Bar, flame: &Flame, model: &Model) -> String {
        let sampled = model.breakdown().ok().and_then(|all| all.sampled.as_ref());
        let (whole_ns, whole) = match sampled.zip(bar.item).filter(|_| self.view == SAMPLED) {
            Some((all, item)) if all.branch(item).1 => {
                (all.steps.whole().total_ns, " of the steps")
            }
            Some((all, _)) => (all.beside.whole().total_ns, " of the work beside steps"),
            None => (flame.length_ns, if self.view == 0 { "" } else { " of all ops" }),
        };
        text::percent(theme::share(bar.length_ns, whole_ns)) + whole
    }

    /// The details to show beside a bar's name and time, and its source line.
    fn about<'a>(&self, bar: &Bar, model: &'a Model) -> Option<(String, Option<&'a Place>)> {
        if self.view == SAMPLED {
            let (branch, _) = model.breakdown().ok()?.sampled.as_ref()?.branch(bar.item?);
            return Some((text::plural(branch.cost.calls, "sample"), branch.place.as_ref()));
        }
        if self.view > SAMPLED {
            let breakdown = model.breakdown().ok()?;
            let branch = &[&breakdown.by_stack, &breakdown.by_module][self.view - SAMPLED - 1]
                .branches[bar.item?];
            let repeats = (branch.cost.repeats > 0)
                .then(|| format!(", {}", text::plural(branch.cost.repeats, "repeat")));
            return Some((
                text::plural(branch.cost.calls, "op") + &repeats.unwrap_or_default(),
                branch.place.as_ref(),
            ));
        }
        let (_, step) = model.step().ok()?;
        let op = &step.trace.ops[bar.item?];
        let types =
            op.inputs.iter().take(4).map(|input| &*input.tensor.text).collect::<Vec<_>>().join(" ");
        let mark =
            step.marks[bar.item?].map(|mark| format!("{}  ", mark.name())).unwrap_or_default();
        Some((if bar.label == op.full_name { mark + &types } else { String::new() }, op.place()))
    }
}

impl Screen for Timeline {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let choices = theme::choices(VIEWS, self.view);
        canvas.corner_buttons(&choices, area, Command::View);
        let flame = self.flame(model).and_then(|(title, flame)| match flame.length_ns {
            0 => Err("Nothing here took any time that the trace records.".to_owned()),
            _ => Ok((title, flame)),
        });
        let title = flame.as_ref().map_or("Timeline", |(title, _)| title);
        let inner =
            canvas.panel(theme::panel(title).title(choices).title_bottom(bars::legend()), area);
        let flame = match flame {
            Ok((_, flame)) => flame,
            Err(why) => return canvas.message(&why, inner),
        };
        let gap = Length(u16::from(inner.height > 20 || bars::height(flame) < 12));
        let heights = [Max(bars::height(flame)), gap, Length(2), gap, Fill(1)];
        let [chart, _, detail, _, rest] = Layout::vertical(heights).areas(inner);
        let row = &mut self.positions[self.view].row;
        *row = (*row).min(flame.rows.len() - 1);
        let position = self.positions[self.view];
        let Some((at, bar)) = position.bar(flame) else { return };
        let (start, length) = position.zoom.unwrap_or((0.0, 1.0));
        let [start_ns, length_ns] = [start, length].map(|share| share * flame.length_ns as f64);
        bars::draw(
            canvas,
            chart,
            flame,
            Viewport { start_ns, length_ns, selected: (position.row, at) },
            model,
        );

        let (about, place) = self.about(bar, model).unwrap_or_default();
        let share = self.share(bar, flame, model);
        let figures = format!("  {}  {share}  ", text::duration(bar.length_ns as f64));
        let first = Line::from(vec![(*bar.label).bold(), figures.into(), about.into()]);
        let source = place.map(|place| {
            let code = place.text().unwrap_or_default().trim().replace('\t', " ");
            Line::from(vec![place.to_string().fg(theme::ACCENT), format!("  {code}").into()])
        });
        canvas.select(place, first.to_string());
        canvas.lines([first].into_iter().chain(source), detail);
        within::draw(canvas, rest, flame, position.row, bar);
        let op = if self.shows_one_step() { bar.item.zip(model.step().ok()) } else { None };
        canvas.drawn.op = op.map(|(op, (_, step))| step.trace.ops[op].id);
    }

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        if let Command::NextView | Command::View(_) = command {
            self.view = if let Command::View(view) = command {
                view
            } else {
                let has_samples =
                    model.processes().any(|it| it.capabilities.contains(Capabilities::SAMPLES));
                (self.view + 1 + usize::from(self.view + 1 == SAMPLED && !has_samples))
                    % VIEWS.len()
            };
            return Outcome::Done;
        }
        let Ok((_, flame)) = self.flame(model) else { return Outcome::Ignored };
        let mut position = self.positions[self.view];
        let Some((at, bar)) = position.bar(flame) else { return Outcome::Ignored };
        let (row, last_row) = (position.row, flame.rows.len() - 1);
        let bars = &flame.rows[row].bars;
        match command {
            Command::Left => position.select(flame, row, &bars[at.saturating_sub(1)]),
            Command::Right => position.select(flame, row, bars.get(at + 1).unwrap_or(bar)),
            Command::Up | Command::Down | Command::Top | Command::Bottom => {
                position.row = match command {
                    Command::Up => row.saturating_sub(1),
                    Command::Down => last_row.min(row + 1),
                    Command::Top => 0,
                    _ => last_row,
                };
                // Going down, select the bar's longest child, which is most likely the one wanted.
                let below =
                    if command == Command::Down { &flame.rows[position.row].bars[..] } else { &[] };
                let children =
                    below.iter().filter(|it| (bar.start_ns..bar.end_ns()).contains(&it.start_ns));
                let next = children
                    .rev()
                    .max_by_key(|it| it.length_ns)
                    .or(position.bar(flame).map(|(_, bar)| bar));
                if let Some(next) = next {
                    position.select(flame, position.row, next);
                }
            }
            Command::PageUp | Command::PageDown => {
                let (start, length) = position.zoom.unwrap_or((0.0, 1.0));
                let by = if command == Command::PageUp { -length } else { length } * 0.75;
                position.moment = (position.moment + by).clamp(0.0, 1.0);
                position.set_viewport(start + by, length, flame);
            }
            Command::FlamePoint(row, moment_ns) => {
                let clicked =
                    Position { row, moment: theme::share(moment_ns, flame.length_ns), ..position };
                if row == position.row && clicked.bar(flame).is_some_and(|(other, _)| other == at) {
                    return self.act(Command::Open, model);
                }
                position = clicked;
            }
            Command::Open => {
                let [start, length] =
                    [bar.start_ns, bar.length_ns].map(|time| theme::share(time, flame.length_ns));
                position.select(flame, row, bar);
                position.set_viewport(start, length, flame);
            }
            Command::More | Command::Wheel(..=-1) => position.zoom_by(2.0, flame),
            Command::Less | Command::Wheel(1..) => position.zoom_by(0.5, flame),
            Command::Back if position.zoom.is_some() => position.zoom = None,
            Command::Next | Command::Previous | Command::Filtered => {
                let Some((row, bar)) =
                    neighbour(flame, (bar.start_ns, row), command != Command::Previous, model)
                else {
                    let what =
                        if model.filter.is_empty() { "repeat or cache hit" } else { "match" };
                    return Outcome::Say(format!("there is no further {what}"));
                };
                position.select(flame, row, bar);
            }
            Command::Dataflow => {
                let op = if self.shows_one_step() && bar.item.is_some() { model.op } else { None };
                return Outcome::go(op.map(Target::Op), "only an op of one step is in the graph");
            }
            _ => return Outcome::Ignored,
        }
        self.positions[self.view] = position;
        Outcome::Done
    }
}

/// The nearest bar after or before `from`, a start time and a row, that matches the filter. With no
/// filter, the nearest marked bar.
fn neighbour<'a>(
    flame: &'a Flame,
    from: (u64, usize),
    is_after: bool,
    model: &Model,
) -> Option<(usize, &'a Bar)> {
    let bars = flame
        .rows
        .iter()
        .enumerate()
        .flat_map(|(at, row)| row.bars.iter().map(move |bar| (at, bar)));
    let is_wanted = |(_, bar): &(usize, &Bar)| match &*model.filter {
        "" => matches!(bar.tint, Tint::Marked(_)),
        _ => model.matches([&*bar.label]),
    };
    let order = |&(row, bar): &(usize, &Bar)| (bar.start_ns, row);
    match is_after {
        true => bars.filter(|it| order(it) > from).filter(is_wanted).min_by_key(order),
        false => bars.filter(|it| order(it) < from).filter(is_wanted).max_by_key(order),
    }
}
