//! The rules `repeated-op` and `step-invariant`.
//!
//! A step's ops are [`settle`]d as it ends, for only then is it known what became of their results.
//! They count towards their [`site`]s. Each site gets a [`verdict`], and a line to [`blame`]. Sites with one cause are
//! [`group`]ed into a finding, and [`advice`] puts that in words.

mod advice;
mod blame;
mod fates;
mod group;
mod settle;
mod site;
mod verdict;

use dltop_trace::{NameId, OpFlags, OpId, Phase};
use foldhash::HashMap;

pub(super) use advice::{REPEATED_OP, STEP_INVARIANT};
pub(crate) use verdict::LEAST_COMPARABLE_STEPS;

use crate::Rule;
use crate::definitions::Definitions;
use crate::graph::{Node, SiteKey};
use crate::timeline::Part;
use site::{SiteIndex, SiteState};

/// Sites past this many are not looked at.
const MOST_SITES: usize = 1 << 17;

#[derive(Default)]
pub(crate) struct Repeats {
    sites: Vec<SiteState>,
    /// `None` for a site with no line of the program's to blame.
    site_indices: HashMap<(SiteKey, bool), Option<SiteIndex>>,
    earlier: settle::Earlier,
    /// The ops of the last stretch that repeated one, and whether that was in the step before.
    pub latest: Vec<(OpId, bool)>,
    pub overflowed: bool,
}

/// What the findings of a process come to.
#[derive(Default)]
pub(crate) struct Waste {
    /// Over the whole run.
    pub ops_by_name: HashMap<NameId, u64>,
    /// Over the measured steps, as are the two times.
    pub ops: u64,
    pub paid_ns: u64,
    pub absorbed_ns: u64,
}

impl Repeats {
    /// Notes that a result of the last stretch was handed out, or written to.
    pub fn used_otherwise(&mut self, producer: OpId) {
        if let Some(site) = self.earlier.site_of(producer) {
            self.sites[site].changed_later = true;
        }
    }

    /// Forgets what came before a gap, which proves nothing about what comes after.
    pub fn forget(&mut self) {
        self.earlier = Default::default();
    }

    /// Takes the steps so far out of every site's figures.
    pub fn discount_steps(&mut self) {
        self.sites.iter_mut().for_each(|site| site.tallies = Default::default());
    }

    pub fn waste(&self, measured: Part) -> Waste {
        let mut waste = Waste::default();
        for (site, verdict) in self.verdicts(measured).filter(|(site, _)| !site.deliberate) {
            let cost = site.cost(measured, verdict.rule);
            waste.ops += cost.ops;
            waste.paid_ns = waste.paid_ns.saturating_add(cost.paid_ns);
            waste.absorbed_ns = waste.absorbed_ns.saturating_add(cost.absorbed_ns);
            let warm_up = (measured == Part::LaterSteps).then_some(Part::WarmUp);
            let in_warm_up = warm_up.map_or(0, |part| site.cost(part, verdict.rule).ops);
            *waste.ops_by_name.entry(site.op).or_default() += cost.ops + in_warm_up;
        }
        waste
    }

    /// The rule under which a site's repeats are waste, if they are.
    pub fn rule_at(&self, key: SiteKey, measured: Part) -> Option<Rule> {
        let site = &self.sites[(*self.site_indices.get(&(key, false))?)?];
        Some(verdict::of(site, measured, &self.sites)?.rule)
    }

    fn verdicts(&self, part: Part) -> impl Iterator<Item = (&SiteState, verdict::Verdict)> {
        self.sites
            .iter()
            .filter_map(move |site| Some((site, verdict::of(site, part, &self.sites)?)))
    }

    fn site(&mut self, node: &Node, definitions: &Definitions) -> Option<SiteIndex> {
        let deliberate = node.flags.contains(OpFlags::DELIBERATE);
        let in_model = matches!(node.phase, Phase::Forward | Phase::Input) || deliberate;
        let key = node.site().filter(|_| in_model)?;
        if let Some(&index) = self.site_indices.get(&(key, deliberate)) {
            return index;
        }
        if self.site_indices.len() == MOST_SITES {
            self.overflowed = true;
            return None;
        }
        let frame = definitions.own_frames(node.stack).next().copied();
        let index = frame.map(|frame| {
            let is_blank = definitions.op(node.name).contains("zeros");
            let (index, levels) = (self.sites.len(), definitions.levels(key.stack));
            self.sites.push(SiteState::new(index, node, key.stack, &frame, levels, is_blank));
            index
        });
        self.site_indices.insert((key, deliberate), index);
        index
    }
}
