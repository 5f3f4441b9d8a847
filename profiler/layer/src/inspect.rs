//! Joins an op's event to its tensors, which the runtime shows just after it.

use std::cell::RefCell;

use dltop_trace::Statistics;
use dltop_trace::debug::inspection::{Inspector, Operands, View};

/// Writes an op, given its tensors.
type Writing = Box<dyn FnOnce(&dyn Operands)>;

thread_local! {
    static PENDING: RefCell<Vec<Writing>> = const { RefCell::new(Vec::new()) };
}

/// Calls `write` once the runtime shows this thread's next tensors.
pub(crate) fn await_tensors(write: impl FnOnce(&dyn Operands) + 'static) {
    // This fails only while the thread is ending.
    let _ = PENDING.try_with(|pending| pending.borrow_mut().push(Box::new(write)));
}

pub(crate) struct Inspect;

impl Inspector for Inspect {
    fn measure(&self, view: &View<'_>, bytes: &[u8]) -> Option<Statistics> {
        crate::recorder().measure(view, bytes)
    }

    fn op_ended(&self, operands: &dyn Operands) {
        let next = || PENDING.try_with(|pending| pending.borrow_mut().pop()).ok().flatten();
        while let Some(write) = next() {
            write(operands);
        }
    }
}
