//! All that the analysis knows at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{Capabilities, Role, SessionEnd, StreamId};

use crate::profile::Profile;
use crate::rules::MIN_COMPARABLE_STEPS;
use crate::{
    DeviceSummary, Finding, KernelTotal, OpTotal, Rule, SlowestRank, Step, StepFigures, StepLoop,
    WaitTotal,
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

    /// The process that stands for the run: the first that has steps.
    pub fn lead(&self) -> Option<&ProcessSummary> {
        self.processes.iter().find(|process| process.steps > 0).or(self.processes.first())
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
    /// Those of them that went by between the windows of a sampled recording, and their time.
    pub skipped: StepLoop,
    /// Whether there were pauses between windows, in which no op was recorded.
    pub is_sampled: bool,
    /// Whether its tensors' statistics were recorded, without which no NaN can be found.
    pub watches_nan: bool,
    /// The steps that figures per step rest on: those after the warm-up, or all if there are no
    /// others. A run with no steps is measured as one.
    pub measured_steps: u64,
    /// The sum of the measured steps.
    pub measured: StepFigures,
    /// The same steps, by the loop that they were passes of.
    pub step_loops: Vec<StepLoop>,
    /// The sum of all that was recorded, in steps or not.
    pub whole: StepFigures,
    /// The most memory that its tensors held at once, in bytes.
    pub peak_bytes: Option<u64>,
    /// The most that they held in the measured steps.
    pub measured_peak_bytes: u64,
    /// What it had a GPU do, if its source of events can see that.
    pub device: Option<DeviceSummary>,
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

    /// The steps whose ops were recorded.
    pub fn captured_steps(&self) -> u64 {
        self.steps - self.skipped.steps
    }

    /// The mean time of a step. Skipped steps, if there are any, give it: no recording slowed them.
    pub fn step_ns(&self) -> f64 {
        match self.skipped.steps {
            0 => self.per_step(self.measured.duration_ns),
            _ => self.skipped.per_step(self.skipped.figures.duration_ns),
        }
    }

    /// Counts the findings that are not of repeats as avoidable, evenly over the steps.
    pub(crate) fn spread_waste(&mut self) {
        let others = self.findings.iter().filter(|finding| !finding.rule.finds_repeats());
        let paid = |finding: &Finding| {
            finding.share * finding.paid_ns / (finding.paid_ns + finding.absorbed_ns).max(1.0)
        };
        let share = others.map(paid).sum::<f64>().min(1.0);
        let steps =
            self.timeline.iter_mut().filter(|step| !step.is_skipped).map(|step| &mut step.figures);
        for figures in steps.chain([&mut self.measured]) {
            figures.avoidable_ns =
                figures.avoidable_ns.saturating_add((figures.duration_ns as f64 * share) as u64);
        }
    }

    /// Whether it has steps enough for the rules that compare one step with the next.
    pub fn shows_invariants(&self) -> bool {
        self.captured_steps() > MIN_COMPARABLE_STEPS && self.measured_steps >= MIN_COMPARABLE_STEPS
    }

    /// The latest of the measured steps.
    pub fn measured_timeline(&self) -> &[Step] {
        &self.timeline[self.timeline.len().saturating_sub(self.measured_steps as usize)..]
    }
}
