//! Follows one stream's events, and says where its steps lie among the stored records.

use std::mem;
use std::ops::Range;

use dltop_analysis::resolve::{Context, Event, MAX_DOUBTS, ResolvedOp};
use dltop_trace::{ActivityId, Timestamp};

use super::{Position, StoredInterval};

/// An interval with more ops than this goes on in another.
const MAX_OPS: u64 = 1 << 18;

pub(super) enum IndexChange {
    /// Adds an interval, in place of those from its number on.
    Put(StoredInterval),
    /// The intervals with these numbers prove to be in this step, or in none. The step's activity is
    /// known once it has ended.
    Relabel(Range<usize>, Option<u64>, Option<ActivityId>),
    /// The record before this position withdrew the earlier steps.
    Withdrawal(Position),
}

/// Where a step began that later ones may yet be joined with.
struct Doubt {
    from: u64,
    /// Its first interval, with the ops of all since, and when the first of those started.
    joined: StoredInterval,
    first_op_start: Timestamp,
    step_start: usize,
    /// Whether one interval can hold all that has come since.
    is_whole: bool,
}

pub(super) struct StreamCursor {
    /// The interval under way. It is in the index once it has an op.
    open: StoredInterval,
    first_op_start: Timestamp,
    /// The number of the first interval of the step under way. A long step has several.
    step_start: usize,
    /// No interval with a lower number is in a step.
    steps_start: usize,
    doubts: Vec<Doubt>,
    changes: Vec<IndexChange>,
    has_ended: bool,
}

impl StreamCursor {
    pub fn new(start: Position) -> Self {
        Self {
            open: StoredInterval { start, ..StoredInterval::default() },
            first_op_start: Timestamp::default(),
            step_start: 0,
            steps_start: 0,
            doubts: Vec::new(),
            changes: Vec::new(),
            has_ended: false,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// `here` lies just past the record that caused the event.
    #[inline]
    pub fn follow(&mut self, event: &Event, context: &Context, here: Position) {
        match event {
            Event::Op(op) => {
                add_op(&mut self.open, &mut self.first_op_start, op);
                for doubt in &mut self.doubts {
                    add_op(&mut doubt.joined, &mut doubt.first_op_start, op);
                }
                if self.open.ops == MAX_OPS {
                    self.close(here, true, context);
                }
            }
            Event::StepBegan(_) => {
                self.close(here, true, context);
                self.step_start = self.open.number;
            }
            Event::StepEnded(step) => {
                let activity = Some(step.source.activity);
                self.relabel(self.step_start..self.open.number, Some(step.index), activity);
                self.open.activity = activity;
                self.close(here, true, context);
                self.step_start = self.open.number;
            }
            Event::StepAbandoned => {
                self.relabel_step(None);
                self.close(here, true, context);
                self.step_start = self.open.number;
            }
            Event::StepsWithdrawn => {
                self.relabel(self.steps_start..self.step_start, None, None);
                self.steps_start = self.step_start;
                self.changes.push(IndexChange::Withdrawal(here));
                self.relabel_step(context.step);
            }
            Event::StepsInDoubt(doubts) => self.doubt(&doubts.from),
            Event::StepsJoined(from) => self.join(*from, context),
            Event::Gap => {
                self.doubts.iter_mut().for_each(|doubt| doubt.is_whole = false);
                self.close(here, false, context);
            }
            Event::Ended(_) => self.has_ended = true,
            _ => {}
        }
    }

    /// What the index must learn since the last call, the interval under way included.
    pub fn take_changes(&mut self) -> Vec<IndexChange> {
        if self.open.ops > 0 {
            self.changes.push(IndexChange::Put(self.open));
        }
        mem::take(&mut self.changes)
    }

    fn doubt(&mut self, indices: &[u64]) {
        self.doubts.retain(|doubt| indices.contains(&doubt.from));
        for &from in indices.iter().take(MAX_DOUBTS) {
            if self.doubts.iter().all(|doubt| doubt.from != from) {
                let Self { open: joined, first_op_start, step_start, .. } = *self;
                self.doubts.push(Doubt {
                    from,
                    joined,
                    first_op_start,
                    step_start,
                    is_whole: true,
                });
            }
        }
    }

    fn join(&mut self, from: u64, context: &Context) {
        if let Some(doubt) = self.doubts.iter().find(|doubt| doubt.from == from) {
            self.step_start = doubt.step_start;
            if doubt.is_whole && doubt.joined.ops < MAX_OPS {
                (self.open, self.first_op_start) = (doubt.joined, doubt.first_op_start);
            }
        }
        self.doubts.retain(|doubt| doubt.from < from);
        self.relabel_step(context.step);
    }

    fn relabel_step(&mut self, step: Option<u64>) {
        self.relabel(self.step_start..self.open.number, step, None);
        self.open.step = step;
    }

    fn relabel(&mut self, numbers: Range<usize>, step: Option<u64>, activity: Option<ActivityId>) {
        if !numbers.is_empty() {
            self.changes.push(IndexChange::Relabel(numbers, step, activity));
        }
    }

    /// Ends the interval under way. If it has no op, the next one starts where it did.
    fn close(&mut self, at: Position, adjoins: bool, context: &Context) {
        let has_ops = self.open.ops > 0;
        if has_ops {
            let closed = StoredInterval { is_closed: true, end: at, ..self.open };
            self.changes.push(IndexChange::Put(closed));
        }
        if has_ops || !adjoins {
            let number = self.open.number + usize::from(has_ops);
            let live_bytes = context.live_bytes;
            self.open = StoredInterval {
                number,
                start: at,
                adjoins,
                live_bytes,
                ..StoredInterval::default()
            };
        }
        (self.open.step, self.open.activity) = (context.step, None);
    }
}

#[inline]
fn add_op(interval: &mut StoredInterval, first_op_start: &mut Timestamp, op: &ResolvedOp) {
    if interval.ops == 0 {
        *first_op_start = op.start;
        interval.first_op = op.id;
    }
    interval.ops += 1;
    interval.duration_ns = op.start.ns_since(*first_op_start).saturating_add(op.duration_ns);
}
