//! The samples that a model has met, in bounded memory.

use dltop_trace::Sketch;
use foldhash::HashMap;

/// Past this many samples, only those whose hash falls in half the range are kept, and so on.
const MAX_KEPT: usize = 1 << 14;
/// Samples are judged in runs of at least this many kept ones.
const RUN: u64 = 16;

#[derive(Clone, Default)]
pub(super) struct Seen {
    results: HashMap<u64, Sketch>,
    /// One sample in two to the power of this is kept.
    thinning: u32,
    /// The run under way: its kept samples, and those that were known.
    run: (u64, u64),
    /// The share of the last whole run that was known.
    known_share: f64,
    /// These three are estimates over all samples, kept or not.
    pub known: u64,
    /// New samples among known ones, and known ones with another result.
    pub late: u64,
    pub largest_run: u64,
}

impl Seen {
    /// Meets a batch, and returns about what share of it has been met before with the same result.
    pub fn meet(&mut self, batch: impl Iterator<Item = (u64, Sketch)>, tolerance: f32) -> f64 {
        let mut new = Vec::new();
        for (hash, sketch) in batch.filter(|(hash, _)| hash.trailing_zeros() >= self.thinning) {
            self.run.0 += 1;
            match self.results.get(&hash) {
                Some(old) if (old.projection - sketch.projection).abs() <= tolerance * old.norm => {
                    self.run.1 += 1;
                }
                Some(_) => self.late += 1 << self.thinning,
                None => new.push((hash, sketch)),
            }
        }
        let (met, known) = self.run;
        // While every sample is kept, each batch's own share is exact.
        let share = if met > 0 { known as f64 / met as f64 } else { self.known_share };
        if met >= RUN {
            self.run = (0, 0);
            self.known_share = share;
            self.largest_run = self.largest_run.max(met << self.thinning);
            // Fewer than that are a data set's own duplicates.
            if known * 4 >= met {
                self.known += known << self.thinning;
                self.late += (met - known) << self.thinning;
            }
        }
        self.results.extend(new);
        while self.results.len() > MAX_KEPT && self.thinning < u64::BITS / 2 {
            self.thinning += 1;
            let all = std::mem::take(&mut self.results).into_iter();
            self.results = all.filter(|(hash, _)| hash.trailing_zeros() >= self.thinning).collect();
        }
        share
    }

    /// About how many different samples it has met.
    pub fn distinct(&self) -> u64 {
        (self.results.len() as u64) << self.thinning
    }

    /// Whether samples came round again, and new ones then stopped coming. Under augmentation with few
    /// variants, such as a flip, new ones go on for several epochs. The first batch is never hashed, and
    /// a loader may drop the last.
    pub fn has_cycled(&self) -> bool {
        let allowed = self.distinct() / 50 + 2 * self.largest_run;
        self.known >= (2 * self.largest_run).max(RUN) && self.late <= allowed.min(self.known / 3)
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use foldhash::quality::FixedState;

    use super::*;

    /// `variant` gives each sample's form in each epoch.
    fn after(epochs: u64, samples: u64, variant: impl Fn(u64) -> u64) -> Seen {
        let hash = |of: (u64, u64)| FixedState::default().hash_one(of);
        let mut seen = Seen::default();
        for epoch in 0..epochs {
            let mut order: Vec<_> = (0..samples).collect();
            order.sort_by_key(|&sample| hash((sample, epoch + 1000)));
            for batch in order.chunks(32).skip(usize::from(epoch == 0)) {
                let form = |&sample: &u64| hash((sample, variant(hash((epoch, !sample)))));
                seen.meet(batch.iter().map(|it| (form(it), Sketch::default())), 0.0);
            }
        }
        seen
    }

    #[test]
    fn fixed_samples_cycle_and_augmented_ones_do_not() {
        for samples in [256, 5_000, 200_000] {
            let fixed = after(2, samples, |_| 0);
            assert!(fixed.has_cycled() && fixed.results.len() <= MAX_KEPT, "{samples}");
            assert!(fixed.distinct().abs_diff(samples) <= samples / 20, "{}", fixed.distinct());
            assert!(!after(1, samples, |_| 0).has_cycled());
            for epochs in [2, 3, 12] {
                assert!(!after(epochs, samples, |draw| draw % 2).has_cycled(), "flips, {samples}");
                assert!(!after(epochs, samples, |draw| draw).has_cycled(), "noise, {samples}");
            }
        }
    }
}
