//! From the runtime's events and the program's spans to trace records.

mod ops;

use std::mem;
use std::sync::Arc;

use dltop_record::{Examination, OpTraits, Recorder, Stop, Writer};
use dltop_trace::debug::inspection::Operands;
use dltop_trace::{
    Alloc, DeviceWait, Escape, EscapeKind, FirstUse, Free, Gauges, GenerationalMap, Heap, Kernel,
    KernelTiming, Load, Mark, MarkKind, Metric, OpId, Phase, Plan, Range, RangeKind, Record,
    StackId, StepBegin, StepCause, StepEnd, Switch, Timestamp, ValueId, events, switches,
};

use crate::backlog::Backlog;
use crate::fields::{EventKind, Fields};
use crate::framework::uses_runtime;
use crate::inbox::{Arrival, Batch, Subject};
use crate::launches::Launches;
use crate::spans::{Entered, Paths, Steps};
use crate::stacks::Stacks;

/// How many calls, and how many values, one generation remembers.
pub(crate) const MAX_REMEMBERED: usize = 1 << 18;

pub(crate) struct Translator {
    recorder: &'static Recorder,
    epoch: u64,
    /// The fields of the current event.
    fields: Fields,
    stacks: Stacks,
    backlog: Backlog,
    launches: Launches,
    /// What each of the runtime's serial numbers was recorded as.
    calls: GenerationalMap<u64, Recorded>,
    values: GenerationalMap<u128, ValueId>,
    /// The segment in which the switches were last listed. Each new viewer begins another.
    switches_listed_in: Option<u64>,
    paths: Paths,
    /// Present until the program uses the runtime. Until then its spans are its ops.
    span_steps: Option<Steps>,
    /// When the first step began, if this recording saw that.
    first_step: Option<Timestamp>,
    in_step: bool,
    overhead_ns: u64,
}

/// The event of an op whose tensors are about to be shown.
pub(crate) struct PendingOp {
    pub fields: Fields,
    pub scope: Option<String>,
    pub start: Timestamp,
}

#[derive(Clone, Copy)]
struct Recorded {
    id: OpId,
    /// Its stack and phase. A value from before the recording has none.
    place: Option<(StackId, Phase)>,
}

impl Translator {
    pub fn new(recorder: &'static Recorder, sources: Vec<(String, Arc<str>)>) -> Self {
        Self {
            recorder,
            epoch: 0,
            fields: Fields::default(),
            stacks: Stacks::new(sources),
            backlog: Backlog::default(),
            launches: Launches::default(),
            calls: GenerationalMap::new(MAX_REMEMBERED),
            values: GenerationalMap::new(MAX_REMEMBERED),
            switches_listed_in: None,
            paths: Paths::default(),
            span_steps: Some(Steps::default()),
            first_step: None,
            in_step: false,
            overhead_ns: 0,
        }
    }

    /// Starts afresh if a new recording has begun, or the program has begun to use the runtime.
    #[inline]
    pub fn follow_epoch(&mut self, writer: &mut Writer) {
        if mem::replace(&mut self.epoch, writer.epoch()) != writer.epoch() {
            self.calls.clear();
            self.values.clear();
            self.backlog = Backlog::default();
            self.launches = Launches::default();
            self.first_step = None;
            self.in_step = false;
            if let Some(steps) = &mut self.span_steps {
                *steps = Steps::default();
            }
        }
        if self.span_steps.is_some() && uses_runtime() {
            self.span_steps = None;
            writer.revise_process();
            if let Some(time) = self.first_step {
                self.begin_first_step(writer, time);
            }
        }
    }

    pub fn begin_first_step(&mut self, writer: &mut Writer, time: Timestamp) {
        self.first_step = Some(time);
        self.begin_step(writer, StepBegin { index: 0, time });
    }

    pub fn span_steps(&mut self) -> Option<&mut Steps> {
        self.span_steps.as_mut()
    }

    /// Writes an entry into a span as an op, in a program that does not use the runtime.
    pub fn span(
        &mut self,
        writer: &mut Writer,
        ended: &Entered,
        enclosing: &mut [Entered],
        (start, end): (Timestamp, Timestamp),
    ) {
        if let Some(steps) = &mut self.span_steps {
            self.paths.write(writer, &mut self.stacks, ended, enclosing, (start, end));
            steps.exit(writer, &ended.id, end);
        }
    }

