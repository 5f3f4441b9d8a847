//! Decides which of the recorded steps count.
//!
//! A recorder numbers steps as they happen, and can be wrong: a loop that fills a list looks like
//! the run's main loop until a model runs. No record takes such steps back, so that is worked out
//! here.

use std::mem;

use dltop_trace::{Capabilities, Skipped, StepBegin, StepCause, StepEnd, Timestamp};

use super::{Context, Event, FinishedStep, Sink, SkippedSteps};
use crate::nesting::Level;

#[derive(Default)]
pub(super) struct Steps {
    /// When the step under way began.
    start: Timestamp,
    /// The loop of the last step, after those around it.
    last_loops: Vec<Level>,
    last_was_bare: bool,
    /// Whether a debugger has paused another process since the last step ended. This one may have
    /// waited for it, so its time means nothing.
    has_paused_peer: bool,
    has_worked: bool,
}

impl Steps {
    pub fn note_paused_peer(&mut self) {
        self.has_paused_peer = true;
    }

    pub fn note_work(&mut self) {
        self.has_worked = true;
    }

    pub fn begin(&mut self, begin: StepBegin, context: &mut Context, sink: &mut impl Sink) {
        self.abandon(context, sink);
        self.start = begin.time;
        context.step = Some(begin.index);
        sink(Event::StepBegan(begin.time), context);
        if begin.index == 0 && context.process.capabilities.contains(Capabilities::SPANS) {
            self.withdraw(context, sink);
        }
    }

    pub fn end(&mut self, end: StepEnd, context: &mut Context, sink: &mut impl Sink) {
        let had_paused_peer = mem::take(&mut self.has_paused_peer);
        if context.step.is_none() || had_paused_peer || end.cause == StepCause::Abandoned {
            context.step = None;
            return sink(Event::StepAbandoned, context);
        }

        let loops = context.definitions.step_loops(&end);
        let is_bare = end.cause == StepCause::BareLoop;
        let ends_preparation = self.last_was_bare && !is_bare;
        let encloses_the_last = end.loop_line.is_some()
            && !loops.is_empty()
            && loops.len() < self.last_loops.len()
            && self.last_loops.starts_with(&loops);
        if ends_preparation || encloses_the_last {
            self.withdraw(context, sink);
        }
        self.last_was_bare = is_bare;
        self.last_loops.clone_from(&loops);
        let step = FinishedStep {
            index: context.step.take().unwrap_or_default(),
            start: self.start,
            end: end.time,
            duration_ns: end.time.ns_since(self.start).saturating_sub(end.overhead_ns),
            stack: end.stack,
            ended_at_stack: end.loop_line.is_none(),
            loops,
        };
        sink(Event::StepEnded(&step), context);
    }

    /// Gives up the step under way, if there is one.
    pub fn abandon(&mut self, context: &mut Context, sink: &mut impl Sink) {
        if context.step.take().is_some() {
            sink(Event::StepAbandoned, context);
        }
    }

    pub fn withdraw(&mut self, context: &mut Context, sink: &mut impl Sink) {
        self.last_loops.clear();
        context.step = context.step.and(Some(0));
        sink(Event::StepsWithdrawn, context);
    }

    pub fn count_skipped(&mut self, skipped: Skipped) -> SkippedSteps {
        let counted = if !self.has_worked {
            None
        } else if mem::take(&mut self.has_paused_peer) {
            Some(Skipped { steps: 0, duration_ns: 0, ..skipped })
        } else {
            Some(skipped)
        };
        SkippedSteps { counted, time: skipped.time }
    }
}
