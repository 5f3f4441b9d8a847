//! Follows one stream's events, and says where its steps lie among the stored records.

use std::mem;
use std::ops::Range;

use dltop_analysis::resolve::{Context, Event};
use dltop_trace::Timestamp;

use super::{Position, StoredInterval};

/// An interval with more ops than this goes on in another.
const MAX_OPS: u64 = 1 << 18;

pub(super) enum IndexChange {
    /// Adds an interval, or replaces the last one if that has its number.
    Put(StoredInterval),
    /// The intervals with these numbers prove to be in this step, or in none.
    Relabel(Range<usize>, Option<u64>),
    /// The record before this position withdrew the earlier steps.
    Withdrawal(Position),
}

pub(super) struct StreamCursor {
    /// The interval under way. It is in the index once it has an op.
    open: StoredInterval,
    first_op_start: Timestamp,
    /// The number of the first interval of the step under way. A long step has several.
    step_start: usize,
    /// No interval with a lower number is in a step.
    steps_start: usize,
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
                if self.open.ops == 0 {
                    self.first_op_start = op.start;
                    self.open.first_op = op.id;
                }
                self.open.ops += 1;
                self.open.duration_ns =
                    op.start.ns_since(self.first_op_start).saturating_add(op.duration_ns);
                if self.open.ops == MAX_OPS {
                    self.close(here, true, context);
                }
            }
            Event::StepBegan(_) | Event::StepEnded(_) => {
                self.close(here, true, context);
                self.step_start = self.open.number;
            }
            Event::StepAbandoned => {
                self.relabel_step(None);
                self.close(here, true, context);
                self.step_start = self.open.number;
            }
            Event::StepsWithdrawn => {
                self.relabel(self.steps_start..self.step_start, None);
                self.steps_start = self.step_start;
                self.changes.push(IndexChange::Withdrawal(here));
                self.relabel_step(context.step);
            }
            Event::Gap => self.close(here, false, context),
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

    fn relabel_step(&mut self, step: Option<u64>) {
        self.relabel(self.step_start..self.open.number, step);
        self.open.step = step;
    }

    fn relabel(&mut self, numbers: Range<usize>, step: Option<u64>) {
        if !numbers.is_empty() {
            self.changes.push(IndexChange::Relabel(numbers, step));
        }
    }

    /// Ends the interval under way. If it has no op, the next one starts where it did.
    fn close(&mut self, at: Position, adjoins: bool, context: &Context) {
        let has_ops = self.open.ops > 0;
        if has_ops {
            self.changes.push(IndexChange::Put(StoredInterval { is_closed: true, ..self.open }));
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
        self.open.step = context.step;
    }
}
