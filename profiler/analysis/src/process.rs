//! The analysis of one process's stream.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use dltop_trace::{
    Heap, Op, OpFlags, Phase, Process, RangeKind, Record, Sees, StepCause, StepEnd, ThreadId,
    Timestamp,
};

use crate::definitions::Definitions;
use crate::op_totals::OpTotals;
use crate::repeats::{Repeats, Scale, Stretch};
use crate::timeline::{self, Part, StepLoops};
use crate::usage::Ledger;
use crate::{OpTotal, Options, ProcessSummary, Step, StepFigures, Totals, text};

const MOST_METRICS: usize = 32;

/// All that is known of a process.
#[derive(Clone)]
pub(crate) struct Digest {
    pub process: ProcessSummary,
    pub totals: Totals,
    pub ops: Vec<OpTotal>,
    pub sources: Vec<(Arc<str>, Arc<str>)>,
    pub blind_spots: Vec<&'static str>,
}

pub(crate) struct ProcessAnalysis {
    process: Process,
    definitions: Definitions,
    options: Options,
    ops: OpTotals,
    ledger: Option<Ledger>,
    repeats: Repeats,
    /// The stretch under way, which is a step if `step_began` is set.
    current: Step,
    step_began: Option<Timestamp>,
    /// When the first op of the stretch started, and its last one ended.
    span: Option<(Timestamp, Timestamp)>,
    last_thread: ThreadId,
    steps: u64,
    by_part: [StepFigures; 3],
    step_loops: StepLoops,
    timeline: VecDeque<Step>,
    metrics: BTreeMap<Arc<str>, VecDeque<f64>>,
    live_bytes: u64,
    peak_bytes: u64,
    peak_by_part: [u64; 3],
    has_long_steps: bool,
    last_step_was_bare: bool,
}

