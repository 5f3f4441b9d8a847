//! Gives each sample to the step that it fell in.
//!
//! A step's end is often known only some time after it, and a sleeping thread's samples are written
//! late. So each thread's samples and steps wait for each other, and are matched by their times.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use dltop_trace::{ActivityId, Sample, ThreadId, ThreadState, TimeKind, Timestamp};

use super::Account;
use super::tally::{Key, Rows, Tallies};
use crate::Definitions;

/// A thread with more samples waiting than this has the older half of them joined.
const MAX_SAMPLES: usize = 1 << 14;
const MAX_SLOTS: usize = 1 << 12;
const MAX_THREADS: usize = 256;
/// The probe writes every sample within this time.
const LATEST_NS: u64 = 2_000_000_000;

/// Some steps that follow each other on one thread.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub activity: ActivityId,
    pub trains: bool,
    pub is_warm_up: bool,
    /// Whether they are passes of a loop. The time before a request or a test is none of its own.
    pub is_in_a_loop: bool,
    pub index: u64,
    pub steps: u64,
    /// `None` if it was not measured.
    pub start: Option<Timestamp>,
    pub end: Timestamp,
    /// The probe's own time within them.
    pub overhead_ns: u64,
    /// About how much of that went to the ops that made their batches.
    pub input_overhead_ns: u64,
}

#[derive(Clone, Default)]
struct Thread {
    samples: VecDeque<Sample>,
    slots: VecDeque<Slot>,
    sampled_until: Timestamp,
    /// The end of the last step that has had its samples.
    settled_until: Option<Timestamp>,
    /// The end of its latest step of a warm-up.
    warm_until: Timestamp,
    /// All its samples, for as long as it has no steps.
    stepless: Option<Rows>,
}

#[derive(Clone, Default)]
pub(crate) struct Threads {
    /// Those that have run an op.
    by_id: BTreeMap<ThreadId, Thread>,
    /// The samples of the others, and of those that were dropped without a step.
    others: Rows,
}

impl Threads {
    pub fn add_sample(
        &mut self,
        sample: &Sample,
        tallies: &mut Tallies,
        definitions: &Definitions,
    ) {
        let Some(id) = sample.thread else { return self.others.add_sample(sample) };
        let thread = self.thread(id, sample.start, tallies, definitions);
        if let Some(rows) = &mut thread.stepless {
            rows.add_sample(sample);
        }
        if thread.samples.len() == MAX_SAMPLES {
            thread.join_older_samples();
        }
        thread.samples.push_back(*sample);
        thread.sampled_until = sample.end();
        thread.settle(sample.end(), tallies, definitions);
    }

    pub fn add_steps(
        &mut self,
        id: ThreadId,
        slot: Slot,
        tallies: &mut Tallies,
        definitions: &Definitions,
    ) {
        let thread = self.thread(id, slot.end, tallies, definitions);
        thread.stepless = None;
        thread.slots.push_back(slot);
        let is_full = thread.slots.len() > MAX_SLOTS;
        let until = if is_full { thread.slots[0].end } else { thread.sampled_until };
        thread.settle(until, tallies, definitions);
    }

    /// Gives every step the samples that have come, as no more will.
    pub fn settle_all(&mut self, tallies: &mut Tallies, definitions: &Definitions) {
        for thread in self.by_id.values_mut() {
            thread.settle(Timestamp(u64::MAX), tallies, definitions);
        }
    }

    pub fn withdraw_steps(&mut self) {
        self.by_id.values_mut().for_each(|thread| thread.slots.clear());
    }

    /// The work of the threads that have no steps. Their waits for work are left out.
    pub fn beside_steps(&self, definitions: &Definitions) -> Account {
        let mut rows = self.others.clone();
        self.by_id.values().flat_map(|thread| &thread.stepless).for_each(|own| rows.add(own));
        rows.0.retain(|key, _| {
            key.state == ThreadState::Running
                || matches!(key.kind, TimeKind::Input | TimeKind::Checkpoint)
        });
        Account::of_rows(&rows, definitions)
    }

