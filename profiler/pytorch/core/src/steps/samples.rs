//! Counts, between windows, the steps that no call of a module and no backward pass marks.
//!
//! Of their ops the probe sees only one in [`ONE_OP_IN`]. A long loop's iterator says how many passes
//! lie between two such ops. Otherwise their number is estimated from the number of ops or of calls.

use std::mem;

use dltop_trace::{ActivityId, ThreadId};

use super::activity::Role;
use super::evidence::{Evidence, Observation};
use super::ledger::Finished;
use super::scope::{self, Running, Scope};
use super::{Finder, Steps};
use crate::event::Event;
use crate::path::{CallPath, Progress, user_levels};
use crate::sampling::ONE_OP_IN;
use crate::stack::FrameFlags;

/// An iterator misses the passes after a loop's last sample, so it must see this many each time.
const MIN_SAMPLES_PER_ENTRY: u64 = 32;

/// A pass that only an iterator shows is seen this late at most, or an eighth of the shortest step.
const MAX_READING_INTERVAL_NS: u64 = 1_000_000;

const ESTIMATED: &str = "Only ops show where the steps of some loop begin, so those between sampled \
                         windows are estimated from the amount of work.";

impl Steps {
    /// Between windows, how long a thread's calls can do without a reading of its loops' iterators,
    /// which takes several system calls for each loop.
    pub fn reading_interval_ns(&self, thread: ThreadId) -> u64 {
        let Some(walk) = self.walk(self.tasks.alias(thread)) else { return 0 };
        let activity =
            walk.pass.and_then(|pass| pass.activity).map(|id| &self.shared.activities[id]);
        match activity.filter(|_| !walk.has_false_jumps) {
            Some(it) if !it.is_marked() || !walk.doubts.is_empty() && !it.trains => 0,
            Some(it) if it.needs_iterator => MAX_READING_INTERVAL_NS.min(it.shortest_ns / 8),
            Some(_) => u64::MAX,
            None => 0,
        }
    }

    /// Whether a sampled op tells anything that no call or range will. Only its frames are needed.
    pub fn wants_sample(&self, path: &CallPath) -> bool {
        let hidden =
            FrameFlags::CALLING_A_MODULE | FrameFlags::FETCHING | FrameFlags::STARTING_BACKWARD;
        if !self.shared.is_enabled || path.flags().intersects(hidden) {
            return false;
        }
        let handler = path.handler().map(|depth| scope::handler(path.nodes[depth]));
        let mut wanted = self.walk(path.thread).is_some_and(|walk| walk.pass.is_some());
        let mut is_new = false;
        for scope in handler.into_iter().chain(user_levels(&path.nodes, 0).map(Scope::Loop)) {
            match self.shared.activities.roles.get(&scope) {
                Some(&Role::Steps(id)) => wanted = !self.shared.activities[id].is_marked(),
                Some(_) => {}
                None => is_new = self.shared.named.is_none() && self.test.is_none(),
            }
        }
        wanted || is_new
    }
}

