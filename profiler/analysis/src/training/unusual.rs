//! Which layers stand out from the others, and from their own beginnings.

use std::collections::BTreeMap;
use std::fmt;

use super::series::median;
use super::{Layer, Metric, Parameter, Training};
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
    /// Its parameters have an optimiser or gradients, but not both.
    Untrained,
    /// Nearly all its results have become zero.
    Dead,
    /// A figure has grown by this factor, and far more than in its model's median layer.
    Drift(Metric, f32),
    /// Its updates are this many times those of its model's median layer.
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
        let root = |layer| self.outwards(Some(layer)).last();
        let mut models: BTreeMap<_, Vec<&Layer>> = BTreeMap::new();
        for (position, layer) in self.layers.iter().enumerate().filter(|it| it.1.is_end) {
            models.entry(root(position)).or_default().push(layer);
        }
        let usual: BTreeMap<_, _> =
            models.into_iter().map(|(root, ends)| (root, Usual::of(&ends, step))).collect();
        let judge = |(position, layer): (usize, &std::sync::Arc<Layer>)| {
            let (mut found, usual) = (Vec::new(), &usual[&root(position)]);
            let mut note = |oddity, score| found.push(Unusual { oddity, score });
            // Any weight is many times zero, where an adapter of LoRA begins.
            let initial =
                self.parameters_in(position).map(|it| it.initial.is_some_and(|it| it.rms == 0.0));
            let began_at_zero = initial.reduce(|a, b| a && b).unwrap_or(false);
            for (metric, usual) in SCALED.into_iter().zip(usual.growth) {
                if let Some(growth) = layer.growth(metric, step).filter(|_| !began_at_zero) {
                    // A steady layer among drifting ones has not drifted.
                    let [own, beyond] = [growth, growth / usual].map(|it| it.log(NOTABLE));
                    let score = if own * beyond > 0.0 { own.abs().min(beyond.abs()) } else { 0.0 };
                    note(Oddity::Drift(metric, growth), score);
                }
            }
            if let Some((own, usual)) = layer.pace(step).zip(usual.pace) {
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
            // A teacher under `no_grad` has neither an optimiser nor gradients.
            let is_half_trained = |it: &Parameter| it.optimizer.is_some() != (it.with_gradient > 0);
            if own.peek().is_some()
                && layer.op.is_some()
                && own.all(|it| is_half_trained(it) && it.changed_in.is_none())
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

/// The medians over a model's layers.
struct Usual {
    growth: [f32; SCALED.len()],
    pace: Option<f32>,
}

impl Usual {
    fn of(layers: &[&Layer], step: u64) -> Self {
        let growth = |metric| median(layers.iter().filter_map(|it| it.growth(metric, step)));
        Self {
            growth: SCALED.map(|it| growth(it).filter(|_| layers.len() > 2).unwrap_or(1.0)),
            pace: median(layers.iter().filter_map(|it| it.pace(step))),
        }
    }
}

impl Layer {
    fn pace(&self, step: u64) -> Option<f32> {
        self.present(Metric::Update, step).filter(|it| *it > 0.0)
    }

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
