//! The analysis of one process's events.
//!
//! This file hands each event to whatever counts it. [`intervals`] closes steps and what lies
//! between them, and [`digest`] sums up.

mod activities;
mod coverage;
mod digest;
mod intervals;
mod judged;
mod readings;
mod reported;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use dltop_trace::{Heap, MarkKind, OpFlags, Phase, RangeKind, StreamId, Timestamp};

pub(crate) use digest::Digest;
pub(crate) use readings::Readings;

use crate::device::Tracker;
use crate::graph::Builder;
use crate::profile::Profiler;
use crate::resolve::{Context, Event, MemoryChange, MemoryEvent, ResolvedOp};
use crate::time::Threads;
use crate::timeline::Part;
use crate::{Options, Step, compiled};
use judged::{Judged, Outcome};
use reported::Reported;

#[derive(Clone, Default)]
pub(crate) struct ProcessAnalysis {
    stream: StreamId,
    options: Options,
    profiler: Profiler,
    device: Tracker,
    compiled: compiled::Tracker,
    memory: crate::memory::History,
    ranks: crate::ranks::Tracker,
    graphs: Builder,
    threads: Threads,
    /// The test under way, or else the rest of the process, which waits in `outside_tests` meanwhile.
    judged: Judged,
    outside_tests: Option<Box<Judged>>,
    /// The tests that have ended.
    tests: Arc<Outcome>,
    /// The figures of the interval under way, which may prove to be no step.
    current: Step,
    /// The part that this interval belongs to if it is a step of the latest activity.
    likely_part: Part,
    /// When the first op of that interval started, and when its last one ended.
    span: Option<(Timestamp, Timestamp)>,
    first_seen: Option<Timestamp>,
    last_seen: Timestamp,
    /// The latest steps of all activities.
    timeline: VecDeque<Step>,
    /// The index after that of the last step.
    next_index: u64,
    /// How many steps that has had since a captured one, and when it had the last.
    uncaptured_in_a_row: usize,
    last_charted: Timestamp,
    reported: Reported,
    is_sampled: bool,
    watches_nan: bool,
    starts_late: bool,
    /// How often a step has had too many ops for one graph.
    splits: u64,
    /// Whether the interval under way has. Its part of the run is known only when it ends.
    is_split: bool,
    /// Whether ops are left out of the graph.
    skips_graphs: bool,
    /// Whether it is a pool's worker that has run no op since it finished a task.
    is_between_tasks: bool,
    /// The ops of the interval under way that made a batch, and all its ops.
    ops_of_input: [u64; 2],
}

impl ProcessAnalysis {
    pub fn new(stream: StreamId, options: Options) -> Self {
        let mut analysis =
            Self { stream, options, profiler: Profiler::new(options.profile), ..Self::default() };
        analysis.predict_part();
        analysis
    }

    pub fn has_steps(&self) -> bool {
        self.judged.activities.latest.is_some() || self.tests.steps > 0
    }

    /// Whether its stream would be whole if it were killed now.
    pub fn is_between_tasks(&self) -> bool {
        self.is_between_tasks
    }

