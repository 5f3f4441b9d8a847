//! Gives a backward op the module of its forward op.

use std::collections::VecDeque;

use dltop_trace::{NameId, Op, OpId, Phase, ThreadId};

/// A forward op that is more changes of module back than this has no known module.
const MAX_RUNS: usize = 1 << 18;

#[derive(Default)]
pub(super) struct Scopes {
    /// The first op of each run of ops in one module, in the order of their ids.
    runs: VecDeque<(OpId, Option<NameId>)>,
    /// The position of the run that was looked up last.
    last_found: usize,
    /// The thread and the module of the last op, if that was a backward op.
    last_backward: Option<(ThreadId, Option<NameId>)>,
}

impl Scopes {
    #[inline]
    pub fn of(&mut self, op: &Op) -> Option<NameId> {
        let is_backward = op.phase == Phase::Backward;
        let scope = op.scope.or_else(|| match (op.forward, self.last_backward) {
            (Some(forward), _) => self.scope_of(forward),
            // Accumulating a gradient has no forward op. It serves the backward op before it.
            (None, Some((thread, scope))) if is_backward && thread == op.thread => scope,
            (None, _) => None,
        });
        self.last_backward = is_backward.then_some((op.thread, scope));
        if self.runs.back().is_none_or(|&(first, last)| last != scope && first < op.id) {
            if self.runs.len() == MAX_RUNS {
                self.runs.pop_front();
            }
            self.runs.push_back((op.id, scope));
        }
        scope
    }

    fn scope_of(&mut self, op: OpId) -> Option<NameId> {
        let holds_it = |&at: &usize| {
            self.runs.get(at).is_some_and(|&(first, _)| first <= op)
                && self.runs.get(at + 1).is_none_or(|&(next, _)| op < next)
        };
        // A backward pass goes through the runs in reverse, so the search is seldom needed.
        let near = (self.last_found.saturating_sub(2)..=self.last_found).rfind(holds_it);
        let search = || self.runs.partition_point(|&(first, _)| first <= op).checked_sub(1);
        self.last_found = near.or_else(search)?;
        self.runs[self.last_found].1
    }
}
