//! Builds the [`Detail`] of a stretch from its records.

use std::mem;
use std::sync::Arc;

use dltop_trace::debug::OpFacts;
use dltop_trace::{
    Measured, NameId, Op, Phase, Record, Scalars, Sees, StackId, StepCause, StepEnd, ThreadId,
    Timestamp,
};
use foldhash::HashMap;

use crate::LiveBytes;
use crate::definitions::Definitions;
use crate::detail::{Detail, LoopId, Operand, Span, SpanKind, Stack, StackFrame, Traced};
use crate::graph::SiteKey;

/// The spans, kernels and changes in memory that a stretch keeps, of each.
const MOST_EVENTS: usize = 1 << 21;

/// Reads stretches of one process. It keeps their definitions, so each file is parsed once.
pub struct DetailReader {
    definitions: Definitions,
    stacks: HashMap<StackId, Arc<Stack>>,
    detail: Detail,
    scalars: Option<Scalars>,
    measured: Option<Measured>,
    nested_ns: u64,
    taken_bytes: u64,
    live: LiveBytes,
}

impl Default for DetailReader {
    fn default() -> Self {
        Self {
            definitions: Definitions::default(),
            stacks: HashMap::default(),
            detail: empty(Sees::empty(), Vec::new()),
            scalars: None,
            measured: None,
            nested_ns: 0,
            taken_bytes: 0,
            live: LiveBytes::default(),
        }
    }
}

impl DetailReader {
    /// Takes in the next record.
    pub fn feed(&mut self, record: Record) {
        match record {
            Record::Op(op) => self.op(op),
            Record::InnerOp(op) => {
                self.span(op.name, op.thread, SpanKind::Inner(op.depth), op.start, op.duration_ns);
            }
            Record::Range(it) => {
                self.span(it.name, it.thread, SpanKind::Range(it.kind), it.start, it.duration_ns);
            }
            Record::DeviceWait(it) => {
                self.span(it.name, it.thread, SpanKind::Wait, it.start, it.duration_ns);
            }
            Record::Kernel(kernel) if self.detail.kernels.len() < MOST_EVENTS => {
                self.detail.kernels.push((self.definitions.name(kernel.name), kernel));
            }
            Record::Nested(nested) => self.nested_ns = nested.duration_ns,
            Record::Scalars(scalars) => self.scalars = Some(scalars),
            Record::Measured(measured) => self.measured = Some(measured),
            Record::Alloc(alloc) => {
                self.taken_bytes = self.taken_bytes.saturating_add(alloc.bytes);
                if self.live.take(&alloc) {
                    self.note_memory(alloc.time);
                }
            }
            Record::Free(free) if self.live.give_back(&free) => self.note_memory(free.time),
            Record::Gauges(gauges) => self.live = LiveBytes(gauges.live_bytes),
            Record::StepEnd(end) if end.cause != StepCause::Abandoned => self.name_step_loops(&end),
            Record::Process(process) => self.detail.sees = process.sees,
            definition => self.definitions.define(definition),
        }
    }

    /// Says that the stretch begins here, with tensors holding `live_bytes`. What came before only
    /// explains its ops, and only if it `adjoins` the stretch.
    pub fn begin(&mut self, adjoins: bool, live_bytes: u64) {
        self.live = LiveBytes(live_bytes);
        let detail = &mut self.detail;
        if !adjoins {
            detail.ops.clear();
        }
        detail.first = detail.ops.len();
        (detail.spans, detail.kernels, detail.memory) = Default::default();
    }

    /// Gives the stretch, and is ready for another.
    pub fn finish(&mut self) -> Detail {
        let next = empty(self.detail.sees, self.detail.step_loops.clone());
        let mut detail = mem::replace(&mut self.detail, next);
        // A kernel may be written well after the stretch that launched it.
        let first = detail.ops.get(detail.first).map(|op| op.id);
        detail.kernels.retain(|(_, kernel)| kernel.op.is_none() || kernel.op >= first);
        (self.scalars, self.taken_bytes) = (None, 0);
        detail
    }

