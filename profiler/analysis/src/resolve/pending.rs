//! The records that describe an op or a stall, and come before it.

use dltop_trace::{
    Cast, Content, OpStatistics, Plan, Scalar, Scalars, StackId, Stall, StalledCall, StalledThread,
    ThreadId,
};
use foldhash::HashMap;
use smallvec::SmallVec;

use super::StallPicture;
use crate::nesting::{MAX_THREADS, keep_threads};

const MAX_CASTS: usize = 64;
/// The threads of one picture, and its calls.
const MAX_STALLED: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Pending {
    pub scalars: Option<Scalars>,
    pub measured: Option<Box<OpStatistics>>,
    pub content: Option<Content>,
    pub nested_ns: u64,
    /// The call that started the latest backward pass.
    pub backward_call: Option<StackId>,
    pub stalled: (Vec<StalledThread>, Vec<StalledCall>),
    casts: Vec<Cast>,
    plans: HashMap<ThreadId, Plan>,
}

impl Pending {
    pub fn add_cast(&mut self, cast: Cast) {
        if self.casts.len() < MAX_CASTS {
            self.casts.push(cast);
        }
    }

    pub fn cast_ns(&self, input: u32) -> u64 {
        self.casts.iter().find(|cast| cast.input == input).map_or(0, |cast| cast.duration_ns)
    }

    pub fn clear_casts(&mut self) {
        self.casts.clear();
    }

    pub fn add_stalled_thread(&mut self, thread: StalledThread) {
        if self.stalled.0.len() < MAX_STALLED {
            self.stalled.0.push(thread);
        }
    }

    pub fn add_stalled_call(&mut self, call: StalledCall) {
        if self.stalled.1.len() < MAX_STALLED {
            self.stalled.1.push(call);
        }
    }

    pub fn take_picture(&mut self, stall: Stall) -> StallPicture {
        let (threads, calls) = std::mem::take(&mut self.stalled);
        StallPicture { stall, threads, calls }
    }

    pub fn add_plan(&mut self, plan: Plan) {
        self.plans.insert(plan.thread, plan);
    }

    pub fn take_plan(&mut self, thread: ThreadId) -> Option<Plan> {
        // Most programs have no plans, and this spares each of their ops a hash.
        if self.plans.is_empty() { None } else { self.plans.remove(&thread) }
    }

    pub fn take_scalars(&mut self, thread: ThreadId) -> SmallVec<[(u8, Scalar); 2]> {
        match self.scalars.take() {
            Some(scalars) if scalars.thread == thread => SmallVec::from_slice(&scalars.values),
            _ => SmallVec::new(),
        }
    }

    pub fn forget_threads_except(&mut self, active: &[ThreadId]) {
        if self.plans.len() > MAX_THREADS {
            keep_threads(&mut self.plans, |thread, _| active.contains(&thread));
        }
    }
}
