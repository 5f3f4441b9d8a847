//! Cuts a process's run into intervals, and has the rules check each as it ends.

use std::mem;
use std::sync::Arc;

use dltop_trace::{ActivityId, Capabilities, StepCause, Timestamp};

use super::ProcessAnalysis;
use super::judged::{Judged, PartOfRun};
use crate::graph::StepInterval;
use crate::resolve::{Context, FinishedStep, StepSource, UncapturedSteps};
use crate::rules::EndedSteps;
use crate::time::{Account, Slot};
use crate::timeline::{self, Part};
use crate::{Step, StepFigures};

/// Of the steps between two windows, charts get so many, and then one in each such interval. All of
/// them would push every window out of the charts of a program with short steps.
const UNCAPTURED_IN_A_ROW: usize = 128;
const CHART_INTERVAL_NS: u64 = 100_000_000;

impl ProcessAnalysis {
    /// What came before a gap proves nothing about what comes after.
    pub(super) fn gap(&mut self, context: &Context) {
        self.end_outside(context);
        self.forget_graphs(context);
    }

    fn forget_graphs(&mut self, context: &Context) {
        let detectors = &mut self.judged.detectors;
        detectors.gap();
        let (last, since) = self.graphs.forget();
        if let Some(graph) = last {
            detectors.check(&graph, &context.definitions);
        }
        detectors.observe(&since);
    }

    /// Counts the ops that follow, and gives the rules none of them, nor of the interval so far.
    pub(super) fn suspend_graphs(&mut self, context: &Context) {
        if !mem::replace(&mut self.skips_graphs, true) {
            // The last graph would miss its readers among the ops that are left out.
            self.graphs.note_unseen_reads();
            self.forget_graphs(context);
        }
    }

    pub(super) fn resume_graphs(&mut self) {
        self.skips_graphs = false;
    }

    /// Ends the test under way, and begins the one of this name. Each is judged alone.
    pub(super) fn switch_test(&mut self, test: Option<Arc<str>>, context: &Context) {
        self.end_outside(context);
        self.forget_graphs(context);
        self.threads.settle_all(&mut self.judged.activities.times, &context.definitions);
        if let Some(outside) = self.outside_tests.take() {
            let ended = mem::replace(&mut self.judged, *outside);
            Arc::make_mut(&mut self.tests).add(ended.outcome(&Account::default(), context));
        }
        if test.is_some() {
            let fresh = Judged { test, ..Judged::default() };
            self.outside_tests = Some(Box::new(mem::replace(&mut self.judged, fresh)));
        }
        self.predict_part();
    }

