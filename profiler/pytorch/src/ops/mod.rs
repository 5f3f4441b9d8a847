//! Follows each op from its start to its end.
//!
//! A top-level op's arguments are read as it [`starts`](start), for torch destroys them before the
//! kernel runs, and it is recorded as it [`ends`](end). An op inside it is only timed, and asked
//! whether it writes or draws random numbers.

mod end;
mod start;

use dltop_record::thread_id;
use dltop_trace::{
    Identity, InnerOp, NameId, OpFlags, OpId, Phase, Record, StackId, Timestamp, ValueId,
};

use crate::callbacks::Thread;
use crate::lineage::Contents;
use crate::probe::{Probe, State};
use crate::schema::{Kind, OpName, Schema};
use crate::stacks::Doing;
use crate::torch::{Call, Extent, WeakStorage};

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
}

/// The top-level op that a thread is in.
struct TopLevel {
    name: NameId,
    kind: Kind,
    epoch: u64,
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
}

struct Open {
    record: usize,
    name: OpName,
    start: Timestamp,
}

enum Deferred {
    Inner(OpName, InnerOp),
    Event(Record),
}

#[derive(Default)]
pub struct OpenOps {
    /// Outermost first.
    open: Vec<Open>,
    top: Option<TopLevel>,
    arguments: Vec<Argument>,
    /// The storages that inner ops wrote.
    inner_writes: Vec<usize>,
    /// Events that wait for the top-level op's end, to take the lock once for all.
    deferred: Vec<Deferred>,
}

impl OpenOps {
    pub fn innermost_is(&self, call: &Call<'_>) -> bool {
        self.open.last().is_some_and(|op| op.record == call.address())
    }

    /// Takes the event, if an op is open.
    pub fn defer(&mut self, event: &mut Option<Record>) {
        if !self.open.is_empty() {
            self.deferred.extend(event.take().map(Deferred::Event));
        }
    }

    fn write_deferred(&mut self, state: &mut State, writer: &mut dltop_record::Writer) {
        for deferred in self.deferred.drain(..) {
            match deferred {
                Deferred::Event(event) => writer.emit(event),
                Deferred::Inner(name, op) => {
                    let name = state.name(writer, &name);
                    writer.emit(InnerOp { name, ..op });
                }
            }
        }
    }
}

impl State {
    /// A step has ended.
    pub fn begin_generation(&mut self, dead: &mut Vec<WeakStorage>) {
        self.lineage.begin_generation();
        self.lineage.sweep(dead);
        self.confirmer.begin_step();
    }
}

impl Thread {
    pub fn start_op(&mut self, probe: &Probe, call: &Call<'_>, name: OpName, schema: &Schema) {
        let mut start = probe.recorder.now();
        if self.ops.open.is_empty() {
            let entered = start;
            self.ops.top = probe.write(|state, writer| {
                let top =
                    self.start_top_level(probe, state, writer, call, (&name, schema), entered);
                start = probe.recorder.now();
                state.steps.charge(start.ns_since(entered));
                top
            });
            self.overhead_ns += start.ns_since(entered);
        } else if let Some(top) = &mut self.ops.top {
            if schema.is_random(call) {
                top.identity = None;
            }
            let arguments =
                call.inputs().enumerate().take(if schema.may_write() { usize::MAX } else { 0 });
            for (_, written) in arguments.filter(|&(position, _)| schema.writes(call, position)) {
                written.for_each_tensor(&mut |tensor| {
                    self.ops.inner_writes.extend(tensor.storage().map(|storage| storage.address()));
                });
            }
        }
        self.ops.open.push(Open { record: call.address(), name, start });
    }

    pub fn end_op(&mut self, probe: &Probe, call: &Call<'_>) {
        let Some(Open { name, start, .. }) = self.ops.open.pop() else { return };
        let end = probe.recorder.now();
        let (depth, duration_ns) =
            (self.ops.open.len().min(u16::MAX.into()) as u16, end.ns_since(start));
        if depth > 0 {
            let op =
                InnerOp { name: NameId::default(), thread: thread_id(), depth, start, duration_ns };
            self.ops.deferred.push(Deferred::Inner(name, op));
            if self.ops.deferred.len() >= MOST_DEFERRED {
                probe.write(|state, writer| self.ops.write_deferred(state, writer));
                self.ops.deferred.clear();
            }
            return;
        }
        if let Some(top) = self.ops.top.take() {
            probe.write(|state, writer| {
                if top.epoch == state.epoch {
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
                    state.lineage.sweep(&mut self.dead);
                    let spent = probe.recorder.now().ns_since(end);
                    state.steps.active_until(end, spent);
                    self.overhead_ns += spent;
                }
            });
        }
        self.ops.arguments.clear();
        self.ops.inner_writes.clear();
        self.ops.deferred.clear();
    }
}
