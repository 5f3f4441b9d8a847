//! Every `tracing` event that the runtime emits. `docs/runtime.md` lists their fields.

use std::time::Instant;

use dltop_trace::events::{self as target, Operand};
use dltop_trace::{Identity, OpFlags, TensorFlags};
use tracing::{Level, debug, trace};

use crate::context::{self, Context, Site};
use crate::{Tensor, memory};

/// The time now, if anybody listens to ops.
pub(crate) fn start_timing() -> Option<Instant> {
    tracing::event_enabled!(target: target::OP, Level::TRACE).then(Instant::now)
}

/// Whether anybody wants to hear of repeats, which then must be found even with the cache off.
pub(crate) fn wants_redundant() -> bool {
    tracing::event_enabled!(target: target::REDUNDANT, Level::DEBUG)
}

/// An op that has ended.
pub(crate) struct Finished<'a> {
    pub name: &'static str,
    pub site: Site,
    pub serial: u64,
    pub identity: Identity,
    pub flags: OpFlags,
    /// The encoded inputs, as they were before it ran.
    pub inputs: Vec<u8>,
    pub output: &'a Tensor,
    pub output_flags: TensorFlags,
    pub duration_ns: u64,
}

pub(crate) fn op(op: &Finished<'_>) {
    let context = Context::current();
    trace!(
        target: target::OP,
        op = op.name,
        file = op.site.file(),
        line = op.site.line(),
        column = op.site.column(),
        shape = ?op.output.shape(),
        duration_ns = op.duration_ns,
        serial = op.serial,
        forward = context.forward,
        phase = u8::from(context.phase),
        flags = op.flags.bits(),
        identity = op.identity.to_bits(),
        inputs = &op.inputs[..],
        outputs = &encode([(op.output, op.output_flags)])[..],
    );
}

pub(crate) fn encode<'a>(tensors: impl IntoIterator<Item = (&'a Tensor, TensorFlags)>) -> Vec<u8> {
    let mut field = Vec::with_capacity(128);
    for (tensor, mut flags) in tensors {
        flags.set(TensorFlags::REQUIRES_GRAD, tensor.requires_grad());
        let layout = tensor.layout();
        Operand {
            origin: tensor.storage().origin,
            value: tensor.storage().value.to_bits(),
            dtype: tensor.dtype().name(),
            element_bytes: tensor.dtype().bytes() as u8,
            device: tensor.device().name(),
            shape: layout.shape.iter().map(|&length| length as u64).collect(),
            strides: layout.strides.iter().map(|&stride| stride as i64).collect(),
            offset: layout.offset as u64,
            flags,
        }
        .encode(&mut field);
    }
    field
}

/// Tells how the cache answered for an op. `flags` holds neither answer when the cache is off.
pub(crate) fn looked_up(op: &'static str, site: Site, flags: OpFlags, redundant: bool) {
    let (file, line) = (site.file(), site.line());
    if flags.contains(OpFlags::CACHE_HIT) {
        debug!(target: target::HIT, op, file, line);
    } else if flags.contains(OpFlags::CACHE_MISS) {
        trace!(target: target::MISS, op, file, line);
    }
    if redundant {
        let absorbed = flags.contains(OpFlags::CACHE_HIT);
        debug!(target: target::REDUNDANT, op, file, line, absorbed);
    }
}

pub(crate) fn memory_taken(block: u64, bytes: u64, reused: bool) {
    let site = context::site();
    if reused {
        trace!(target: target::REUSE, block, bytes, file = site.file(), line = site.line());
    } else {
        debug!(target: target::ALLOC, block, bytes, file = site.file(), line = site.line());
    }
}

pub(crate) fn memory_freed(block: u64, bytes: u64, pooled: bool) {
    trace!(target: target::FREE, block, bytes, pooled);
}

#[track_caller]
pub(crate) fn step(index: u64, explicit: bool, cache_bytes: u64) {
    let site = context::site();
    let (live_bytes, pool_bytes) = memory::levels();
    debug!(
        target: target::STEP,
        index,
        explicit,
        file = site.file(),
        line = site.line(),
        column = site.column(),
        live_bytes,
        pool_bytes,
        cache_bytes,
    );
}

pub(crate) fn metric(metric: &str, value: f64) {
    debug!(target: target::METRIC, metric, value);
}
