//! Turns the tallies of a cause into the lines and figures of a finding.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dltop_frameworks::Framework;
use dltop_trace::{ActivityId, Capabilities, StackId};
use foldhash::HashSet;

use super::tally::{ByActivity, Cause, Cost, Line, SiteWaste};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{SiteKey, StepInterval};
use crate::nesting::Level;
use crate::time::Account;
use crate::timeline::Part;
use crate::training::Training;
use crate::{Activity, Evidence, Finding, OpSpan, Period, Place, Rule, Site, StepLoop};

/// Why a rule is [unchecked](crate::ProcessSummary::unchecked) in a short run.
pub const TOO_FEW_STEPS: &str = "the run has too few steps";

/// What a process's findings are measured against.
pub(crate) struct Scale {
    pub pid: u32,
    pub capabilities: Capabilities,
    /// The part of the run that is measured.
    pub part: Part,
    pub period: Period,
    /// The measured steps of each activity, and under `None` those of all.
    pub steps: BTreeMap<Option<ActivityId>, StepLoop>,
    /// The time of all those steps, with what the cache absorbed.
    pub duration_ns: u64,
    /// The peak memory of the process's tensors.
    pub peak_bytes: u64,
}

/// The intervals that one detector has checked.
#[derive(Clone, Default)]
pub(crate) struct Basis {
    /// Their number, in each activity.
    steps: BTreeMap<Option<ActivityId>, u64>,
    duration_ns: u64,
    pub allocated_bytes: u64,
    pub peak_bytes: u64,
}

impl Basis {
    pub fn add(&mut self, interval: &StepInterval) {
        let steps = self.steps.entry(interval.activity).or_default();
        // All that lies outside steps counts as one step.
        *steps = if interval.is_step() { *steps + 1 } else { 1 };
        let figures = &interval.figures;
        self.duration_ns = self.duration_ns.saturating_add(figures.duration_ns);
        self.allocated_bytes = self.allocated_bytes.saturating_add(figures.allocated_bytes);
        self.peak_bytes = self.peak_bytes.max(interval.peak_bytes);
    }

    /// The checked steps of one activity, or 1 if there are none.
    pub fn steps(&self, activity: Option<ActivityId>) -> u64 {
        self.steps.get(&activity).copied().unwrap_or(1).max(1)
    }
}

/// Builds the findings of one detector after another, so that no two claim the time of one site.
pub(crate) struct FindingBuilder<'a> {
    pub definitions: &'a Definitions,
    pub scale: &'a Scale,
    pub activities: &'a [Activity],
    /// The work of the threads that have no steps.
    pub beside_steps: &'a Account,
    pub training: &'a Training,
    /// What the current detector has checked.
    pub basis: Basis,
    /// What the rules know that they could not see, a sentence each.
    pub blind_spots: Vec<&'static str>,
    /// The rules that have seen too little to rule their waste out, each with the reason.
    pub unchecked: Vec<(Rule, &'static str)>,
    /// The sites that earlier detectors have claimed.
    claimed: HashSet<SiteKey>,
    /// The claims of the current detector, whose own causes may share a site.
    new_claims: Vec<SiteKey>,
}

impl<'a> FindingBuilder<'a> {
    pub fn new(
        definitions: &'a Definitions,
        scale: &'a Scale,
        activities: &'a [Activity],
        beside_steps: &'a Account,
        training: &'a Training,
    ) -> Self {
        Self {
            definitions,
            scale,
            activities,
            beside_steps,
            training,
            basis: Basis::default(),
            blind_spots: Vec::new(),
            unchecked: Vec::new(),
            claimed: HashSet::default(),
            new_claims: Vec::new(),
        }
    }

    pub(super) fn begin_detector(&mut self, basis: &Basis) {
        self.claimed.extend(self.new_claims.drain(..));
        self.basis = basis.clone();
    }

    /// Notes that a rule can find nothing, if it has checked fewer steps than this in every activity.
    pub(super) fn require_steps(&mut self, rule: Rule, steps: u64) {
        if self.basis.steps.values().all(|&checked| checked < steps) {
            self.unchecked.push((rule, TOO_FEW_STEPS));
        }
    }

    /// Whether the source reads the content of tensors. If not, notes that a rule can find nothing.
    pub(super) fn require_content(&mut self, rule: Rule) -> bool {
        let has_content = self.scale.capabilities.contains(Capabilities::CONTENT);
        if !has_content {
            self.unchecked.push((rule, "the trace shows nothing of what tensors hold"));
        }
        has_content
    }

    pub(super) fn claim(&mut self, sites: impl Iterator<Item = SiteKey>) {
        self.new_claims.extend(sites);
    }

    pub(super) fn framework(&self) -> Framework {
        Framework::of(self.scale.capabilities)
    }

    /// The innermost frame of a stack that is outside the framework.
    pub(super) fn place(&self, stack: impl Into<Option<StackId>>) -> Option<Place> {
        Some(self.definitions.place(&self.definitions.own_location(stack.into())?))
    }

    pub(super) fn loop_place(&self, level: Option<Level>) -> Option<Place> {
        Some(self.definitions.loop_place(&level?))
    }

    /// A finding for the sites of a cause that no earlier detector has claimed, if there are any.
    /// The caller sets its remedy and its loop.
    pub(super) fn finding<State>(
        &mut self,
        rule: Rule,
        cause: &Cause<State>,
        details: impl Details,
    ) -> Option<Finding> {
        let unclaimed = cause.sites.iter().filter(|(site, _)| !self.claimed.contains(site));
        let finding = self.build(rule, cause, unclaimed, details)?;
        self.claim(cause.sites.keys().copied());
        Some(finding)
    }

