//! Cuts a process's run into intervals, and has the rules check each as it ends.

use std::collections::VecDeque;
use std::mem;

use dltop_trace::Skipped;

use super::{PartOfRun, ProcessAnalysis};
use crate::graph::StepInterval;
use crate::resolve::{Context, FinishedStep, SkippedSteps};
use crate::timeline::{self, Part, StepLoops};
use crate::{Step, StepFigures, StepLoop};

/// The steps so far.
#[derive(Default)]
pub(super) struct Steps {
    pub captured: u64,
    /// The captured steps that belong to the warm-up.
    pub warming_up: u64,
    pub skipped: StepLoop,
    pub loops: StepLoops,
    pub timeline: VecDeque<Step>,
}

impl ProcessAnalysis {
    /// What came before a gap proves nothing about what comes after.
    pub(super) fn gap(&mut self, context: &Context) {
        self.end_outside(context);
        self.detectors.gap();
        let (last, since) = self.graphs.forget();
        if let Some(graph) = last {
            self.detectors.check(&graph, &context.definitions);
        }
        self.detectors.observe(&since);
    }

    /// Closes an interval that has more ops than a graph holds. A step goes on in another part.
    pub(super) fn split_long_interval(&mut self, context: &Context) {
        if context.step.is_none() {
            self.parts[Part::OutsideSteps as usize].coverage.was_split = true;
            return self.end_outside(context);
        }
        self.has_long_steps = true;
        let (part, step_loop) = (self.step_part(), self.steps.loops.latest());
        self.parts[part as usize].coverage.was_split = true;
        let interval = StepInterval {
            part,
            step_loop,
            figures: self.current.figures,
            ..StepInterval::default()
        };
        let (graph, _) = self.graphs.close(interval);
        self.detectors.interval_ended(graph, &context.definitions);
        self.current.figures = graph.interval.figures;
        self.profiler.count_redundant(part, &self.detectors.repeats().latest);
        self.detectors.gap();
        self.graphs.forget();
    }

    /// Closes the interval since the last step, which was no step.
    pub(super) fn end_outside(&mut self, context: &Context) {
        match self.span {
            Some((start, end)) => {
                self.current.figures.duration_ns = end.ns_since(start);
                self.close_interval(StepInterval::default(), context);
            }
            None => {
                self.graphs.skip_idle_interval();
                let wait = StepFigures {
                    input_ns: mem::take(&mut self.current.figures.input_ns),
                    ..StepFigures::default()
                };
                self.parts[Part::OutsideSteps as usize].figures.add(&wait);
            }
        }
    }

    pub(super) fn skip(&mut self, skipped: SkippedSteps, context: &Context) {
        self.last_seen = skipped.time;
        let Some(Skipped { steps, duration_ns, .. }) = skipped.counted else { return };
        self.is_sampled = true;
        self.chart_skipped(steps, duration_ns, context.live_bytes);
        if steps > 0 {
            self.steps.skipped.steps =
                self.steps.skipped.steps.saturating_add(steps).min(u64::MAX / 2);
            self.steps.skipped.figures.add(&StepFigures { duration_ns, ..StepFigures::default() });
        }
    }

    fn chart_skipped(&mut self, steps: u64, duration_ns: u64, live_bytes: u64) {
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
            peak_bytes: live_bytes,
            live_bytes,
            is_skipped: true,
            ..Step::default()
        };
        let last = first.saturating_add(steps);
        for index in first.max(last.saturating_sub(timeline::KEPT as u64))..last {
            timeline::append(&mut self.steps.timeline, Step { index, ..step });
        }
    }

    pub(super) fn end_step(&mut self, step: &FinishedStep, context: &Context) {
        if let Some(stack) = step.stack
            && step.ended_at_stack
        {
            self.graphs.follow(stack, context);
        }
        self.current.index = step.index;
        self.current.figures.duration_ns = step.duration_ns;
        let interval = StepInterval {
            part: self.step_part(),
            step_loop: self.steps.loops.number(&step.loops),
            step_loops: step.loops.clone(),
            stack: step.stack,
            ..StepInterval::default()
        };
        self.steps.warming_up += u64::from(interval.part == Part::WarmUp);
        self.device.step(step.index, interval.part, step.end);
        let step = self.close_interval(interval, context);
        self.profiler.count_step(&step.figures, &self.reported.switches);
        timeline::append(&mut self.steps.timeline, step);
        self.steps.captured += 1;
    }

    /// The steps so far only prepared for the real ones, or were parts of the first.
    pub(super) fn withdraw_steps(&mut self) {
        self.graphs.withdraw_last();
        for part in [Part::WarmUp, Part::LaterSteps] {
            let PartOfRun { figures, .. } = mem::take(&mut self.parts[part as usize]);
            self.parts[Part::OutsideSteps as usize].figures.add(&figures);
        }
        self.steps = Steps::default();
        self.detectors.withdraw_steps();
        self.device.withdraw_steps();
    }

    pub(super) fn step_part(&self) -> Part {
        if self.steps.captured + self.steps.skipped.steps < self.options.warm_up_steps {
            Part::WarmUp
        } else {
            Part::LaterSteps
        }
    }

    fn close_interval(&mut self, interval: StepInterval, context: &Context) -> Step {
        self.span = None;
        let next = Step { peak_bytes: context.live_bytes, ..Step::default() };
        let mut step = mem::replace(&mut self.current, next);
        let StepInterval { part, step_loop, .. } = interval;
        let (graph, before) = self.graphs.close(StepInterval {
            figures: step.figures,
            peak_bytes: step.peak_bytes,
            ..interval
        });
        self.detectors.interval_ended(graph, &context.definitions);
        step.figures = graph.interval.figures;
        self.parts[part as usize].coverage.note(graph, &context.definitions);
        if let Some(before) = before {
            self.detectors.check(&before, &context.definitions);
        }
        let of_run = &mut self.parts[part as usize];
        of_run.figures.add(&step.figures);
        of_run.peak_bytes = of_run.peak_bytes.max(step.peak_bytes);
        self.steps.loops.count(step_loop, part, &step.figures);
        self.profiler.count_redundant(part, &self.detectors.repeats().latest);
        self.profiler.close_interval(part, step.index, context);
        Step { live_bytes: context.live_bytes, ..step }
    }
}
