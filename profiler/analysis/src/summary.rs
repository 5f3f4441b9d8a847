//! All that the analysis knows at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{ActivityId, Capabilities, Role, SessionEnd, StreamId};

use crate::profile::Profile;
use crate::ranks::{Communication, Run, Standstill};
use crate::rules::MIN_COMPARABLE_STEPS;
use crate::time::Account;
use crate::{
    Activity, ActivityKind, Compiled, DeviceSummary, Finding, KernelTotal, OpTotal, Rule,
    SlowestRank, Step, StepFigures, StepLoop, WaitTotal,
};

/// The state of a run, over all its processes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The command that was watched.
    pub command: Vec<Arc<str>>,
    /// How it ended, if it has.
    pub end: Option<SessionEnd>,
    /// Its processes, those that run the model first.
    pub processes: Vec<ProcessSummary>,
    /// Counts over the whole run.
    pub totals: Totals,
    /// Every op, the greatest self time first.
    pub ops: Vec<OpTotal>,
    /// Where the ops are a program's spans: each, after the one around it.
    pub spans: Vec<crate::SpanTotal>,
    /// Every kernel, copy and fill of all the processes, the greatest time first.
    pub kernels: Vec<KernelTotal>,
    /// Their waits for a device, the greatest time first.
    pub device_waits: Vec<WaitTotal>,
    /// The rank that holds the others up, if several have steps in common.
    pub slowest_rank: Option<SlowestRank>,
    /// Where the job stands, if ranks or a loader hold it up just now, if it has hung, or if nothing
    /// else is known of it.
    pub standstill: Option<Arc<Standstill>>,
    /// Whether it was running before the recording began.
    pub began_late: bool,
    /// Every finding, however small, the greatest share first.
    pub findings: Vec<Finding>,
    /// The text of each of the user's own files that ran an op, by its path.
    pub sources: BTreeMap<Arc<str>, Arc<str>>,
    /// What could not be seen, a sentence each.
    pub blind_spots: Vec<Arc<str>>,
    /// Events that were dropped or damaged.
    pub lost_events: u64,
    /// Why the trace is not the whole of what was watched, a clause each.
    pub flaws: Vec<String>,
    /// A process that was killed before it had shown a step. Programs kill their helpers, so that
    /// is no flaw, but it may have done any work in its last moments.
    pub killed_helper: Option<u32>,
}

impl Summary {
    /// Whether the trace holds all that was watched.
    pub fn is_complete(&self) -> bool {
        self.flaws.is_empty()
    }

    /// Where each process was last seen to stand, whether or not it makes progress.
    pub fn picture(&self) -> Standstill {
        let run = Run { end: self.end, began_late: self.began_late };
        Standstill::of_everything(&Vec::from_iter(&self.processes), run)
    }

    /// Whether there are processes, and each was only looked at from outside or dumped.
    pub fn has_only_stalls(&self) -> bool {
        !self.processes.is_empty() && self.processes.iter().all(ProcessSummary::has_only_stalls)
    }

    /// The process that stands for the run: the first that has steps.
    pub fn lead(&self) -> Option<&ProcessSummary> {
        self.processes.iter().find(|process| process.steps > 0).or(self.processes.first())
    }

    /// The run as if it had had only these processes, each with one activity alone.
    pub fn of_activities(&self, only: &[(StreamId, ActivityId)]) -> Self {
        let narrow = |process: &ProcessSummary| {
            let (_, id) = only.iter().find(|(stream, _)| *stream == process.stream)?;
            Some(process.of_activity(*id).unwrap_or_else(|| process.without_steps()))
        };
        let processes: Vec<_> = self.processes.iter().filter_map(narrow).collect();
        Self {
            findings: crate::run::merge_findings(&processes),
            slowest_rank: crate::ranks::slowest(&processes),
            processes,
            ..self.clone()
        }
    }

    /// The calls and the time of all kernels, without copies and fills, if kernels can be seen.
    pub fn kernel_totals(&self) -> Option<(u64, u64)> {
        let kernels = self.kernels.iter().filter(|each| each.is_kernel());
        let sum = kernels.fold((0, 0), |(calls, time), each| {
            (calls + each.calls, each.duration_ns.saturating_add(time))
        });
        self.processes.iter().any(|process| process.device.is_some()).then_some(sum)
    }

    /// The most steps that any process finished. Workers count only if no other process has steps.
    pub fn steps(&self) -> u64 {
        let with_steps = self.processes.iter().filter(|process| process.steps > 0);
        let most = with_steps.map(|process| (!process.role.is_worker(), process.steps)).max();
        most.map_or(0, |(_, steps)| steps)
    }
}

