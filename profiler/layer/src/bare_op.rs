//! The record for work that is no op of the runtime's: a span, or a deferred pass.

use dltop_record::Writer;
use dltop_trace::{NameId, Op, OpFlags, Phase, ThreadId, Timestamp};

/// An op that shows no tensors, and equals no other.
pub(crate) fn bare_op(
    writer: &mut Writer,
    name: NameId,
    thread: ThreadId,
    (start, duration_ns): (Timestamp, u64),
) -> Op {
    let id = writer.next_op();
    Op {
        id,
        name,
        thread,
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