    #[inline]
    pub fn feed(&mut self, event: Event<'_>, context: &Context) {
        self.profiler.observe(&event, context);
        self.compiled.observe(&event, context);
        self.graphs.observe(&event, context);
        let part = context.step.map_or(Part::OutsideSteps, |_| self.likely_part);
        self.judged.detectors.event(&event, part, context);
        self.judged.training.observe(&event, &context.definitions);
        self.device.observe(&event, self.likely_part, context);
        self.memory.observe(&event, context);
        self.ranks.observe(&event, context);
        let definitions = &context.definitions;
        match event {
            Event::Op(op) => self.add_op(op, context),
            Event::Memory(memory) => self.count_memory(memory),
            Event::Range(range) if range.kind == RangeKind::Input => {
                let input_ns = &mut self.current.figures.input_ns;
                *input_ns = input_ns.saturating_add(range.duration_ns);
            }
            Event::Sample(sample) => {
                self.threads.add_sample(sample, &mut self.judged.activities.times, definitions);
            }
            Event::Load(load) => self.last_seen = self.last_seen.max(load.start),
            Event::Mark(mark) if mark.kind == MarkKind::TaskDone => self.is_between_tasks = true,
            Event::Metric(it) => self.reported.metric(definitions.name(it.name), it.value),
            Event::Switch(it) => self.reported.switch(definitions.name(it.name), it.on),

            Event::StepBegan(time) => {
                self.first_seen.get_or_insert(time);
                self.end_outside(context);
            }
            Event::StepAbandoned => self.end_outside(context),
            Event::StepEnded(step) => self.end_step(step, context),
            Event::StepsWithdrawn => self.withdraw_steps(),
            Event::StepsCounted(counted) => self.count_uncaptured(counted, context),
            Event::Sampled(time) => (self.is_sampled, self.last_seen) = (true, time),
            Event::Test(name) => self.switch_test(name.map(|it| definitions.name(it)), context),
            Event::Gap => self.gap(context),
            Event::LateStart => self.starts_late = true,
            Event::Ended(end) => {
                self.last_seen = end.time;
                self.threads.settle_all(&mut self.judged.activities.times, definitions);
            }
            Event::Restarted => self.restart(),
            _ => {}
        }
    }

    /// Starts afresh for a program that has gone on from its spans to the runtime.
    #[cold]
    fn restart(&mut self) {
        let reported = mem::take(&mut self.reported);
        *self = Self { reported, ..Self::new(self.stream, self.options) };
    }

    fn add_op(&mut self, op: &ResolvedOp, context: &Context) {
        self.is_between_tasks = false;
        self.ops_of_input[0] += u64::from(op.phase == Phase::Input);
        self.ops_of_input[1] += 1;
        self.watches_nan |= op.measured.is_some();
        let figures = &mut self.current.figures;
        figures.working_ops += u64::from(op.is_work());
        figures.result_bytes = figures.result_bytes.saturating_add(op.result_bytes());
        figures.cache_hits += u64::from(op.flags.contains(OpFlags::CACHE_HIT));
        figures.cache_misses += u64::from(op.flags.contains(OpFlags::CACHE_MISS));
        let phase_ns = match op.phase {
            Phase::Backward => Some(&mut figures.backward_ns),
            Phase::Optimizer => Some(&mut figures.optimizer_ns),
            // The wait for the batch includes it.
            Phase::Input => None,
            _ => Some(&mut figures.forward_ns),
        };
        if let Some(phase_ns) = phase_ns {
            *phase_ns = phase_ns.saturating_add(op.duration_ns.saturating_sub(op.nested_ns));
        }
        // A span ends after those inside it, so it can start before the first op that was seen.
        let start = self.span.map_or(op.start, |(start, _)| start.min(op.start));
        let end = Timestamp(op.start.0.saturating_add(op.duration_ns));
        self.span = Some((start, end));
        self.first_seen.get_or_insert(start);
        self.last_seen = self.last_seen.max(end);

        let charged_ns = if self.skips_graphs { None } else { self.graphs.add_op(op, context) };
        if context.uses_device {
            self.device.add_op(op, charged_ns, &context.definitions);
        }
        if self.graphs.is_full() {
            self.split_long_interval(context);
        }
    }

    #[inline]
    fn count_memory(&mut self, memory: &MemoryEvent) {
        let step = &mut self.current;
        match memory.change {
            MemoryChange::Alloc(alloc) if alloc.from == Heap::System => {
                step.figures.allocations += 1;
                step.figures.allocated_bytes =
                    step.figures.allocated_bytes.saturating_add(alloc.bytes);
            }
            MemoryChange::Alloc(alloc) => {
                step.figures.reuses += u64::from(alloc.from == Heap::Pool);
            }
            MemoryChange::Gauges(gauges) => {
                step.pool_bytes = gauges.pool_bytes;
                step.cache_bytes = gauges.cache_bytes;
            }
            MemoryChange::Free(..) => return,
        }
        step.peak_bytes = step.peak_bytes.max(memory.live_bytes.unwrap_or(0));
    }
}
