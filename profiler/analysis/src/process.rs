//! The analysis of one process's stream.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use dltop_trace::{
    EscapeKind, Heap, MarkKind, Op, OpFlags, Phase, Process, RangeKind, Record, Sees, Skipped,
    StepCause, StepEnd, StreamId, Timestamp,
};

use crate::definitions::Definitions;
use crate::device::Tracker;
use crate::graph::{Builder, Graph, Stretch};
use crate::op_totals::OpTotals;
use crate::profile::Profiler;
use crate::rules::judge::{Judge, Scale};
use crate::rules::nan_origin::NanOrigins;
use crate::rules::repeated_load::{Loaded, Loads};
use crate::rules::repeats::Repeats;
use crate::rules::{Detectors, imported};
use crate::spans::{self, SpanTotal, SpanTotals};
use crate::timeline::{self, Part, StepLoops};
use crate::usage::Ledger;
use crate::{OpTotal, Options, ProcessSummary, Step, StepFigures, StepLoop, Totals, text};

const MOST_METRICS: usize = 32;

/// All that is known of a process.
#[derive(Clone)]
pub(crate) struct Digest {
    pub process: ProcessSummary,
    pub totals: Totals,
    pub ops: Vec<OpTotal>,
    pub spans: Vec<SpanTotal>,
    pub sources: Vec<(Arc<str>, Arc<str>)>,
    pub blind_spots: Vec<&'static str>,
    pub loaded: Vec<Loaded>,
    /// When its recording began and ended, in nanoseconds since 1970.
    pub life: (u64, u64),
}

/// What is kept apart for each [`Part`] of a run.
#[derive(Default)]
struct PartOfRun {
    figures: StepFigures,
    peak_bytes: u64,
    detectors: Detectors,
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
    /// The steps that were captured, and those that were not.
    steps: u64,
    skipped: StepLoop,
    parts: [PartOfRun; 3],
    step_loops: StepLoops,
    timeline: VecDeque<Step>,
    metrics: BTreeMap<Arc<str>, VecDeque<f64>>,
    switches: BTreeMap<Arc<str>, bool>,
    live_bytes: u64,
    peak_bytes: u64,
    is_sampled: bool,
    has_long_steps: bool,
    last_step_was_bare: bool,
    /// Whether another process has been paused since the last step ended.
    was_held_up: bool,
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
            steps: 0,
            skipped: StepLoop::default(),
            parts: Default::default(),
            step_loops: StepLoops::default(),
            timeline: VecDeque::new(),
            metrics: BTreeMap::new(),
            switches: BTreeMap::new(),
            live_bytes: 0,
            peak_bytes: 0,
            is_sampled: false,
            has_long_steps: false,
            last_step_was_bare: false,
            was_held_up: false,
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// Starts afresh for a program that has gone on from its spans to the runtime.
    pub fn revise(&mut self, process: Process) {
        if self.has_only_spans() && !process.sees.contains(Sees::SPANS) {
            let metrics = mem::take(&mut self.metrics);
            *self = Self { metrics, ..Self::new(self.stream, process, self.options) };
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
                let self_ns = self.ops.count(op.name, op.thread, op.depth, op.duration_ns);
                self.profiler.iter_mut().for_each(|profiler| profiler.inner_op(&op, self_ns));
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
            Record::Alloc(alloc) if alloc.from != Heap::Unwatched => {
                let from_system = (alloc.from == Heap::System).then_some(alloc.bytes);
                figures.allocations += u64::from(from_system.is_some());
                figures.reuses += u64::from(alloc.from == Heap::Pool);
                figures.allocated_bytes =
                    figures.allocated_bytes.saturating_add(from_system.unwrap_or(0));
                self.set_live(self.live_bytes.saturating_add(alloc.bytes));
                self.ledger
                    .iter_mut()
                    .for_each(|ledger| ledger.taken(from_system, self.live_bytes));
            }
            Record::Free(free) if free.to != Heap::Unwatched => {
                self.live_bytes = self.live_bytes.saturating_sub(free.bytes);
            }
            Record::Gauges(gauges) => {
                self.current.pool_bytes = gauges.pool_bytes;
                self.current.cache_bytes = gauges.cache_bytes;
                self.set_live(gauges.live_bytes);
            }
            Record::Metric(metric) => {
                let name = self.definitions.name(metric.name);
                if self.metrics.len() < MOST_METRICS || self.metrics.contains_key(&name) {
                    timeline::append(self.metrics.entry(name).or_default(), metric.value);
                }
            }
            Record::Switch(switch) if self.switches.len() < MOST_METRICS => {
                self.switches.insert(self.definitions.name(switch.name), switch.on);
            }
            definition => self.definitions.define(definition),
        }
    }

