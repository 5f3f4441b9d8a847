//! Picks the ops to stop at, among those that a breakpoint matches.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::{Breakpoint, OpFacts};
use crate::OpId;

/// Takes ops in order, and decides where to stop.
///
/// A line, a module or a step matches many ops in a row. Its breakpoint stops at the first of them,
/// and again after execution has left it or a loop has returned to that first op. In the backward
/// pass, a line stops once for each forward op, at the first op that is not a view.
#[derive(Clone, Debug, Default)]
pub struct BreakpointTracker(Vec<(Breakpoint, Option<Entry>)>);

/// The op by which a line, a module or a step was entered.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry {
    step: Option<u64>,
    site_hash: u64,
    forward: Option<OpId>,
}

impl BreakpointTracker {
    /// Starts with these breakpoints.
    pub fn new(breakpoints: &[Breakpoint]) -> Self {
        let mut hits = Self::default();
        hits.replace(breakpoints);
        hits
    }

    /// Replaces the breakpoints. One that is kept remembers that it has been entered.
    pub fn replace(&mut self, breakpoints: &[Breakpoint]) {
        let entry = |new| self.0.iter().find(|(old, _)| old == new).and_then(|(_, entry)| *entry);
        self.0 = breakpoints.iter().map(|new| (new.clone(), entry(new))).collect();
    }

    /// The current breakpoints.
    pub fn breakpoints(&self) -> impl Iterator<Item = &Breakpoint> {
        self.0.iter().map(|(breakpoint, _)| breakpoint)
    }

    /// Takes the next op, and returns the first breakpoint that stops at it.
    pub fn next_op(&mut self, op: &OpFacts<'_>) -> Option<&Breakpoint> {
        let mut hit = None;
        for (breakpoint, entered) in &mut self.0 {
            if !breakpoint.matches(op) {
                entered.take_if(|entry| entry.forward.is_none());
                continue;
            }
            let site_hash = FixedState::default().hash_one((op.name, op.frames, op.module));
            let is_backward = op.forward.is_some() && matches!(breakpoint, Breakpoint::Line { .. });
            let is_still_inside = is_backward && op.is_view
                || entered.is_some_and(|entry| match breakpoint {
                    Breakpoint::Step(_) => true,
                    _ if is_backward || entry.forward.is_some() => entry.forward == op.forward,
                    Breakpoint::Line { .. } | Breakpoint::Module(_) => {
                        entry.step == op.step && entry.site_hash != site_hash
                    }
                    _ => false,
                });
            if !is_still_inside {
                *entered = Some(Entry {
                    step: op.step,
                    site_hash,
                    forward: if is_backward { op.forward } else { None },
                });
                hit = hit.or(Some(&*breakpoint));
            }
        }
        hit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_stops_once_a_pass_and_a_step_once() {
        let ops = [("mul", 3, 0), ("add", 3, 0), ("mul", 3, 0), ("sum", 4, 1), ("add", 3, 1)];
        let stops = |text: &str| {
            let mut hits = BreakpointTracker::new(&[text.parse().unwrap()]);
            ops.map(|(name, line, step)| {
                let (frames, step) = (&[("a.py", line)], Some(step));
                hits.next_op(&OpFacts { name, frames, step, ..OpFacts::default() }).is_some()
            })
        };
        assert_eq!(stops("a.py:3"), [true, false, true, false, true]);
        assert_eq!(stops("step:0"), [true, false, false, false, false]);
        assert_eq!(stops("op:add"), [false, true, false, false, true]);
    }

    #[test]
    fn going_backward_a_line_stops_once_for_each_forward_op() {
        let mut hits = BreakpointTracker::new(&["a.py:3".parse().unwrap()]);
        let ops =
            [("t", 3, 9), ("mm", 3, 9), ("add_", 8, 0), ("mm", 3, 9), ("t", 3, 5), ("mm", 3, 5)];
        let stops = ops.map(|(name, line, forward)| {
            let frames = &[("a.py", line)];
            let forward = (forward > 0).then_some(OpId(forward));
            let op = OpFacts { name, frames, forward, is_view: name == "t", ..OpFacts::default() };
            hits.next_op(&op).is_some()
        });
        assert_eq!(stops, [false, true, false, false, false, true]);
    }
}
