//! One cause of waste, or one fault, as data. It holds no words: see [`Finding::advice`].

mod advice;
mod evidence;
mod place;
mod remedy;

use std::fmt;
use std::sync::Arc;

use dltop_frameworks::Framework;
use dltop_trace::{ActivityId, Capabilities, Owner};
use serde::Serialize;

pub use advice::Advice;
pub(crate) use evidence::Details;
pub use evidence::Evidence;
pub use place::{OpSpan, Origin, Place, Read, Site};
pub use remedy::Remedy;

use crate::graph::SiteKey;
use crate::ranks::Standstill;
use crate::{ActivityKind, NanOrigin, Repetition, Rule, Straggling, text};

/// Findings that save less of a step than this are shown only on request. Two runs of one program
/// often differ by as much.
const MIN_SHARE_SHOWN: f64 = 0.03;
/// The same for work inside the framework, which only a rewrite of its call would reach.
const MIN_SHARE_SHOWN_INSIDE: f64 = 0.1;

/// What a finding's amounts are per.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Period {
    /// One measured step.
    Step,
    /// The whole life of a worker that has no steps.
    Worker,
}

impl fmt::Display for Period {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Step => "step",
            Self::Worker => "worker",
        })
    }
}

/// One cause of waste. Its amounts are means over the measured steps of its activity.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of waste.
    pub rule: Rule,
    /// What would remove it.
    pub remedy: Remedy,
    /// Why it is known to be waste.
    pub evidence: Evidence,
    /// Its lines, the costliest first. There is at least one.
    pub sites: Vec<Site>,
    /// Each expression that does the work, in the order of the source.
    pub spans: Vec<OpSpan>,
    /// The innermost line of the user's own code on the way to the first site.
    pub user_site: Option<Place>,
    /// Every such line, on the way to any of its sites.
    pub user_sites: Vec<Place>,
    /// The frames outside the framework on the way to the first site, outermost first.
    pub stack: Vec<Place>,
    /// The tensors that the work starts from.
    pub reads: Vec<Read>,
    /// The module or span in which the first site ran.
    pub scope: Option<Arc<str>>,
    /// For a fault of training, the step in which it began.
    pub first_step: Option<u64>,
    /// The processes that it was seen in. The figures are those of the worst.
    pub pids: Vec<u32>,
    /// The activity of the first of those in which it is worst. Its amounts are per step of that.
    pub activity: Option<ActivityId>,
    /// All of that process's activities in which it was seen.
    pub activities: Vec<ActivityId>,
    /// The kind of its activity, if the process has others.
    pub activity_kind: Option<ActivityKind>,
    /// The tests in which it was seen. The figures are those of the first.
    pub tests: Vec<Arc<str>>,
    /// What its amounts are per.
    pub period: Period,
    /// Its share of all measured steps, or of its test's, from 0 to 1, if the runtime absorbed nothing.
    pub share: f64,
    /// The same of one step of its activity.
    pub activity_share: f64,
    /// For waste of memory, its share of what a step holds or allocates, from 0 to 1.
    pub memory_share: f64,
    /// The time that it costs.
    pub paid_ns: f64,
    /// On a GPU, where `paid_ns` is what it adds to the critical path, the host's time in it.
    pub host_ns: Option<f64>,
    /// The time that it would also cost without the runtime's optimisations.
    pub absorbed_ns: f64,
    /// Whether those times include a backward pass.
    pub includes_backward: bool,
    /// The redundant ops.
    pub redundant_ops: f64,
    /// The size of their results.
    pub redundant_bytes: f64,
    /// About how much memory the remedy keeps alive.
    pub kept_bytes: f64,
    /// Whether it is a repeat within one call of the framework's own code, which also does other work.
    pub is_inside_the_framework: bool,
    /// Whether it has a cost that cannot be measured, and so is shown whatever its share.
    pub(crate) has_unmeasured_cost: bool,
    /// Whether its rule has worked out its shares from all steps, and not from the captured ones.
    pub(crate) is_of_all_steps: bool,
    pub(crate) the_loop: Option<Place>,
    /// What the source of its events can see.
    pub(crate) capabilities: Capabilities,
    /// Whether its time is part of the wait for a batch.
    pub(crate) is_in_input: bool,
    /// By what factor one stalled step has shrunk `share`.
    pub(crate) dilution: f64,
    /// Its ops and their stacks in the first of its processes, sorted.
    pub(crate) keys: Vec<SiteKey>,
}

