//! The intervals that a viewer moves along: all of a stream's, or one activity's.

use dltop_trace::{ActivityId, StreamId};

use super::{StoredInterval, TraceStore};

/// Some intervals of one stream, in order.
#[derive(Clone, Copy)]
pub struct Track<'a> {
    store: &'a TraceStore,
    stream: StreamId,
    activity: Option<ActivityId>,
}

type Intervals<'a> = &'a mut dyn DoubleEndedIterator<Item = &'a StoredInterval>;

impl TraceStore {
    /// The steps of an activity, or with `None` all steps and what lies between them.
    pub fn track(&self, stream: StreamId, activity: Option<ActivityId>) -> Track<'_> {
        Track { store: self, stream, activity }
    }
}

impl Track<'_> {
    /// Whether an interval of its stream is on it.
    pub fn holds(&self, interval: &StoredInterval) -> bool {
        self.activity.is_none() || interval.activity == self.activity
    }

    /// Shows `look` its intervals before the one with this number, and those from there on.
    pub fn split<T>(
        &self,
        number: usize,
        look: impl for<'i> FnOnce(Intervals<'i>, Intervals<'i>) -> T,
    ) -> T {
        self.store.with_intervals(self.stream, |all| {
            let at = all.partition_point(|each| each.number < number);
            let holds = |each: &&StoredInterval| self.holds(each);
            look(&mut all.range(..at).filter(holds), &mut all.range(at..).filter(holds))
        })
    }

    /// The numbers of its first and its last interval.
    pub fn extent(&self) -> Option<(usize, usize)> {
        Some((self.nearest(0)?.number, self.before(usize::MAX)?.number))
    }

    /// The interval with this number, or else the next, or else the last.
    pub fn nearest(&self, number: usize) -> Option<StoredInterval> {
        self.split(number, |earlier, later| later.next().or_else(|| earlier.next_back()).copied())
    }

    /// The last interval with a lower number.
    pub fn before(&self, number: usize) -> Option<StoredInterval> {
        self.split(number, |earlier, _| earlier.next_back().copied())
    }

    /// The first interval with a higher number.
    pub fn after(&self, number: usize) -> Option<StoredInterval> {
        self.split(number.checked_add(1)?, |_, later| later.next().copied())
    }

    /// The last whole step, or failing that, the last interval.
    pub fn latest(&self) -> Option<StoredInterval> {
        let is_whole = |each: &&StoredInterval| each.is_closed && each.step.is_some();
        self.split(0, |_, all| all.rev().find(is_whole).copied())
            .or_else(|| self.before(usize::MAX))
    }

    /// The recorded step nearest to the one with this index.
    pub fn step(&self, step: u64) -> Option<StoredInterval> {
        self.split(0, |_, all| {
            let steps = all.rev().filter_map(|each| Some((each.step?.abs_diff(step), each)));
            steps.min_by_key(|(distance, _)| *distance).map(|(_, each)| *each)
        })
    }

    /// How far along it an interval lies, from 0 to 1.
    pub fn share(&self, number: usize) -> f64 {
        let (earlier, later) =
            self.split(number, |earlier, later| (earlier.count(), later.count()));
        earlier as f64 / ((earlier + later).max(2) - 1) as f64
    }

    /// The interval that lies so far along it.
    pub fn at_share(&self, share: f64) -> Option<StoredInterval> {
        let last = self.split(0, |_, all| all.count()).checked_sub(1)?;
        self.split(0, |_, all| all.nth((last as f64 * share).round() as usize).copied())
    }
}
