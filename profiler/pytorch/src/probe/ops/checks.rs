//! The slow looks at an op's tensors that the core asks for. No lock may be held.

use std::ops::Range;

use dltop_pytorch_core::{InputDigest, MAX_HASHED_BYTES, TensorInfo, TopLevelOp};
use dltop_trace::OpFlags;

use super::arguments::Tensors;
use super::device::Devices;
use crate::probe::context::Context;
use crate::probe::hashing;
use crate::probe::process::Probe;
use crate::sys::Tensor;

/// Hashes again the arguments whose producers were hashed, and counts memory that has proved to be
/// shared. Returns the time spent waiting for devices.
pub fn check_inputs(
    probe: &Probe,
    context: &mut Context,
    op: &mut TopLevelOp,
    tensors: &Tensors<'_>,
) -> u64 {
    let mut waited_ns = 0;
    let hashed = op.inputs().filter(|(argument, _)| argument.digest.is_some());
    Devices::of(hashed.map(|(_, meta)| meta)).wait(probe, &mut waited_ns);
    for (index, &tensor) in tensors.iter().enumerate() {
        if let Some(before) = op.arguments[index].digest.take()
            && hashing::digest(tensor, before.span.clone()).is_some_and(|now| now != before)
        {
            probe.write(|state, sink| state.lineage.note_stale(sink, op, index));
        }
        if op.arguments[index].is_newly_shared {
            note_shared(probe, context, tensor);
        }
    }
    waited_ns
}

/// Hashes the arguments that code outside torch can write. Returns the time spent waiting for devices.
pub fn hash_shared_inputs(probe: &Probe, op: &mut TopLevelOp, tensors: &Tensors<'_>) -> u64 {
    let shared = || {
        let all = op.arguments.iter().zip(tensors).filter(|(argument, _)| argument.is_shared);
        all.filter_map(|(argument, &tensor)| Some((tensor, argument.tensor.meta.as_ref()?)))
    };
    let mut waited_ns = 0;
    if shared().all(|(_, meta)| meta.span().len() <= MAX_HASHED_BYTES)
        && Devices::of(shared().map(|(_, meta)| meta)).wait(probe, &mut waited_ns)
    {
        op.input_digest = shared().try_fold(InputDigest::default(), |all, (tensor, meta)| {
            Some(all.with(&hashing::digest(tensor, meta.span())?))
        });
    }
    waited_ns
}

/// The bytes of an op's first result, if they are to be hashed.
pub fn span_to_hash(op: &TopLevelOp) -> Option<Range<usize>> {
    if op.input_digest.is_none() || op.flags.contains(OpFlags::VIEW) {
        return None;
    }
    let span = op.results.first()?.tensor.meta.as_ref()?.span();
    (span.len() <= MAX_HASHED_BYTES).then_some(span)
}

/// NumPy is about to share this tensor's memory.
pub fn note_exported(probe: &Probe, context: &mut Context, tensor: Tensor<'_>) {
    let TensorInfo { storage, meta, .. } = tensor.info();
    if meta.is_some_and(|meta| meta.device.is_cpu())
        && probe.write(|state, _| state.lineage.storages.mark_shared(storage.address)) == Some(true)
    {
        note_shared(probe, context, tensor);
    }
}

/// Counts main memory that torch shares with other code, but for mapped files and shared memory.
fn note_shared(probe: &Probe, context: &mut Context, tensor: Tensor<'_>) {
    let Some(storage) = tensor.storage() else { return };
    let info = storage.info();
    if !probe.host.sees_allocations || info.capacity == 0 {
        return;
    }
    let is_torchs = probe.blocks.has(info.data);
    if is_torchs || info.is_foreign && !storage.is_mapped() {
        context.write(probe, |state, sink, _| {
            state.add_borrowed(sink, info, storage.downgrade(), is_torchs, probe.now());
        });
    }
}