impl Finder<'_> {
    /// [`Finder::follow`] for a sampled op.
    pub(super) fn follow_sample(&mut self, scopes: &[Running], path: &CallPath) -> bool {
        if let Some(at) = self.counted_by_iterator() {
            // The iterator cannot be read just now, and the next sample will count these passes.
            if scopes.get(at).is_some_and(|it| it.progress == Progress::InHeader) {
                return false;
            }
            self.note(Evidence::PRESUMED);
        }
        let has_begun = self.follow(scopes, path, Observation::Sample);
        if self.counted_by_iterator().is_some() {
            self.note(Evidence::PRESUMED);
        } else if let Some(id) = self.estimated_activity()
            && !self.shared.activities[id].hides_its_passes
        {
            let activity = &self.shared.activities[id];
            self.estimate(id, activity.steps_with(ONE_OP_IN.into(), activity.captured_ops));
        }
        has_begun
    }

    /// The entry that has gone round between windows, given that the one at `at` seems to have. A
    /// loop that yields after each pass only seems to, as nothing is seen of the loop that draws on it.
    /// So does a loop over layers whose iterator cannot be read, when its first call comes again.
    pub(super) fn entry_that_repeats(&self, at: usize) -> usize {
        let is_a_request = |at: &usize| {
            matches!(
                (self.walk.entries[*at].scope(), self.role(*at)),
                (Scope::Handler(..), Role::Steps(_))
            )
        };
        let step_loop = self.step_loop_around(at + 1).map(|(at, _)| at);
        let outermost = step_loop.or_else(|| (0..at).rfind(is_a_request)).unwrap_or(at);
        let repeats = |at: &usize| {
            let scope = self.walk.entries[*at].scope();
            self.role(*at) != Role::Part || self.shared.activities.repeating.contains(&scope)
        };
        (outermost..=at).rfind(repeats).unwrap_or(at)
    }

    /// Notes a call that is seen between windows too, once the thread has been followed to it.
    pub(super) fn note_call(&mut self, observation: Observation<'_>) {
        let Some(pass) = &mut self.walk.pass else { return };
        let inner = self.walk.entries.get(pass.entry + 1).map(|entry| entry.running);
        let before = mem::replace(&mut self.walk.loop_of_last_call, inner.map(|it| it.scope));
        let (Observation::ModuleCall { .. }, Some(id)) = (observation, pass.activity) else {
            return;
        };
        pass.calls += 1;
        let is_first = pass.calls == 1 && pass.period == self.shared.period;
        let inner = inner.filter(|it| self.shared.activities.repeating.contains(&it.scope));
        let activity = &mut self.shared.activities[id];
        if is_first && self.shared.is_capturing {
            let own = self.walk.entries[pass.entry].running;
            let is_unread = |running: Running| !matches!(running.progress, Progress::At(_));
            let is_amid_calls = inner.is_some_and(|inner| Some(inner.scope) == before)
                && activity.scope == own.scope
                && !pass.evidence.contains(Evidence::FETCHES);
            activity.needs_iterator |= is_amid_calls;
            activity.hides_its_passes |= is_amid_calls
                && !activity.differentiates()
                && is_unread(own)
                && inner.is_some_and(is_unread);
        } else if activity.hides_its_passes && !self.shared.is_capturing {
            let steps = activity.steps_with(1, activity.captured_calls);
            self.estimate(id, steps);
        }
    }

    /// The activity of the open pass, if an estimate stands for that pass.
    pub(super) fn estimated_activity(&self) -> Option<ActivityId> {
        let id =
            self.unmarked_activity().filter(|&id| self.shared.activities[id].captured_ops > 0)?;
        (!self.shared.captures(&self.walk.pass?) && self.counted_by_iterator().is_none())
            .then_some(id)
    }

    fn unmarked_activity(&self) -> Option<ActivityId> {
        self.walk.pass?.activity.filter(|&id| !self.shared.activities[id].is_marked())
    }

    /// The entry of the open pass, if its iterator counts the steps.
    fn counted_by_iterator(&self) -> Option<usize> {
        let (activity, at) =
            (&self.shared.activities[self.unmarked_activity()?], self.walk.pass?.entry);
        let min_steps = activity
            .steps_with(MIN_SAMPLES_PER_ENTRY * u64::from(ONE_OP_IN), activity.captured_ops);
        let is_long =
            activity.entries == 1 || activity.steps as f64 >= min_steps * activity.entries as f64;
        (is_long && matches!(self.walk.entries[at].running.progress, Progress::At(_))).then_some(at)
    }

    /// Counts the whole steps that an estimate has come to, with so many more.
    fn estimate(&mut self, id: ActivityId, more: f64) {
        let activity = &mut self.shared.activities[id];
        if activity.is_bare() && self.shared.has_model {
            return;
        }
        let steps = (activity.estimate + more).round().max(0.0) as u64;
        activity.estimate += more - steps as f64;
        activity.steps += steps;
        if steps > 0 {
            let ledger = &mut self.shared.ledger;
            ledger.count(self.walk.thread, &Finished::untimed(id, activity, steps, self.time));
            ledger.events.push(Event::BlindSpot(ESTIMATED.into()));
        }
    }
}