    /// The same for waste that is not the time of its sites, so that other rules may claim those.
    pub(super) fn finding_without_claim<State>(
        &self,
        rule: Rule,
        cause: &Cause<State>,
        details: impl Details,
    ) -> Option<Finding> {
        self.build(rule, cause, cause.sites.iter(), details)
    }

    /// Tells a finding which ops it is made of.
    pub(super) fn set_ops(&self, finding: &mut Finding, ops: impl Iterator<Item = SiteKey>) {
        let definitions = self.definitions;
        finding.set_keys(ops);
        let mut expressions = BTreeMap::new();
        for key in &finding.keys {
            if let Some(at) = definitions.own_location(Some(key.stack)) {
                expressions.insert((at.file, at.line, at.column, at.end_column, key.op), at);
            }
        }
        for ((.., op), at) in expressions {
            finding
                .spans
                .push(OpSpan { place: definitions.place(&at), op: definitions.op(op).into() });
        }
    }

    fn build<'c, State>(
        &self,
        rule: Rule,
        cause: &Cause<State>,
        sites: impl Iterator<Item = (&'c SiteKey, &'c SiteWaste)>,
        details: impl Details,
    ) -> Option<Finding> {
        let Scale { pid, capabilities, period, .. } = *self.scale;
        let definitions = self.definitions;
        let lines = by_line(sites, definitions);
        let &(first_site, first_waste) = lines.first()?.sites.first()?;
        let mut whole = Cost::default();
        lines.iter().for_each(|line| whole.add(line.cost));
        let wastes = lines.iter().flat_map(|line| &line.sites);
        let costs = ByActivity::from_iter(wastes.map(|(_, waste)| (waste.activity, waste.cost)));
        let (activity, cost) = costs.worst(|activity| self.basis.steps(activity));

        let steps = self.basis.steps(activity) as f64;
        let keys = || lines.iter().flat_map(|line| &line.sites).map(|&(site, _)| site);
        let sites = lines.iter().filter_map(|line| self.site(line, activity)).collect();
        let stack = definitions.own_places(first_site.stack);
        let unoptimised_ns = self.basis.duration_ns.saturating_add(whole.absorbed_ns).max(1);
        let mut finding = Finding {
            user_sites: definitions.user_places(keys().map(|site| site.stack)),
            scope: first_waste.scope.map(|scope| definitions.name(scope)),
            activity,
            activities: costs.activities(),
            period,
            share: (whole.total_ns() as f64 / unoptimised_ns as f64).min(1.0),
            paid_ns: cost.paid_ns as f64 / steps,
            absorbed_ns: cost.absorbed_ns as f64 / steps,
            includes_backward: cost.includes_backward,
            redundant_ops: cost.ops as f64 / steps,
            redundant_bytes: cost.bytes as f64 / steps,
            is_in_input: first_waste.is_in_input,
            ..Finding::new(
                rule,
                Evidence::new(cause.steps.count, details),
                sites,
                stack,
                pid,
                capabilities,
            )
        };
        self.set_ops(&mut finding, keys());
        Some(finding)
    }

    fn site(&self, line: &LineWaste<'_>, worst: Option<ActivityId>) -> Option<Site> {
        let in_worst = line.sites.iter().find(|(_, waste)| waste.activity == worst);
        let &(costliest, SiteWaste { activity, .. }) = in_worst.unwrap_or(&line.sites[0]);
        let steps = self.basis.steps(*activity) as f64;
        let same_op = line
            .sites
            .iter()
            .filter(|(site, it)| site.op == costliest.op && it.activity == *activity);
        let calls = same_op.map(|(_, waste)| waste.cost.ops as f64).sum::<f64>() / steps;
        let max_ops = line.sites.iter().map(|(_, waste)| waste.max_ops);
        Some(Site {
            place: self.place(costliest.stack)?,
            op: Some(self.definitions.op(costliest.op).into()),
            calls,
            redundant: calls,
            max_redundant_ops: max_ops.fold(0, u64::saturating_add),
        })
    }
}

/// The sites on one line.
#[derive(Default)]
struct LineWaste<'a> {
    cost: Cost,
    sites: Vec<(SiteKey, &'a SiteWaste)>,
}

/// Groups sites by line. The costliest line comes first, and so does each line's costliest site.
fn by_line<'a>(
    sites: impl Iterator<Item = (&'a SiteKey, &'a SiteWaste)>,
    definitions: &Definitions,
) -> Vec<LineWaste<'a>> {
    let mut by_line = BTreeMap::<Line, LineWaste<'_>>::new();
    for (&site, waste) in sites {
        let Some(line) = Line::of(Some(site.stack), definitions) else { continue };
        let line = by_line.entry(line).or_default();
        line.cost.add(waste.cost);
        line.sites.push((site, waste));
    }
    let costliest_first = |cost: &Cost| Reverse((cost.total_ns(), cost.bytes));
    let mut lines: Vec<_> = by_line.into_values().collect();
    lines.sort_by_key(|line| costliest_first(&line.cost));
    for line in &mut lines {
        line.sites.sort_by_key(|(_, waste)| costliest_first(&waste.cost));
    }
    lines
}
