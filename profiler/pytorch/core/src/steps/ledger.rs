//! Writes the passes of all threads as one sequence of steps.
//!
//! A trace has one step open at a time. Where steps overlap, as a server's do, the end of each cuts
//! the trace, so that each gets its share of the ops. Beside training, other steps are only counted.

use dltop_trace::{
    ActivityId, CountedSteps, StepBegin, StepCause, StepDoubts, StepEnd, StepRevision, ThreadId,
    Timestamp,
};

use super::activity::Activity;
use super::scope::Scope;
use super::tasks;
use crate::event::Event;
use crate::stack::Stack;

/// How strong a pass's claim to the trace's open step is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Unknown,
    Bare,
    Model,
    Training,
}

/// Passes that have proved to be steps.
pub(super) struct Finished<'a> {
    pub id: ActivityId,
    pub activity: &'a Activity,
    pub steps: u64,
    pub start: Timestamp,
    pub end: Timestamp,
    pub overhead_ns: u64,
    /// Whether `start` and `end` are where they began and ended.
    pub is_timed: bool,
}

impl<'a> Finished<'a> {
    pub fn untimed(id: ActivityId, activity: &'a Activity, steps: u64, time: Timestamp) -> Self {
        Self { id, activity, steps, start: time, end: time, overhead_ns: 0, is_timed: false }
    }
}

/// What became of a step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Recorded {
    Captured,
    Counted,
    Dropped,
}

pub(super) struct Ledger {
    /// What has been found, and is yet to be written.
    pub events: Vec<Event<'static>>,
    pub finished: u64,
    /// The open passes whose ops are all captured.
    claims: Vec<(ThreadId, Rank)>,
    /// The thread that the trace's open step was begun for, and that step's index.
    owner: Option<(ThreadId, u64)>,
    announced: StepDoubts,
}

impl Default for Ledger {
    fn default() -> Self {
        let announced = StepDoubts { from: Vec::new(), likely: None };
        Self { events: Vec::new(), finished: 0, claims: Vec::new(), owner: None, announced }
    }
}

impl Ledger {
    /// Notes that a thread's captured pass has begun, or has a new rank.
    pub fn claim(&mut self, thread: ThreadId, rank: Rank, time: Timestamp) {
        self.release(thread);
        self.claims.push((thread, rank));
        if self.owner.is_some_and(|(owner, _)| Some(rank) > self.rank(owner)) {
            self.end_as_no_step(time);
        }
        if self.owner.is_none() {
            self.begin(thread, time);
        }
    }

    /// Notes that a thread's pass was no step.
    pub fn abandon(&mut self, thread: ThreadId, time: Timestamp) {
        self.release(thread);
        if self.is_owner(thread) {
            self.end_as_no_step(time);
            self.hand_over(time);
        }
    }

    pub fn finish(&mut self, thread: ThreadId, step: &Finished<'_>, now: Timestamp) -> Recorded {
        let owners_rank = self.owner.and_then(|(owner, _)| self.rank(owner));
        let rank = self.release(thread);
        let shares_the_step = rank >= Some(Rank::Model) && rank >= owners_rank;
        if !(self.is_owner(thread) || shares_the_step && self.owner.is_some()) {
            if step.activity.is_bare() && self.owner.is_some() {
                return Recorded::Dropped;
            }
            self.count(thread, step);
            return Recorded::Counted;
        }
        let end = StepEnd {
            loop_line: loop_line(step.activity),
            overhead_ns: step.overhead_ns,
            activity: Some(step.id),
            start: Some(step.start),
            thread: tasks::real(thread),
            ..StepEnd::new(step.activity.cause(), step.end)
        };
        self.events.push(Event::StepEnd(stack(step.activity), end));
        self.finished += 1;
        self.owner = None;
        self.hand_over(now);
        Recorded::Captured
    }

    /// Writes steps that have no ops in the trace.
    pub fn count(&mut self, thread: ThreadId, step: &Finished<'_>) {
        let duration_ns = step.end.ns_since(step.start).saturating_sub(step.overhead_ns);
        let counted = CountedSteps {
            index: self.finished + u64::from(self.owner.is_some()),
            steps: step.steps,
            duration_ns: step.is_timed.then_some(duration_ns),
            activity: step.id,
            cause: step.activity.cause(),
            stack: None,
            loop_line: loop_line(step.activity),
            time: step.end,
            thread: tasks::real(thread),
        };
        self.events.push(Event::CountedSteps(stack(step.activity), counted));
        self.finished += step.steps;
    }

    /// The lowest index that a step which ends from now on can have.
    pub fn next_index(&self) -> u64 {
        self.owner.map_or(self.finished, |(_, index)| index)
    }

    pub fn has_doubts(&self) -> bool {
        !self.announced.from.is_empty()
    }

    pub fn announce(&mut self, doubts: StepDoubts) {
        if doubts != self.announced {
            self.announced = doubts.clone();
            self.events.push(Event::StepDoubts(doubts));
        }
    }

    pub fn revise(&mut self, revision: StepRevision) {
        self.finished = revision.from;
        if let Some((_, index)) = &mut self.owner {
            *index = revision.from;
        }
        // Readers drop these too.
        self.announced.from.retain(|&from| from < revision.from);
        self.announced.likely.take_if(|from| *from >= revision.from);
        self.events.push(Event::StepRevision(revision));
    }

    /// Ops are no longer captured. The record that says so also ends the open step.
    pub fn end_window(&mut self) {
        self.claims.clear();
        self.owner = None;
    }

    fn is_owner(&self, thread: ThreadId) -> bool {
        self.owner.is_some_and(|(owner, _)| owner == thread)
    }

    fn rank(&self, thread: ThreadId) -> Option<Rank> {
        self.claims.iter().find(|(each, _)| *each == thread).map(|&(_, rank)| rank)
    }

    fn release(&mut self, thread: ThreadId) -> Option<Rank> {
        let at = self.claims.iter().position(|(each, _)| *each == thread)?;
        Some(self.claims.remove(at).1)
    }

    fn hand_over(&mut self, time: Timestamp) {
        if let Some(&(thread, rank)) = self.claims.iter().max_by_key(|(_, rank)| *rank)
            && rank >= Rank::Model
        {
            self.begin(thread, time);
        }
    }

    fn begin(&mut self, thread: ThreadId, time: Timestamp) {
        self.owner = Some((thread, self.finished));
        self.events.push(Event::StepBegin(StepBegin { index: self.finished, time }));
    }

    fn end_as_no_step(&mut self, time: Timestamp) {
        self.owner = None;
        self.events.push(Event::StepEnd(None, StepEnd::new(StepCause::Abandoned, time)));
    }
}

fn loop_line(activity: &Activity) -> Option<u32> {
    match activity.scope {
        Scope::Loop(level) => Some(level.source_loop.line),
        _ => None,
    }
}

fn stack(activity: &Activity) -> Option<&'static Stack> {
    (activity.scope != Scope::Unseen).then_some(activity.stack)
}
