//! Decides which of the recorded steps count, and which activity each belongs to.
//!
//! A recorder numbers steps as they happen, and can be wrong: a loop that fills a list looks like
//! the run's main loop until a model runs. The probe names each step's activity and takes back its
//! own mistakes. For other sources, and for traces of format 1 as first released, both are worked
//! out here.

use std::mem;

use dltop_trace::{
    ActivityId, Capabilities, CountedSteps, Skipped, StepBegin, StepCause, StepEnd, StepRevision,
    Timestamp,
};

use super::{Context, Event, FinishedStep, Sink, StepSource, UncapturedSteps};
use crate::nesting::Level;

/// Further loops count as the last of these.
const MAX_LOOPS: usize = 256;

#[derive(Default)]
pub(super) struct Steps {
    /// When the step under way began. `None` once earlier ones have joined it.
    start: Option<Timestamp>,
    /// Where the last step came from, and the index after it.
    last: Option<StepSource>,
    next_index: Option<u64>,
    /// The loop of each activity that has been numbered here.
    loops: Vec<Option<Level>>,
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
        self.start = Some(begin.time);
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

        let loops = context.definitions.step_loops(end.stack, end.loop_line);
        let activity = end.activity.unwrap_or_else(|| {
            if self.outdates_the_last(&end, &loops) {
                self.withdraw(context, sink);
            }
            self.number(loops.last().copied())
        });
        let start = self.start.or(end.start).unwrap_or(end.time);
        let wall_ns = end.time.ns_since(end.start.unwrap_or(start));
        let step = FinishedStep {
            index: context.step.take().unwrap_or_default(),
            start,
            end: end.time,
            wall_ns,
            duration_ns: wall_ns.saturating_sub(end.overhead_ns),
            ended_at_stack: end.loop_line.is_none() && end.activity.is_none(),
            source: StepSource {
                activity,
                thread: end.thread.unwrap_or(context.model_thread),
                cause: end.cause,
                stack: end.stack,
                loops,
            },
        };
        sink(Event::StepEnded(&step), context);
        self.next_index = Some(step.index.saturating_add(1));
        self.last = Some(step.source);
    }

    /// Gives up the step under way, if there is one.
    pub fn abandon(&mut self, context: &mut Context, sink: &mut impl Sink) {
        if context.step.take().is_some() {
            sink(Event::StepAbandoned, context);
        }
    }

    pub fn withdraw(&mut self, context: &mut Context, sink: &mut impl Sink) {
        self.last = None;
        self.loops.clear();
        context.step = context.step.and(Some(0));
        sink(Event::StepsWithdrawn, context);
    }

    pub fn revise(&mut self, revision: StepRevision, context: &mut Context, sink: &mut impl Sink) {
        if !revision.joins {
            return self.withdraw(context, sink);
        }
        self.start = None;
        context.step = context.step.and(Some(revision.from));
        sink(Event::StepsJoined(revision.from), context);
    }

    pub fn count(&mut self, counted: &CountedSteps, context: &Context, sink: &mut impl Sink) {
        let &CountedSteps { index, steps, activity, cause, stack, loop_line, time, .. } = counted;
        let loops = context.definitions.step_loops(stack, loop_line);
        let thread = counted.thread.unwrap_or(context.model_thread);
        let source = StepSource { activity, thread, cause, stack, loops };
        let duration_ns = counted.duration_ns.filter(|_| !self.has_paused_peer);
        self.has_paused_peer &= context.step.is_some();
        // A viewer that joins between another's windows has missed nothing of its own.
        if self.has_worked {
            let steps = UncapturedSteps { index: Some(index), steps, duration_ns, time, source };
            sink(Event::StepsCounted(&steps), context);
        }
    }

    pub fn skip(&mut self, skipped: Skipped, context: &Context, sink: &mut impl Sink) {
        let Skipped { steps, duration_ns, time } = skipped;
        if !self.has_worked {
            return;
        }
        sink(Event::Sampled(time), context);
        if mem::take(&mut self.has_paused_peer) || steps == 0 {
            return;
        }
        let source = self.last.clone().unwrap_or_else(|| StepSource {
            activity: self.number(None),
            thread: context.model_thread,
            cause: StepCause::Optimizer,
            stack: None,
            loops: Vec::new(),
        });
        let index = self.next_index;
        self.next_index = index.map(|index| index.saturating_add(steps));
        let steps = UncapturedSteps { index, steps, duration_ns: Some(duration_ns), time, source };
        sink(Event::StepsCounted(&steps), context);
    }

    /// Whether a step shows that those before it only prepared for it, or were parts of it.
    fn outdates_the_last(&self, end: &StepEnd, loops: &[Level]) -> bool {
        let Some(last) = &self.last else { return false };
        let encloses_it = end.loop_line.is_some()
            && !loops.is_empty()
            && loops.len() < last.loops.len()
            && last.loops.starts_with(loops);
        encloses_it || last.cause == StepCause::BareLoop && end.cause != StepCause::BareLoop
    }

    fn number(&mut self, level: Option<Level>) -> ActivityId {
        let known = self.loops.iter().position(|known| *known == level);
        if known.is_none() && self.loops.len() < MAX_LOOPS {
            self.loops.push(level);
        }
        ActivityId(known.unwrap_or(self.loops.len() - 1) as u32)
    }
}
