//! Builds a [`StepTrace`] from the records of one interval and of the one before it.

use std::mem;
use std::sync::Arc;

use dltop_trace::{Capabilities, NameId, Record, StackId, ThreadId, Timestamp};
use foldhash::HashMap;

use crate::Definitions;
use crate::nesting::Level;
use crate::resolve::{Context, Event, MemoryEvent, ResolvedOp, Resolver};
use crate::step_trace::{LoopId, Span, SpanKind, StackFrame, StepTrace, TracedOp};

/// The spans, kernels and changes in memory that a step keeps, of each.
const MAX_EVENTS: usize = 1 << 21;

/// Reads steps of one process in any order. It keeps their definitions, so each file is parsed once.
#[derive(Default)]
pub struct StepReader {
    resolver: Resolver,
    collector: Collector,
}

impl StepReader {
    /// Takes in the next record.
    pub fn feed(&mut self, record: &Record) {
        self.resolver.feed(record, &mut |event, context| self.collector.add(event, context));
    }

    /// Takes in a record from after the step. Only its kernels and its samples are kept.
    pub fn feed_later(&mut self, record: &Record) {
        let last_op = self.collector.step.ops.last().map(|op| op.id);
        self.resolver.feed(record, &mut |event, context| {
            let is_its_own = match event {
                Event::Kernel(kernel) if kernel.op.is_some() => kernel.op <= last_op,
                Event::Kernel(kernel) => {
                    self.collector.times.is_some_and(|(_, end)| kernel.launched < end)
                }
                Event::Sample(sample) => {
                    self.collector.times.is_some_and(|(_, end)| sample.start < end)
                }
                _ => false,
            };
            if is_its_own {
                self.collector.add(event, context);
            }
        });
    }

    /// Says that the step begins here, with `live_bytes` in tensors. The ops before only explain
    /// its own, and only if their interval `adjoins` it.
    pub fn begin(&mut self, adjoins: bool, live_bytes: u64) {
        self.resolver.set_live_bytes(live_bytes);
        let step = &mut self.collector.step;
        if !adjoins {
            step.ops.clear();
        }
        step.first = step.ops.len();
        step.spans.clear();
        step.kernels.clear();
        step.memory.clear();
        step.samples.clear();
        self.collector.times = None;
    }

    /// Returns the step, and is ready for another.
    pub fn finish(&mut self) -> StepTrace {
        self.resolver.seek();
        let mut step = mem::take(&mut self.collector.step);
        step.capabilities = self.resolver.context().process.capabilities;
        // A step under way has no end yet to name its loop, and is likely in that of the last.
        self.collector.step.step_loops.clone_from(&step.step_loops);
        let ops = step.ops.get(step.first).zip(step.ops.last());
        let of_ops = ops.map(|(first, last)| {
            (first.start, Timestamp(last.start.0.saturating_add(last.duration_ns)))
        });
        let (start, end) = self.collector.times.take().or(of_ops).unwrap_or_default();
        step.samples.retain_mut(|(sample, _)| {
            let end = sample.end().min(end);
            sample.start = sample.start.max(start);
            sample.duration_ns = end.ns_since(sample.start);
            sample.duration_ns > 0
        });
        // A kernel may be written well after the step that launched it.
        let first = step.ops.get(step.first).map(|op| op.id);
        step.kernels.retain(|(_, kernel)| match kernel.op {
            Some(_) => kernel.op >= first,
            None => kernel.launched.is_none_or(|launched| launched >= start),
        });
        step
    }
}

impl Default for StepTrace {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::empty(),
            ops: Vec::new(),
            first: 0,
            spans: Vec::new(),
            kernels: Vec::new(),
            memory: Vec::new(),
            samples: Vec::new(),
            step_loops: Vec::new(),
        }
    }
}

#[derive(Default)]
struct Collector {
    step: StepTrace,
    /// When the step began and ended, once it has.
    times: Option<(Timestamp, Timestamp)>,
    stacks: HashMap<Option<StackId>, Arc<[StackFrame]>>,
}

impl Collector {
    fn add(&mut self, event: Event<'_>, context: &Context) {
        let definitions = &context.definitions;
        let step = &mut self.step;
        let mut add_span = |name: NameId, thread: ThreadId, kind, start: Timestamp, duration_ns| {
            if step.spans.len() < MAX_EVENTS {
                let name = definitions.name(name);
                step.spans.push(Span { name, thread, kind, start, duration_ns });
            }
        };
        match event {
            Event::Op(op) => self.add_op(op.clone(), definitions),
            Event::NestedOp(op) => {
                add_span(op.name, op.thread, SpanKind::Inner(op.depth), op.start, op.duration_ns);
            }
            Event::Range(it) => {
                add_span(it.name, it.thread, SpanKind::Range(it.kind), it.start, it.duration_ns);
            }
            Event::DeviceWait(it) => {
                add_span(it.name, it.thread, SpanKind::Wait, it.start, it.duration_ns);
            }
            Event::Kernel(kernel) if step.kernels.len() < MAX_EVENTS => {
                step.kernels.push((definitions.name(kernel.name), kernel.record));
            }
            Event::Memory(&MemoryEvent { time, live_bytes: Some(bytes), .. })
                if step.memory.len() < MAX_EVENTS =>
            {
                step.memory.push((time, bytes));
            }
            Event::Sample(sample)
                if step.samples.len() < MAX_EVENTS && context.is_outside_ops(sample) =>
            {
                step.samples.push((*sample, definitions.sampled_stack(sample.stack)));
            }
            Event::StepEnded(ended) => {
                self.times = Some((ended.start, ended.end));
                step.step_loops = ended.source.loops.iter().map(loop_id).collect();
            }
            _ => {}
        }
    }

    fn add_op(&mut self, mut op: ResolvedOp, definitions: &Definitions) {
        let step = &mut self.step;
        if step.ops.last().is_some_and(|last| last.id >= op.id) {
            return;
        }
        for input in &mut op.inputs {
            input.from = step.position(input.producer);
        }
        let frames = self.stacks.entry(op.stack).or_insert_with(|| frames(op.stack, definitions));
        let first_span = step.ops[step.first..].last().map_or(0, |last| last.spans.end);
        let traced = TracedOp {
            full_name: definitions.name(op.name),
            module: op.scope.map(|scope| definitions.name(scope)),
            frames: frames.clone(),
            forward_position: op.forward.and_then(|forward| step.position(forward)),
            spans: first_span..step.spans.len(),
            op,
        };
        step.ops.push(traced);
    }
}

fn frames(stack: Option<StackId>, definitions: &Definitions) -> Arc<[StackFrame]> {
    let levels = stack.map(|stack| definitions.levels(stack)).unwrap_or_default();
    let frames = definitions.own_frames(stack).map(|frame| {
        let own = levels.iter().filter(|level| level.caller == frame.caller);
        StackFrame {
            place: definitions.place(&frame.location),
            caller: frame.caller,
            loops: own.map(|level| (loop_id(level), definitions.loop_place(level))).collect(),
        }
    });
    let mut frames: Vec<_> = frames.collect();
    frames.reverse();
    frames.into()
}

fn loop_id(level: &Level) -> LoopId {
    LoopId(level.file, level.found.number)
}
