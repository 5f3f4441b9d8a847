//! Adds up waste by cause and by site.

use std::collections::BTreeMap;

use dltop_trace::{ActivityId, NameId, Phase, StackId};

use crate::definitions::Definitions;
use crate::graph::{Graph, Node, SiteKey};

/// The maximum number of causes that a rule keeps, and of sites in one cause.
const MAX_ENTRIES: usize = 1 << 12;

/// The total cost of some wasteful calls.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub ops: u64,
    pub paid_ns: u64,
    pub absorbed_ns: u64,
    pub bytes: u64,
    pub includes_backward: bool,
}

impl Cost {
    /// One call that wasted this time and memory.
    pub fn paid(paid_ns: u64, bytes: u64) -> Self {
        Self { ops: 1, paid_ns, bytes, ..Self::default() }
    }

    /// One call whose waste the runtime absorbed.
    pub fn absorbed(absorbed_ns: u64, bytes: u64) -> Self {
        Self { ops: 1, absorbed_ns, bytes, ..Self::default() }
    }

    pub fn add(&mut self, other: Self) {
        self.ops = self.ops.saturating_add(other.ops);
        self.paid_ns = self.paid_ns.saturating_add(other.paid_ns);
        self.absorbed_ns = self.absorbed_ns.saturating_add(other.absorbed_ns);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.includes_backward |= other.includes_backward;
    }

    pub fn total_ns(&self) -> u64 {
        self.paid_ns.saturating_add(self.absorbed_ns)
    }
}

/// A cost, by the activity in which it arose.
#[derive(Default)]
pub(crate) struct ByActivity(pub BTreeMap<Option<ActivityId>, Cost>);

impl FromIterator<(Option<ActivityId>, Cost)> for ByActivity {
    fn from_iter<T: IntoIterator<Item = (Option<ActivityId>, Cost)>>(costs: T) -> Self {
        let mut all = Self::default();
        costs.into_iter().for_each(|(activity, cost)| all.0.entry(activity).or_default().add(cost));
        all
    }
}

impl ByActivity {
    /// The activity with most wasted ops for each of its `steps`, and the cost there. Of equals it is
    /// the longest, and so no warm-up loop.
    pub fn worst(&self, steps: impl Fn(Option<ActivityId>) -> u64) -> (Option<ActivityId>, Cost) {
        let rate = |&(activity, cost): &(Option<ActivityId>, Cost)| {
            cost.ops as f64 / steps(activity) as f64
        };
        let all = self.0.iter().rev().map(|(&activity, &cost)| (activity, cost));
        all.max_by(|a, b| rate(a).total_cmp(&rate(b)).then(steps(a.0).cmp(&steps(b.0))))
            .unwrap_or_default()
    }

    pub fn activities(&self) -> Vec<ActivityId> {
        self.0.keys().copied().flatten().collect()
    }
}

pub(crate) fn fraction_of(amount: u64, fraction: f64) -> u64 {
    (amount as f64 * fraction) as u64
}

/// Counts the intervals in which something happened.
#[derive(Clone, Copy, Default)]
pub(crate) struct IntervalCount {
    pub count: u64,
    /// The number of the latest of them.
    pub latest: u64,
}

impl IntervalCount {
    /// Counts the interval with this number. Returns whether it is the first time in it.
    pub fn note(&mut self, interval: u64) -> bool {
        let is_first = self.latest != interval;
        self.count += u64::from(is_first);
        self.latest = interval;
        is_first
    }
}

/// The two longest of some durations.
#[derive(Clone, Copy, Default)]
pub(crate) struct Longest {
    first_ns: u64,
    second_ns: u64,
    count: u64,
}

impl Longest {
    pub fn add(&mut self, duration_ns: u64) {
        self.second_ns = self.second_ns.max(self.first_ns.min(duration_ns));
        self.first_ns = self.first_ns.max(duration_ns);
        self.count += 1;
    }

    /// By how much the longest exceeds the second, if it is a stall: over twice as long, among
    /// three durations or more.
    pub fn stall_ns(&self) -> u64 {
        let has_stalled = self.count >= 3 && self.first_ns / 2 > self.second_ns;
        if has_stalled { self.first_ns - self.second_ns } else { 0 }
    }
}

/// A line of the program. Waste at one line has one cause, whichever layer or caller runs it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Line {
    file: NameId,
    number: u32,
}

impl Line {
    /// The innermost line of a stack that is outside the framework.
    pub fn of(stack: Option<StackId>, definitions: &Definitions) -> Option<Self> {
        definitions.own_location(stack).map(|at| Self { file: at.file, number: at.line })
    }

    /// Whether `next` is the line just below.
    pub fn adjoins(self, next: Self) -> bool {
        self.file == next.file && self.number.saturating_add(1) == next.number
    }
}

/// The waste at one site.
#[derive(Clone, Default)]
pub(crate) struct SiteWaste {
    pub cost: Cost,
    pub scope: Option<NameId>,
    pub is_in_input: bool,
    /// The activity that it last ran in. Its stack seldom lets it run in another.
    pub activity: Option<ActivityId>,
    /// The maximum of its wasted ops in one interval.
    pub max_ops: u64,
    intervals: IntervalCount,
    ops_in_latest_interval: u64,
}

/// The waste that one change to the program would remove, and the rule's own state for it.
#[derive(Clone, Default)]
pub(crate) struct Cause<State> {
    pub sites: BTreeMap<SiteKey, SiteWaste>,
    pub steps: IntervalCount,
    pub activity: Option<ActivityId>,
    pub state: State,
}

impl<State> Cause<State> {
    /// Adds the waste of another cause, which the same change would remove.
    pub fn absorb(&mut self, other: &Self) {
        for (&site, more) in &other.sites {
            let waste = self.sites.entry(site).or_default();
            waste.scope = more.scope;
            waste.is_in_input = more.is_in_input;
            waste.activity = more.activity;
            waste.cost.add(more.cost);
            waste.max_ops = waste.max_ops.saturating_add(more.max_ops);
        }
        if other.steps.count > self.steps.count {
            self.steps = other.steps;
            self.activity = other.activity;
        }
    }

    /// Counts what a node wasted. A node with no stack is left out.
    pub fn charge(&mut self, graph: &Graph, node: &Node, cost: Cost) {
        if let Some(waste) = node.site().and_then(|site| self.charge_at(graph, site, cost)) {
            waste.scope = node.scope;
            waste.is_in_input = node.phase == Phase::Input;
        }
    }

    pub fn charge_at(
        &mut self,
        graph: &Graph,
        site: SiteKey,
        cost: Cost,
    ) -> Option<&mut SiteWaste> {
        self.steps.note(graph.number);
        self.activity = graph.interval.activity;
        let waste = entry(&mut self.sites, site)?;
        waste.activity = graph.interval.activity;
        if waste.intervals.note(graph.number) {
            waste.ops_in_latest_interval = 0;
        }
        waste.ops_in_latest_interval = waste.ops_in_latest_interval.saturating_add(cost.ops);
        waste.max_ops = waste.max_ops.max(waste.ops_in_latest_interval);
        waste.cost.add(cost);
        Some(waste)
    }
}

/// The entry for `key`, unless it is new and the map is full.
pub(crate) fn entry<K: Ord, V: Default>(map: &mut BTreeMap<K, V>, key: K) -> Option<&mut V> {
    (map.len() < MAX_ENTRIES || map.contains_key(&key)).then(|| map.entry(key).or_default())
}