    /// Events are missing here, or no more will come. The step under way is not measured.
    pub fn gap(&mut self) {
        self.end_outside();
        self.ops.forget_open_ops();
        self.nested_ns = 0;
        self.profiler.iter_mut().for_each(Profiler::gap);
        self.forget();
    }

    pub fn end(&mut self, time: Timestamp) {
        self.last_seen = time;
        self.gap();
    }

    pub fn digest(&self) -> Digest {
        let (part, measured_steps) = Part::measured(self.steps, self.options.warm_up_steps);
        let sees = self.process.sees;
        let waste = self.repeats.waste(part);
        let measured = StepFigures {
            redundant_ops: waste.ops,
            avoidable_ns: waste.paid_ns,
            absorbed_ns: waste.absorbed_ns,
            ..self.parts[part as usize].figures
        };
        let duration_ns = measured.duration_ns.saturating_add(waste.absorbed_ns);
        let step_loops = self.step_loops.list(part);
        let scale =
            Scale { pid: self.pid(), sees, part, step_loops: step_loops.clone(), duration_ns };
        let mut judge = Judge::new(&self.definitions, &scale);
        let mut findings = self.repeats.findings(&mut judge);
        findings.extend(self.parts[part as usize].detectors.findings(&mut judge));
        findings.extend(self.nans.finding(self.pid()));
        imported::qualify(&mut findings, sees, measured.per(measured_steps));
        let device =
            sees.contains(Sees::KERNELS).then(|| self.device.summary(part, &self.definitions));
        let mut whole = self.current.figures;
        self.parts.iter().for_each(|part| whole.add(&part.figures));
        let began = self.process.started_unix_ns;
        let ops = self.ops.list(&self.definitions, &waste.ops_by_name);
        let redundant_ops = waste.ops_by_name.values().sum();
        let series =
            |(name, values): (&Arc<str>, &VecDeque<f64>)| (name.clone(), values.clone().into());
        let profile =
            self.profiler.as_ref().map(|all| all.profile(part, &self.repeats, &self.definitions));
        Digest {
            totals: Totals {
                ops: ops.iter().map(|op| op.calls).sum(),
                redundant_ops: sees.contains(Sees::IDENTITY).then_some(redundant_ops),
                cache_hits: sees.contains(Sees::CACHE).then_some(whole.cache_hits),
                allocations: sees.contains(Sees::ALLOCATIONS).then_some(whole.allocations),
            },
            ops,
            spans: self.spans.list(&self.definitions),
            sources: self.definitions.user_sources(),
            blind_spots: self.blind_spots().chain(judge.blind_spots).collect(),
            loaded: self.loads.list(&self.definitions),
            life: (began, began.saturating_add(self.last_seen.0)),
            process: ProcessSummary {
                stream: self.stream,
                profile: profile.unwrap_or_default().into(),
                pid: self.pid(),
                rank: self.process.rank,
                role: self.process.role,
                framework: text::harmless(&self.process.framework).into(),
                sees,
                steps: self.steps + self.skipped.steps,
                skipped: self.skipped,
                is_sampled: self.is_sampled,
                watches_nan: self.nans.is_watched,
                measured_steps,
                measured,
                step_loops,
                whole: StepFigures { redundant_ops, ..whole },
                peak_bytes: sees.contains(Sees::ALLOCATIONS).then_some(self.peak_bytes),
                measured_peak_bytes: self.parts[part as usize].peak_bytes,
                findings,
                device,
                usage: self
                    .ledger
                    .iter()
                    .flat_map(|all| all.list(part, &self.definitions))
                    .collect(),
                timeline: self.timeline.iter().copied().collect(),
                metrics: self.metrics.iter().map(series).collect(),
                switches: self.switches.clone(),
            },
        }
    }

