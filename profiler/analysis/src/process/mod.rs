//! The analysis of one process's stream.
//!
//! This file hands each record to whatever counts it. [`stretches`] decides where steps begin and
//! end, and [`digest`] sums up.

mod coverage;
mod digest;
mod reported;
mod stretches;

use std::mem;

use dltop_trace::{
    EscapeKind, Heap, MarkKind, Op, OpFlags, OuterOp, Phase, Process, RangeKind, Record, Role,
    Sees, StreamId, Timestamp,
};

pub(crate) use digest::Digest;

use crate::definitions::Definitions;
use crate::device::Tracker;
use crate::graph::Builder;
use crate::op_totals::{Counted, OpTotals};
use crate::profile::Profiler;
use crate::rules::Detectors;
use crate::rules::nan_origin::NanOrigins;
use crate::rules::repeated_load::Loads;
use crate::rules::repeats::Repeats;
use crate::spans::SpanTotals;
use crate::timeline::Part;
use crate::usage::Ledger;
use crate::{LiveBytes, Options, Step, StepFigures};
use coverage::Coverage;
use reported::Reported;
use stretches::Steps;

/// What is kept apart for each [`Part`] of a run.
#[derive(Default)]
struct PartOfRun {
    figures: StepFigures,
    peak_bytes: u64,
    detectors: Detectors,
    coverage: Coverage,
}

pub(crate) struct ProcessAnalysis {
    stream: StreamId,
    process: Process,
    definitions: Definitions,
    options: Options,
    ops: OpTotals,
    spans: SpanTotals,
    /// The time of the spans inside the op that comes next.
    nested_ns: u64,
    device: Tracker,
    ledger: Option<Ledger>,
    profiler: Option<Profiler>,
    graphs: Builder,
    repeats: Repeats,
    loads: Loads,
    nans: NanOrigins,
    /// The stretch under way, which is a step if `step_began` is set.
    current: Step,
    step_began: Option<Timestamp>,
    /// When the first op of the stretch started, and its last one ended.
    span: Option<(Timestamp, Timestamp)>,
    last_seen: Timestamp,
    steps: Steps,
    parts: [PartOfRun; 3],
    reported: Reported,
    live: LiveBytes,
    peak_bytes: u64,
    is_sampled: bool,
    starts_late: bool,
    has_long_steps: bool,
    last_step_was_bare: bool,
    /// Whether another process has been paused since the last step ended.
    was_held_up: bool,
    /// Whether it is a pool's worker that has run no op since it finished a task.
    is_between_tasks: bool,
}

