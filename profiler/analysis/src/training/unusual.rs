//! Which layers stand out from the others, and from their own beginnings.

use std::fmt;

use super::series::median;
use super::{Layer, Metric, Training};
use crate::text;

/// A figure's beginning and its present are the medians of so many points.
const FIRST_POINTS: usize = 5;
const LAST_POINTS: usize = 3;
/// Layers of healthy runs drift apart by less than this factor.
const NOTABLE: f32 = 10.0;
/// And their updates differ by less than this one.
const NOTABLE_UPDATE: f32 = 300.0;
const DEAD: f32 = 0.99;
const SCALED: [Metric; 4] = [Metric::Update, Metric::Gradient, Metric::Activation, Metric::Weight];

/// What stands out most in a layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Unusual {
    /// What it is.
    pub oddity: Oddity,
    /// How far it stands out. From 1 on it is worth a look.
    pub score: f32,
}

/// See [`Unusual`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Oddity {
    /// The gradients began to explode here.
    Exploded,
    /// A figure ceased to be finite here first.
    NotFinite(Metric),
    /// Its parameters are in no optimiser, or get no gradient.
    Untrained,
    /// Nearly all its results have become zero.
    Dead,
    /// A figure has grown by this factor more than that of the median layer.
    Drift(Metric, f32),
    /// Its updates are this many times those of the median layer.
    Pace(f32),
}

impl Unusual {
    /// Whether it is worth a look.
    pub fn is_notable(&self) -> bool {
        self.score >= 1.0
    }
}

impl Oddity {
    /// The figure that shows it.
    pub fn metric(self) -> Metric {
        match self {
            Self::NotFinite(metric) | Self::Drift(metric, _) => metric,
            Self::Untrained | Self::Pace(_) => Metric::Update,
            Self::Dead => Metric::Zeros,
            Self::Exploded => Metric::Gradient,
        }
    }
}

impl fmt::Display for Oddity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounded = |factor: f32| {
            text::number(format!("{:.1e}", factor.max(factor.recip())).parse().unwrap_or_default())
        };
        match *self {
            Self::NotFinite(_) => out.write_str("not finite first"),
            Self::Exploded => out.write_str("exploded first"),
            Self::Untrained => out.write_str("not trained"),
            Self::Dead => out.write_str("all zeros"),
            Self::Drift(metric, factor) => {
                write!(
                    out,
                    "{} {} {}x",
                    metric.name(),
                    if factor > 1.0 { "up" } else { "down" },
                    rounded(factor)
                )
            }
            Self::Pace(factor) => write!(
                out,
                "{}x {}",
                rounded(factor),
                if factor > 1.0 { "faster" } else { "slower" }
            ),
        }
    }
}

impl Training {
    /// What stands out in each layer that [is an end](Layer::is_end). Once a run has blown up, all
    /// figures are wild, so only the layer in which that began stands out.
    pub fn unusual(&self) -> Vec<Option<Unusual>> {
        let exploded = self.explosion().and_then(|it| Some((it.layer?, Oddity::Exploded)));
        let spoilt = self
            .non_finite
            .as_ref()
            .and_then(|it| Some((it.layer?, Oddity::NotFinite(it.quantity.metric()))));
        let Some((first, oddity)) = exploded.or(spoilt) else { return self.unusual_at(u64::MAX) };
        (0..self.layers.len())
            .map(|at| (at == first).then_some(Unusual { oddity, score: f32::MAX }))
            .collect()
    }

    /// The same by the figures up to a step.
    pub(super) fn unusual_at(&self, step: u64) -> Vec<Option<Unusual>> {
        let ends = || self.layers.iter().filter(|layer| layer.is_end);
        let usual_growth =
            SCALED.map(|metric| median(ends().filter_map(|it| it.growth(metric, step))));
        let usual_pace =
            median(ends().filter_map(|it| it.present(Metric::Update, step)).filter(|it| *it > 0.0));
        let has_peers = ends().nth(2).is_some();
        let judge = |(position, layer): (usize, &std::sync::Arc<Layer>)| {
            let mut found = Vec::new();
            let mut note = |oddity, score| found.push(Unusual { oddity, score });
            for (metric, usual) in SCALED.into_iter().zip(usual_growth) {
                if let Some(growth) = layer.growth(metric, step) {
                    let factor = growth / usual.filter(|_| has_peers).unwrap_or(1.0);
                    note(Oddity::Drift(metric, factor), factor.log(NOTABLE).abs());
                }
            }
            if let Some((own, usual)) =
                layer.present(Metric::Update, step).filter(|it| *it > 0.0).zip(usual_pace)
            {
                note(Oddity::Pace(own / usual), (own / usual).log(NOTABLE_UPDATE).abs());
            }
            let zeros =
                layer.series(Metric::Zeros).points().next().zip(layer.present(Metric::Zeros, step));
            if zeros.is_some_and(|(first, now)| first.value < DEAD && now >= DEAD) {
                note(Oddity::Dead, 2.0);
            }
            let mut own = self
                .parameters_in(position)
                .filter(|it| it.readings > LAST_POINTS as u64)
                .peekable();
            if own.peek().is_some()
                && layer.op.is_some()
                && own.all(|it| !it.is_trained() && it.changed_in.is_none())
            {
                note(Oddity::Untrained, 3.0);
            }
            found
                .into_iter()
                .rev()
                .filter(|it| it.score.is_finite())
                .max_by(|a, b| a.score.total_cmp(&b.score))
        };
        self.layers.iter().enumerate().map(|it| it.1.is_end.then(|| judge(it))?).collect()
    }
}

impl Layer {
    fn values(&self, metric: Metric, step: u64) -> impl DoubleEndedIterator<Item = f32> {
        let points = self.series(metric).points().filter(move |point| point.step <= step);
        points.map(|point| point.value).filter(|value| value.is_finite())
    }

    fn present(&self, metric: Metric, step: u64) -> Option<f32> {
        median(self.values(metric, step).rev().take(LAST_POINTS))
    }

    /// By what factor a figure has grown since its beginning.
    pub(crate) fn growth(&self, metric: Metric, step: u64) -> Option<f32> {
        let count = self.values(metric, step).count();
        let first = median(self.values(metric, step).take(FIRST_POINTS.min(count / 2)))?;
        Some(self.present(metric, step)? / first).filter(|growth| growth.is_normal())
    }
}
