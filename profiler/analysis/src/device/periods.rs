//! Periods of time, with overlaps counted once.

/// Each period's start and end, and the time of those before it. They are in order, and apart.
#[derive(Default)]
pub(super) struct Periods(Vec<(u64, u64, u64)>);

impl Periods {
    /// Adds a period that starts no sooner than any so far.
    pub fn push(&mut self, start: u64, end: u64) {
        match self.0.last_mut() {
            _ if start >= end => {}
            Some((_, last_end, _)) if start <= *last_end => *last_end = end.max(*last_end),
            last => {
                let before = last.map_or(0, |&mut (start, end, before)| before + (end - start));
                self.0.push((start, end, before));
            }
        }
    }

    /// How much of the time from `from` to `to` they cover.
    pub fn within(&self, from: u64, to: u64) -> u64 {
        self.until(to).saturating_sub(self.until(from))
    }

    fn until(&self, time: u64) -> u64 {
        let started = &self.0[..self.0.partition_point(|&(start, ..)| start < time)];
        started.last().map_or(0, |&(start, end, before)| before + (end.min(time) - start))
    }
}

impl FromIterator<(u64, u64)> for Periods {
    fn from_iter<T: IntoIterator<Item = (u64, u64)>>(periods: T) -> Self {
        let (mut sorted, mut all) = (Vec::from_iter(periods), Self::default());
        sorted.sort_unstable();
        sorted.into_iter().for_each(|(start, end)| all.push(start, end));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlaps_count_once_in_any_order() {
        let all =
            Periods::from_iter([(50, 60), (0, 10), (5, 20), (30, 40), (18, 32), (7, 8), (70, 70)]);
        let ranges = [(0, 100), (35, 55), (40, 50), (55, 35)];
        assert_eq!(ranges.map(|(from, to)| all.within(from, to)), [50, 10, 0, 0]);
    }
}
