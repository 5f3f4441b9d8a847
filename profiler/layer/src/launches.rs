//! Pairs the work that a GPU has run with the op that launched it. Either event may come first.

use dltop_trace::{Kernel, OpId, ThreadId};
use foldhash::HashMap;

/// A GPU's queue is far shorter, so with this many the runtime has stopped reporting kernels.
const MAX_LAUNCHES: usize = 1 << 16;

/// A launch whose op has not ended.
struct Unclaimed {
    launch: u64,
    thread: ThreadId,
    /// Its kernel, if that has run.
    kernel: Option<Kernel>,
}

#[derive(Default)]
pub(crate) struct Launches {
    unclaimed: Vec<Unclaimed>,
    /// The op of each launch whose kernel has not run.
    claimed: HashMap<u64, Option<OpId>>,
}

impl Launches {
    pub fn launched(&mut self, launch: u64, thread: ThreadId) {
        if self.unclaimed.len() + self.claimed.len() >= MAX_LAUNCHES {
            *self = Self::default();
        }
        self.unclaimed.push(Unclaimed { launch, thread, kernel: None });
    }

    #[inline]
    pub fn has_unclaimed(&self) -> bool {
        !self.unclaimed.is_empty()
    }

    /// Assigns the thread's launches to `op`. Returns the kernels of those that have run already.
    pub fn claim(&mut self, thread: ThreadId, op: Option<OpId>) -> Vec<Kernel> {
        let mut finished = Vec::new();
        for Unclaimed { launch, kernel, .. } in
            self.unclaimed.extract_if(.., |it| it.thread == thread)
        {
            match kernel {
                Some(kernel) => finished.push(Kernel { op, ..kernel }),
                None => _ = self.claimed.insert(launch, op),
            }
        }
        finished
    }

    /// Notes that a launch has run. Returns its kernel with its op, unless that op has yet to end.
    pub fn ran(&mut self, launch: u64, kernel: Kernel) -> Option<Kernel> {
        if let Some(unclaimed) = self.unclaimed.iter_mut().find(|it| it.launch == launch) {
            unclaimed.kernel = Some(kernel);
            return None;
        }
        Some(Kernel { op: self.claimed.remove(&launch).flatten(), ..kernel })
    }
}
