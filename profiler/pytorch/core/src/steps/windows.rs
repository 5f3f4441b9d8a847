//! What the step finder tells the sampler: when a window may end, and when one must begin.

use std::mem;

use dltop_trace::{ActivityId, ThreadId};

use super::activity::Role;
use super::evidence::Observation;
use super::scope::Scope;
use super::{Finder, Shared, Steps, doubts};
use crate::event::Now;

/// Each activity has this many steps captured in a row, if it has as many.
const FIRST_CAPTURED_STEPS: u64 = 10;
/// Only captured requests are timed, and their 99th percentile needs a hundred.
const FIRST_CAPTURED_REQUESTS: u64 = 101;
/// One with fewer captured steps than this gets a window at once, up to so many times.
const MIN_CAPTURED_STEPS: u64 = 2;
const MAX_EXTRA_WINDOWS: u8 = 3;

impl Steps {
    /// A window begins or ends. The passes that are open go on, but are only counted.
    pub(crate) fn set_capturing(&mut self, is_capturing: bool) {
        self.shared.is_capturing = is_capturing;
        self.shared.period += 1;
        self.shared.ledger.end_window();
    }

    /// The window that begins now is for the pass that a thread has just opened.
    pub(crate) fn capture_new_pass(&mut self, now: Now) {
        self.finder(Now { thread: self.tasks.alias(now.thread), ..now }).capture_new_pass();
    }

    pub(crate) fn has_open_pass(&self) -> bool {
        self.walks.iter().any(|walk| walk.pass.is_some())
    }

    /// Whether the latest step of `id` is likely to be joined with others.
    pub(crate) fn is_in_doubt(&self, id: ActivityId) -> bool {
        let mut doubts = self.walks.iter().flat_map(|walk| &walk.doubts);
        !self.shared.activities[id].trains
            && doubts.any(|doubt| doubt.activity.is_none_or(|it| it == id))
    }

    /// Whether a window may end after a step of `id` on `thread`: more such steps are coming, and
    /// enough have been captured.
    pub(crate) fn may_pause(&self, id: ActivityId, thread: ThreadId) -> bool {
        let activity = &self.shared.activities[id];
        let next = self.walk(thread).and_then(|walk| walk.pass?.activity);
        let goes_on =
            next.is_some_and(|it| it == id || self.shared.activities[it].twin == Some(id));
        match activity.scope {
            // Only its ops can show whether a backward pass depends on it.
            _ if self.is_in_doubt(id) && activity.steps <= doubts::MAX_INNER_STEPS => false,
            Scope::Handler(..) => activity.captured_steps >= FIRST_CAPTURED_REQUESTS,
            _ => goes_on && activity.captured_steps >= FIRST_CAPTURED_STEPS,
        }
    }

    /// Whether the steps of `id` can be counted exactly between windows.
    pub(crate) fn is_marked(&self, id: ActivityId) -> bool {
        self.shared.activities[id].is_marked()
    }
}

impl Shared {
    pub(super) fn ask_for_window(&mut self, id: ActivityId) {
        let activity = &mut self.activities[id];
        if !self.is_capturing
            && activity.captured_steps < MIN_CAPTURED_STEPS
            && activity.windows < MAX_EXTRA_WINDOWS
            && !mem::replace(&mut self.news.wants_window, true)
        {
            activity.windows += 1;
        }
    }
}

impl Finder<'_> {
    /// Whether a thread, between windows, does what only its ops can make sense of.
    pub(super) fn is_unfamiliar(&self, observation: Observation<'_>) -> bool {
        let entries = &self.walk.entries;
        match observation {
            Observation::Backward => {
                let activity = self.walk.pass.map(|pass| pass.activity);
                activity.is_some_and(|id| {
                    id.is_none_or(|id| !self.shared.activities[id].differentiates())
                })
            }
            Observation::ModuleCall { .. } => {
                let first = self.walk.pass.map_or(entries.len(), |pass| pass.entry);
                (first..entries.len()).any(|at| {
                    entries[at].running.may_infer
                        && self.role(at) == Role::Undecided
                        && !self.shared.activities.holding_steps.contains(&entries[at].scope())
                })
            }
            _ => false,
        }
    }
}
