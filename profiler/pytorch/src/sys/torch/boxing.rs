//! Tells torch not to box the results of the ops inside another.
//!
//! A callback asks for results once, for every op. Boxing them takes two allocations an op, and most
//! ops are inner ones, whose results are never read. Each thread has a `StepCallbacks` that torch
//! copies for each op, so the flag is changed there. Torch sets it again whenever it rebuilds that from
//! the list of callbacks.
//!
//! Arguments are always boxed: even a view may write, if its tensor is sparse or Python code runs it.

use super::{Functions, Torch};
use crate::sys::peek::{Checked, Direct, Memory};

// The fields of `at::StepCallbacks`. It starts with a `SmallVector` of four pairs of functions.
const COUNT: usize = 8;
const FIRST_PAIR: usize = 16;
const THREAD: usize = 80;
/// The scope, and then whether arguments and results are needed.
const SCOPE: usize = 88;

/// The calling thread's `StepCallbacks` for ops.
pub struct Boxing {
    address: *mut u8,
    /// The function with which the probe's callback starts.
    own: usize,
}

/// Its offset from the thread's `RecordFunctionTLS`, while a callback asks for all of an op.
pub(super) fn find(memory: &Checked, functions: &Functions) -> Option<usize> {
    let (start, thread) = (functions.callback_state()?, functions.next_node().thread);
    memory.search(start, 1024, |at| {
        memory.word(at) == at + FIRST_PAIR
            && memory.word(at + THREAD) as u64 == thread
            && memory.bytes(at + SCOPE) == [0, 1, 1]
    })
}

impl Boxing {
    /// `None` if calibration did not find it. Everything is then boxed.
    pub(super) fn of_this_thread(own: usize) -> Option<Self> {
        let torch = Torch::get()?;
        let address = torch.functions.callback_state()? + torch.step_callbacks?;
        Some(Self { address: address as *mut u8, own })
    }

    /// Applies to the ops that this thread starts from now on, unless they have another callback.
    #[inline]
    pub fn set_results(&self, is_wanted: bool) {
        // SAFETY: calibration found these fields. They are this thread's own, since `Self` cannot be
        // sent, and torch holds no reference to them while it calls back.
        unsafe {
            let (memory, at) = (Direct::new(), self.address.addr());
            if memory.half_word(at + COUNT) == 1 && memory.word(memory.word(at)) == self.own {
                self.address.add(SCOPE + 2).write(is_wanted.into());
            }
        }
    }
}