    /// Translates the arrivals that have waited, unless they belong to an earlier recording.
    pub fn batch(&mut self, writer: &mut Writer, batch: &mut Batch) {
        let is_current = batch.epoch == writer.epoch();
        batch.drain(|arrival, packed| {
            if is_current {
                writer.begin_segment_if_full();
                self.arrival(writer, arrival, |fields| packed.record(fields));
            }
        });
    }

    /// Writes the records that are waiting, as the program ends.
    pub fn finish(&mut self, writer: &mut Writer) {
        if let Some(steps) = &mut self.span_steps {
            steps.finish(writer);
        }
        self.flush(writer);
    }

    /// Counts time as the recorder's own.
    pub fn charge(&mut self, duration_ns: u64) {
        self.overhead_ns += duration_ns;
    }

    /// Translates an arrival, whose fields `read` gives. An op whose tensors are to follow is returned.
    pub fn arrival(
        &mut self,
        writer: &mut Writer,
        arrival: Arrival,
        read: impl FnOnce(&mut Fields),
    ) -> Option<PendingOp> {
        let Arrival {
            metadata, subject, thread, time, scope, callers, duration_ns, cost_ns, ..
        } = arrival;
        let start = Timestamp(time.0.saturating_sub(duration_ns));
        let event_kind = match subject {
            Subject::Event(kind) => kind,
            Subject::Span => {
                let (name, kind) = (writer.name(metadata.name()), RangeKind::Named);
                self.emit(writer, Range { name, thread, kind, start, duration_ns });
                return None;
            }
        };
        if self.switches_listed_in != Some(writer.generation()) {
            self.list_switches(writer, time);
        }
        self.fields.reset();
        (self.fields.thread, self.fields.callers) = (thread, callers);
        read(&mut self.fields);
        self.fields.duration_ns = duration_ns;
        if self.fields.inspected {
            return Some(PendingOp { fields: mem::take(&mut self.fields), scope, start });
        }
        self.translate(writer, event_kind, scope.as_deref(), (start, time));
        self.charge(cost_ns);
        None
    }

    /// Writes such an op, and says whether to pause at it.
    pub fn examine(
        &mut self,
        writer: &mut Writer,
        op: PendingOp,
        operands: &dyn Operands,
    ) -> Option<Stop> {
        self.fields = op.fields;
        // No op is deferred now, and the debugger goes by what has been written.
        self.flush(writer);
        let op = self.op(writer, op.scope.as_deref(), op.start, self.recorder.breaks_at_lines());
        let inputs: Vec<_> = op.inputs.iter().map(|input| input.flags).collect();
        let readings = self.recorder.read_results(op.flags, &inputs, op.outputs.len(), operands);
        let traits = OpTraits { at_zero: ops::at_zero(&self.fields.name), ..OpTraits::default() };
        let examination = Examination { op: &op, inner: &[], traits, operands, readings };
        let mut stop = self.recorder.examine(writer, examination);
        if op.forward.is_none()
            && let Some(stop) = &mut stop
        {
            let whole = self.stacks.whole(writer, &self.fields);
            stop.set_stack(writer, Some(whole));
        }
        self.push_op(writer, op);
        stop
    }

