//! Adds up the samples of each activity's steps after its warm-up.

use std::collections::BTreeMap;
use std::mem;

use dltop_trace::{ActivityId, Sample, SampleFlags, StackId, ThreadState, TimeKind, Timestamp};
use foldhash::HashMap;

use super::{Account, Slot, SlowestStep};
use crate::Definitions;

/// Past this many, a new stack counts as none.
const MAX_ROWS: usize = 1 << 14;
/// A longer sample is several that were joined, as those of one wait always are.
/// A compilation counts like a wait, since its end is measured.
const MAX_INTERVAL_NS: u64 = 125_000_000;
const INTERVAL_OF_A_WAIT_NS: u64 = 10_000_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub stack: Option<StackId>,
    pub kind: TimeKind,
    pub state: ThreadState,
    pub flags: SampleFlags,
}

impl Key {
    pub fn of(sample: &Sample) -> Self {
        let &Sample { stack, kind, state, flags, .. } = sample;
        Self { stack, kind, state, flags }
    }

    pub fn order(&self) -> (Option<StackId>, u8, u8, u8) {
        (self.stack, self.kind.into(), self.state.into(), self.flags.bits())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub time_ns: u64,
    pub samples: u64,
    /// The sum of the squares of its samples' weights.
    pub variance: f64,
    /// The first and the last step that it was seen in.
    pub steps: [u64; 2],
}

#[derive(Clone, Default)]
pub(super) struct Rows(pub HashMap<Key, Row>);

impl Rows {
    pub fn add_sample(&mut self, sample: &Sample) {
        self.add_of_step(sample, 0);
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(&key, &row)| self.add_row(key, row));
    }

    pub fn sum_ns(&self, is_wanted: impl Fn(&Key) -> bool) -> u64 {
        let wanted = self.0.iter().filter(|(key, _)| is_wanted(key));
        wanted.fold(0, |sum, (_, row)| sum.saturating_add(row.time_ns))
    }

    fn add_of_step(&mut self, sample: &Sample, step: u64) {
        let is_waiting = matches!(
            sample.state,
            ThreadState::Sleeping | ThreadState::Blocked | ThreadState::WaitingForGpu
        ) || sample.kind == TimeKind::Compile;
        let time_ns = sample.duration_ns;
        let interval_ns =
            time_ns.min(if is_waiting { INTERVAL_OF_A_WAIT_NS } else { MAX_INTERVAL_NS });
        let variance = time_ns as f64 * interval_ns as f64;
        self.add_row(Key::of(sample), Row { time_ns, samples: 1, variance, steps: [step; 2] });
    }

    fn add_row(&mut self, mut key: Key, more: Row) {
        if self.0.len() >= MAX_ROWS && !self.0.contains_key(&key) {
            key.stack = None;
        }
        let row =
            self.0.entry(key).or_insert(Row { time_ns: 0, samples: 0, variance: 0.0, ..more });
        row.time_ns = row.time_ns.saturating_add(more.time_ns);
        row.samples += more.samples;
        row.variance += more.variance;
        row.steps = [row.steps[0].min(more.steps[0]), row.steps[1].max(more.steps[1])];
    }
}

/// Some samples, with the time on the clock that they stand for.
#[derive(Clone, Default)]
pub(super) struct Sum {
    pub rows: Rows,
    /// With the probe's own time.
    pub wall_ns: u64,
    pub overhead_ns: u64,
    pub input_overhead_ns: u64,
    /// The part of that which lay between steps.
    pub between_ns: u64,
    pub steps: u64,
    /// How often saving began.
    pub saves: u64,
}

impl Sum {
    fn add(&mut self, other: &Self) {
        self.rows.add(&other.rows);
        self.wall_ns = self.wall_ns.saturating_add(other.wall_ns);
        self.between_ns = self.between_ns.saturating_add(other.between_ns);
        self.saves += other.saves;
    }

    fn add_samples(&mut self, samples: &[Sample], step: u64) {
        samples.iter().for_each(|sample| self.rows.add_of_step(sample, step));
    }

    /// A wait that was cut at `end` was seen only later, so it proves no save before.
    fn count_saves(&mut self, samples: &[Sample], end: Timestamp, is_saving: &mut bool) {
        let is_cut = |it: &Sample| it.end() == end && it.state != ThreadState::Running;
        for sample in samples.iter().filter(|sample| !is_cut(sample)) {
            let was_saving = mem::replace(is_saving, sample.kind == TimeKind::Checkpoint);
            self.saves += u64::from(*is_saving && !was_saving);
        }
    }

    fn add_steps(&mut self, slot: &Slot, wall_ns: u64, samples: &[Sample]) {
        self.add_samples(samples, slot.index);
        self.wall_ns = self.wall_ns.saturating_add(wall_ns);
        self.overhead_ns = self.overhead_ns.saturating_add(slot.overhead_ns);
        self.input_overhead_ns = self.input_overhead_ns.saturating_add(slot.input_overhead_ns);
        self.steps = self.steps.saturating_add(slot.steps);
    }
}

#[derive(Clone, Default)]
struct Tally {
    all: Sum,
    /// Its slowest step, with that step's index.
    slowest: Option<(u64, Sum)>,
}

/// The activities of a process outside its tests, or those of one test.
#[derive(Clone, Default)]
pub(crate) struct Tallies {
    by_activity: BTreeMap<ActivityId, Tally>,
    /// The time between steps, such as a checkpoint after an epoch. It counts for the training that
    /// goes on after it, or with no training, for whatever does.
    between: Sum,
    has_trained: bool,
    is_saving: bool,
}

impl Tallies {
    /// Counts some steps, given the samples since the last step and those within them.
    pub(super) fn add(&mut self, slot: &Slot, wall_ns: u64, before: &[Sample], within: &[Sample]) {
        self.between.add_samples(before, slot.index);
        let start = Timestamp(slot.end.0.saturating_sub(wall_ns));
        self.between.count_saves(before, start, &mut self.is_saving);
        // No step starts within a save.
        self.is_saving = false;
        let before_ns = before.iter().map(|sample| sample.duration_ns).fold(0, u64::saturating_add);
        self.between.wall_ns = self.between.wall_ns.saturating_add(before_ns);
        self.between.between_ns = self.between.wall_ns;
        self.has_trained |= slot.trains;
        let between = (slot.trains || !self.has_trained).then(|| mem::take(&mut self.between));
        if slot.is_warm_up {
            return;
        }
        let tally = self.by_activity.entry(slot.activity).or_default();
        between.iter().for_each(|between| tally.all.add(between));
        tally.all.add_steps(slot, wall_ns, within);
        tally.all.count_saves(within, slot.end, &mut self.is_saving);

        let slowest_ns =
            tally.slowest.as_ref().map_or(0, |(_, it)| it.wall_ns.saturating_sub(it.overhead_ns));
        if slot.steps == 1
            && slot.start.is_some()
            && wall_ns.saturating_sub(slot.overhead_ns) > slowest_ns
        {
            let mut step = Sum::default();
            step.add_steps(slot, wall_ns, within);
            tally.slowest = Some((slot.index, step));
        }
    }

    /// `None` if no sample has fallen in its steps.
    pub fn account(&self, activity: ActivityId, definitions: &Definitions) -> Option<Account> {
        let Tally { all, slowest } = self.by_activity.get(&activity)?;
        let slowest = slowest.as_ref().and_then(|(index, step)| {
            Some(Box::new(SlowestStep { index: *index, time: Account::of(step, definitions)? }))
        });
        Some(Account { slowest, ..Account::of(all, definitions)? })
    }
}
