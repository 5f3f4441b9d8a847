//! Turns events, in the order of their starts, into the records of one process.

mod device;
mod memory;
mod ops;
mod out;
mod python;
mod spans;
mod steps;
mod tensors;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use dltop_trace::{
    DeviceWait, End, Kernel, KernelTiming, NameId, OpId, Record, StackId, StepCause, ThreadId,
};
use foldhash::HashMap;

use crate::chrome::{Dialect, StepSpans};
use crate::event::{Event, Kind};
use crate::execution::Lineage;
use crate::names::{self, Role};
use crate::texts::StringTable;
use device::Device;
use memory::Memory;
use out::RecordWriter;
use python::Callees;
use spans::Thread;
use steps::Steps;
use tensors::Tensors;

/// What a trace's events refer to.
pub(crate) struct Context {
    pub dialect: Dialect,
    pub names: StringTable,
    pub shapes: StringTable,
    pub lineage: Option<Lineage>,
    pub step_spans: StepSpans,
    /// The time of the first event. `None` if the times only give an order.
    pub origin: Option<i64>,
}

pub(crate) struct Replay<'a> {
    out: RecordWriter<'a>,
    dialect: Dialect,
    origin: i64,
    threads: Vec<Thread>,
    /// The end time and the thread of each open span, so that records are written in time order.
    ends: BinaryHeap<Reverse<(u64, u32)>>,
    last_time: u64,
    /// For each name seen so far, its role and whether it names a view op.
    roles: Vec<Option<(Role, bool)>>,
    callees: Callees,
    tensors: Tensors,
    device: Device,
    steps: Steps,
    step_spans: StepSpans,
    /// The forward op for each autograd sequence number, and the one thread that those belong to.
    forward: BTreeMap<u64, Option<(OpId, Option<StackId>)>>,
    forward_thread: Option<u32>,
    memory: Memory,
    /// Synthetic stacks, for ops that have none.
    sites: HashMap<u64, Option<StackId>>,
}

impl<'a> Replay<'a> {
    pub fn new(context: Context, sink: &'a mut dyn FnMut(Record)) -> Self {
        let Context { dialect, names, shapes, lineage, step_spans, origin } = context;
        let mut steps = Steps::default();
        steps.uses_optimizer_steps = dialect.is_pytorch()
            && !names.any_starts_with(names::STEP)
            && names.any_starts_with(names::OPTIMIZER_STEP);
        let mut out = RecordWriter::new(sink, names, origin.is_some());
        if steps.uses_optimizer_steps {
            steps.begin(None, 0, &mut out);
        }
        let tensors = Tensors::new(shapes, dialect.evidence.kernels, lineage);
        Self {
            out,
            dialect,
            origin: origin.unwrap_or(0),
            threads: Vec::new(),
            ends: BinaryHeap::new(),
            last_time: 0,
            roles: Vec::new(),
            callees: Callees::default(),
            tensors,
            device: Device::default(),
            steps,
            step_spans,
            forward: BTreeMap::new(),
            forward_thread: None,
            memory: Memory::default(),
            sites: HashMap::default(),
        }
    }

    pub fn event(&mut self, event: &Event) {
        let Some(kind) = self.dialect.interpret(event, &self.out.names) else { return };
        let start = event.start.saturating_sub(self.origin).max(0) as u64;
        let end = start.saturating_add(event.duration);
        let thread = event.thread as usize;
        self.advance(start);
        self.last_time = self.last_time.max(end);
        if thread >= self.threads.len() {
            self.threads.resize_with(thread + 1, Thread::default);
        }
        let (name, duration_ns) = (NameId(event.name), event.duration);
        match kind {
            Kind::Python { called_from } => {
                self.threads[thread].calls.push(start, end, event.name, called_from);
            }
            Kind::Launch { correlation } => {
                self.launch(event, start, correlation);
                let wait = DeviceWait {
                    name,
                    thread: ThreadId(event.thread),
                    start: self.out.time(start),
                    duration_ns,
                    is_own: None,
                };
                self.device.call(correlation, wait, &mut self.out);
            }
            Kind::Kernel { kind, device, stream, correlation } => {
                let start = self.out.time(start);
                let kernel = Kernel {
                    device,
                    stream,
                    start,
                    duration_ns,
                    ..Kernel::new(name, kind, KernelTiming::Traced)
                };
                self.device.kernel(correlation, kernel, &mut self.out);
            }
            Kind::Memory { device, .. } => {
                // Host and device memory in one figure would mean nothing.
                if device.is_some() == self.dialect.evidence.device_memory {
                    self.memory.event(event, start, &mut self.out);
                }
            }
            _ => self.begin(&Event { kind, ..*event }, start),
        }
        self.device.release(start, &mut self.out);
    }

    /// Replays a node of an execution trace that has no Kineto trace.
    pub fn node(&mut self, index: usize) {
        let event = self.tensors.lineage.as_ref().and_then(|lineage| lineage.nodes.event(index));
        if let Some(event) = event {
            self.event(&event);
        }
    }

    pub fn finish(mut self) {
        self.advance(u64::MAX);
        (0..self.threads.len()).for_each(|thread| self.close_spans(thread as u32, u64::MAX, 1));
        self.steps.end(StepCause::Abandoned, self.last_time, &mut self.out);
        self.device.release(u64::MAX, &mut self.out);
        self.memory.finish(&mut self.out);
        self.out.emit(End { failure: None, time: self.out.time(self.last_time) });
    }

    fn advance(&mut self, now: u64) {
        while let Some(&Reverse((end, thread))) = self.ends.peek().filter(|next| next.0.0 < now) {
            self.ends.pop();
            self.close_spans(thread, end + 1, 0);
        }
    }
}
