//! Every `tracing` event that the runtime emits. `docs/runtime-events.md` lists their fields.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dltop_trace::debug::inspection::inspector;
use dltop_trace::events::{self as target, Kind, Operand, Share};
use dltop_trace::{
    Identity, KernelKind, LoadCause, OpFlags, PlanOrigin, Record, Statistics, TensorFlags,
};
use tracing::{Level, debug, trace};

use crate::call::Call;
use crate::context::{self, Context, Site};
use crate::inspection::{self, InspectedOp};
use crate::layout::Layout;
use crate::memory::{self, Origin};
use crate::{Tensor, training};

thread_local! {
    /// The time that this thread has spent in passes, which belongs to the ops that were deferred.
    static IN_PASSES: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The buffer for an event's operands, which each event empties and puts back.
    static OPERANDS: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

fn take_buffer() -> Vec<u8> {
    OPERANDS.try_with(Cell::take).unwrap_or_default()
}

fn return_buffer(mut buffer: Vec<u8>) {
    buffer.clear();
    // This fails only while the thread is ending.
    _ = OPERANDS.try_with(|kept| kept.set(buffer));
}

/// The start of an op or a pass.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    started: Instant,
    in_passes: Duration,
}

impl Timing {
    /// The time now, if a subscriber wants op events.
    #[inline]
    pub fn start() -> Option<Self> {
        tracing::event_enabled!(target: target::OP, Level::TRACE)
            .then(|| Self { started: Instant::now(), in_passes: IN_PASSES.get() })
    }

    /// The elapsed time, without the fused passes that ran meanwhile.
    fn own_ns(self) -> u64 {
        self.started.elapsed().saturating_sub(IN_PASSES.get() - self.in_passes).as_nanos() as u64
    }
}

/// Whether a subscriber wants repeats, which then must be found even with the cache off.
#[inline]
pub(crate) fn wants_redundant() -> bool {
    tracing::event_enabled!(target: target::REDUNDANT, Level::DEBUG)
}

/// Emits the event of a call that has ended, with its serial number and identity.
pub(crate) fn op(
    call: &Call<'_>,
    flags: OpFlags,
    timing: Timing,
    numbers: (u64, Identity),
    results: &[Tensor],
) {
    let duration_ns = timing.own_ns();
    let mut operands = take_buffer();
    call.inputs.iter().for_each(|input| encode(input, TensorFlags::empty(), &mut operands));
    let input_bytes = operands.len();
    results.iter().for_each(|result| encode(result, TensorFlags::empty(), &mut operands));
    let deferred = results.first().is_some_and(|result| {
        result.storage.origin.serial == numbers.0 && result.storage.pending().is_some()
    });
    let shape = results.first().map_or(&[][..], Tensor::shape);
    let (inputs, outputs) = operands.split_at(input_bytes);
    let ended = Ended { duration_ns, deferred, shape, inputs, outputs };
    emit_op(InspectedOp { call, results, written: None }, flags, numbers, ended);
    return_buffer(operands);
    training::op_ended(call, numbers.0, results);
}

/// An op that writes into a tensor, which is its first input and its result.
pub(crate) struct Write {
    timing: Timing,
    target: Operand<()>,
    layout: Arc<Layout>,
    statistics: Option<Statistics>,
}

impl Write {
    #[inline]
    pub fn start(target: &Tensor) -> Option<Self> {
        Timing::start().map(|timing| Self::begin(timing, target))
    }

    fn begin(timing: Timing, target: &Tensor) -> Self {
        let statistics = inspector().and_then(|inspector| inspection::measure(inspector, target));
        Self {
            timing: statistics.and_then(|_| Timing::start()).unwrap_or(timing),
            target: describe(target, TensorFlags::WRITTEN, ()),
            layout: target.layout.clone(),
            statistics,
        }
    }

