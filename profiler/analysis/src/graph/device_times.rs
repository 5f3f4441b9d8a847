//! What ops cost on a GPU, where the time of the call says nothing.
//!
//! A device runs behind its program, so an op's kernels may be recorded only after its step has been
//! checked. Until they are, the op counts as long as the latest call with its signature: the same
//! op, call stack and sizes.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use dltop_trace::{Kernel, OpFlags, OpId};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::Node;

/// Far more ops than a device is ever behind by, and than one step has signatures.
const MAX_ENTRIES: usize = 1 << 16;

#[derive(Clone, Default)]
pub(super) struct DeviceTimes {
    /// In the order of their ids.
    recent: VecDeque<Launcher>,
    by_signature: HashMap<u64, u64>,
}

#[derive(Clone)]
struct Launcher {
    op: OpId,
    signature: u64,
    duration_ns: u64,
}

impl DeviceTimes {
    /// Notes an op, and returns the device time to expect of it.
    #[inline]
    pub fn expect(&mut self, node: &Node) -> Option<u64> {
        // The cost of a read is the wait for the device, which its own duration includes.
        if node.is_on_host() || node.flags.contains(OpFlags::HOST_READ) {
            return None;
        }
        let sizes = node
            .inputs
            .iter()
            .fold(node.bytes(), |sizes, edge| sizes.rotate_left(17) ^ edge.tensor.bytes);
        let launches_nothing = node.flags.intersects(OpFlags::CACHE_HIT | OpFlags::FUSED);
        let signature = FixedState::default().hash_one((
            node.stack,
            node.name,
            node.phase,
            sizes,
            launches_nothing,
        ));
        if self.recent.len() == MAX_ENTRIES {
            self.recent.pop_front();
        }
        self.recent.push_back(Launcher { op: node.id, signature, duration_ns: 0 });
        self.by_signature.get(&signature).copied()
    }

    /// Takes in a kernel. Returns its op, and the time of all that op's kernels so far.
    pub fn learn(&mut self, kernel: &Kernel) -> Option<(OpId, u64)> {
        let position =
            self.recent.binary_search_by_key(&kernel.op?, |launcher| launcher.op).ok()?;
        let Launcher { op, signature, duration_ns } = &mut self.recent[position];
        *duration_ns = duration_ns.saturating_add(kernel.duration_ns);
        if self.by_signature.len() == MAX_ENTRIES {
            self.by_signature.clear();
        }
        self.by_signature.insert(*signature, *duration_ns);
        Some((*op, *duration_ns))
    }
}
