//! The start and the end of a top-level op.
//!
//! Each has three parts: plain data is read from torch, the core looks at it under the probe's lock,
//! and whatever slow work the core needs is done with the lock released.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_pytorch_core::{
    Event, Kind, LaunchedBy, Name, OpContext, Prefixes, Schema, Sink, TopLevelOp,
};
use dltop_trace::{OpFlags, Phase, Timestamp};

use super::arguments::{Tensors, read_arguments, read_results, weak_handles};
use super::checks::{check_inputs, count_pinned, hash_shared_inputs, note_exported, span_to_hash};
use super::content;
use super::cost::{CallbackCost, MAX_USUAL_INNER_OPS};
use super::debug::Examined;
use super::deferred::Deferred;
use super::device::{self, Devices};
use crate::probe::context::Context;
use crate::probe::files::OpenFiles;
use crate::probe::gpu::timing::Timer;
use crate::probe::process::Probe;
use crate::probe::ranges::{OpenRanges, Role};
use crate::probe::{gpu, hashing, training};
use crate::sys::torch::{Ending, Starting};

/// Whether a dual level of forward-mode autograd is open. Torch allows one at a time.
static IS_IN_FORWARD_MODE: AtomicBool = AtomicBool::new(false);

pub fn set_forward_mode(is_on: bool) {
    IS_IN_FORWARD_MODE.store(is_on, Relaxed);
}

/// When an op ran.
pub struct Timing {
    pub start: Timestamp,
    pub end: Timestamp,
    /// The time between the two, less what watching is estimated to have cost in it.
    pub duration_ns: u64,
    pub inner_ops: u64,
}

/// The top-level op that a thread is in, or was last in.
#[derive(Default)]
pub struct TopLevel {
    op: TopLevelOp,
    /// Whether it is running, and its start was captured.
    is_captured: bool,
    /// What watching has cost from the end of the last one until it ran.
    start_cost_ns: u64,
    /// When the last one had been recorded, and how many ranges had begun before it.
    last_done: Timestamp,
    ranges_before: u64,
    timer: Timer,
    prefixes: Prefixes,
    pub examined: Examined,
    pub callback_cost: CallbackCost,
}

impl TopLevel {
    pub fn op(&mut self) -> Option<&mut TopLevelOp> {
        self.is_captured.then_some(&mut self.op)
    }

    /// Does all that comes before the op runs, and returns the time at which that is done.
    #[inline(never)]
    pub fn start(
        &mut self,
        probe: &Probe,
        context: &mut Context,
        ranges: &OpenRanges,
        files: &mut OpenFiles,
        call: &Starting<'_>,
        (name, schema): (Name, &Schema),
    ) -> Timestamp {
        let entered = probe.recorder.now();
        context.ops_started += 1;
        let op = &mut self.op;
        op.begin(name, schema, op_context(probe, context, ranges));
        op.start = entered;
        let mut tensors = Tensors::new();
        read_arguments(op, &mut tensors, call, schema);
        self.is_captured = look_up(probe, context, ranges, op, &tensors).is_some();

        // A wait for a device is the program's own work, and so no cost to the step or the sampler.
        let mut waited_ns = 0;
        if self.is_captured {
            if op.context.phase != Phase::Backward || op.flags.contains(OpFlags::DELIBERATE) {
                files.follow(&context.path);
            }
            if op
                .arguments
                .iter()
                .any(|it| it.digest.is_some() || it.wants_count || it.is_new_parameter)
            {
                waited_ns += check_inputs(probe, context, op, &tensors);
            }
            op.finish_arguments();
            if probe.recorder.is_debugging() {
                waited_ns += self.examined.begin(probe, op, call, &tensors);
            }
            if op.wants_check {
                waited_ns += hash_shared_inputs(probe, op, &tensors);
            }
            if !op.looks.is_empty() {
                waited_ns += content::read_arguments(probe, op, &tensors);
            }
            if waited_ns > 0 {
                let wait = gpu::waits::own(op.context.thread, entered, probe.recorder.now());
                probe.write(|_, sink| sink.push(wait));
            }
            if op.device.is_some() {
                device::before_op(probe, &mut self.timer, op);
            }
        }
        let start = probe.recorder.now();
        let new_ranges = ranges.begun - mem::replace(&mut self.ranges_before, ranges.begun);
        let between_ns = self.callback_cost.between(entered.ns_since(self.last_done), new_ranges);
        context.overhead_ns += start.ns_since(entered) + between_ns;
        self.start_cost_ns = start.ns_since(entered).saturating_sub(waited_ns) + between_ns;
        start
    }