impl Finding {
    /// A finding of one process that costs nothing and has no remedy yet.
    pub(crate) fn new(
        rule: Rule,
        evidence: Evidence,
        sites: Vec<Site>,
        stack: Vec<Place>,
        pid: u32,
        capabilities: Capabilities,
    ) -> Self {
        let user_site = stack.iter().rfind(|place| place.owner == Owner::User).cloned();
        Self {
            rule,
            remedy: Remedy::Manual,
            evidence,
            sites,
            spans: Vec::new(),
            user_sites: user_site.iter().cloned().collect(),
            user_site,
            stack,
            reads: Vec::new(),
            scope: None,
            first_step: None,
            pids: vec![pid],
            activity: None,
            activities: Vec::new(),
            activity_kind: None,
            tests: Vec::new(),
            period: Period::Step,
            share: 0.0,
            activity_share: 0.0,
            memory_share: 0.0,
            paid_ns: 0.0,
            host_ns: None,
            absorbed_ns: 0.0,
            includes_backward: false,
            redundant_ops: 0.0,
            redundant_bytes: 0.0,
            kept_bytes: 0.0,
            is_inside_the_framework: false,
            has_unmeasured_cost: false,
            is_of_all_steps: false,
            the_loop: None,
            capabilities,
            is_in_input: false,
            dilution: 1.0,
            keys: Vec::new(),
        }
    }

    /// The finding in words, which its rule makes from the data alone.
    pub fn advice(&self) -> Advice {
        self.evidence.advice(self)
    }

    /// Its costliest line.
    pub fn site(&self) -> &Site {
        &self.sites[0]
    }

    /// The costliest op of that line, or else the rule's [`subject`](Rule::subject).
    pub fn op(&self) -> &str {
        self.site().op.as_deref().unwrap_or(self.rule.subject())
    }

    /// The loop that the remedy is about.
    pub fn the_loop(&self) -> Option<&Place> {
        self.the_loop.as_ref()
    }

    /// What repeats, if it is about repeated ops.
    pub fn repetition(&self) -> Option<&Repetition> {
        self.evidence.details()
    }

    /// Where its NaN began, if it is about one.
    pub fn nan_origin(&self) -> Option<&NanOrigin> {
        self.evidence.details()
    }

    /// Where the job stands, if it is about a hang.
    pub fn standstill(&self) -> Option<&Standstill> {
        self.evidence.details()
    }

    /// The ranks that hold the others up, if it is about those.
    pub fn straggling(&self) -> Option<&Straggling> {
        self.evidence.details()
    }

    /// What it ranks by: its share of the time or of the memory, whichever is greater. A fault
    /// spoils the whole run.
    pub fn weight(&self) -> f64 {
        if self.rule.is_fault() { 1.0 } else { self.share.max(self.memory_share) }
    }

    /// Whether both have one rule and a line in common, as one cause has at two moments of a run,
    /// or in two of its processes.
    pub fn is_like(&self, other: &Self) -> bool {
        self.rule == other.rule && self.has_site_at(&other.site().place)
    }

    /// Whether the program does it on purpose.
    pub fn is_deliberate(&self) -> bool {
        matches!(self.remedy, Remedy::Deliberate)
    }

    /// Whether it is large enough to be shown by default. One stalled step does not hide it.
    pub fn is_worth_showing(&self) -> bool {
        let least =
            if self.is_inside_the_framework { MIN_SHARE_SHOWN_INSIDE } else { MIN_SHARE_SHOWN };
        self.has_unmeasured_cost || self.weight().max(self.share * self.dilution) >= least
    }

    /// Whether it has figures to show. A fault has none, nor has a cost that is not measured.
    pub fn has_cost(&self) -> bool {
        !self.rule.is_fault() && (self.share > 0.0 || !self.has_unmeasured_cost)
    }

    /// Whether the runtime absorbs most of it.
    pub fn is_absorbed(&self) -> bool {
        self.absorbed_ns > self.paid_ns
    }

    pub(crate) fn set_keys(&mut self, ops: impl IntoIterator<Item = SiteKey>) {
        self.keys = ops.into_iter().collect();
        self.keys.sort_unstable();
    }

    pub(crate) fn has_site_at(&self, place: &Place) -> bool {
        self.sites.iter().any(|site| site.place.same_line(place))
    }

    pub(crate) fn framework(&self) -> Framework {
        Framework::of(self.capabilities)
    }

    /// Whether it was found in another tool's trace.
    pub(crate) fn is_imported(&self) -> bool {
        self.capabilities.contains(Capabilities::IMPORTED)
    }

    /// Names a place for a reader who is looking at the first site.
    pub(crate) fn near(&self, place: &Place) -> String {
        // In a trace with no Python frames, `<node>:38` is no line.
        if place.file == self.site().place.file && !place.file.starts_with('<') {
            format!("line {}", place.line)
        } else {
            place.to_string()
        }
    }

    /// Names its loop for that reader: `the loop at line 12`.
    pub(crate) fn loop_name(&self) -> String {
        self.the_loop().map_or("the loop".to_owned(), |at| format!("the loop at {}", self.near(at)))
    }

    /// In how many periods it was seen: `9 steps`.
    pub(crate) fn periods_seen(&self) -> String {
        text::plural(self.evidence.steps, &self.period.to_string())
    }

    /// Removes a fraction of its time, which another finding claims or which no step would gain.
    pub(crate) fn reduce(&mut self, fraction: f64) {
        let left = (1.0 - fraction).clamp(0.0, 1.0);
        self.share *= left;
        self.paid_ns *= left;
    }
}
