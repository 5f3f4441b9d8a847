//! Cuts a process's run into stretches, and has each judged as it ends.

use std::collections::VecDeque;
use std::mem;

use dltop_trace::{Skipped, StepCause, StepEnd, Timestamp};

use super::{PartOfRun, ProcessAnalysis};
use crate::graph::{Graph, Stretch};
use crate::profile::Profiler;
use crate::timeline::{self, Part, StepLoops};
use crate::usage::Ledger;
use crate::{Step, StepFigures, StepLoop};

/// The steps so far.
#[derive(Default)]
pub(super) struct Steps {
    pub captured: u64,
    /// Those of them that belong to the warm-up.
    pub warming_up: u64,
    pub skipped: StepLoop,
    pub loops: StepLoops,
    pub timeline: VecDeque<Step>,
}

impl ProcessAnalysis {
    /// The trace lacks the first events of the process.
    pub fn start_late(&mut self) {
        self.starts_late = true;
        self.graphs.start_late();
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

    /// Settles a stretch that has more ops than a graph holds. A step goes on in another part.
    pub(super) fn end_long_stretch(&mut self) {
        if self.step_began.is_none() {
            self.parts[Part::OutsideSteps as usize].coverage.was_split = true;
            return self.end_outside();
        }
        self.has_long_steps = true;
        let (part, step_loop) = (self.step_part(), self.steps.loops.latest());
        self.parts[part as usize].coverage.was_split = true;
        let stretch =
            Stretch { part, step_loop, figures: self.current.figures, ..Stretch::default() };
        let (graph, _) = self.graphs.close(stretch);
        self.repeats.settle(graph, &mut self.definitions);
        self.current.figures = graph.stretch.figures;
        self.settle_profile(part, self.current.index);
        self.repeats.forget();
        self.graphs.forget();
    }

    /// Settles what has happened since the last step, which was no step.
    pub(super) fn end_outside(&mut self) {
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

    pub(super) fn skip(&mut self, Skipped { steps, duration_ns, time }: Skipped) {
        self.end(time);
        // A viewer that joins in another's pause has missed nothing of its own.
        if self.parts.iter().all(|part| part.figures.working_ops == 0) {
            return;
        }
        self.is_sampled = true;
        if mem::take(&mut self.was_held_up) {
            return;
        }
        self.chart_skipped(steps, duration_ns);
        if steps > 0 {
            self.steps.skipped.steps =
                self.steps.skipped.steps.saturating_add(steps).min(u64::MAX / 2);
            self.steps.skipped.figures.add(&StepFigures { duration_ns, ..StepFigures::default() });
        }
    }

    fn chart_skipped(&mut self, steps: u64, duration_ns: u64) {
        let first = match self.steps.timeline.back() {
            Some(step) => step.index.saturating_add(1),
            // Nothing has said yet which steps these are.
            None if self.starts_late => return,
            None => 0,
        };
        let step = Step {
            figures: StepFigures {
                duration_ns: duration_ns / steps.max(1),
                ..StepFigures::default()
            },
            peak_bytes: self.live.0,
            live_bytes: self.live.0,
            is_skipped: true,
            ..Step::default()
        };
        let last = first.saturating_add(steps);
        for index in first.max(last.saturating_sub(timeline::KEPT as u64))..last {
            timeline::append(&mut self.steps.timeline, Step { index, ..step });
        }
    }

    pub(super) fn end_step(&mut self, end: &StepEnd) {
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
            || end.loop_line.is_some() && self.steps.loops.is_around_the_last(&step_loops)
        {
            self.discount_steps();
        }
        let step_loop = self.steps.loops.number(&step_loops);
        let stretch = Stretch {
            part: self.step_part(),
            step_loops,
            step_loop,
            stack: end.stack,
            ..Stretch::default()
        };
        self.steps.warming_up += u64::from(stretch.part == Part::WarmUp);
        self.device.step(self.current.index, stretch.part, end.time);
        let step = self.settle(stretch);
        self.profiler
            .iter_mut()
            .for_each(|profiler| profiler.step(&step.figures, &self.reported.switches));
        timeline::append(&mut self.steps.timeline, step);
        self.steps.captured += 1;
    }

    /// The steps so far only prepared for the real ones, or were parts of the first.
    pub(super) fn discount_steps(&mut self) {
        self.graphs.discount_last();
        for part in [Part::WarmUp, Part::LaterSteps] {
            let PartOfRun { figures, .. } = mem::take(&mut self.parts[part as usize]);
            self.parts[Part::OutsideSteps as usize].figures.add(&figures);
        }
        (self.steps, self.current.index) = Default::default();
        self.repeats.discount_steps();
        self.device.discount_steps();
        self.ledger.iter_mut().for_each(Ledger::discount_steps);
        self.profiler.iter_mut().for_each(Profiler::discount_steps);
    }

    pub(super) fn step_part(&self) -> Part {
        if self.steps.captured + self.steps.skipped.steps < self.options.warm_up_steps {
            Part::WarmUp
        } else {
            Part::LaterSteps
        }
    }

    fn settle(&mut self, stretch: Stretch) -> Step {
        self.span = None;
        self.ops.forget_idle_threads();
        let next = Step { peak_bytes: self.live.0, ..Step::default() };
        let mut step = mem::replace(&mut self.current, next);
        let Stretch { part, step_loop, .. } = stretch;
        let (graph, before) = self.graphs.close(Stretch {
            figures: step.figures,
            peak_bytes: step.peak_bytes,
            ..stretch
        });
        self.repeats.settle(graph, &mut self.definitions);
        step.figures = graph.stretch.figures;
        self.parts[part as usize].coverage.note(graph, &self.definitions);
        if let Some(before) = before {
            self.review(&before);
        }
        let of_run = &mut self.parts[part as usize];
        of_run.figures.add(&step.figures);
        of_run.peak_bytes = of_run.peak_bytes.max(step.peak_bytes);
        self.steps.loops.count(step_loop, part, &step.figures);
        self.ledger.iter_mut().for_each(|ledger| ledger.settle(part));
        self.settle_profile(part, step.index);
        Step { live_bytes: self.live.0, ..step }
    }

    fn settle_profile(&mut self, part: Part, index: u64) {
        if let Some(profiler) = &mut self.profiler {
            profiler.settle(part, (part != Part::OutsideSteps).then_some(index), &self.repeats);
        }
    }

    /// Shows the rules a graph that will learn no more.
    fn review(&mut self, graph: &Graph) {
        let later = &mut self.parts[Part::LaterSteps as usize].detectors;
        if !graph.stretch.is_step() {
            later.glance(graph);
        }
        if graph.stretch.part != Part::LaterSteps {
            later.note_callers(graph, &self.definitions);
        }
        self.parts[graph.stretch.part as usize].detectors.review(graph, &mut self.definitions);
    }
}
