//! Charts of a figure over a run, the latest on the right.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use ratatui::symbols::Marker;
use ratatui::widgets::{Axis, Chart, Dataset, GraphType, Widget};

const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

const AXIS_WIDTH: u16 = 9;

/// Stacked columns.
pub struct Columns<const N: usize> {
    /// The layers of each column, from the bottom.
    pub columns: Vec<[f64; N]>,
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
    fn top(&self, columns: &[[f64; N]]) -> f64 {
        let mut heights: Vec<f64> = columns.iter().map(|layers| layers.iter().sum()).collect();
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
        let shown = &self.columns[self.columns.len().saturating_sub(area.width.into())..];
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
            if pitch > 2 && cell == pitch - 1 {
                continue;
            }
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
        }
    }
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
pub fn sparkline(values: impl Iterator<Item = u64>, top: f64) -> String {
    values
        .map(|value| EIGHTHS[((value as f64 / top.max(1.0) * 8.0).ceil() as usize).min(8)])
        .collect()
}