    fn blind_spots(&self) -> impl Iterator<Item = &'static str> {
        let sites = "The program has too many call stacks: the later ones were not looked at.";
        let steps = "Some steps have too many ops to be compared whole: repeats that lie far \
                     apart were missed.";
        let spots = [(self.repeats.overflowed, sites), (self.has_long_steps, steps)];
        let spots = spots.into_iter().chain([(!self.spans.is_empty(), spans::BLIND_SPOT)]);
        spots.filter_map(|(holds, sentence)| holds.then_some(sentence))
    }

    fn op(&mut self, op: &Op) {
        let own_ns = op.duration_ns.saturating_sub(mem::take(&mut self.nested_ns));
        let self_ns = if self.has_only_spans() {
            let (name, duration_ns) = (op.name, op.duration_ns);
            self.ops.count_whole(dltop_trace::OuterOp { name, duration_ns, self_ns: own_ns });
            self.spans.count(op, own_ns);
            // A span ends after those inside it.
            self.span = self.span.map(|(start, end)| (start.min(op.start), end));
            own_ns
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
            profiler.op(op, self_ns, result_bytes, &self.definitions);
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
            if self.step_began.is_none() {
                return self.end_outside();
            }
            self.has_long_steps = true;
            let figures = self.current.figures;
            let step_loop = self.step_loops.latest();
            let part = self.step_part();
            let (graph, _) =
                self.graphs.close(Stretch { part, step_loop, figures, ..Stretch::default() });
            self.repeats.settle(graph, &mut self.definitions);
            self.current.figures = graph.stretch.figures;
            self.settle_profile(part, self.current.index);
            self.repeats.forget();
            self.graphs.forget();
        }
    }

    /// Settles what has happened since the last step, which was no step.
    fn end_outside(&mut self) {
        self.step_began = None;
        match self.span {
            Some((start, end)) => {
                self.current.figures.duration_ns = end.ns_since(start);
                self.settle(Stretch::default());
            }
            None => {
                self.graphs.skip_idle_stretch();
                let wait = StepFigures {
                    input_ns: mem::take(&mut self.current.figures.input_ns),
                    ..StepFigures::default()
                };
                self.parts[Part::OutsideSteps as usize].figures.add(&wait);
            }
        }
    }

    /// What came before proves nothing about what comes after.
    fn forget(&mut self) {
        self.repeats.forget();
        let (last, since) = self.graphs.forget();
        last.iter().for_each(|graph| self.review(graph));
        self.parts[Part::LaterSteps as usize].detectors.glance(&since);
    }

    fn skip(&mut self, Skipped { steps, duration_ns, time }: Skipped) {
        self.end(time);
        // A viewer that joins in another's pause has missed nothing of its own.
        if self.parts.iter().all(|part| part.figures.working_ops == 0) {
            return;
        }
        self.is_sampled = true;
        if mem::take(&mut self.was_held_up) {
            return;
        }
        let figures =
            StepFigures { duration_ns: duration_ns / steps.max(1), ..StepFigures::default() };
        let first = self.timeline.back().map_or(0, |step| step.index.saturating_add(1));
        let last = first.saturating_add(steps);
        for index in first.max(last.saturating_sub(timeline::KEPT as u64))..last {
            let step = Step {
                index,
                figures,
                peak_bytes: self.live_bytes,
                live_bytes: self.live_bytes,
                is_skipped: true,
                ..Step::default()
            };
            timeline::append(&mut self.timeline, step);
        }
        if steps > 0 {
            self.skipped.steps = self.skipped.steps.saturating_add(steps).min(u64::MAX / 2);
            self.skipped.figures.add(&StepFigures { duration_ns, ..StepFigures::default() });
        }
    }

    fn end_step(&mut self, end: &StepEnd) {
        let counts = !mem::take(&mut self.was_held_up) && end.cause != StepCause::Abandoned;
        let Some(began) = self.step_began.take().filter(|_| counts) else {
            return self.end_outside();
        };

        let step_loops = self.definitions.step_loops(end);
        if let (None, Some(stack)) = (end.loop_line, end.stack) {
            self.graphs.follow(stack, &mut self.definitions, self.process.sees);
        }
        self.current.figures.duration_ns = end.time.ns_since(began).saturating_sub(end.overhead_ns);
        let is_bare = end.cause == StepCause::BareLoop;
        let ends_preparation = mem::replace(&mut self.last_step_was_bare, is_bare) && !is_bare;
        if ends_preparation
            || end.loop_line.is_some() && self.step_loops.is_around_the_last(&step_loops)
        {
            self.discount_steps();
        }
        let step_loop = self.step_loops.number(&step_loops);
        let stretch = Stretch {
            part: self.step_part(),
            step_loops,
            step_loop,
            stack: end.stack,
            ..Stretch::default()
        };
        self.device.step(self.current.index, stretch.part, end.time);
        let step = self.settle(stretch);
        self.profiler.iter_mut().for_each(|profiler| profiler.step(&step.figures, &self.switches));
        timeline::append(&mut self.timeline, step);
        self.steps += 1;
    }

    /// The steps so far only prepared for the real ones, or were parts of the first.
    fn discount_steps(&mut self) {
        self.graphs.discount_last();
        for part in [Part::WarmUp, Part::LaterSteps] {
            let PartOfRun { figures, .. } = mem::take(&mut self.parts[part as usize]);
            self.parts[Part::OutsideSteps as usize].figures.add(&figures);
        }
        (self.steps, self.skipped, self.current.index) = Default::default();
        self.timeline.clear();
        self.step_loops = StepLoops::default();
        self.repeats.discount_steps();
        self.device.discount_steps();
        self.ledger.iter_mut().for_each(Ledger::discount_steps);
        self.profiler.iter_mut().for_each(Profiler::discount_steps);
    }

    fn step_part(&self) -> Part {
        if self.steps < self.options.warm_up_steps { Part::WarmUp } else { Part::LaterSteps }
    }

    fn settle(&mut self, stretch: Stretch) -> Step {
        self.span = None;
        let next = Step { peak_bytes: self.live_bytes, ..Step::default() };
        let mut step = mem::replace(&mut self.current, next);
        let Stretch { part, step_loop, .. } = stretch;
        let (graph, before) = self.graphs.close(Stretch {
            figures: step.figures,
            peak_bytes: step.peak_bytes,
            ..stretch
        });
        self.repeats.settle(graph, &mut self.definitions);
        step.figures = graph.stretch.figures;
        if let Some(before) = before {
            self.review(&before);
        }
        let of_run = &mut self.parts[part as usize];
        of_run.figures.add(&step.figures);
        of_run.peak_bytes = of_run.peak_bytes.max(step.peak_bytes);
        self.step_loops.count(step_loop, part, &step.figures);
        self.ledger.iter_mut().for_each(|ledger| ledger.settle(part));
        self.settle_profile(part, step.index);
        Step { live_bytes: self.live_bytes, ..step }
    }

    fn settle_profile(&mut self, part: Part, index: u64) {
        if let Some(profiler) = &mut self.profiler {
            profiler.settle(part, (part != Part::OutsideSteps).then_some(index), &self.repeats);
        }
    }

    /// Shows the rules a graph that will learn no more.
    fn review(&mut self, graph: &Graph) {
        if !graph.stretch.is_step() {
            self.parts[Part::LaterSteps as usize].detectors.glance(graph);
        }
        self.parts[graph.stretch.part as usize].detectors.review(graph, &mut self.definitions);
    }

    fn set_live(&mut self, bytes: u64) {
        self.live_bytes = bytes;
        self.current.peak_bytes = self.current.peak_bytes.max(bytes);
        self.peak_bytes = self.peak_bytes.max(bytes);
    }
}
