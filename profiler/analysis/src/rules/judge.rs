//! Turns a cause's tallies into a finding's lines and figures.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dltop_trace::Sees;
use foldhash::HashSet;

use super::tally::{Cause, Cost, Line, SiteWaste};
use crate::definitions::Definitions;
use crate::graph::{SiteKey, Stretch};
use crate::timeline::Part;
use crate::{Finding, Rule, Site, StepLoop};

/// What a process's findings are measured against.
pub(crate) struct Scale {
    pub pid: u32,
    pub sees: Sees,
    pub part: Part,
    /// See [`Finding::period`].
    pub period: &'static str,
    /// The measured steps of each step loop.
    pub step_loops: Vec<StepLoop>,
    /// The time of all those steps, with what the cache absorbed.
    pub duration_ns: u64,
    /// The most that the process's tensors have held at once.
    pub peak_bytes: u64,
}

/// The stretches that one rule has looked at.
#[derive(Clone, Default)]
pub(crate) struct Basis {
    /// For each step loop.
    steps: Vec<u64>,
    duration_ns: u64,
    pub allocated_bytes: u64,
    pub peak_bytes: u64,
}

impl Basis {
    pub fn add(&mut self, stretch: &Stretch) {
        self.steps.resize(self.steps.len().max(stretch.step_loop + 1), 0);
        let steps = &mut self.steps[stretch.step_loop];
        *steps = if stretch.is_step() { *steps + 1 } else { 1 };
        self.duration_ns = self.duration_ns.saturating_add(stretch.figures.duration_ns);
        self.allocated_bytes = self.allocated_bytes.saturating_add(stretch.figures.allocated_bytes);
        self.peak_bytes = self.peak_bytes.max(stretch.peak_bytes);
    }

    /// Those of the step loop that has most.
    pub fn most_steps(&self) -> u64 {
        self.steps.iter().copied().max().unwrap_or(0)
    }

    pub fn steps(&self, step_loop: usize) -> u64 {
        self.steps.get(step_loop).copied().unwrap_or(1).max(1)
    }
}

/// Hears the rules one after another, so that no two claim the time of one site.
pub(crate) struct Judge<'a> {
    pub definitions: &'a Definitions,
    pub scale: &'a Scale,
    /// That of the rule being heard.
    pub basis: Basis,
    /// What the rules know that they could not judge, a sentence each.
    pub blind_spots: Vec<&'static str>,
    /// The rules that have seen too little to rule their waste out, each with the reason.
    pub unjudged: Vec<(Rule, &'static str)>,
    claimed: HashSet<SiteKey>,
    /// The claims of the rule being heard, whose own causes may share a site.
    new_claims: Vec<SiteKey>,
}

impl<'a> Judge<'a> {
    pub fn new(definitions: &'a Definitions, scale: &'a Scale) -> Self {
        let (basis, blind_spots, unjudged, claimed, new_claims) = Default::default();
        Self { definitions, scale, basis, blind_spots, unjudged, claimed, new_claims }
    }

    /// Notes that the rule being heard can find nothing, if it has judged fewer steps than this.
    pub fn require_steps(&mut self, rule: Rule, steps: u64) {
        if self.basis.most_steps() < steps {
            self.unjudged.push((rule, "the run has too few steps"));
        }
    }

    pub fn hear_next(&mut self, basis: &Basis) {
        self.claimed.extend(self.new_claims.drain(..));
        self.basis = basis.clone();
    }

    pub fn claim(&mut self, sites: impl Iterator<Item = SiteKey>) {
        self.new_claims.extend(sites);
    }

    /// Whether the program runs on dltop's own runtime, whose remedies differ from PyTorch's.
    pub fn is_runtime(&self) -> bool {
        self.scale.sees.contains(Sees::CACHE)
    }

    /// The lines and figures of what no earlier rule has claimed of a cause, if anything is left.
    pub fn finding<Detail>(&mut self, rule: Rule, cause: &Cause<Detail>) -> Option<Finding> {
        let unclaimed = cause.sites.iter().filter(|(site, _)| !self.claimed.contains(site));
        let finding = self.describe(rule, cause, unclaimed)?;
        self.claim(cause.sites.keys().copied());
        Some(finding)
    }

    /// The same for waste that is not the time of its sites, so that other rules may claim those.
    pub fn finding_beside<Detail>(&self, rule: Rule, cause: &Cause<Detail>) -> Option<Finding> {
        self.describe(rule, cause, cause.sites.iter())
    }

    fn describe<'c, Detail>(
        &self,
        rule: Rule,
        cause: &Cause<Detail>,
        sites: impl Iterator<Item = (&'c SiteKey, &'c SiteWaste)>,
    ) -> Option<Finding> {
        let definitions = self.definitions;
        let mut by_line = BTreeMap::<_, (Cost, Vec<_>)>::new();
        let mut cost = Cost::default();
        for (&site, waste) in sites {
            let Some(line) = Line::of(Some(site.stack), definitions) else { continue };
            let (of_line, sites) = by_line.entry(line).or_default();
            of_line.add(waste.cost);
            cost.add(waste.cost);
            sites.push((site, waste));
        }
        let greatest_first = |cost: &Cost| Reverse((cost.total_ns(), cost.bytes));
        let mut lines: Vec<_> = by_line.into_values().collect();
        lines.sort_by_key(|(cost, _)| greatest_first(cost));
        lines
            .iter_mut()
            .for_each(|(_, sites)| sites.sort_by_key(|(_, waste)| greatest_first(&waste.cost)));
        let &(head, head_waste) = lines.first()?.1.first()?;

        let steps = self.basis.steps(cause.step_loop) as f64;
        let site = |(_, sites): &(Cost, Vec<(SiteKey, &SiteWaste)>)| {
            let first = sites[0].0;
            let alike = sites.iter().filter(|(site, _)| site.op == first.op);
            let calls = alike.map(|(_, waste)| waste.cost.ops as f64).sum::<f64>() / steps;
            Some(Site {
                place: definitions.place(&definitions.own_location(Some(first.stack))?),
                op: definitions.op(first.op).into(),
                calls,
                redundant: calls,
                most_redundant_ops: sites
                    .iter()
                    .fold(0, |sum, (_, waste)| waste.most_ops.saturating_add(sum)),
            })
        };
        let stacks = lines.iter().flat_map(|(_, sites)| sites).map(|(site, _)| site.stack);
        let sites = lines.iter().filter_map(site).collect();
        let unoptimised_ns = self.basis.duration_ns.saturating_add(cost.absorbed_ns).max(1);
        let mut finding = Finding {
            user_sites: definitions.user_places(stacks),
            scope: head_waste.scope.map(|scope| definitions.name(scope)),
            step_loop: cause.step_loop,
            period: self.scale.period,
            share: (cost.total_ns() as f64 / unoptimised_ns as f64).min(1.0),
            paid_ns: cost.paid_ns as f64 / steps,
            absorbed_ns: cost.absorbed_ns as f64 / steps,
            includes_backward: cost.includes_backward,
            redundant_ops: cost.ops as f64 / steps,
            redundant_bytes: cost.bytes as f64 / steps,
            is_in_input: head_waste.is_in_input,
            ..Finding::new(rule, sites, definitions.own_places(head.stack), self.scale.pid)
        };
        finding.evidence.steps = cause.steps.count;
        finding.keys.extend(lines.iter().flat_map(|(_, sites)| sites).map(|(site, _)| site));
        finding.keys.sort_unstable();
        Some(finding)
    }
}