/// Counts over a whole run. `None` means that the source of events cannot say.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// Ops, with those inside others, also of the same name.
    pub ops: u64,
    /// Redundant ops, whether or not a cache absorbed them.
    pub redundant_ops: Option<u64>,
    /// Results that the operation cache returned.
    pub cache_hits: Option<u64>,
    /// Blocks taken from the system.
    pub allocations: Option<u64>,
}

impl Totals {
    pub(crate) fn add(&mut self, other: Self) {
        let sum =
            |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).reduce(u64::saturating_add);
        self.ops += other.ops;
        self.redundant_ops = sum(self.redundant_ops, other.redundant_ops);
        self.cache_hits = sum(self.cache_hits, other.cache_hits);
        self.allocations = sum(self.allocations, other.allocations);
    }
}

/// One process of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProcessSummary {
    /// Its stream, which tells it from a process with the same id on another machine.
    pub stream: StreamId,
    /// Its process id.
    pub pid: u32,
    /// Its rank in a distributed job.
    pub rank: Option<u32>,
    /// Its part in the job.
    pub role: Role,
    /// What runs its ops.
    pub framework: Arc<str>,
    /// What its source of events can see.
    pub capabilities: Capabilities,
    /// The whole steps that were counted.
    pub steps: u64,
    /// Those of them whose ops were recorded.
    pub captured_steps: u64,
    /// The parts of the run that have steps, in the order of their first ones.
    pub activities: Vec<Activity>,
    /// The time from its first op to its last that lies in none of those: set-up, and waiting.
    pub set_up_ns: u64,
    /// The sampled work of its threads that have no steps. A loader's worker has only such threads.
    pub beside_steps: Arc<Account>,
    pub(crate) time_without_steps: Option<Arc<Account>>,
    /// Whether there were pauses between windows, in which no op was recorded.
    pub is_sampled: bool,
    /// Whether its tensors' statistics were recorded, without which no NaN can be found.
    pub watches_nan: bool,
    /// The steps that figures per step rest on: those after each warm-up, or all if there are no
    /// others. A run with no steps is measured as one.
    pub measured_steps: u64,
    /// The sum of the measured steps.
    pub measured: StepFigures,
    /// The sum of all that was recorded, in steps or not.
    pub whole: StepFigures,
    /// The most memory that its tensors held at once, in bytes.
    pub peak_bytes: Option<u64>,
    /// The most that they held in the measured steps.
    pub measured_peak_bytes: u64,
    /// What its memory is held for, if its source of events can tell. It is of the whole run.
    pub memory: Option<Arc<crate::memory::MemoryAccount>>,
    /// What it had a GPU do, if its source of events can see that.
    pub device: Option<DeviceSummary>,
    /// Whether it has given any accelerator work, timed or not.
    pub uses_device: bool,
    /// What it has compiled, over its whole run.
    pub compiled: Arc<Compiled>,
    /// Its collectives, over its whole run.
    pub communication: Arc<Communication>,
    /// How its training goes, over its whole run or in the test under way.
    pub training: Arc<crate::training::Training>,
    /// Its own findings, in no order.
    pub findings: Vec<Finding>,
    /// The rules whose findings it may lack though the waste is there, each with the reason as a clause.
    pub unchecked: Vec<(Rule, &'static str)>,
    /// Where its time and memory went.
    pub profile: Arc<Profile>,
    /// Its latest steps, the oldest first.
    pub timeline: Vec<Step>,
    /// The latest values of each number that it reported.
    pub metrics: Vec<(Arc<str>, Vec<f64>)>,
    /// Whether each of its runtime's optimisations is on now.
    pub switches: BTreeMap<Arc<str>, bool>,
}

impl ProcessSummary {
    /// The mean per measured step of one of the figures in [`ProcessSummary::measured`].
    pub fn per_step(&self, total: u64) -> f64 {
        total as f64 / self.measured_steps.max(1) as f64
    }

    /// Whether it was only looked at from outside or dumped, so that nothing is known of its ops.
    pub fn has_only_stalls(&self) -> bool {
        self.capabilities.contains(Capabilities::ONLY_STALLS)
    }

    /// One of its activities.
    pub fn activity(&self, id: ActivityId) -> Option<&Activity> {
        self.activities.iter().find(|activity| activity.id == id)
    }

    /// The measured steps of an activity, or with `None` those of all.
    pub fn measured_of(&self, id: Option<ActivityId>) -> StepLoop {
        let all = StepLoop { steps: self.measured_steps, figures: self.measured };
        id.and_then(|id| self.activity(id)).map_or(all, |activity| activity.measured)
    }

