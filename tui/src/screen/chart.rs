//! A chart of stacked columns, one for each step, the latest on the right.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Color;
use ratatui::widgets::Widget;

const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

pub struct Columns<const N: usize> {
    /// The layers of each column, from the bottom.
    pub columns: Vec<[f64; N]>,
    pub colours: [Color; N],
}

impl<const N: usize> Columns<N> {
    /// The height that fills the chart. One slow step, such as the first, must not flatten the rest.
    fn top(columns: &[[f64; N]]) -> f64 {
        let mut heights: Vec<f64> = columns.iter().map(|layers| layers.iter().sum()).collect();
        heights.sort_by(f64::total_cmp);
        let median = heights.get(heights.len().saturating_sub(1) / 2).copied().unwrap_or(0.0);
        let tallest = heights.last().copied().unwrap_or(0.0);
        if median > 0.0 { tallest.min(median * 2.0).max(median * 1.25) } else { tallest }
    }
}

impl<const N: usize> Widget for Columns<N> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let shown = &self.columns[self.columns.len().saturating_sub(area.width.into())..];
        let scale = f64::from(area.height) * 8.0 / Self::top(shown).max(f64::MIN_POSITIVE);
        // A few steps get wide columns with a gap between them.
        let pitch = (usize::from(area.width) / shown.len().max(1)).clamp(1, 4);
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
                        let most = tops.iter().position(|&top| top > middle).unwrap_or(layer);
                        (tops[N - 1] - floor, most, Color::Reset)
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