    fn note_memory(&mut self, time: Timestamp) {
        if self.detail.memory.len() < MOST_EVENTS {
            self.detail.memory.push((time, self.live.0));
        }
    }

    fn span(&mut self, name: NameId, thread: ThreadId, kind: SpanKind, start: Timestamp, ns: u64) {
        if self.detail.spans.len() < MOST_EVENTS {
            let name = self.definitions.name(name);
            self.detail.spans.push(Span { name, thread, kind, start, duration_ns: ns });
        }
    }

    fn name_step_loops(&mut self, end: &StepEnd) {
        let levels = self.definitions.step_loops(end);
        self.detail.step_loops =
            levels.iter().map(|level| LoopId(level.file, level.found.number)).collect();
    }

    fn op(&mut self, op: Op) {
        let scalars = self.scalars.take().filter(|scalars| scalars.thread == op.thread);
        let taken_bytes = mem::take(&mut self.taken_bytes);
        if self.detail.ops.last().is_some_and(|last| last.id >= op.id) {
            return;
        }
        let stack = op.stack.map(|stack| self.stack(stack));
        let measured = self.measured.take().filter(|measured| measured.op == op.id).map(Box::new);
        let Self { detail, definitions, .. } = self;
        let last_span = detail.ops[detail.first..].last().map_or(0, |last| last.spans.end);
        let forward = op.forward.and_then(|forward| detail.position(forward));
        let inputs = op.inputs.iter().map(|input| Operand {
            from: detail.position(input.producer),
            value: (input.value, input.output),
            offset: input.offset,
            tensor: definitions.tensor(input.layout),
            flags: input.flags,
        });
        // The adding up of gradients has no forward op, and serves the backward op before it.
        let is_backward = |phase| phase == Phase::Backward;
        let served = detail
            .ops
            .len()
            .checked_sub(1)
            .filter(|&last| is_backward(op.phase) && is_backward(detail.ops[last].phase));
        let scope = op.scope.map(|scope| definitions.name(scope));
        let traced = Traced {
            id: op.id,
            name: definitions.name(op.name),
            thread: op.thread,
            phase: op.phase,
            flags: op.flags,
            scope: scope.or_else(|| detail.ops[forward.or(served)?].scope.clone()),
            stack,
            value: op.value,
            forward,
            inputs: inputs.collect(),
            outputs: op.outputs.iter().map(|output| definitions.tensor(output.layout)).collect(),
            scalars: scalars.map(|scalars| scalars.values.into_vec()).unwrap_or_default(),
            start: op.start,
            duration_ns: op.duration_ns,
            nested_ns: mem::take(&mut self.nested_ns),
            taken_bytes,
            measured,
            is_redundant: OpFacts::of(&op, None).is_redundant,
            spans: last_span..detail.spans.len(),
            site: op.stack.map(|stack| SiteKey { stack, op: op.name }),
        };
        detail.ops.push(traced);
    }

    fn stack(&mut self, id: StackId) -> Arc<Stack> {
        if let Some(stack) = self.stacks.get(&id) {
            return stack.clone();
        }
        let levels = self.definitions.levels(id);
        let definitions = &self.definitions;
        let frames = definitions.own_frames(Some(id)).map(|frame| {
            let own = levels.iter().filter(|level| level.caller == frame.caller);
            let loops = own.map(|level| {
                (LoopId(level.file, level.found.number), definitions.loop_place(level))
            });
            StackFrame {
                place: definitions.place(&frame.location),
                caller: frame.caller,
                loops: loops.collect(),
            }
        });
        let mut frames: Vec<_> = frames.collect();
        frames.reverse();
        self.stacks.entry(id).or_insert(Arc::new(Stack { id, frames })).clone()
    }
}

fn empty(sees: Sees, step_loops: Vec<LoopId>) -> Detail {
    let (ops, spans, kernels, memory) = Default::default();
    Detail { sees, ops, first: 0, spans, kernels, memory, step_loops }
}