impl ProcessAnalysis {
    pub fn new(process: Process, options: Options) -> Self {
        Self {
            process,
            definitions: Definitions::default(),
            options,
            ops: OpTotals::default(),
            ledger: options.usage.then(Ledger::default),
            repeats: Repeats::default(),
            current: Step::default(),
            step_began: None,
            span: None,
            last_thread: ThreadId::default(),
            steps: 0,
            by_part: Default::default(),
            step_loops: StepLoops::default(),
            timeline: VecDeque::new(),
            metrics: BTreeMap::new(),
            live_bytes: 0,
            peak_bytes: 0,
            peak_by_part: [0; 3],
            has_long_steps: false,
            last_step_was_bare: false,
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn feed(&mut self, record: Record) {
        let figures = &mut self.current.figures;
        match record {
            Record::Op(op) => self.op(&op),
            Record::InnerOp(op) => self.ops.count(op.name, op.thread, op.depth, op.duration_ns),
            Record::Range(range) if range.kind == RangeKind::Input => {
                figures.input_ns = figures.input_ns.saturating_add(range.duration_ns);
            }
            Record::Escape(escape) => self.repeats.used_otherwise(escape.producer),
            Record::LoopEntry(entry) => self.repeats.enter_anew(&entry, &mut self.definitions),
            Record::StepBegin(begin) => {
                self.end_outside();
                (self.current.index, self.step_began) = (begin.index, Some(begin.time));
            }
            Record::StepEnd(end) => self.end_step(&end),
            Record::Alloc(alloc) => {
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
            Record::Free(free) => self.live_bytes = self.live_bytes.saturating_sub(free.bytes),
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
            definition => self.definitions.define(definition),
        }
    }

    /// Events are missing here. The step that they fell in is not measured.
    pub fn gap(&mut self) {
        self.repeats.forget();
        self.ops.forget_open_ops();
        self.end_outside();
    }

    /// Settles what has happened since the last step, which was no step.
    pub fn end_outside(&mut self) {
        self.step_began = None;
        if let Some((start, end)) = self.span {
            self.current.figures.duration_ns = end.ns_since(start);
            self.settle(&Stretch { part: Part::OutsideSteps, step_loops: &[], number: 0 });
        }
    }

    pub fn digest(&self) -> Digest {
        let (part, measured_steps) = Part::measured(self.steps, self.options.warm_up_steps);
        let sees = self.process.sees;
        let waste = self.repeats.waste(part);
        let measured = StepFigures {
            redundant_ops: waste.ops,
            avoidable_ns: waste.paid_ns,
            absorbed_ns: waste.absorbed_ns,
            ..self.by_part[part as usize]
        };
        let duration_ns = measured.duration_ns.saturating_add(waste.absorbed_ns);
        let step_loops = self.step_loops.list(part);
        let steps = step_loops.iter().map(|each| each.steps).collect();
        let scale = Scale { pid: self.pid(), sees, part, steps, duration_ns };
        let mut whole = self.current.figures;
        self.by_part.iter().for_each(|figures| whole.add(figures));
        let ops = self.ops.list(&self.definitions, &waste.ops_by_name);
        let redundant_ops = waste.ops_by_name.values().sum();
        let series =
            |(name, values): (&Arc<str>, &VecDeque<f64>)| (name.clone(), values.clone().into());
        Digest {
            totals: Totals {
                ops: ops.iter().map(|op| op.calls).sum(),
                redundant_ops: sees.contains(Sees::IDENTITY).then_some(redundant_ops),
                cache_hits: sees.contains(Sees::CACHE).then_some(whole.cache_hits),
                allocations: sees.contains(Sees::ALLOCATIONS).then_some(whole.allocations),
            },
            ops,
            sources: self.definitions.user_sources(),
            blind_spots: self.blind_spots(),
            process: ProcessSummary {
                pid: self.pid(),
                rank: self.process.rank,
                role: self.process.role,
                framework: text::harmless(&self.process.framework).into(),
                sees,
                steps: self.steps,
                measured_steps,
                measured,
                step_loops,
                whole: StepFigures { redundant_ops, ..whole },
                peak_bytes: sees.contains(Sees::ALLOCATIONS).then_some(self.peak_bytes),
                measured_peak_bytes: self.peak_by_part[part as usize],
                findings: self.repeats.findings(&self.definitions, &scale),
                usage: self
                    .ledger
                    .iter()
                    .flat_map(|all| all.list(part, &self.definitions))
                    .collect(),
                timeline: self.timeline.iter().copied().collect(),
                metrics: self.metrics.iter().map(series).collect(),
            },
        }
    }

    fn blind_spots(&self) -> Vec<&'static str> {
        let sites = "The program has too many call stacks: the later ones were not looked at.";
        let steps = "Some steps have too many ops to be compared whole: repeats that lie far \
                     apart were missed.";
        let spots = [(self.repeats.overflowed, sites), (self.has_long_steps, steps)];
        spots.into_iter().filter_map(|(holds, sentence)| holds.then_some(sentence)).collect()
    }

    fn op(&mut self, op: &Op) {
        self.ops.count(op.name, op.thread, 0, op.duration_ns);
        let figures = &mut self.current.figures;
        let works = !op.flags.intersects(OpFlags::VIEW | OpFlags::DELIBERATE);
        let sizes =
            op.outputs.iter().filter(|_| works).map(|each| self.definitions.bytes(each.layout));
        let result_bytes = sizes.fold(0, u64::saturating_add);
        self.ledger.iter_mut().for_each(|ledger| ledger.op(op, result_bytes));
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
        time.into_iter().for_each(|time| *time = time.saturating_add(op.duration_ns));
        let end = Timestamp(op.start.0.saturating_add(op.duration_ns));
        self.span = Some((self.span.map_or(op.start, |(start, _)| start), end));
        self.last_thread = op.thread;

        self.repeats.op(op, &mut self.definitions, self.process.sees);
        if self.repeats.is_full() {
            if self.step_began.is_none() {
                return self.end_outside();
            }
            self.has_long_steps = true;
            let stretch = Stretch { part: self.step_part(), step_loops: &[], number: 0 };
            self.repeats.settle(&stretch, &mut self.current.figures);
            self.repeats.forget();
        }
    }

    fn end_step(&mut self, end: &StepEnd) {
        let Some(began) = self.step_began.take().filter(|_| end.cause != StepCause::Abandoned)
        else {
            return self.end_outside();
        };

        let mut step_loops =
            end.stack.map(|at| self.definitions.levels(at)).unwrap_or_default().to_vec();
        if let Some(line) = end.loop_line {
            while step_loops.pop_if(|level| level.found.line != line).is_some() {}
        } else if let Some(stack) = end.stack {
            self.repeats.follow(self.last_thread, stack, &mut self.definitions, self.process.sees);
        }
        self.current.figures.duration_ns = end.time.ns_since(began).saturating_sub(end.overhead_ns);
        let is_bare = end.cause == StepCause::BareLoop;
        let ends_preparation = mem::replace(&mut self.last_step_was_bare, is_bare) && !is_bare;
        if ends_preparation
            || end.loop_line.is_some() && self.step_loops.is_around_the_last(&step_loops)
        {
            self.discount_steps();
        }
        let number = self.step_loops.number(&step_loops);
        let step =
            self.settle(&Stretch { part: self.step_part(), step_loops: &step_loops, number });
        timeline::append(&mut self.timeline, step);
        self.steps += 1;
    }

    /// The steps so far only prepared for the real ones, or were parts of the first.
    fn discount_steps(&mut self) {
        for part in [Part::WarmUp, Part::LaterSteps] {
            let figures = mem::take(&mut self.by_part[part as usize]);
            self.by_part[Part::OutsideSteps as usize].add(&figures);
        }
        (self.steps, self.current.index) = (0, 0);
        self.timeline.clear();
        self.step_loops = StepLoops::default();
        self.repeats.discount_steps();
        self.ledger.iter_mut().for_each(Ledger::discount_steps);
        self.peak_by_part = [0; 3];
    }

    fn step_part(&self) -> Part {
        if self.steps < self.options.warm_up_steps { Part::WarmUp } else { Part::LaterSteps }
    }

    fn settle(&mut self, stretch: &Stretch<'_>) -> Step {
        self.span = None;
        let next = Step { peak_bytes: self.live_bytes, ..Step::default() };
        let mut step = mem::replace(&mut self.current, next);
        self.repeats.settle(stretch, &mut step.figures);
        self.by_part[stretch.part as usize].add(&step.figures);
        self.step_loops.count(stretch.number, stretch.part, &step.figures);
        let peak = &mut self.peak_by_part[stretch.part as usize];
        *peak = step.peak_bytes.max(*peak);
        self.ledger.iter_mut().for_each(|ledger| ledger.settle(stretch.part));
        step
    }

    fn set_live(&mut self, bytes: u64) {
        self.live_bytes = bytes;
        self.current.peak_bytes = self.current.peak_bytes.max(bytes);
        self.peak_bytes = self.peak_bytes.max(bytes);
    }
}
