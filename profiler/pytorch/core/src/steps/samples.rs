//! Counts, between windows, the steps that call no module and run no backward pass.
//!
//! Of those the probe sees only one op in [`ONE_OP_IN`]. A long loop's iterator says how many passes
//! lie between two such ops. Otherwise their number is estimated from the number of ops.

use dltop_trace::ActivityId;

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

const ESTIMATED: &str = "A step loop calls no module and has no long count, so its steps between \
                         sampled windows are estimated from the number of ops.";

impl Steps {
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
        for scope in handler.into_iter().chain(user_levels(&path.nodes).map(Scope::Loop)) {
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
        } else if let Some(id) = self.unmarked_activity() {
            self.estimate(id);
        }
        has_begun
    }

    fn unmarked_activity(&self) -> Option<ActivityId> {
        self.walk.pass?.activity.filter(|&id| !self.shared.activities[id].is_marked())
    }

    /// The entry of the open pass, if its iterator counts the steps.
    fn counted_by_iterator(&self) -> Option<usize> {
        let (activity, at) =
            (&self.shared.activities[self.unmarked_activity()?], self.walk.pass?.entry);
        let samples = activity.steps * activity.ops_per_step / u64::from(ONE_OP_IN);
        let is_long = activity.entries == 1 || samples >= MIN_SAMPLES_PER_ENTRY * activity.entries;
        (is_long && matches!(self.walk.entries[at].running.progress, Progress::At(_))).then_some(at)
    }

    fn estimate(&mut self, id: ActivityId) {
        let activity = &mut self.shared.activities[id];
        if activity.captured_steps == 0 || activity.is_bare() && self.shared.has_model {
            return;
        }
        let (ops, per_step) =
            (activity.sampled_ops + u64::from(ONE_OP_IN), activity.ops_per_step.max(1));
        let steps = ops / per_step;
        activity.sampled_ops = ops % per_step;
        activity.steps += steps;
        if steps > 0 {
            let (start, end) = (self.time, self.time);
            let ledger = &mut self.shared.ledger;
            ledger.count(&Finished {
                id,
                activity,
                steps,
                start,
                end,
                overhead_ns: 0,
                is_timed: false,
            });
            ledger.events.push(Event::BlindSpot(ESTIMATED.into()));
        }
    }
}
