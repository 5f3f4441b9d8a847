//! The rules `repeated-op` and `step-invariant`.
//!
//! A step's ops are [`compare`]d as it ends, for only then are the writes into their results known.
//! They count towards their [`site`]s. Each site gets a [`verdict`], and a line to [`blame`]. Sites
//! with one cause are [`group`]ed into a finding, and [`advice`] puts that into words.

mod advice;
mod blame;
mod compare;
mod group;
mod mutations;
mod rebinding;
mod site;
mod verdict;

use dltop_frameworks::{Optimization, ops};
use dltop_trace::{ActivityId, Capabilities, EscapeKind, NameId, OpFlags, OpId, Phase};
use foldhash::HashMap;

pub use advice::Repetition;
pub(crate) use verdict::MIN_COMPARABLE_STEPS;

use super::tally::Cost;
use super::{Category, Detector, FindingBuilder, Lifetime, Needs, Page, Rule, Spec};
use crate::Finding;
use crate::definitions::Definitions;
use crate::graph::{Graph, Node, SiteKey};
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use site::{SiteIndex, SiteState};

const REPEATED_OP: Rule = Rule(&spec(advice::REPEATED_OP, Needs::OPS));
pub(super) const STEP_INVARIANT: Rule =
    Rule(&spec(advice::STEP_INVARIANT, Needs::OPS.union(Needs::CONSECUTIVE_STEPS)));

const fn spec(page: Page, needs: Needs) -> Spec {
    Spec {
        category: Category::Repeats,
        needs,
        needs_of_imports: Some(Capabilities::IDENTITY),
        absorber: Some(Optimization::Cache),
        ..Spec::new(page)
    }
}

/// Which earlier call an op repeats.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Repeat {
    /// One of the same step.
    WithinStep,
    /// One of the step before. A site with such repeats also counts those within its step.
    AcrossSteps,
}

impl Repeat {
    fn rule(self) -> Rule {
        match self {
            Self::WithinStep => REPEATED_OP,
            Self::AcrossSteps => STEP_INVARIANT,
        }
    }
}

/// Sites past this many are not looked at.
const MAX_SITES: usize = 1 << 17;

#[derive(Clone, Default)]
pub(crate) struct Repeats {
    sites: Vec<SiteState>,
    /// By site, and by whether it recomputes on purpose. `None` if its stack has no line to blame.
    site_indices: HashMap<(SiteKey, bool), Option<SiteIndex>>,
    earlier: compare::Earlier,
    /// The ops of the last interval that repeated an earlier op.
    pub latest: Vec<(OpId, Repeat)>,
    /// Whether the program has more than [`MAX_SITES`].
    pub overflowed: bool,
}

/// The total of a process's redundant ops.
#[derive(Default)]
pub(crate) struct Waste {
    /// Over the whole run.
    pub ops_by_name: HashMap<NameId, u64>,
    /// Over the measured steps, as are the two times.
    pub ops: u64,
    pub paid_ns: u64,
    pub absorbed_ns: u64,
    pub by_activity: HashMap<Option<ActivityId>, Cost>,
    /// Which of each site's repeats are waste.
    pub sites: HashMap<SiteKey, Repeat>,
}

impl Detector for Repeats {
    const RULES: &[Rule] = &[REPEATED_OP, STEP_INVARIANT];
    /// The first measured step is compared with the last one of the warm-up.
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, _: &Context) {
        if let Event::Escape(escape) = event
            && escape.kind != EscapeKind::Read
        {
            self.note_later_change(escape.producer);
        }
    }

    fn interval_ended(&mut self, graph: &mut Graph, definitions: &Definitions) {
        self.count_interval(graph, definitions);
    }

    fn gap(&mut self) {
        self.earlier = Default::default();
    }

    fn withdraw_steps(&mut self) {
        self.sites.iter_mut().for_each(|site| site.tallies = Default::default());
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        group::findings(self, builder)
    }
}

impl Repeats {
    /// Notes that a result of the last interval was handed out, or written to.
    fn note_later_change(&mut self, producer: OpId) {
        if let Some(site) = self.earlier.site_of(producer) {
            self.sites[site].changed_later = true;
        }
    }

    pub fn waste(&self, measured: Part) -> Waste {
        let mut waste = Waste::default();
        for (site, verdict) in self.verdicts(measured).filter(|(site, _)| !site.deliberate) {
            let cost = site.cost(measured, verdict.repeat);
            waste.ops += cost.ops;
            waste.by_activity.entry(site.tally(measured).activity).or_default().add(cost);
            waste.sites.insert(site.key(), verdict.repeat);
            waste.paid_ns = waste.paid_ns.saturating_add(cost.paid_ns);
            waste.absorbed_ns = waste.absorbed_ns.saturating_add(cost.absorbed_ns);
            let in_warm_up = match measured {
                Part::LaterSteps => site.cost(Part::WarmUp, verdict.repeat).ops,
                Part::WarmUp | Part::OutsideSteps => 0,
            };
            *waste.ops_by_name.entry(site.op).or_default() += cost.ops + in_warm_up;
        }
        waste
    }

    fn verdicts(&self, part: Part) -> impl Iterator<Item = (&SiteState, verdict::Verdict)> {
        self.sites
            .iter()
            .filter_map(move |site| Some((site, verdict::of(site, part, &self.sites)?)))
    }

    fn site(&mut self, node: &Node, definitions: &Definitions) -> Option<SiteIndex> {
        let deliberate = node.flags.contains(OpFlags::DELIBERATE);
        let in_model = matches!(node.phase, Phase::Forward | Phase::Input) || deliberate;
        if !in_model {
            return None;
        }
        let key = node.site()?;
        if let Some(&index) = self.site_indices.get(&(key, deliberate)) {
            return index;
        }
        if self.site_indices.len() == MAX_SITES {
            self.overflowed = true;
            return None;
        }
        let frame = definitions.own_frames(node.stack).next().copied();
        let index = frame.map(|frame| {
            let makes_zeros = ops::makes_zeros(definitions.op(node.name));
            let index = self.sites.len();
            let levels = definitions.levels(key.stack);
            self.sites.push(SiteState::new(index, node, key.stack, &frame, levels, makes_zeros));
            index
        });
        self.site_indices.insert((key, deliberate), index);
        index
    }
}