    fn translate(
        &mut self,
        writer: &mut Writer,
        event_kind: EventKind,
        scope: Option<&str>,
        (start, time): (Timestamp, Timestamp),
    ) {
        let Fields { block, bytes, duration_ns, signature, origin, .. } = self.fields;
        if matches!(event_kind, EventKind::Read | EventKind::Step) {
            self.claim_launches(writer, None);
        }
        let (fields, thread) = (&self.fields, self.fields.thread);
        let record: Record = match event_kind {
            EventKind::Op => {
                let op = self.op(writer, scope, start, false);
                return self.push_op(writer, op);
            }
            EventKind::Pass => return self.pass(writer, start),
            EventKind::Step => return self.step(writer, time),
            EventKind::Alloc(from) => {
                let memory = Alloc { thread, block, bytes, from, time };
                match fields.owner {
                    Some(owner) => return self.backlog.allocate_for(writer, owner, memory),
                    None => memory.into(),
                }
            }
            EventKind::Free => {
                let to = if fields.pooled { Heap::Pool } else { Heap::System };
                Free { thread, block, bytes, to, time }.into()
            }
            EventKind::Plan => {
                Plan { thread, signature, origin: origin.into(), build_ns: duration_ns }.into()
            }
            EventKind::Read => match self.calls.get(fields.serial) {
                Some(call) => Escape { producer: call.id, kind: EscapeKind::Read }.into(),
                None => return,
            },
            EventKind::Load => {
                let (resource, stack) =
                    (writer.name(&fields.name), Some(self.stacks.of(writer, fields, true)));
                let (version, cause, phase) = (signature, origin.into(), fields.phase.into());
                Load { resource, version, bytes, cause, thread, stack, phase, start, duration_ns }
                    .into()
            }
            EventKind::FirstUse => FirstUse { resource: writer.name(&fields.name) }.into(),
            EventKind::Wait => {
                let kind =
                    if fields.workers > 0 { MarkKind::FetchFromWorkers } else { MarkKind::Fetch };
                let stack = Some(self.stacks.of(writer, fields, false));
                self.emit(writer, Mark { thread, stack, kind });
                Range {
                    name: writer.name("loader"),
                    thread,
                    kind: RangeKind::Input,
                    start,
                    duration_ns,
                }
                .into()
            }
            EventKind::Launch => return self.launches.launched(fields.launch, thread),
            EventKind::Kernel => {
                if !fields.bus_id.is_empty() {
                    crate::gpu::monitor(self.recorder, &fields.bus_id);
                }
                let (name, kind) = (writer.name(&fields.name), origin.into());
                let start = Timestamp(time.0.saturating_sub(fields.age_ns));
                let launched = Some(Timestamp(start.0.saturating_sub(fields.queued_ns)));
                let timing =
                    if fields.too_short { KernelTiming::TooShort } else { KernelTiming::Events };
                let kernel =
                    Kernel { start, duration_ns, launched, ..Kernel::new(name, kind, timing) };
                let Some(kernel) = self.launches.ran(fields.launch, kernel) else { return };
                kernel.into()
            }
            EventKind::Sync => DeviceWait {
                name: writer.name("cuStreamSynchronize"),
                thread,
                start,
                duration_ns,
                is_own: None,
            }
            .into(),
            EventKind::Switch => {
                Switch { name: writer.name(&fields.name), on: fields.on, time }.into()
            }
            EventKind::Training => {
                let Some(mut record) = events::unpack(&fields.record) else { return };
                if let Record::Activation(activation) = &mut record {
                    let Some(call) = self.calls.get(fields.serial) else { return };
                    activation.op = call.id;
                }
                let model = fields.name.split_once('.').map(|(model, _)| writer.name(model));
                let stack = Some(self.stacks.of(writer, fields, false));
                record.set_training_references([Some(writer.name(&fields.name)), model], stack);
                record
            }
            EventKind::Metric => {
                Metric { name: writer.name(&fields.name), value: fields.value, time }.into()
            }
        };
        self.emit(writer, record);
    }

    fn emit(&mut self, writer: &mut Writer, record: impl Into<Record>) {
        self.backlog.push(writer, record.into(), None);
    }

    fn flush(&mut self, writer: &mut Writer) {
        self.backlog.flush(writer);
    }

    fn begin_step(&mut self, writer: &mut Writer, begin: StepBegin) {
        self.in_step = true;
        self.overhead_ns = 0;
        writer.emit(begin);
    }

    fn step(&mut self, writer: &mut Writer, time: Timestamp) {
        self.flush(writer);
        let Fields { live_bytes, pool_bytes, cache_bytes, index, explicit, .. } = self.fields;
        writer.emit(Gauges { live_bytes, pool_bytes, cache_bytes, time });
        if self.in_step {
            let cause = if explicit { StepCause::Explicit } else { StepCause::Optimizer };
            let stack = Some(self.stacks.of(writer, &self.fields, true));
            let overhead_ns = self.overhead_ns;
            writer.emit(StepEnd { stack, overhead_ns, ..StepEnd::new(cause, time) });
        }
        self.calls.age();
        self.values.age();
        self.begin_step(writer, StepBegin { index: index + 1, time });
    }

    /// A runtime offers its switches when it first reads them, which may be after this starts.
    fn list_switches(&mut self, writer: &mut Writer, time: Timestamp) {
        let Some(offered) = switches::offered() else { return };
        self.switches_listed_in = Some(writer.generation());
        for (name, on) in offered.states() {
            let name = writer.name(name);
            self.emit(writer, Switch { name, on, time });
        }
    }
}
