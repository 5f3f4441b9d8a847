//! Whether gradients grow without bound, and in which layer that began.

use super::{Metric, Oddity, Point, Series, Training};

const GROWTH: f32 = 1000.0;
const GROWTH_OF_LOSS: f32 = 100.0;
/// The growth counts as having begun at this factor.
const ONSET: f32 = 10.0;
const LAST_READINGS: usize = 3;

pub(crate) struct Explosion {
    /// The positions of the optimiser, and of the layer.
    pub optimizer: usize,
    pub layer: Option<usize>,
    /// What stood out in that layer as it began.
    pub sign: Option<Oddity>,
    pub rise: Rise,
}

impl Training {
    pub(crate) fn explosion(&self) -> Option<Explosion> {
        self.losses.iter().find_map(|loss| Rise::of(&loss.values, GROWTH_OF_LOSS))?;
        let rises = self
            .optimizers
            .iter()
            .enumerate()
            .filter_map(|(at, it)| Some((at, Rise::of(&it.gradient, GROWTH)?)));
        let (optimizer, rise) = rises.min_by_key(|(_, it)| it.onset)?;
        let (layer, sign) = first_layer(self, rise.onset).unzip();
        Some(Explosion { optimizer, layer, sign: sign.flatten(), rise })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Rise {
    pub baseline: f32,
    pub latest: Point,
    /// The step since which it has been far above the baseline, and the readings since.
    pub onset: u64,
    pub readings: u64,
}

impl Rise {
    fn of(series: &Series, growth: f32) -> Option<Self> {
        let lasting = series.points().rev().take_while(|it| !it.value.is_finite()).count();
        let points: Vec<_> = series.points().filter(|it| it.value.is_finite()).collect();
        let latest = *points.last()?;
        let greatest =
            |first| points.iter().take(first).map(|it| it.value.abs()).fold(0.0, f32::max);
        let baseline = greatest(points.len() / 2);
        let last = points.iter().rev().take(if lasting > 0 { 1 } else { LAST_READINGS });
        if baseline == 0.0 || !last.clone().all(|it| it.value >= growth * baseline) {
            return None;
        }
        // Growth from the very first step is in the first half too.
        let usual = greatest(points.len().div_ceil(4));
        let risen = points.iter().rev().take_while(|it| it.value >= ONSET * usual);
        Some(Self {
            baseline: usual,
            latest,
            onset: risen.clone().last()?.step,
            readings: risen.count() as u64,
        })
    }
}

/// The layer that had grown most beside the others by that step, or else whose gradient had grown most.
fn first_layer(training: &Training, step: u64) -> Option<(usize, Option<Oddity>)> {
    let has_grown =
        |oddity| matches!(oddity, Oddity::Drift(_, factor) | Oddity::Pace(factor) if factor > 1.0);
    let unusual =
        training.unusual_at(step).into_iter().enumerate().filter_map(|(at, it)| Some((at, it?)));
    let notable = unusual.filter(|(_, it)| it.is_notable() && has_grown(it.oddity));
    notable
        .max_by(|a, b| a.1.score.total_cmp(&b.1.score))
        .map(|(at, it)| (at, Some(it.oddity)))
        .or_else(|| {
            let ends = training.layers.iter().enumerate().filter(|(_, it)| it.is_end);
            let growths =
                ends.filter_map(|(at, it)| Some((at, it.growth(Metric::Gradient, step)?)));
            growths.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| (at, None))
        })
}
