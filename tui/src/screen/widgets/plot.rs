//! Charts of a figure by step: large ones with axes, and ones of a single row.

use dltop_analysis::text;
use dltop_analysis::training::Series;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use ratatui::symbols::Marker;
use ratatui::widgets::{Axis, Chart, Dataset, GraphType, Widget};

use super::chart::EIGHTHS;

const LABEL_WIDTH: u16 = 8;
/// Values that span more than this factor are drawn by their logarithms.
const MAX_LINEAR: f64 = 50.0;
/// A chart of one row spans this factor at least, so that noise looks flat.
const MIN_SPAN: f64 = 8.0;
const NOT_FINITE: &str = "!";

/// Some series on common axes.
pub struct Plot<'a> {
    pub lines: Vec<(&'a Series, Color)>,
    /// A step to mark.
    pub step: Option<u64>,
}

/// Maps values to heights from 0 to 1.
#[derive(Clone, Copy)]
struct Scale {
    low: f64,
    high: f64,
    is_logarithmic: bool,
}

impl Scale {
    fn of(values: impl Iterator<Item = f32>) -> Option<Self> {
        let finite = values.filter(|it| it.is_finite()).map(|it| (f64::from(it), f64::from(it)));
        let (low, high) = finite.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        Some(Self { low, high, is_logarithmic: low > 0.0 && high > low * MAX_LINEAR })
    }

    fn height(self, value: f32) -> f64 {
        let map = |it: f64| if self.is_logarithmic { it.ln() } else { it };
        let span = map(self.high) - map(self.low);
        if span > 0.0 { (map(value.into()) - map(self.low)) / span } else { 0.5 }
    }
}

/// A figure with three digits: `0.0123`, `4.5e7`.
pub fn brief(value: f32) -> String {
    // Adding zero drops the sign of -0.
    let value = value + 0.0;
    let digits = if (1e-3..1e4).contains(&value.abs()) { 2 } else { 1 };
    text::number(format!("{value:.digits$e}").parse().unwrap_or(value.into()))
}

impl Widget for Plot<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let points = || self.lines.iter().flat_map(|(series, _)| series.points());
        let (steps, dim) = (points().map(|it| it.step), Style::new().dim());
        let (Some(scale), Some(first), Some(last)) =
            (Scale::of(points().map(|it| it.value)), steps.clone().min(), steps.max())
        else {
            let why = if points().next().is_some() { "Not finite." } else { "Not measured." };
            return ratatui::text::Line::styled(why, dim).render(area, buffer);
        };
        if area.height < 2 || area.width < 2 * LABEL_WIDTH {
            return;
        }
        let plot = Rect {
            x: area.x + LABEL_WIDTH,
            width: area.width - LABEL_WIDTH,
            height: area.height - 1,
            ..area
        };
        let mut label = |x: u16, y: u16, text: &str| buffer.set_string(x, y, text, dim);
        let ticks = match scale.low == scale.high {
            true => vec![(plot.y + plot.height / 2, scale.low)],
            false => vec![(plot.bottom() - 1, scale.low), (plot.y, scale.high)],
        };
        ticks
            .into_iter()
            .for_each(|(y, value)| label(area.x, y, &format!("{:>7}", brief(value as f32))));
        let end = format!("step {last}");
        label(
            area.x,
            plot.bottom(),
            &format!("{:>7} {first}", if scale.is_logarithmic { "log" } else { "" }),
        );
        label(area.right().saturating_sub(end.len() as u16).max(area.x), plot.bottom(), &end);

        let place =
            |point: dltop_analysis::training::Point| (point.step as f64, scale.height(point.value));
        let curves: Vec<Vec<_>> = self
            .lines
            .iter()
            .map(|(it, _)| it.points().filter(|it| it.value.is_finite()).map(place).collect())
            .collect();
        let line = |(points, (_, colour)): (_, &(_, Color))| {
            Dataset::default()
                .marker(Marker::Braille)
                .graph_type(GraphType::Line)
                .style(*colour)
                .data(points)
        };
        Chart::new(curves.iter().map(Vec::as_slice).zip(&self.lines).map(line).collect())
            .x_axis(
                Axis::default().bounds([first as f64, last.max(first.saturating_add(1)) as f64]),
            )
            .y_axis(Axis::default().bounds([0.0, 1.0]))
            .render(plot, buffer);
        let x = |step| plot.x + column(step, (first, last), plot.width.into()) as u16;
        for point in points().filter(|it| !it.value.is_finite()) {
            buffer.set_string(x(point.step), plot.y, NOT_FINITE, Color::Red);
        }
        if let Some(step) = self.step.filter(|step| (first..last).contains(step)) {
            buffer.set_string(x(step), plot.bottom(), "▴", Color::Cyan);
        }
    }
}

fn column(step: u64, (first, last): (u64, u64), width: usize) -> usize {
    let share = step.saturating_sub(first) as f64 / last.saturating_sub(first).max(1) as f64;
    ((share * width as f64) as usize).min(width.saturating_sub(1))
}

/// A chart of one row over these steps. Each cell has the greatest of its values, or else the one
/// before. A share is drawn from 0 to 1, and any other figure by its logarithm.
pub fn trend(series: &Series, steps: (u64, u64), is_share: bool, width: usize) -> String {
    let positive = Scale::of(series.points().map(|it| it.value).filter(|it| *it > 0.0));
    let scale = match positive.filter(|_| !is_share) {
        Some(Scale { low, high, .. }) => {
            let margin = (MIN_SPAN * low / high).max(1.0).sqrt();
            Scale { low: low / margin, high: high * margin, is_logarithmic: true }
        }
        None => Scale { low: 0.0, high: 1.0, is_logarithmic: false },
    };
    let mut cells = vec![None::<f32>; width];
    for point in series.points() {
        let Some(cell) = cells.get_mut(column(point.step, steps, width)) else { break };
        let size = if point.value.is_finite() { point.value } else { f32::INFINITY };
        *cell = Some(cell.map_or(size, |it| it.max(size)));
    }
    let end = cells.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let mut held = None;
    let draw = |(at, cell): (usize, Option<f32>)| {
        held = cell.or(held).filter(|_| at < end);
        match held {
            None => EIGHTHS[0],
            Some(f32::INFINITY) => NOT_FINITE,
            Some(value) => EIGHTHS[1 + ((scale.height(value) * 7.99) as usize).min(7)],
        }
    };
    cells.into_iter().enumerate().map(draw).collect()
}