    pub fn finish(self, target: &Tensor, call: &Call<'_>) {
        let duration_ns = self.timing.own_ns();
        let mut operands = take_buffer();
        let Operand { origin, output, value, offset, flags, kind: () } = self.target;
        Operand { origin, output, value, offset, flags, kind: kind(target, &self.layout) }
            .encode(&mut operands);
        call.inputs.iter().for_each(|input| encode(input, TensorFlags::empty(), &mut operands));
        let input_bytes = operands.len();
        encode(target, TensorFlags::WRITTEN, &mut operands);
        let shape = target.shape();
        let (inputs, outputs) = operands.split_at(input_bytes);
        let numbers = (target.storage.origin.serial, target.identity);
        emit_op(
            InspectedOp {
                call,
                results: std::slice::from_ref(target),
                written: Some(self.statistics),
            },
            call.flags,
            numbers,
            Ended { duration_ns, deferred: false, shape, inputs, outputs },
        );
        return_buffer(operands);
    }
}

struct Ended<'a> {
    duration_ns: u64,
    deferred: bool,
    shape: &'a [usize],
    inputs: &'a [u8],
    outputs: &'a [u8],
}

fn emit_op(
    op: InspectedOp<'_>,
    flags: OpFlags,
    (serial, identity): (u64, Identity),
    ended: Ended<'_>,
) {
    let (call, context) = (op.call, Context::current());
    // A result that was deferred just before the debugger came has no values to show.
    let inspector = if ended.deferred { None } else { inspector() };
    if inspector.is_some() {
        op.compute();
    }
    trace!(
        target: target::OP,
        op = call.name,
        file = call.site.file(),
        line = call.site.line(),
        column = call.site.column(),
        shape = ?ended.shape,
        duration_ns = ended.duration_ns,
        deferred = ended.deferred,
        serial,
        forward = context.forward,
        phase = u8::from(context.phase),
        flags = flags.bits(),
        identity = identity.to_bits(),
        inputs = ended.inputs,
        outputs = ended.outputs,
        inspected = inspector.map(|_| true),
    );
    if let Some(inspector) = inspector {
        inspector.op_ended(&op);
    }
}

fn encode(tensor: &Tensor, flags: TensorFlags, field: &mut Vec<u8>) {
    describe(tensor, flags, kind(tensor, &tensor.layout)).encode(field);
}

fn describe<K>(tensor: &Tensor, mut flags: TensorFlags, kind: K) -> Operand<K> {
    flags.set(TensorFlags::REQUIRES_GRAD, tensor.requires_grad());
    let Origin { serial, output, value } = tensor.storage.origin;
    let offset = tensor.layout.offset();
    Operand { origin: serial, output, value: value.to_bits(), offset: offset as u64, flags, kind }
}

fn kind<'a>(tensor: &Tensor, layout: &'a Layout) -> Kind<'static, &'a [usize]> {
    Kind {
        dtype: tensor.dtype().name(),
        element_bytes: tensor.dtype().bytes() as u8,
        device: tensor.device().name(),
        shape: layout.shape(),
        strides: layout.strides(),
    }
}

/// Emits the event of a pass that has computed deferred ops. The result is the last op's.
pub(crate) fn pass(timing: Timing, shares: impl Iterator<Item = Share>) {
    let duration_ns = timing.own_ns();
    let mut ops = Vec::new();
    shares.for_each(|share| share.encode(&mut ops));
    trace!(target: target::PASS, duration_ns, ops = &ops[..]);
    IN_PASSES.set(timing.in_passes + timing.started.elapsed());
}

/// Emits the events of a cache lookup. `cache_flags` is empty when the cache is off.
#[inline]
pub(crate) fn looked_up(op: &'static str, site: Site, cache_flags: OpFlags, redundant: bool) {
    let (file, line) = (site.file(), site.line());
    let absorbed = cache_flags.contains(OpFlags::CACHE_HIT);
    if absorbed {
        debug!(target: target::HIT, op, file, line);
    } else if cache_flags.contains(OpFlags::CACHE_MISS) {
        trace!(target: target::MISS, op, file, line);
    }
    if redundant {
        debug!(target: target::REDUNDANT, op, file, line, absorbed);
    }
}

#[inline]
pub(crate) fn planned(op: &'static str, signature: &[usize], origin: PlanOrigin, build_ns: u64) {
    trace!(
        target: target::PLAN,
        op,
        signature = foldhash::quality::FixedState::default().hash_one(signature),
        origin = u8::from(origin),
        duration_ns = build_ns,
    );
}

