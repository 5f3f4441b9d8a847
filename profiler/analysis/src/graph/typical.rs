//! Keeps a stall out of the savings.
//!
//! A busy machine can preempt a thread in the middle of an op, for thousands of times the op's
//! own time. No change to the program saves that, so such a call counts as a typical one.

use std::hash::BuildHasher;

use dltop_trace::OpFlags;
use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::Node;

/// The calls that are remembered of each kind.
const WINDOW: usize = 5;
/// A call has stalled if it takes this many times the median, and this much more.
const STALL_FACTOR: u64 = 2;
const STALL_NS: u64 = 2_000;
/// Past this many kinds of call, all are forgotten.
const MAX_KINDS: usize = 1 << 17;

/// The latest durations of one kind of call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Window {
    /// The newest is first.
    latest_ns: [u64; WINDOW],
    calls: u8,
}

/// The latest durations of each op at each site, for tensors of about the same sizes.
#[derive(Clone, Default)]
pub(super) struct TypicalTimes(HashMap<u64, Window>);

impl TypicalTimes {
    /// The node's duration, or if it stalled, the median of the calls like it.
    pub fn of(&mut self, node: &Node) -> u64 {
        let input_bytes = node.inputs.iter().map(|edge| edge.tensor.bytes);
        let sizes = [input_bytes.fold(0, u64::saturating_add), node.bytes()];
        let shortcuts = node.flags & (OpFlags::CACHE_HIT | OpFlags::FUSED);
        let kind =
            (node.stack, node.name, node.scope, shortcuts.bits(), sizes.map(u64::leading_zeros));
        if self.0.len() == MAX_KINDS {
            self.0.clear();
        }
        self.0.entry(FixedState::default().hash_one(kind)).or_default().add(node.duration_ns)
    }
}

impl Window {
    /// Returns what a call counts as. A stall enters the window too, so that a lasting change soon
    /// becomes typical.
    pub fn add(&mut self, duration_ns: u64) -> u64 {
        let calls = usize::from(self.calls);
        let mut earlier = self.latest_ns;
        self.latest_ns[1..].copy_from_slice(&earlier[..WINDOW - 1]);
        self.latest_ns[0] = duration_ns;
        self.calls = (calls + 1).min(WINDOW) as u8;

        let far_below_ns = duration_ns.saturating_sub(STALL_NS) / STALL_FACTOR;
        if far_below_ns == 0 {
            return duration_ns;
        }
        let earlier = &mut earlier[..calls];
        let much_shorter = earlier.iter().filter(|&&usual| usual < far_below_ns).count();
        if much_shorter == 0 || much_shorter * 2 < calls {
            return duration_ns;
        }
        earlier.sort_unstable();
        earlier[(calls - 1) / 2]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_counts_as_a_typical_call_and_a_lasting_change_as_itself() {
        for (measured, counted) in [
            (&[90, 10, 12, 30_000, 11][..], &[90, 10, 12, 12, 11][..]),
            (&[10, 30_000, 10, 30_000, 10], &[10, 10, 10, 10, 10]),
            (&[10, 19, 10, 19], &[10, 19, 10, 19]),
            (&[10, 10, 10, 10, 10, 50, 50, 50, 50], &[10, 10, 10, 10, 10, 10, 10, 10, 50]),
        ] {
            let mut window = Window::default();
            let found: Vec<_> = measured.iter().map(|us| window.add(us * 1000) / 1000).collect();
            assert_eq!(found, counted);
        }
    }
}
