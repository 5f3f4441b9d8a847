//! What a script says of memory, besides its tensors' blocks.

use std::panic::Location;

use dltop_trace::{
    BackwardEnd, Capabilities, Collected, Exit, ExitCause, FailedAlloc, Heap, Holding, Mark,
    MarkKind, Purpose, Resident,
};

use super::Tensor;
use super::recorder::{THREAD, with};

pub const MIB: u64 = 1 << 20;

/// Makes the source one that says what memory is held for.
pub fn with_holdings() {
    with(|recorder| recorder.process.capabilities |= Capabilities::HOLDINGS);
}

/// Says that a tensor is a module's parameter.
pub fn parameter(tensor: &Tensor, module: &str) {
    let (block, bytes) = tensor.block();
    with(|recorder| {
        let (module, purpose) = (Some(recorder.name(module)), Purpose::Parameter);
        recorder.push(Holding {
            block,
            bytes,
            from: Heap::System,
            purpose,
            module,
            is_on_device: false,
        });
    });
}

/// A backward pass that runs no op, and frees the graph.
pub fn backward(loss: Tensor) {
    with(|it| it.push(Mark { thread: THREAD, stack: None, kind: MarkKind::Backward }));
    drop(loss);
    with(|recorder| recorder.push(BackwardEnd { thread: THREAD }));
}

/// The collector frees these.
pub fn collect(garbage: &mut Vec<Tensor>) {
    for tensor in garbage.drain(..) {
        with(|recorder| recorder.push(Collected { block: tensor.block().0 }));
    }
}

/// The process has so many MiB resident, and has allocated so many, besides its tensors.
pub fn measure(resident: u64, allocated: u64) {
    with(|recorder| {
        recorder.push(Resident {
            bytes: resident * MIB,
            peak_bytes: resident * MIB,
            anonymous_bytes: resident * MIB,
            data_bytes: 4096 * MIB,
            idle_bytes: Some((4096 - allocated) * MIB),
            limit_bytes: Some(8192 * MIB),
            time: recorder.now(),
            ..Resident::default()
        });
    });
}

/// The allocator refuses a request. With `is_in_op`, the next op is the one that asked.
#[track_caller]
pub fn refuse(bytes: u64, is_in_op: bool) {
    let at = Location::caller();
    with(|recorder| {
        let (stack, time) = (Some(recorder.stack(at)), recorder.now());
        recorder.push(FailedAlloc { thread: THREAD, stack, bytes, device: None, is_in_op, time });
    });
}

pub fn exit(cause: ExitCause) {
    with(|recorder| recorder.push(Exit { cause }));
}
