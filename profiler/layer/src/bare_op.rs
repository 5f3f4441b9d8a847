//! The record for work that is no op of the runtime's: a span, or a deferred pass.

use dltop_record::{Writer, thread_id};
use dltop_trace::{NameId, Op, OpFlags, Phase, Timestamp};

/// An op of this thread that shows no tensors, and equals no other.
pub(crate) fn bare_op(writer: &mut Writer, name: NameId, start: Timestamp, duration_ns: u64) -> Op {
    let id = writer.next_op();
    Op {
        id,
        name,
        thread: thread_id(),
        stack: None,
        scope: None,
        phase: Phase::Forward,
        flags: OpFlags::IMPURE,
        value: id.as_value(),
        forward: None,
        inputs: Default::default(),
        outputs: Default::default(),
        start,
        duration_ns,
    }
}