    /// Records the op, after the `deferred` events that came within it. The program may pause here.
    #[inline(never)]
    pub fn end(
        &mut self,
        probe: &Probe,
        context: &mut Context,
        call: &Ending<'_>,
        timing: &Timing,
        deferred: &mut Deferred,
    ) {
        if !mem::take(&mut self.is_captured) {
            return;
        }
        let Self { op, timer, prefixes, examined, callback_cost, start_cost_ns, last_done, .. } =
            self;
        op.start = timing.start;
        op.duration_ns = timing.duration_ns;
        timer.end(timing.end);
        let mut tensors = Tensors::new();
        read_results(op, &mut tensors, call);
        note_unwatched(probe, op);
        count_pinned(probe, context, op, &tensors);

        let span = span_to_hash(op);
        // On a device, the results are not there until the stream has been waited for.
        let mut is_ready = true;
        let mut waited_ns = content::read_result(probe, prefixes, op, &tensors);
        let mut host_work_start = timing.end;
        if op.device.is_some() {
            is_ready = (span.is_some() || examined.reads_results(probe, op))
                && Devices::of_op(op).wait(probe, &mut waited_ns);
            host_work_start = probe.recorder.now();
        }
        if is_ready && let Some(span) = span {
            op.result_digest = hashing::digest(tensors[0], span);
            // Hashing says nothing of what a callback costs.
            host_work_start = probe.recorder.now();
        }
        examined.read_results(probe, op, call, &tensors, is_ready);

        let next_node = probe.host.torch.functions.next_node();
        let now = context.at(timing.end);
        let recorded = context.write(probe, |state, sink, _| {
            if !state.is_in_window(op) {
                return None;
            }
            deferred.write(sink);
            if timing.inner_ops > MAX_USUAL_INNER_OPS {
                host_work_start = probe.recorder.now();
            }
            state.end_op(sink, op, next_node, weak_handles(&tensors));
            if examined.is_open() {
                examined.write(probe, state, sink, op, call);
            } else {
                sink.push(Event::Op(op));
            }
            if op.device.is_some() {
                device::after_op(sink, timer, op);
            }
            state.sweep(sink, now);

            let done = probe.recorder.now();
            if waited_ns > 0 {
                sink.push(gpu::waits::own(now.thread, timing.end, done));
            }
            *last_done = done;
            let callbacks_ns = timing.end.ns_since(timing.start) - timing.duration_ns;
            let cost_ns = done.ns_since(timing.end).saturating_sub(waited_ns) + callbacks_ns;
            callback_cost.learn(done.ns_since(host_work_start));
            state.steps.charge(now.thread, gpu::unhidden(*start_cost_ns));
            state.steps.active_until(now, gpu::unhidden(cost_ns));
            state.count_ops(sink, probe, 1 + timing.inner_ops, *start_cost_ns + cost_ns, now);
            Some(cost_ns)
        });
        if !context.launches.is_empty() {
            let by = recorded.flatten().map_or(LaunchedBy::Unrecorded, |_| LaunchedBy::Op(op.id));
            probe.gpus.tracer.claim(&mut context.launches, by);
        }
        if let Some(cost_ns) = recorded.flatten() {
            context.overhead_ns += cost_ns + waited_ns;
            training::op_ended(probe, context, op, &tensors);
            if op.kind == Kind::Export
                && let [result] = tensors[..]
            {
                note_exported(probe, context, result);
            }
        }
        if examined.is_open() {
            examined.finish(probe, context, op, call);
        }
    }
}

fn op_context(probe: &Probe, context: &Context, ranges: &OpenRanges) -> OpContext {
    let functions = &probe.host.torch.functions;
    let modes = functions.modes();
    OpContext {
        thread: context.path.thread,
        phase: ranges.phase(functions.backward_pass().is_some(), modes.grad),
        modes,
        in_compiled_region: ranges.has(Role::Compiled),
        in_custom_function: ranges.has(Role::CustomFunction),
        has_tangents: IS_IN_FORWARD_MODE.load(Relaxed),
        first_node: functions.next_sequence(),
    }
}

/// Finds the op's stack, its step and what its arguments hold. `None` if the window has ended.
fn look_up(
    probe: &Probe,
    context: &mut Context,
    ranges: &OpenRanges,
    op: &mut TopLevelOp,
    tensors: &Tensors<'_>,
) -> Option<()> {
    let mut forward = None;
    if op.context.phase == Phase::Backward {
        forward = ranges.forward();
    }
    // A backward op has its forward op's stack, unless checkpointing recomputes it with gradients on.
    if op.context.phase != Phase::Backward || op.context.modes.grad {
        context.locate(probe);
        probe.sampler.note_op(&context.path);
    }
    let weak = weak_handles(tensors);
    let boundary = context.write(probe, |state, sink, path| {
        let boundary = state.place_op(op, path, forward);
        if boundary.is_none() {
            state.start_op(sink, op, path, weak);
        }
        boundary
    })?;
    if let Some(boundary) = boundary {
        context.mark_steps(probe, boundary, op.start);
        context.write(probe, |state, sink, path| state.start_op(sink, op, path, weak))?;
    }
    Some(())
}

/// Marks the new results whose allocation no hook has seen.
fn note_unwatched(probe: &Probe, op: &mut TopLevelOp) {
    for result in op.results.iter_mut().filter(|result| result.alias_of.is_none()) {
        let Some(meta) = &result.tensor.meta else { continue };
        result.is_unwatched = if meta.device.is_accelerator() {
            gpu::memory::check_result(meta.device, result.tensor.storage);
            !probe.blocks.has(result.tensor.storage.data)
        } else {
            !probe.host.sees_allocations
        };
    }
}
