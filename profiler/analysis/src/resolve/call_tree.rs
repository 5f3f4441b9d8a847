//! Finds the children of an op. An op is recorded as it ends, so its children come before it.

use dltop_trace::{NameId, ThreadId};
use foldhash::HashMap;

use crate::nesting::{MAX_THREADS, keep_threads};

/// The ops directly inside another.
#[derive(Clone, Copy, Default)]
pub(super) struct Children {
    pub duration_ns: u64,
    /// See [`ResolvedOp::namesake_ns`](super::ResolvedOp::namesake_ns).
    pub namesake_ns: Option<u64>,
}

/// The ended ops of one depth whose parent has not ended.
struct Siblings {
    depth: u16,
    duration_ns: u64,
    /// The name of the op, while there is only one.
    only: Option<NameId>,
}

/// For each thread, the outermost first.
#[derive(Default)]
pub(super) struct CallTree(HashMap<ThreadId, Vec<Siblings>>);

impl CallTree {
    #[inline]
    pub fn end_op(&mut self, name: NameId, thread: ThreadId, depth: u16, ns: u64) -> Children {
        let open = self.0.entry(thread).or_default();
        let mut children = Children::default();
        while let Some(inner) = open.pop_if(|inner| inner.depth > depth) {
            children.duration_ns = children.duration_ns.saturating_add(inner.duration_ns);
            // With a coarse clock, a call that took no time only seems to be inside its neighbour.
            let is_a_namesake = inner.only == Some(name) && inner.duration_ns > 0;
            children.namesake_ns = is_a_namesake.then_some(inner.duration_ns);
        }
        match open.last_mut() {
            Some(last) if last.depth == depth => {
                last.duration_ns = last.duration_ns.saturating_add(ns);
                last.only = None;
            }
            _ if depth > 0 => open.push(Siblings { depth, duration_ns: ns, only: Some(name) }),
            _ => {}
        }
        children
    }

    pub fn forget_idle_threads(&mut self) {
        if self.0.len() > MAX_THREADS {
            keep_threads(&mut self.0, |_, open| !open.is_empty());
        }
    }
}
