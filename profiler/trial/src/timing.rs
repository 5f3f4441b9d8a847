//! Whether a patch gains more than runs of one program differ by.

use serde::Serialize;

/// How often each form of a program is timed, at the least and at the most.
pub const MIN_ROUNDS: usize = 4;
/// See [`MIN_ROUNDS`].
pub const MAX_ROUNDS: usize = 12;
/// The chance that a patch which changes nothing passes one look at its runs.
const MAX_CHANCE: f64 = 0.015;
/// With a chance above this, more runs are not worth their time.
const HOPELESS: f64 = 0.6;
/// A smaller share is not worth a change to the program.
const MIN_GAIN: f64 = 0.01;

/// One timed run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timed {
    /// The time of each step.
    pub step_ns: Vec<u64>,
    /// The process's peak resident memory, or on a GPU that of its tensors.
    pub peak_bytes: u64,
}

/// What a patch changes in one figure.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Gain {
    /// The least, the median and the greatest of the original's runs.
    pub before: [f64; 3],
    /// The same with the patch.
    pub after: [f64; 3],
    /// How many runs there were of the form that had fewer.
    pub runs: usize,
    /// The chance of an order of the runs at least so much in the patch's favour, if it changed nothing.
    chance: f64,
}

impl Gain {
    /// In the mean time of a step, after the first.
    pub fn in_time(original: &[Timed], patched: &[Timed]) -> Self {
        Self::new(step_times(original), step_times(patched))
    }

    /// In peak memory.
    pub fn in_memory(original: &[Timed], patched: &[Timed]) -> Self {
        let peaks = |runs: &[Timed]| runs.iter().map(|run| run.peak_bytes as f64).collect();
        Self::new(peaks(original), peaks(patched))
    }

    fn new(mut before: Vec<f64>, mut after: Vec<f64>) -> Self {
        let losses = after.iter().map(|new| before.iter().filter(|&old| new >= old).count()).sum();
        let (runs, chance) =
            (before.len().min(after.len()), chance(before.len(), after.len(), losses));
        Self { before: spread(&mut before), after: spread(&mut after), runs, chance }
    }

    /// The share that the patch takes off the median.
    pub fn share(&self) -> f64 {
        1.0 - self.after[1] / self.before[1].max(1.0)
    }

    /// Whether it is a gain, and beyond the noise.
    pub fn is_clear(&self) -> bool {
        self.chance <= MAX_CHANCE && self.share() >= MIN_GAIN
    }

    /// Whether every run with the patch was worse than every run without.
    pub fn is_a_loss(&self) -> bool {
        self.after[0] > self.before[2] && -self.share() >= MIN_GAIN
    }

    /// Whether more runs may yet make it clear.
    pub fn is_open(&self) -> bool {
        !self.is_clear()
            && self.runs < MAX_ROUNDS
            && (self.chance < HOPELESS || self.runs < MIN_ROUNDS + 2)
    }
}

fn spread(figures: &mut [f64]) -> [f64; 3] {
    figures.sort_by(f64::total_cmp);
    let at = |index: usize| figures.get(index).copied().unwrap_or(0.0);
    let last = figures.len().saturating_sub(1);
    [at(0), f64::midpoint(at(last / 2), at(last.div_ceil(2))), at(last)]
}

/// Each run's mean step. Another process can only slow a step, so a run goes by its faster half, each
/// step against its usual time in all the runs. Steps that are always slow so keep their weight.
fn step_times(runs: &[Timed]) -> Vec<f64> {
    let count = runs.iter().map(|run| run.step_ns.len()).min().unwrap_or(0);
    let steps = usize::from(count > 1)..count;
    let usual =
        |step: usize| spread(&mut Vec::from_iter(runs.iter().map(|it| it.step_ns[step] as f64)))[1];
    let usual: Vec<_> = steps.clone().map(usual).collect();
    let mean = |figures: &[f64]| figures.iter().sum::<f64>() / figures.len().max(1) as f64;
    let paces: Vec<_> = (runs.iter())
        .map(|run| {
            let mut ratios: Vec<_> = steps
                .clone()
                .zip(&usual)
                .map(|(at, it)| run.step_ns[at] as f64 / it.max(1.0))
                .collect();
            ratios.sort_by(f64::total_cmp);
            mean(&ratios[..ratios.len().div_ceil(2)])
        })
        .collect();
    paces.iter().map(|pace| pace * mean(&usual)).collect()
}

/// The exact one-sided Mann-Whitney test: of all orders of `m` and `n` runs, the share with at most so
/// many pairs in which the second kind loses.
fn chance(m: usize, n: usize, losses: usize) -> f64 {
    // The coefficients of the Gaussian binomial, built up one factor at a time.
    let mut counts = vec![0.0; m * n + n + m + 1];
    counts[0] = 1.0;
    for i in 1..=m {
        for k in (n + i..counts.len()).rev() {
            counts[k] -= counts[k - n - i];
        }
        for k in i..counts.len() {
            counts[k] += counts[k - i];
        }
    }
    counts[..=losses].iter().sum::<f64>() / counts.iter().sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(paces: &[u64]) -> Vec<Timed> {
        let run = |pace: &u64| Timed {
            step_ns: vec![9000, *pace, *pace, *pace, 3 * pace],
            peak_bytes: 0,
        };
        paces.iter().map(run).collect()
    }

    #[test]
    fn the_test_has_its_textbook_values() {
        for (m, n, losses, orders, all) in [(4, 4, 0, 1, 70), (5, 5, 2, 4, 252), (3, 4, 12, 35, 35)]
        {
            assert!((chance(m, n, losses) - f64::from(orders) / f64::from(all)).abs() < 1e-12);
        }
    }

    #[test]
    fn only_a_gain_beyond_the_spread_is_clear() {
        let original = runs(&[100, 104, 98, 110]);
        let gain = |paces| Gain::in_time(&original, &runs(paces));
        assert!(gain(&[90, 92, 95, 97]).is_clear());
        assert!(gain(&[90, 92, 95, 101]).is_open() && !gain(&[90, 92, 95]).is_clear());
        assert!(gain(&[120, 122, 125, 111]).is_a_loss());
        assert_eq!(gain(&[50, 50, 50, 50]).after, [75.0; 3]);
    }
}