    /// All the time of the thread that spent most in ops, for a process that has no steps.
    pub fn as_one_step(&self, definitions: &Definitions) -> Option<Account> {
        let rows = self.by_id.values().flat_map(|thread| &thread.stepless);
        let busiest = rows.max_by_key(|rows| rows.sum_ns(|key| key.kind == TimeKind::Ops))?;
        Some(Account::of_rows(busiest, definitions))
    }

    /// A server may start a thread for each request, so a new one clears out those that are silent.
    fn thread(
        &mut self,
        id: ThreadId,
        now: Timestamp,
        tallies: &mut Tallies,
        definitions: &Definitions,
    ) -> &mut Thread {
        if !self.by_id.contains_key(&id) {
            let mut surplus = (self.by_id.len() + 1).saturating_sub(MAX_THREADS);
            let is_gone = |_: &ThreadId, thread: &mut Thread| {
                let last = thread.slots.back().map_or(thread.sampled_until, |slot| slot.end);
                let is_surplus = surplus > 0;
                surplus = surplus.saturating_sub(1);
                is_surplus || now.ns_since(last) > LATEST_NS
            };
            for (_, mut gone) in self.by_id.extract_if(.., is_gone) {
                gone.settle(Timestamp(u64::MAX), tallies, definitions);
                gone.stepless.iter().for_each(|rows| self.others.add(rows));
            }
        }
        self.by_id
            .entry(id)
            .or_insert_with(|| Thread { stepless: Some(Rows::default()), ..Thread::default() })
    }
}

impl Thread {
    fn settle(&mut self, until: Timestamp, tallies: &mut Tallies, definitions: &Definitions) {
        while let Some(slot) = self.slots.pop_front_if(|slot| slot.end <= until) {
            let previous = self.settled_until.replace(slot.end).filter(|_| slot.is_in_a_loop);
            let Some(start) = slot.start.or(previous) else { continue };
            let mut before = self.take(start);
            // With no frame of the program's, the thread was idle, as a notebook's is between cells.
            before.retain(|it| previous.is_some() && definitions.own_location(it.stack).is_some());
            let mut within = self.take(slot.end);
            // A sample must not stand for the warm-up, whose time is in no account.
            for sample in
                before.iter_mut().chain(&mut within).take_while(|it| it.start < self.warm_until)
            {
                let duration_ns = sample.end().ns_since(self.warm_until);
                (sample.start, sample.duration_ns) =
                    (sample.end().min(self.warm_until), duration_ns);
            }
            if slot.is_warm_up {
                self.warm_until = slot.end;
            }
            tallies.add(&slot, slot.end.ns_since(start), &before, &within);
        }
    }

    /// Removes the samples that were taken by a time. A wait is known to have lasted, so it is cut there.
    fn take(&mut self, until: Timestamp) -> Vec<Sample> {
        let mut taken = Vec::from_iter(std::iter::from_fn(|| {
            self.samples.pop_front_if(|it| it.end() <= until)
        }));
        if let Some(next) = self.samples.front_mut()
            && next.start < until
            && matches!(next.state, ThreadState::Sleeping | ThreadState::Blocked)
        {
            let duration_ns = until.ns_since(next.start);
            taken.push(Sample { duration_ns, ..*next });
            (next.start, next.duration_ns) = (until, next.duration_ns - duration_ns);
        }
        taken
    }

    /// Equal samples become one, and the longest of those are laid end to end in the same time.
    fn join_older_samples(&mut self) {
        let mut older: Vec<_> = self.samples.drain(..MAX_SAMPLES / 2).collect();
        let mut start = older[0].start;
        older.sort_by_key(|sample| Key::of(sample).order());
        older.dedup_by(|next, kept| {
            let is_equal = Key::of(next) == Key::of(kept);
            kept.duration_ns =
                kept.duration_ns.saturating_add(if is_equal { next.duration_ns } else { 0 });
            is_equal
        });
        older.sort_by_key(|sample| !sample.duration_ns);
        older.truncate(MAX_SAMPLES / 4);
        for sample in &mut older {
            sample.start = start;
            start = sample.end();
        }
        self.samples = older.into_iter().chain(mem::take(&mut self.samples)).collect();
    }
}