    /// Where the time of all its steps went, if they were sampled. A run with no steps counts as one.
    pub fn time(&self) -> Option<Account> {
        let of_activities = self.activities.iter().filter_map(|activity| activity.time.as_deref());
        Account::sum(of_activities.chain(self.time_without_steps.as_deref()))
            .filter(Account::is_telling)
    }

    /// The same for its main activity alone.
    pub fn main_time(&self) -> Option<&Account> {
        let time = self.main_activity().map_or(&self.time_without_steps, |main| &main.time);
        time.as_deref().filter(|account| account.is_telling())
    }

    /// The median time of its main activity's steps.
    pub fn usual_step_ns(&self) -> Option<f64> {
        Some(self.main_activity()?.percentile(0.5)? as f64)
    }

    /// The activity that stands for it: the training that takes longest, or else whatever does.
    pub fn main_activity(&self) -> Option<&Activity> {
        let all = self.activities.iter().rev();
        all.max_by_key(|it| (it.is_judged, it.kind == ActivityKind::Training, it.total_ns))
    }

    /// The mean time of a step of its main activity. A run with no steps is measured as one.
    pub fn step_ns(&self) -> f64 {
        let of_activity = self.main_activity().and_then(|activity| activity.step_ns);
        of_activity.unwrap_or_else(|| self.per_step(self.measured.duration_ns))
    }

    /// The share of its time that some activity, or its set-up, took with this much.
    pub fn share_of_run(&self, time_ns: u64) -> f64 {
        let in_steps: f64 = self.activities.iter().map(|it| it.total_ns as f64).sum();
        time_ns as f64 / (in_steps + self.set_up_ns as f64).max(1.0)
    }

    /// Whether it has steps enough for the rules that compare one step with the next.
    pub fn shows_invariants(&self) -> bool {
        self.activities.iter().any(|it| {
            it.captured_steps > MIN_COMPARABLE_STEPS && it.measured.steps >= MIN_COMPARABLE_STEPS
        })
    }

    /// The latest steps of its main activity that were timed, without the warm-up.
    pub fn measured_timeline(&self) -> Vec<Step> {
        let Some(activity) = self.main_activity() else { return Vec::new() };
        let has_later = activity.timeline.iter().any(|step| !step.is_warm_up);
        let is_measured = |step: &&Step| step.is_timed && !(step.is_warm_up && has_later);
        activity.timeline.iter().filter(is_measured).copied().collect()
    }

    /// The process as if it had had one activity alone. Its `whole` leaves out the warm-up.
    pub fn of_activity(&self, id: ActivityId) -> Option<Self> {
        let activity = self.activity(id)?;
        let is_its_own = |finding: &&Finding| match &activity.test {
            _ if finding.activity.is_some() => finding.activities.contains(&id),
            test => finding.tests.first() == test.as_ref(),
        };
        let own_share = |finding: &Finding| match finding.activity == Some(id) {
            true => Finding { share: finding.activity_share, ..finding.clone() },
            false => finding.clone(),
        };
        let peaks = activity.timeline.iter().map(|step| step.peak_bytes);
        Some(Self {
            steps: activity.steps,
            captured_steps: activity.captured_steps,
            activities: vec![activity.clone()],
            measured_steps: activity.measured.steps.max(1),
            measured: activity.measured.figures,
            measured_peak_bytes: activity.peak_bytes,
            findings: self.findings.iter().filter(is_its_own).map(own_share).collect(),
            profile: self.profile.of_activity(id).into(),
            timeline: activity.timeline.clone(),
            whole: activity.measured.figures,
            peak_bytes: self.peak_bytes.and(peaks.chain([activity.peak_bytes]).max()),
            device: self.device.as_ref().map(|device| device.of_activity(activity)),
            ..self.without_steps()
        })
    }

    /// The process with nothing of what it ran. This copies none of its thousands of tests.
    fn without_steps(&self) -> Self {
        Self {
            framework: self.framework.clone(),
            steps: 0,
            captured_steps: 0,
            activities: Vec::new(),
            beside_steps: Arc::default(),
            time_without_steps: None,
            measured_steps: 1,
            measured: StepFigures::default(),
            whole: StepFigures::default(),
            peak_bytes: None,
            memory: self.memory.clone(),
            measured_peak_bytes: 0,
            device: None,
            compiled: self.compiled.clone(),
            communication: self.communication.clone(),
            training: self.training.clone(),
            findings: Vec::new(),
            unchecked: self.unchecked.clone(),
            profile: Arc::default(),
            timeline: Vec::new(),
            metrics: self.metrics.clone(),
            switches: self.switches.clone(),
            ..*self
        }
    }
}
