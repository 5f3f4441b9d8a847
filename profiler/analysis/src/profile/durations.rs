//! A histogram of durations that is small enough to keep for every site.

use smallvec::SmallVec;

/// Each power of two has 16 buckets, so a percentile is off by 3% at most.
const PRECISION: u32 = 4;

/// How long some calls took.
#[derive(Clone, Debug, Default)]
pub struct Durations(SmallVec<[(u16, u32); 4]>);

impl Durations {
    /// The time within which `share` of the calls ended: the median for 0.5.
    pub fn percentile(&self, share: f64) -> Option<u64> {
        let (wanted, mut seen) = ((self.calls() as f64 * share).ceil() as u64, 0);
        let reaches = |&&(_, calls): &&(u16, u32)| {
            seen += u64::from(calls);
            seen >= wanted
        };
        self.0.iter().find(reaches).map(|&(bucket, _)| middle(bucket))
    }

    pub(crate) fn calls(&self) -> u64 {
        self.0.iter().map(|&(_, calls)| u64::from(calls)).sum()
    }

    pub(crate) fn count(&mut self, duration_ns: u64) {
        self.raise(bucket(duration_ns), 1);
    }

    /// Takes back a call that was counted.
    pub(super) fn uncount(&mut self, duration_ns: u64) {
        if let Ok(at) = self.0.binary_search_by_key(&bucket(duration_ns), |&(bucket, _)| bucket) {
            self.0[at].1 = self.0[at].1.saturating_sub(1);
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|&(bucket, calls)| self.raise(bucket, calls));
    }

    fn raise(&mut self, bucket: u16, calls: u32) {
        match self.0.binary_search_by_key(&bucket, |&(bucket, _)| bucket) {
            Ok(at) => self.0[at].1 = self.0[at].1.saturating_add(calls),
            Err(at) => self.0.insert(at, (bucket, calls)),
        }
    }
}

fn bucket(duration_ns: u64) -> u16 {
    let shift = duration_ns.max(1).ilog2().saturating_sub(PRECISION);
    ((shift << PRECISION) + (duration_ns >> shift) as u32) as u16
}

fn middle(bucket: u16) -> u64 {
    let shift = (u32::from(bucket) >> PRECISION).saturating_sub(1);
    let lowest = u64::from(u32::from(bucket) - (shift << PRECISION)) << shift;
    lowest + (1 << shift >> 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_near_the_true_one_at_any_scale() {
        for scale in [1, 977, 1 << 40, u64::MAX / 1000] {
            let (mut odd, mut even) = (Durations::default(), Durations::default());
            for call in 1..=1000 {
                if call % 2 == 0 { &mut even } else { &mut odd }.count(call * scale);
            }
            odd.add(&even);
            for rank in [1, 17, 500, 990, 1000] {
                let found = odd.percentile(rank as f64 / 1000.0).unwrap() as f64;
                assert!((found / (rank * scale) as f64 - 1.0).abs() < 0.032, "{scale} {rank}");
            }
        }
        assert_eq!(Durations::default().percentile(0.5), None);
    }
}
