//! A figure over a whole run, in bounded memory.

use std::collections::VecDeque;

/// The latest points are all kept. Earlier ones are thinned evenly.
const RECENT: usize = 64;
const MAX_EARLIER: usize = 192;

/// A figure at one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// The step.
    pub step: u64,
    /// The figure, which need not be finite.
    pub value: f32,
}

/// A figure over a run.
#[derive(Clone, Debug, Default)]
pub struct Series {
    earlier: Vec<Point>,
    recent: VecDeque<Point>,
    /// How many points have left `recent`, and how often `earlier` has been halved.
    left: u64,
    halvings: u32,
}

impl Series {
    /// Its points, the oldest first.
    pub fn points(&self) -> impl DoubleEndedIterator<Item = Point> + Clone {
        self.earlier.iter().chain(&self.recent).copied()
    }

    /// Its latest value.
    pub fn last(&self) -> Option<f32> {
        self.recent.back().map(|point| point.value)
    }

    /// The steps from this one on have proved to be one.
    pub(super) fn join_from(&mut self, step: u64) {
        if let Some(last) = self.recent.back().copied().filter(|last| last.step > step) {
            self.push(step, last.value);
        }
    }

    /// A step's later figure replaces its earlier one. So it does those of steps that were taken back.
    pub(super) fn push(&mut self, step: u64, value: f32) {
        while self.recent.pop_back_if(|last| last.step >= step).is_some() {}
        if self.recent.is_empty() {
            self.earlier.retain(|point| point.step < step);
        }
        self.recent.push_back(Point { step, value });
        if self.recent.len() <= RECENT {
            return;
        }
        let is_kept = self.left.trailing_zeros() >= self.halvings;
        self.earlier.extend(self.recent.pop_front().filter(|_| is_kept));
        self.left += 1;
        if self.earlier.len() == MAX_EARLIER {
            self.earlier = self.earlier.iter().copied().step_by(2).collect();
            self.halvings += 1;
        }
    }
}

pub(super) fn median(values: impl IntoIterator<Item = f32>) -> Option<f32> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_covers_its_whole_run_and_keeps_its_end() {
        let mut series = Series::default();
        (0..100_000).for_each(|step| series.push(step, step as f32));
        let steps: Vec<_> = series.points().map(|point| point.step).collect();
        assert!(steps.len() <= RECENT + MAX_EARLIER && steps[0] == 0);
        assert!(steps.windows(2).all(|pair| (1..=1024).contains(&(pair[1] - pair[0]))));
        assert!(steps.ends_with(&Vec::from_iter(99_936..100_000)));
    }
}
