//! Draws charts. The picture stretches with the window, so its axes are text outside it.

use maud::{Markup, html};

use super::legend;
use super::words::name;

/// The picture's own width and height.
const SIDE: f64 = 1000.0;
/// A curve has a logarithmic scale once its values span this ratio.
const LOGARITHMIC_RATIO: f64 = 1000.0;

pub(super) struct Chart {
    pub title: String,
    /// What stands beside the title.
    pub figure: String,
    /// What the left and right ends of the horizontal axis are.
    pub ends: [String; 2],
    /// Formats a value.
    pub write: fn(f64) -> String,
    /// What else a reader must know of it.
    pub notes: Vec<String>,
}

/// A step's number, and its layers from the bottom, unless it was not measured.
pub(super) type Column<const N: usize> = (u64, Option<[f64; N]>);

impl Chart {
    /// Stacked columns, which are cut off at `top`. Each layer has a colour and a name.
    pub fn columns<const N: usize>(
        self,
        columns: &[Column<N>],
        layers: [(&'static str, &str); N],
        top: f64,
    ) -> Markup {
        // A few steps keep narrow columns with room between them.
        let pitch = SIDE / columns.len() as f64;
        let width = if columns.len() > 100 { pitch } else { (pitch * 0.8).min(SIDE / 12.0) };
        let y = |value: f64| SIDE - SIDE * (value / top.max(1.0)).min(1.0);
        let mut paths = [const { String::new() }; N];
        let mut hints = Vec::new();
        for (at, (step, values)) in columns.iter().enumerate() {
            let Some(values) = values else { continue };
            let (left, mut sum) = (at as f64 * pitch, 0.0);
            for (path, value) in paths.iter_mut().zip(values).filter(|(_, value)| **value > 0.0) {
                let (x, bottom) = (left + (pitch - width) / 2.0, y(sum));
                sum += value;
                *path += &format!("M{x:.2} {bottom:.0}h{width:.2}V{:.0}H{x:.2}z", y(sum));
            }
            hints.push((left, format!("step {step}: {}", (self.write)(sum))));
        }
        let drawn = Vec::from_iter(layers.iter().zip(&paths).filter(|(_, path)| !path.is_empty()));
        let picture = html! {
            @for ((colour, _), path) in &drawn { path class=(colour) d=(path) {} }
            @for (left, hint) in hints {
                rect x=(format!("{left:.2}")) width=(format!("{pitch:.2}")) height=(SIDE) { title { (hint) } }
            }
        };
        // The first layer alone is the whole figure, and has nothing to be told from.
        let has_others = paths[1..].iter().any(|path| !path.is_empty());
        let keys = legend(drawn.iter().filter(|_| has_others).map(|(layer, _)| **layer));
        self.frame([top, top / 2.0, 0.0], &picture, &keys)
    }

    /// A line through points, of which the first has the least `x` and the last the greatest.
    /// A value that is not finite breaks the line, and is marked.
    pub fn curve(mut self, points: &[(f64, f64)], colour: &'static str) -> Markup {
        let finite = || points.iter().map(|point| point.1).filter(|value| value.is_finite());
        let (low, high) = (finite().reduce(f64::min), finite().reduce(f64::max));
        let (low, high) = (low.unwrap_or(f64::NAN), high.unwrap_or(f64::NAN));
        let is_logarithmic = low > 0.0 && high >= low * LOGARITHMIC_RATIO;
        let scaled = |value: f64| if is_logarithmic { value.ln() } else { value };
        let middle = if is_logarithmic { low.sqrt() * high.sqrt() } else { low.midpoint(high) };
        let along = |value: f64, from: f64, to: f64| {
            if to > from { SIDE * (value - from) / (to - from) } else { SIDE / 2.0 }
        };
        let (mut line, mut breaks, mut is_drawing) = (String::new(), String::new(), false);
        for &(x, value) in points {
            let x = along(x, points[0].0, points[points.len() - 1].0);
            let y = SIDE - along(scaled(value), scaled(low), scaled(high));
            match value.is_finite() {
                true if is_drawing => line += &format!("L{x:.1} {y:.0}"),
                // With no length, a lone point is still a dot.
                true => line += &format!("M{x:.1} {y:.0}h0"),
                false => breaks += &format!("M{x:.1} 0V{SIDE}"),
            }
            is_drawing = value.is_finite();
        }
        self.notes.extend(is_logarithmic.then(|| "The scale is logarithmic.".to_owned()));
        let picture = html! { path.line.wasted d=(breaks) {} path.line.(colour) d=(line) {} };
        let keys = legend((!breaks.is_empty()).then_some(("wasted", "not finite")));
        let ticks = if high > low { [high, middle, low] } else { [f64::NAN, low, f64::NAN] };
        self.frame(ticks, &picture, &keys)
    }

    /// `ticks` are the values at the top, in the middle and at the bottom.
    fn frame(&self, ticks: [f64; 3], picture: &Markup, keys: &Markup) -> Markup {
        html! {
            figure.card {
                figcaption { b { (name(&self.title)) } span.dim { (self.figure) } }
                div.chart {
                    div.ticks { @for tick in ticks { span { @if tick.is_finite() { ((self.write)(tick)) } } } }
                    svg viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" role="img"
                        aria-label=(name(&self.title)) { (picture) }
                    div.ends { @for end in &self.ends { span { (end) } } }
                }
                (keys)
                @if !self.notes.is_empty() { p.dim { (self.notes.join(" ")) } }
            }
        }
    }
}
