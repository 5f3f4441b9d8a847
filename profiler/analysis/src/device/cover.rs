//! The time that some intervals cover, with overlaps counted once.

use std::collections::VecDeque;

/// Past this many spans the older ones are joined in pairs. Sums stay exact, but a moment inside
/// a joined span is then taken to be as busy as the whole of it.
const MAX_SPANS: usize = 1 << 16;

#[derive(Clone, Copy)]
struct Span {
    start: u64,
    end: u64,
    covered: u64,
}

impl Span {
    fn within(&self, from: u64, to: u64) -> u64 {
        let shared = self.end.min(to).saturating_sub(self.start.max(from));
        match self.end - self.start {
            length if length == self.covered => shared,
            length => (u128::from(self.covered) * u128::from(shared) / u128::from(length)) as u64,
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Cover {
    /// In order, and apart from each other.
    spans: VecDeque<Span>,
    forgotten: u64,
}

impl Cover {
    /// Intervals may come in any order, though time order is fastest.
    pub fn add(&mut self, start: u64, end: u64) {
        if start >= end {
            return;
        }
        let mut new = Span { start, end, covered: end - start };
        if self.spans.back().is_none_or(|last| last.end < start) {
            self.spans.push_back(new);
        } else {
            let first = self.spans.partition_point(|span| span.end < start);
            let past = self.spans.partition_point(|span| span.start <= end);
            for old in self.spans.drain(first..past) {
                let covered = new.covered + old.within(0, start) + old.within(end, u64::MAX);
                new = Span { start: new.start.min(old.start), end: new.end.max(old.end), covered };
            }
            self.spans.insert(first, new);
        }
        if self.spans.len() > MAX_SPANS {
            let older: Vec<_> = self.spans.drain(..MAX_SPANS / 2).collect();
            for [a, b] in older.as_chunks().0.iter().rev() {
                let covered = a.covered + b.covered;
                self.spans.push_front(Span { start: a.start, end: b.end, covered });
            }
        }
    }

    pub fn within(&self, from: u64, to: u64) -> u64 {
        let first = self.spans.partition_point(|span| span.end <= from);
        let spans = self.spans.range(first..).take_while(|span| span.start < to);
        spans.map(|span| span.within(from, to)).sum()
    }

    pub fn total(&self) -> u64 {
        self.forgotten.saturating_add(self.within(0, u64::MAX))
    }

    /// Keeps only the total of the intervals that ended by `time`.
    pub fn forget_until(&mut self, time: u64) {
        while let Some(span) = self.spans.pop_front_if(|span| span.end <= time) {
            self.forgotten = self.forgotten.saturating_add(span.covered);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlaps_count_once_in_any_order() {
        let mut cover = Cover::default();
        for (start, end) in [(50, 60), (0, 10), (5, 20), (30, 40), (18, 32), (7, 8), (70, 70)] {
            cover.add(start, end);
        }
        assert_eq!([cover.total(), cover.within(35, 55), cover.within(40, 50)], [50, 10, 0]);
        cover.forget_until(45);
        assert_eq!([cover.total(), cover.within(45, 100)], [50, 10]);
    }

    #[test]
    fn the_sum_stays_exact_in_bounded_memory() {
        let mut cover = Cover::default();
        (0..200_000).for_each(|index| cover.add(index * 10, index * 10 + 3));
        assert_eq!(cover.total(), 600_000);
        assert!(cover.spans.len() <= MAX_SPANS);
    }
}