impl ProcessAnalysis {
    pub fn new(stream: StreamId, process: Process, options: Options) -> Self {
        Self {
            stream,
            process,
            definitions: Definitions::default(),
            options,
            ops: OpTotals::default(),
            spans: SpanTotals::default(),
            nested_ns: 0,
            device: Tracker::default(),
            ledger: options.usage.then(Ledger::default),
            profiler: options.profile.then(Profiler::default),
            graphs: Builder::default(),
            repeats: Repeats::default(),
            loads: Loads::default(),
            nans: NanOrigins::default(),
            current: Step::default(),
            step_began: None,
            span: None,
            last_seen: Timestamp::default(),
            steps: Steps::default(),
            parts: Default::default(),
            reported: Reported::default(),
            live: LiveBytes::default(),
            peak_bytes: 0,
            is_sampled: false,
            starts_late: false,
            has_long_steps: false,
            last_step_was_bare: false,
            was_held_up: false,
            is_between_tasks: false,
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn role(&self) -> Role {
        self.process.role
    }

    pub fn introduction(&self) -> &Process {
        &self.process
    }

    pub fn has_steps(&self) -> bool {
        self.steps.captured > 0 || self.steps.skipped.steps > 0
    }

    /// Whether its stream would be whole if it were killed now.
    pub fn is_between_tasks(&self) -> bool {
        self.is_between_tasks
    }

    /// Starts afresh for a program that has gone on from its spans to the runtime.
    pub fn revise(&mut self, process: Process) {
        if self.has_only_spans() && !process.sees.contains(Sees::SPANS) {
            let reported = mem::take(&mut self.reported);
            *self = Self { reported, ..Self::new(self.stream, process, self.options) };
        }
    }

    fn has_only_spans(&self) -> bool {
        self.process.sees.contains(Sees::SPANS)
    }

    pub fn feed(&mut self, record: Record) {
        self.graphs.feed(&record, &mut self.definitions, self.process.sees);
        self.profiler.iter_mut().for_each(|profiler| profiler.note(&record));
        self.nans.feed(&record, self.step_began.map(|_| self.current.index), &self.definitions);
        self.device.feed(&record);
        let figures = &mut self.current.figures;
        match record {
            Record::Op(op) => self.op(&op),
            Record::InnerOp(op) => {
                let counted = self.ops.count(op.name, op.thread, op.depth, op.duration_ns);
                self.profiler.iter_mut().for_each(|profiler| profiler.inner_op(&op, counted));
            }
            Record::Nested(nested) => self.nested_ns = nested.duration_ns,
            Record::OuterOp(op) => self.ops.count_whole(op),
            Record::Range(range) if range.kind == RangeKind::Input => {
                figures.input_ns = figures.input_ns.saturating_add(range.duration_ns);
            }
            Record::Escape(escape) if escape.kind != EscapeKind::Read => {
                self.repeats.used_otherwise(escape.producer);
            }
            Record::Load(load) => {
                self.last_seen = self.last_seen.max(load.start);
                let part = self.step_began.map_or(Part::OutsideSteps, |_| self.step_part());
                self.loads.add(&load, part, &mut self.definitions);
            }
            Record::Mark(mark) if mark.kind == MarkKind::PeerPaused => self.was_held_up = true,
            Record::Mark(mark) if mark.kind == MarkKind::TaskDone => self.is_between_tasks = true,
            Record::FirstUse(used) => self.loads.used(used.resource),
            Record::Skipped(skipped) => self.skip(skipped),
            Record::StepBegin(begin) => {
                self.end_outside();
                if begin.index == 0 && self.has_only_spans() {
                    self.discount_steps();
                }
                (self.current.index, self.step_began) = (begin.index, Some(begin.time));
            }
            Record::StepEnd(end) => self.end_step(&end),
            Record::Alloc(alloc) if self.live.take(&alloc) => {
                let from_system = (alloc.from == Heap::System).then_some(alloc.bytes);
                figures.allocations += u64::from(from_system.is_some());
                figures.reuses += u64::from(alloc.from == Heap::Pool);
                figures.allocated_bytes =
                    figures.allocated_bytes.saturating_add(from_system.unwrap_or(0));
                self.note_peak();
                self.ledger.iter_mut().for_each(|ledger| ledger.taken(from_system, self.live.0));
            }
            Record::Free(free) => _ = self.live.give_back(&free),
            Record::Gauges(gauges) => {
                self.current.pool_bytes = gauges.pool_bytes;
                self.current.cache_bytes = gauges.cache_bytes;
                self.live = LiveBytes(gauges.live_bytes);
                self.note_peak();
            }
            Record::Metric(it) => self.reported.metric(self.definitions.name(it.name), it.value),
            Record::Switch(it) => self.reported.switch(self.definitions.name(it.name), it.on),
            definition => self.definitions.define(definition),
        }
    }

    fn op(&mut self, op: &Op) {
        let own_ns = op.duration_ns.saturating_sub(mem::take(&mut self.nested_ns));
        self.is_between_tasks = false;
        let counted = if self.has_only_spans() {
            let (name, duration_ns) = (op.name, op.duration_ns);
            self.ops.count_whole(OuterOp { name, duration_ns, self_ns: own_ns });
            self.spans.count(op, own_ns);
            // A span ends after those inside it.
            self.span = self.span.map(|(start, end)| (start.min(op.start), end));
            Counted { self_ns: own_ns, namesake_ns: None }
        } else {
            self.ops.count(op.name, op.thread, 0, op.duration_ns)
        };
        let figures = &mut self.current.figures;
        let works = !op.flags.intersects(OpFlags::VIEW | OpFlags::DELIBERATE);
        let sizes =
            op.outputs.iter().filter(|_| works).map(|each| self.definitions.bytes(each.layout));
        let result_bytes = sizes.fold(0, u64::saturating_add);
        self.ledger.iter_mut().for_each(|ledger| ledger.op(op, result_bytes));
        if let Some(profiler) = &mut self.profiler {
            profiler.op(op, counted, result_bytes, &self.definitions);
        }
        figures.working_ops += u64::from(works);
        figures.result_bytes = figures.result_bytes.saturating_add(result_bytes);
        figures.cache_hits += u64::from(op.flags.contains(OpFlags::CACHE_HIT));
        figures.cache_misses += u64::from(op.flags.contains(OpFlags::CACHE_MISS));
        let time = match op.phase {
            Phase::Backward => Some(&mut figures.backward_ns),
            Phase::Optimizer => Some(&mut figures.optimizer_ns),
            // The wait for the batch holds it.
            Phase::Input => None,
            _ => Some(&mut figures.forward_ns),
        };
        time.into_iter().for_each(|time| *time = time.saturating_add(own_ns));
        let end = Timestamp(op.start.0.saturating_add(op.duration_ns));
        self.span = Some((self.span.map_or(op.start, |(start, _)| start), end));
        self.last_seen = self.last_seen.max(end);

        if self.graphs.is_full() {
            self.end_long_stretch();
        }
    }

    fn note_peak(&mut self) {
        self.current.peak_bytes = self.current.peak_bytes.max(self.live.0);
        self.peak_bytes = self.peak_bytes.max(self.live.0);
    }
}
