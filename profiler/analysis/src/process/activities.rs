//! Counts the steps of each activity.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use dltop_trace::{ActivityId, Owner, StepCause};

use crate::profile::Durations;
use crate::resolve::StepSource;
use crate::time::Tallies;
use crate::timeline::{self, Part};
use crate::{Activity, ActivityKind, Definitions, Step, StepLoop};

/// Further ones count as the last of these.
const MAX_ACTIVITIES: usize = 256;
/// A suite has thousands of tests, so each keeps only a few steps for charts.
const KEPT_OF_A_TEST: usize = 64;

/// What an activity has had in its warm-up, or after it.
#[derive(Clone, Default)]
struct Steps {
    captured: StepLoop,
    peak_bytes: u64,
    /// The steps whose time was measured, captured or not, and that time.
    timed: u64,
    timed_ns: u64,
    durations: Durations,
}

#[derive(Clone)]
struct Tally {
    source: StepSource,
    trains: bool,
    steps: u64,
    warm_up: Steps,
    later: Steps,
    /// The recorder's own time within its steps.
    overhead_ns: u64,
    timeline: VecDeque<Step>,
}

impl Tally {
    fn of(&mut self, part: Part) -> &mut Steps {
        if part == Part::WarmUp { &mut self.warm_up } else { &mut self.later }
    }

    fn time(&mut self, part: Part, steps: u64, duration_ns: u64) {
        let of_part = self.of(part);
        of_part.timed = of_part.timed.saturating_add(steps);
        of_part.timed_ns = of_part.timed_ns.saturating_add(duration_ns);
        if steps == 1 {
            of_part.durations.count(duration_ns);
        }
    }
}

/// The activities of a process outside its tests, or those of one test.
#[derive(Clone, Default)]
pub(super) struct Activities {
    tallies: BTreeMap<ActivityId, Tally>,
    /// The activity of the last step.
    pub latest: Option<ActivityId>,
    pub times: Tallies,
}

impl Activities {
    /// The activity that steps from `source` count towards.
    pub fn enter(&mut self, source: &StepSource) -> ActivityId {
        let is_full =
            self.tallies.len() >= MAX_ACTIVITIES && !self.tallies.contains_key(&source.activity);
        let last = self.tallies.keys().next_back().copied();
        let id = last.filter(|_| is_full).unwrap_or(source.activity);
        let tally = self.tallies.entry(id).or_insert_with(|| Tally {
            source: source.clone(),
            trains: false,
            steps: 0,
            warm_up: Steps::default(),
            later: Steps::default(),
            overhead_ns: 0,
            timeline: VecDeque::new(),
        });
        tally.trains |= source.cause == StepCause::Optimizer;
        *self.latest.insert(id)
    }

    /// The part of the run that the next step of an activity belongs to.
    pub fn part(&self, id: Option<ActivityId>, warm_up_steps: u64) -> Part {
        let tally = id.and_then(|id| self.tallies.get(&id));
        let is_warm = tally.map_or(warm_up_steps == 0, |tally| {
            tally.steps >= warm_up_steps || tally.source.cause == StepCause::Test
        });
        if is_warm { Part::LaterSteps } else { Part::WarmUp }
    }

    pub fn add_captured(&mut self, id: ActivityId, part: Part, step: Step, overhead_ns: u64) {
        let Some(tally) = self.tallies.get_mut(&id) else { return };
        // Where the program marks its steps, nothing else says what they are.
        let has_gradients = step.figures.backward_ns > 0 || step.figures.optimizer_ns > 0;
        tally.trains |= tally.source.cause == StepCause::Explicit && has_gradients;
        tally.steps = tally.steps.saturating_add(1);
        tally.overhead_ns = tally.overhead_ns.saturating_add(overhead_ns);
        tally.time(part, 1, step.figures.duration_ns);
        let of_part = tally.of(part);
        of_part.captured.steps += 1;
        of_part.captured.figures.add(&step.figures);
        of_part.peak_bytes = of_part.peak_bytes.max(step.peak_bytes);
        timeline::append(&mut tally.timeline, step);
    }

    pub fn add_uncaptured(
        &mut self,
        id: ActivityId,
        part: Part,
        steps: u64,
        duration_ns: Option<u64>,
    ) {
        let Some(tally) = self.tallies.get_mut(&id) else { return };
        tally.steps = tally.steps.saturating_add(steps).min(u64::MAX / 1024);
        if let Some(duration_ns) = duration_ns {
            tally.time(part, steps, duration_ns);
        }
    }

    /// Adds a step that has been counted already to its activity's chart.
    pub fn chart(&mut self, id: ActivityId, step: Step) {
        if let Some(tally) = self.tallies.get_mut(&id) {
            timeline::append(&mut tally.timeline, step);
        }
    }

    /// The part that the rules judge.
    pub fn measured_part(&self) -> Part {
        let has =
            |of: fn(&Tally) -> &Steps| self.tallies.values().any(|it| of(it).captured.steps > 0);
        if has(|tally| &tally.later) {
            Part::LaterSteps
        } else if has(|tally| &tally.warm_up) {
            Part::WarmUp
        } else {
            Part::OutsideSteps
        }
    }

    pub fn overhead_ns(&self) -> u64 {
        self.tallies.values().fold(0, |sum, tally| sum.saturating_add(tally.overhead_ns))
    }

    pub fn list(&self, test: Option<&Arc<str>>, definitions: &Definitions) -> Vec<Activity> {
        let judged = self.measured_part();
        let activity = |(&id, tally): (&ActivityId, &Tally)| {
            let Tally { source, warm_up, later, .. } = tally;
            let (measured, part) = match later.captured.steps {
                0 => (warm_up, Part::WarmUp),
                _ => (later, Part::LaterSteps),
            };
            let timed = if later.timed > 0 { later } else { warm_up };
            let step_ns = (timed.timed > 0).then(|| timed.timed_ns as f64 / timed.timed as f64);
            let untimed = tally.steps.saturating_sub(warm_up.timed.saturating_add(later.timed));
            let is_call = matches!(source.cause, StepCause::Call | StepCause::Test);
            let own_line = || Some(definitions.place(&definitions.own_location(source.stack)?));
            let the_loop = source.loops.last().filter(|_| !is_call);
            let site = the_loop.map(|level| definitions.loop_place(level)).or_else(own_line);
            let user_site = site.clone().filter(|site| site.owner == Owner::User);
            let kept = if test.is_some() { KEPT_OF_A_TEST } else { timeline::KEPT };
            Activity {
                id,
                kind: match test {
                    Some(_) => ActivityKind::Test,
                    None if tally.trains => ActivityKind::Training,
                    None => ActivityKind::Inference,
                },
                test: test.cloned(),
                site,
                user_site: user_site
                    .or_else(|| definitions.user_places(source.stack.into_iter()).pop()),
                is_requests: source.cause == StepCause::Call,
                steps: tally.steps,
                captured_steps: warm_up.captured.steps + later.captured.steps,
                measured: measured.captured,
                is_judged: part == judged,
                step_ns,
                durations: timed.durations.clone(),
                total_ns: (warm_up.timed_ns.saturating_add(later.timed_ns))
                    .saturating_add((untimed as f64 * step_ns.unwrap_or(0.0)) as u64),
                time: self.times.account(id, definitions).map(Arc::new),
                peak_bytes: measured.peak_bytes,
                timeline: tally
                    .timeline
                    .iter()
                    .skip(tally.timeline.len().saturating_sub(kept))
                    .copied()
                    .collect(),
            }
        };
        self.tallies.iter().map(activity).collect()
    }
}
