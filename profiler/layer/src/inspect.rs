//! Joins an op's event to its tensors, which the runtime shows just after it.

use std::cell::RefCell;

use dltop_trace::Statistics;
use dltop_trace::debug::inspection::{Inspector, Operands, View};

use crate::translate::PendingOp;
use crate::watch::RecordingLayer;

thread_local! {
    static PENDING: RefCell<Vec<(RecordingLayer, PendingOp)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn await_tensors(layer: RecordingLayer, op: PendingOp) {
    // This fails only while the thread is ending.
    let _ = PENDING.try_with(|pending| pending.borrow_mut().push((layer, op)));
}

pub(crate) struct Inspect;

impl Inspector for Inspect {
    fn measure(&self, view: &View<'_>, bytes: &[u8]) -> Option<Statistics> {
        crate::recorder().measure(view, bytes)
    }

    fn op_ended(&self, operands: &dyn Operands) {
        let next = || PENDING.try_with(|pending| pending.borrow_mut().pop()).ok().flatten();
        while let Some((layer, op)) = next() {
            layer.examine(op, operands);
        }
    }
}
