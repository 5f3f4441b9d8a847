//! The slow looks at an op's tensors that the core asks for. No lock may be held.

use std::ops::Range;

use dltop_pytorch_core::{InputDigest, MAX_HASHED_BYTES, TensorInfo, TopLevelOp};
use dltop_trace::{Heap, OpFlags};

use super::arguments::Tensors;
use super::device::Devices;
use crate::probe::context::Context;
use crate::probe::process::Probe;
use crate::probe::{census, hashing};
use crate::sys::Tensor;

/// Hashes again the arguments whose producers were hashed, and counts memory that is seen for the
/// first time. Returns the time spent waiting for devices.
pub fn check_inputs(
    probe: &Probe,
    context: &mut Context,
    op: &mut TopLevelOp,
    tensors: &Tensors<'_>,
) -> u64 {
    let (mut waited_ns, _place) = (0, probe.sampler.checking.enter());
    let hashed = op.inputs().filter(|(argument, _)| argument.digest.is_some());
    Devices::of(hashed.map(|(_, meta)| meta)).wait(probe, &mut waited_ns);
    for (index, &tensor) in tensors.iter().enumerate() {
        if let Some(before) = op.arguments[index].digest.take()
            && hashing::digest(tensor, before.span.clone()).is_some_and(|now| now != before)
        {
            probe.write(|state, sink| state.lineage.note_stale(sink, op, index));
        }
        if op.arguments[index].is_new_parameter {
            census::weight_written(probe, context, tensor);
        } else if op.arguments[index].wants_count {
            count(probe, context, tensor);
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
        && let Some(storage) = tensor.storage()
    {
        census::exported(probe, context, storage);
    }
}

/// Counts the new results in main memory that another allocator has made.
#[inline]
pub fn count_pinned(probe: &Probe, context: &mut Context, op: &TopLevelOp, tensors: &Tensors<'_>) {
    for (result, tensor) in op.results.iter().zip(tensors) {
        if result.alias_of.is_none()
            && result.tensor.meta.as_ref().is_some_and(|meta| meta.device.is_cpu())
            && !result.tensor.storage.is_foreign
            && let Some(storage) = tensor.storage().filter(|storage| !storage.is_torchs())
        {
            census::count(probe, context, storage, Heap::Pinned);
        }
    }
}

fn count(probe: &Probe, context: &mut Context, tensor: Tensor<'_>) {
    let Some(storage) = tensor.storage() else { return };
    let info = storage.info();
    // A block from between two windows stays without a number, unless it is given a purpose.
    if info.is_foreign || !probe.blocks.has(info.data) {
        census::count(probe, context, storage, Heap::Borrowed);
    }
}