    /// Closes an interval that has more ops than a graph holds. A step goes on in another part.
    pub(super) fn split_long_interval(&mut self, context: &Context) {
        let Judged { detectors, activities, parts, .. } = &mut self.judged;
        if context.step.is_none() {
            parts[Part::OutsideSteps as usize].coverage.was_split = true;
            return self.end_outside(context);
        }
        self.splits += 1;
        let part = self.likely_part;
        parts[part as usize].coverage.was_split = true;
        let interval = StepInterval {
            part,
            activity: activities.latest,
            figures: self.current.figures,
            ..StepInterval::default()
        };
        let (graph, _) = self.graphs.close(interval);
        detectors.interval_ended(graph, &context.definitions);
        self.current.figures = graph.interval.figures;
        self.profiler.count_redundant(part, &detectors.repeats().latest);
        detectors.gap();
        self.graphs.forget();
        self.is_split = true;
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
                self.judged.parts[Part::OutsideSteps as usize].figures.add(&wait);
            }
        }
    }

    pub(super) fn count_uncaptured(&mut self, counted: &UncapturedSteps, context: &Context) {
        let &UncapturedSteps { index, steps, duration_ns, time, .. } = counted;
        self.last_seen = self.last_seen.max(time);
        let activities = &mut self.judged.activities;
        let id = activities.enter(&counted.source);
        let part = activities.part(Some(id), self.options.warm_up_steps);
        activities.add_uncaptured(id, part, steps, duration_ns);
        let start = duration_ns.map(|duration_ns| Timestamp(time.0.saturating_sub(duration_ns)));
        let ended = EndedSteps { activity: id, part, count: steps, start, duration_ns, end: time };
        self.judged.detectors.steps_ended(&ended);
        let slot =
            Slot { steps, start, ..slot(&counted.source, id, part, index.unwrap_or(0), time) };
        self.await_samples(&counted.source, slot, context);
        let activities = &mut self.judged.activities;
        if let Some(first) = index.or((!self.starts_late).then_some(0)) {
            let mut step = Step {
                activity: Some(id),
                is_skipped: true,
                is_timed: duration_ns.is_some(),
                is_warm_up: part == Part::WarmUp,
                ..Step::default()
            };
            step.figures.duration_ns = duration_ns.unwrap_or(0) / steps.max(1);
            let last = first.saturating_add(steps);
            self.next_index = last;
            let room = UNCAPTURED_IN_A_ROW.saturating_sub(self.uncaptured_in_a_row);
            let is_due = time.ns_since(self.last_charted) >= CHART_INTERVAL_NS;
            for index in (first..last).take(room.max(is_due.into())) {
                self.uncaptured_in_a_row += 1;
                self.last_charted = time;
                activities.chart(id, Step { index, ..step });
                timeline::append(&mut self.timeline, Step { index, ..step });
            }
        }
        self.predict_part();
    }

    pub(super) fn end_step(&mut self, step: &FinishedStep, context: &Context) {
        let source = &step.source;
        if let Some(stack) = source.stack
            && step.ended_at_stack
        {
            self.graphs.follow(stack, context);
        }
        let id = self.judged.activities.enter(source);
        let part = self.judged.activities.part(Some(id), self.options.warm_up_steps);
        self.current.index = step.index;
        self.current.activity = Some(id);
        self.current.is_timed = true;
        self.current.is_warm_up = part == Part::WarmUp;
        self.uncaptured_in_a_row = 0;
        self.next_index = step.index.saturating_add(1);
        self.current.figures.duration_ns = step.duration_ns;
        self.last_seen = self.last_seen.max(step.end);
        let interval = StepInterval {
            part,
            activity: Some(id),
            step_loops: source.loops.clone(),
            stack: source.stack,
            ..StepInterval::default()
        };
        if context.uses_device {
            self.device.end_step(step, id, part);
        }
        self.judged.detectors.steps_ended(&EndedSteps {
            activity: id,
            part,
            count: 1,
            start: Some(Timestamp(step.end.0.saturating_sub(step.wall_ns))),
            duration_ns: Some(step.duration_ns),
            end: step.end,
        });
        let overhead_ns = step.wall_ns - step.duration_ns;
        let start = Some(Timestamp(step.end.0.saturating_sub(step.wall_ns)));
        let [of_input, all] = self.ops_of_input;
        let input_overhead_ns = (overhead_ns as f64 * of_input as f64 / all.max(1) as f64) as u64;
        let slot = Slot {
            start,
            overhead_ns,
            input_overhead_ns,
            ..slot(source, id, part, step.index, step.end)
        };
        self.await_samples(source, slot, context);
        let step = self.close_interval(interval, context);
        self.judged.activities.add_captured(id, part, step, overhead_ns);
        self.profiler.count_step(&step.figures, &self.reported.switches);
        timeline::append(&mut self.timeline, step);
        self.predict_part();
    }

    fn await_samples(&mut self, source: &StepSource, slot: Slot, context: &Context) {
        if context.process.capabilities.contains(Capabilities::SAMPLES) {
            let tallies = &mut self.judged.activities.times;
            self.threads.add_steps(source.thread, slot, tallies, &context.definitions);
        }
    }

    /// The steps so far only prepared for the real ones, or were parts of the first.
    pub(super) fn withdraw_steps(&mut self) {
        self.graphs.withdraw_last();
        let Judged { detectors, activities, parts, .. } = &mut self.judged;
        for part in [Part::WarmUp, Part::LaterSteps] {
            let PartOfRun { figures, .. } = mem::take(&mut parts[part as usize]);
            parts[Part::OutsideSteps as usize].figures.add(&figures);
        }
        *activities = Default::default();
        detectors.withdraw_steps();
        self.threads.withdraw_steps();
        self.timeline.clear();
        self.next_index = 0;
        self.device.withdraw_steps();
        self.predict_part();
    }

    pub(super) fn predict_part(&mut self) {
        let activities = &self.judged.activities;
        self.likely_part = activities.part(activities.latest, self.options.warm_up_steps);
    }

    fn close_interval(&mut self, interval: StepInterval, context: &Context) -> Step {
        self.span = None;
        self.ops_of_input = [0; 2];
        let next = Step { peak_bytes: context.live_bytes, ..Step::default() };
        let mut step = mem::replace(&mut self.current, next);
        let StepInterval { part, activity, .. } = interval;
        let Judged { detectors, parts, training, .. } = &mut self.judged;
        let of_run = &mut parts[part as usize];
        of_run.coverage.was_split |= mem::take(&mut self.is_split);
        let (graph, before) = self.graphs.close(StepInterval {
            figures: step.figures,
            peak_bytes: step.peak_bytes,
            ..interval
        });
        detectors.interval_ended(graph, &context.definitions);
        training.note_graph(graph);
        step.figures = graph.interval.figures;
        of_run.coverage.note(graph, &context.definitions);
        if let Some(before) = before {
            detectors.check(&before, &context.definitions);
        }
        of_run.figures.add(&step.figures);
        of_run.peak_bytes = of_run.peak_bytes.max(step.peak_bytes);
        self.profiler.count_redundant(part, &detectors.repeats().latest);
        self.profiler.close_interval(part, activity, step.index, context);
        Step { live_bytes: context.live_bytes, ..step }
    }
}

/// One step whose start is not known.
fn slot(source: &StepSource, activity: ActivityId, part: Part, index: u64, end: Timestamp) -> Slot {
    Slot {
        activity,
        trains: source.cause == StepCause::Optimizer,
        is_warm_up: part == Part::WarmUp,
        is_in_a_loop: !matches!(source.cause, StepCause::Call | StepCause::Test),
        index,
        steps: 1,
        start: None,
        end,
        overhead_ns: 0,
        input_overhead_ns: 0,
    }
}
