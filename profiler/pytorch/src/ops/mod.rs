//! Follows each op from its start to its end.
//!
//! A top-level op's arguments are read as it [`starts`](start), for torch destroys them before the
//! kernel runs, and it is recorded as it [`ends`](end). An op inside it is only timed, and asked
//! whether it writes or draws random numbers.

mod cost;
mod debug;
mod device;
mod end;
mod start;

use dltop_record::thread_id;
use dltop_trace::{
    Identity, InnerOp, NameId, OpFlags, OpId, Phase, Scalar, StackId, Timestamp, ValueId,
};

use smallvec::SmallVec;

use cost::CallbackCost;

use crate::callbacks::Thread;
use crate::gpu::timing::Timer;
use crate::heap::Movement;
use crate::lineage::Contents;
use crate::probe::Probe;
use crate::schema::{Kind, OpName, Schema};
use crate::stacks::Doing;
use crate::state::State;
use crate::torch::{Call, Extent, Value};

/// An op that holds more events than this has them written early.
const MOST_DEFERRED: usize = 4096;

/// A tensor argument, as it was before the op ran.
struct Argument {
    tensor: usize,
    /// Zero for a tensor that has none.
    storage: usize,
    extent: Option<Extent>,
    contents: Contents,
    needs_gradient: bool,
    /// Its place in the autograd graph, if the op records a gradient for it.
    place: Option<ValueId>,
    written: bool,
    /// Whether it is written without being read.
    replaced: bool,
    /// The time that autocast spent converting it.
    cast_ns: u64,
}

/// The top-level op that a thread is in.
struct TopLevel {
    name: NameId,
    kind: Kind,
    window: u64,
    stack: Option<StackId>,
    scope: Option<NameId>,
    doing: Doing,
    phase: Phase,
    flags: OpFlags,
    forward: Option<OpId>,
    /// `None` if no other call can equal it.
    identity: Option<Identity>,
    /// The hash and size of its foreign inputs, if it is to be checked by bytes.
    check: Option<(u64, usize)>,
    first_node: u64,
    autocasts: bool,
    /// `None` for an op in main memory.
    site: Option<device::Site>,
    /// Whether a device may yet write its results, even those in main memory.
    is_in_flight: bool,
}

struct Open {
    record: usize,
    name: OpName,
    start: Timestamp,
    inner_before: u64,
    /// The argument of the top-level op that this one converts for autocast.
    casts: Option<usize>,
}

enum Deferred {
    Inner(OpName, InnerOp),
    Memory(Timestamp, Movement),
}

#[derive(Default)]
pub struct OpenOps {
    /// Outermost first.
    open: Vec<Open>,
    top: Option<TopLevel>,
    /// When an op last started or ended, which is near enough for the memory that it takes.
    clock: Timestamp,
    /// The inner ops that have ended.
    inner: u64,
    callback_cost: CallbackCost,
    arguments: Vec<Argument>,
    scalars: SmallVec<[(u8, Scalar); 4]>,
    /// Counts the top-level ops.
    pub started: u64,
    /// The storages that inner ops wrote.
    inner_writes: Vec<usize>,
    /// Events that wait for the top-level op's end, to take the lock once for all.
    deferred: Vec<Deferred>,
    examined: debug::Examined,
    timer: Timer,
    /// What timing the op on its device has cost.
    timer_ns: u64,
    /// The foreign inputs of an op on a device, which are yet to be hashed.
    unhashed: Vec<usize>,
    /// The storages on a device that were last hashed, and that their first reader hashes again.
    hashed: Vec<usize>,
    /// The time spent waiting for a device around this op. That is the program's own work, and so is
    /// no cost to the step or the sampler.
    waited_ns: u64,
}

impl OpenOps {
    pub fn innermost_is(&self, call: &Call<'_>) -> bool {
        self.open.last().is_some_and(|op| op.record == call.address())
    }

    /// Takes the event, if an op is open.
    pub fn defer(&mut self, movement: &mut Option<Movement>) {
        if let Some(movement) = movement.take_if(|_| !self.open.is_empty()) {
            self.deferred.push(Deferred::Memory(self.clock, movement));
        }
    }

    fn write_deferred(&mut self, state: &mut State, writer: &mut dltop_record::Writer) {
        if self.examined.is_open {
            self.note_inner_ops(state, writer);
        }
        for deferred in self.deferred.drain(..) {
            match deferred {
                Deferred::Memory(time, movement) => movement.write(writer, time),
                Deferred::Inner(name, op) => {
                    state.sampler.count(1, 0);
                    let name = state.name(writer, &name);
                    writer.emit(InnerOp { name, ..op });
                }
            }
        }
    }
}