#[inline]
pub(crate) fn memory_allocated(block: u64, bytes: u64, reused: bool, owner: Option<u64>) {
    let site = context::site;
    if reused {
        trace!(target: target::REUSE, block, bytes, owner, file = site().file(), line = site().line());
    } else {
        debug!(target: target::ALLOC, block, bytes, owner, file = site().file(), line = site().line());
    }
}

#[inline]
pub(crate) fn memory_freed(block: u64, bytes: u64, pooled: bool) {
    trace!(target: target::FREE, block, bytes, pooled);
}

/// Whether a subscriber wants kernel times, which cost two CUDA events each.
#[inline]
pub(crate) fn wants_kernels() -> bool {
    tracing::event_enabled!(target: target::KERNEL, Level::TRACE)
}

/// Emits a GPU launch, which belongs to the next op or pass to end on this thread.
pub(crate) fn launched(launch: u64) {
    trace!(target: target::LAUNCH, launch);
}

/// Reports that a GPU has run a launch. `now_ns` is on the span's clock.
pub(crate) fn kernel(
    span: &dltop_trace::spans::Span<(u64, &str, KernelKind)>,
    now_ns: u64,
    bus_id: &str,
) {
    let (launch, kernel, kind) = span.label;
    trace!(
        target: target::KERNEL,
        launch,
        kernel,
        bus_id,
        origin = u8::from(kind),
        age_ns = now_ns.saturating_sub(span.start_ns),
        queued_ns = span.start_ns - span.launched_ns,
        duration_ns = span.duration_ns,
        too_short = span.timing == dltop_trace::KernelTiming::TooShort,
    );
}

pub(crate) fn waited_for_device(duration: Duration) {
    debug!(target: target::SYNC, duration_ns = duration.as_nanos() as u64);
}

/// Reports that the program has read a tensor's values.
pub(crate) fn read(tensor: &Tensor) {
    trace!(target: target::READ, serial = tensor.storage.origin.serial);
}

/// A file or a resource that was loaded.
pub(crate) struct Loaded<'a> {
    pub resource: &'a str,
    pub version: u64,
    pub bytes: u64,
    pub cause: LoadCause,
    pub duration: Duration,
}

#[track_caller]
pub(crate) fn loaded(load: &Loaded<'_>) {
    let site = context::site();
    debug!(
        target: target::LOAD,
        resource = load.resource,
        signature = load.version,
        bytes = load.bytes,
        origin = u8::from(load.cause),
        phase = u8::from(Context::current().phase),
        duration_ns = load.duration.as_nanos() as u64,
        file = site.file(),
        line = site.line(),
        column = site.column(),
    );
}

pub(crate) fn first_use(resource: &str) {
    debug!(target: target::FIRST_USE, resource);
}

pub(crate) fn waited_for_batch(site: Site, workers: usize, duration: Duration) {
    let (file, line, column) = (site.file(), site.line(), site.column());
    debug!(target: target::WAIT, duration_ns = duration.as_nanos() as u64, workers, file, line, column);
}

pub(crate) fn switched(mechanism: &'static str, on: bool) {
    debug!(target: target::SWITCH, mechanism, on);
}

#[track_caller]
pub(crate) fn step(index: u64, explicit: bool, cache_bytes: u64) {
    let (site, memory) = (context::site(), memory::totals());
    debug!(
        target: target::STEP,
        index,
        explicit,
        file = site.file(),
        line = site.line(),
        column = site.column(),
        live_bytes = memory.live_bytes as u64,
        pool_bytes = memory.idle_bytes as u64,
        cache_bytes,
    );
}

pub(crate) fn metric(metric: &str, value: f64) {
    debug!(target: target::METRIC, metric, value);
}

#[inline]
pub(crate) fn wants_training() -> bool {
    tracing::event_enabled!(target: target::TRAINING, Level::DEBUG)
}

/// `serial` is that of an activation's op.
pub(crate) fn training(subject: &str, record: Record, serial: u64, site: Site) {
    let (file, line, column) = (site.file(), site.line(), site.column());
    debug!(target: target::TRAINING, subject, record = &target::pack(&record)[..], serial, file, line, column);
}
