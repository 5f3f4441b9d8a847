//! Charts of a figure over a run, the latest on the right.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::{Axis, Chart, Dataset, GraphType, Widget};

pub(super) const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

/// Tops a column that is taller than the chart.
const CLIPPED: &str = "▲";

const AXIS_WIDTH: u16 = 9;
/// In a full chart, a gap takes this many columns at most, so that it pushes out little.
const MAX_GAP: usize = 3;

/// Stacked columns.
pub struct Columns<const N: usize> {
    /// The layers of each column, from the bottom. `None` was not measured, and leaves a gap.
    pub columns: Vec<Option<[f64; N]>>,
    pub colours: [Color; N],
    /// Formats a value for the axis.
    pub write: fn(f64) -> String,
    /// Whether a few tall columns may be cut off, so as not to flatten the rest.
    pub may_clip: bool,
}

impl<const N: usize> Columns<N> {
    /// How many columns fit beside the axis.
    pub fn room(area: Rect) -> usize {
        usize::from(if area.width >= 4 * AXIS_WIDTH { area.width - AXIS_WIDTH } else { area.width })
    }

    /// The height that fills the chart.
    fn top(&self, columns: &[Option<[f64; N]>]) -> f64 {
        let mut heights: Vec<f64> =
            columns.iter().flatten().map(|layers| layers.iter().sum()).collect();
        heights.sort_by(f64::total_cmp);
        let median = heights.get(heights.len().saturating_sub(1) / 2).copied().unwrap_or(0.0);
        let tallest = heights.last().copied().unwrap_or(0.0);
        if median > 0.0 && self.may_clip {
            tallest.min(median * 2.0).max(median * 1.25)
        } else {
            tallest
        }
    }
}

impl<const N: usize> Widget for Columns<N> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let axis = Rect { width: area.width - Self::room(area) as u16, ..area };
        let area = Rect { x: axis.right(), width: area.width - axis.width, ..area };
        let shown = &latest(&self.columns, area.width.into());
        if !shown.is_empty() && shown.iter().all(Option::is_none) {
            return Line::from("Not measured in the latest steps.")
                .render(axis.union(area), buffer);
        }
        let top = self.top(shown).max(1.0);
        let scale = f64::from(area.height) * 8.0 / top;
        let ticks = [(axis.rows().next_back(), 0.0), (axis.rows().next(), top)];
        for (row, height) in ticks {
            let Some(row) = row else { continue };
            let label = format!("{:>8}", (self.write)(height));
            buffer.set_stringn(row.x, row.y, label, row.width.into(), Style::new().dim());
        }
        // A few steps get wide columns with a gap between them.
        let pitch = (usize::from(area.width) / shown.len().max(1)).clamp(1, 10);
        let cells = shown.iter().flat_map(|layers| (0..pitch).map(move |cell| (cell, layers)));
        for (x, (cell, layers)) in (area.left()..area.right()).zip(cells) {
            let Some(layers) = layers.filter(|_| pitch <= 2 || cell < pitch - 1) else { continue };
            let mut sum = 0.0;
            let tops = layers.map(|layer| {
                sum += layer;
                (sum * scale).round() as usize
            });
            for (row, y) in (area.top()..area.bottom()).rev().enumerate() {
                let floor = row * 8;
                let Some(layer) = tops.iter().position(|&top| top > floor) else { break };
                // A cell has two colours: the lowest layer in it, and whatever fills the rest.
                let above = tops.iter().position(|&top| top >= floor + 8);
                let (height, colour, behind) = match above {
                    Some(above) => (tops[layer] - floor, layer, self.colours[above]),
                    None => {
                        let middle = (floor + tops[N - 1]) / 2;
                        let dominant = tops.iter().position(|&top| top > middle).unwrap_or(layer);
                        (tops[N - 1] - floor, dominant, Color::Reset)
                    }
                };
                let cell = buffer[(x, y)].set_symbol(EIGHTHS[height.min(8)]);
                cell.set_fg(self.colours[colour]).set_bg(if height < 8 {
                    behind
                } else {
                    Color::Reset
                });
            }
            if tops[N - 1] > usize::from(area.height) * 8 && area.height > 0 {
                buffer[(x, area.top())].set_symbol(CLIPPED).set_bg(Color::Reset);
            }
        }
    }
}

/// The latest values that fit in `room`.
fn latest<T: Copy>(values: &[Option<T>], room: usize) -> Vec<Option<T>> {
    let max_gap = if values.len() > room { MAX_GAP } else { usize::MAX };
    let runs = values.chunk_by(|a, b| a.is_none() && b.is_none());
    let mut kept: Vec<_> = runs.flat_map(|run| run.iter().take(max_gap)).copied().collect();
    kept.split_off(kept.len().saturating_sub(room))
}

/// A line through the finite values, which fills the area.
pub fn curve(values: &[f64], colour: Color, area: Rect, buffer: &mut Buffer) {
    let points = values.iter().enumerate().filter(|(_, value)| value.is_finite());
    let points: Vec<_> = points.map(|(at, &value)| (at as f64, value)).collect();
    let extreme =
        |pick: fn(f64, f64) -> f64| points.iter().map(|point| point.1).reduce(pick).unwrap_or(0.0);
    let line = Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line).style(colour);
    let (low, high) = (extreme(f64::min), extreme(f64::max));
    let margin = if low == high { 1.0 } else { 0.0 };
    Chart::new(vec![line.data(&points)])
        .x_axis(Axis::default().bounds([0.0, values.len().max(2) as f64 - 1.0]))
        .y_axis(Axis::default().bounds([low - margin, high + margin]))
        .render(area, buffer);
}

/// A chart of one row, which `top` fills.
pub fn sparkline(values: &[Option<u64>], top: f64, width: usize) -> String {
    let height = |value: u64| ((value as f64 / top.max(1.0) * 8.0).ceil() as usize).min(8);
    latest(values, width).into_iter().map(|value| EIGHTHS[value.map_or(0, height)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(values: &[Option<f64>], width: u16) -> String {
        let mut buffer = Buffer::empty(Rect::new(0, 0, width, 1));
        let columns = values.iter().map(|value| value.map(|it| [it])).collect();
        Columns { columns, colours: [Color::Red], write: |_| String::new(), may_clip: true }
            .render(buffer.area, &mut buffer);
        buffer.content.iter().map(|cell| cell.symbol()).collect()
    }

    #[test]
    fn what_was_not_measured_leaves_a_gap_and_has_no_say_in_the_scale() {
        let steps = [Some(40.0), None, None, None, None, None, Some(40.0), Some(80.0)];
        assert_eq!(drawn(&steps, 8), "▄     ▄█");
        assert_eq!(drawn(&[Some(40.0), Some(40.0), Some(90.0)], 3), "▄▄▲");
        assert_eq!(drawn(&steps, 7), "▄   ▄█ ");
        assert!(drawn(&[None; 9], 20).starts_with("Not measured"));
        assert_eq!(sparkline(&[Some(8), None, Some(4)], 8.0, 5), "█ ▄");
    }
}