impl Thread {
    pub fn start_op(&mut self, probe: &Probe, call: &Call<'_>, name: OpName, schema: &Schema) {
        let (mut start, mut casts) = (probe.recorder.now(), None);
        if self.ops.open.is_empty() {
            if !self.ops.hashed.is_empty() || probe.recorder.reads_tensors() {
                start = self.ops.await_inputs(probe, call);
            }
            let entered = start;
            self.ops.started += 1;
            self.ops.top = probe.write(|state, writer| {
                let top =
                    self.start_top_level(probe, state, writer, call, (&name, schema), entered);
                if probe.recorder.is_debugging() {
                    self.begin_examining(probe, state, call);
                }
                start = probe.recorder.now();
                state.steps.charge(start.ns_since(entered));
                state.sampler.count(1, start.ns_since(entered));
                top
            });
            self.overhead_ns += start.ns_since(entered);
            if let Some(site) = self.ops.top.as_ref().and_then(|top| top.site) {
                start = self.ops.enter_device(probe, site, start);
            }
            self.overhead_ns += std::mem::take(&mut self.ops.waited_ns);
        } else if let Some(top) = &mut self.ops.top {
            if schema.is_random(call) {
                top.identity = None;
            }
            top.flags |= schema.flags() & OpFlags::INFORMATIVE;
            if top.autocasts
                && schema.kind == Kind::Copy
                && self.ops.open.len() == 1
                && let Some(Value::Tensor(source)) = call.inputs().next()
            {
                casts = self
                    .ops
                    .arguments
                    .iter()
                    .position(|argument| argument.tensor == source.address());
            }
            let arguments =
                call.inputs().enumerate().take(if schema.may_write() { usize::MAX } else { 0 });
            for (_, written) in arguments.filter(|&(position, _)| schema.writes(call, position)) {
                written.for_each_tensor(&mut |tensor| {
                    self.ops.inner_writes.extend(tensor.storage().map(|storage| storage.address()));
                });
            }
        }
        self.ops.clock = start;
        self.ops.open.push(Open {
            record: call.address(),
            name,
            start,
            inner_before: self.ops.inner,
            casts,
        });
    }

    pub fn end_op(&mut self, probe: &Probe, call: &Call<'_>) {
        let Some(Open { name, start, inner_before, casts, .. }) = self.ops.open.pop() else {
            return;
        };
        let end = probe.recorder.now();
        let (depth, inner) =
            (self.ops.open.len().min(u16::MAX.into()) as u16, self.ops.inner - inner_before);
        let callback_ns = self.ops.callback_cost.estimate_ns();
        let duration_ns = CallbackCost::without(end.ns_since(start), inner * callback_ns);
        self.ops.clock = end;
        if depth > 0 {
            self.ops.inner += 1;
            if let Some(argument) = casts.and_then(|position| self.ops.arguments.get_mut(position))
            {
                argument.cast_ns += duration_ns;
            }
            let op =
                InnerOp { name: NameId::default(), thread: thread_id(), depth, start, duration_ns };
            self.ops.deferred.push(Deferred::Inner(name, op));
            if self.ops.deferred.len() >= MOST_DEFERRED {
                probe.write(|state, writer| self.ops.write_deferred(state, writer));
                self.ops.deferred.clear();
            }
            return;
        }
        if let Some(mut top) = self.ops.top.take() {
            let entering_ns = std::mem::take(&mut self.ops.timer_ns);
            let left =
                top.site.map_or(end, |site| self.ops.leave_device(probe, call, site, &mut top));
            let waited_ns = std::mem::take(&mut self.ops.waited_ns);
            probe.write(|state, writer| {
                if top.window == state.window {
                    self.ops.write_deferred(state, writer);
                    end::record(
                        probe,
                        state,
                        writer,
                        &mut self.ops,
                        call,
                        top,
                        (start, duration_ns),
                    );
                    state.lineage.sweep(writer, &mut self.dead, end);
                    let measured = probe.recorder.now().ns_since(left);
                    self.ops.callback_cost.learn(measured);
                    let measured =
                        measured + entering_ns + left.ns_since(end).saturating_sub(waited_ns);
                    let spent = measured + callback_ns + (end.ns_since(start) - duration_ns);
                    state.steps.active_until(end, spent);
                    state.sampler.count(0, spent);
                    self.overhead_ns += spent + waited_ns;
                    state.pace_ops(probe, writer, end);
                }
            });
        }
        if self.ops.examined.is_open {
            self.finish_examining(probe);
        }
        self.ops.arguments.clear();
        self.ops.scalars.clear();
        self.ops.inner_writes.clear();
        self.ops.deferred.clear();
    }
}
