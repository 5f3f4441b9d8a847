//! Adds waste up, by its cause and its sites.

use std::collections::BTreeMap;

use dltop_trace::{NameId, Phase, StackId};

use crate::definitions::Definitions;
use crate::graph::{Graph, Node, SiteKey};

/// A rule looks at no more causes than this, nor at more sites of one.
const MOST: usize = 1 << 12;

/// What some wasteful calls came to.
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

    /// One call that would have, but for the runtime.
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

/// That part of an amount.
pub(crate) fn part_of(amount: u64, part: f64) -> u64 {
    (amount as f64 * part) as u64
}

/// Counts the stretches in which something happened.
#[derive(Clone, Copy, Default)]
pub(crate) struct Occasions {
    pub count: u64,
    pub latest: u64,
}

impl Occasions {
    /// Whether this is the first time in `stretch`.
    pub fn note(&mut self, stretch: u64) -> bool {
        let first = self.latest != stretch;
        *self = Self { count: self.count + u64::from(first), latest: stretch };
        first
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

    /// By how much the longest exceeds the next, if it is a stall: twice as long, among three or more.
    pub fn stall_ns(&self) -> u64 {
        let has_stalled = self.count >= 3 && self.first_ns / 2 > self.second_ns;
        if has_stalled { self.first_ns - self.second_ns } else { 0 }
    }
}

/// A line of the program. Waste at one line has one cause, whichever layer or caller runs it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Line(NameId, u32);

impl Line {
    /// The innermost line of a stack that is outside the framework.
    pub fn of(stack: Option<StackId>, definitions: &Definitions) -> Option<Self> {
        definitions.own_location(stack).map(|at| Self(at.file, at.line))
    }

    /// Whether `next` is the line just below.
    pub fn adjoins(self, next: Self) -> bool {
        (self.0, self.1.saturating_add(1)) == (next.0, next.1)
    }
}

/// The waste at one site.
#[derive(Clone, Default)]
pub(crate) struct SiteWaste {
    pub cost: Cost,
    pub scope: Option<NameId>,
    pub is_in_input: bool,
    /// The most ops that it wasted in one stretch.
    pub most_ops: u64,
    latest: (u64, u64),
}

/// The waste that one change to the program would remove, and what a rule knows of it.
#[derive(Clone, Default)]
pub(crate) struct Cause<Detail> {
    pub sites: BTreeMap<SiteKey, SiteWaste>,
    pub steps: Occasions,
    pub step_loop: usize,
    pub detail: Detail,
}

impl<Detail> Cause<Detail> {
    /// Takes in the waste of another cause, which the same change would remove.
    pub fn absorb(&mut self, other: &Self) {
        for (&site, more) in &other.sites {
            let waste = self.sites.entry(site).or_default();
            (waste.scope, waste.is_in_input) = (more.scope, more.is_in_input);
            waste.cost.add(more.cost);
            waste.most_ops = waste.most_ops.saturating_add(more.most_ops);
        }
        if other.steps.count > self.steps.count {
            (self.steps, self.step_loop) = (other.steps, other.step_loop);
        }
    }

    /// Counts what a node wasted. One with no stack is left out.
    pub fn charge(&mut self, graph: &Graph, node: &Node, cost: Cost) {
        if let Some(waste) = node.site().and_then(|site| self.charge_at(graph, site, cost)) {
            (waste.scope, waste.is_in_input) = (node.scope, node.phase == Phase::Input);
        }
    }

    pub fn charge_at(
        &mut self,
        graph: &Graph,
        site: SiteKey,
        cost: Cost,
    ) -> Option<&mut SiteWaste> {
        self.steps.note(graph.number);
        self.step_loop = graph.stretch.step_loop;
        let waste = entry(&mut self.sites, site)?;
        let earlier = if waste.latest.0 == graph.number { waste.latest.1 } else { 0 };
        waste.latest = (graph.number, earlier.saturating_add(cost.ops));
        waste.most_ops = waste.most_ops.max(waste.latest.1);
        waste.cost.add(cost);
        Some(waste)
    }
}

/// The entry for `key`, unless it is new and the map is full.
pub(crate) fn entry<K: Ord, V: Default>(map: &mut BTreeMap<K, V>, key: K) -> Option<&mut V> {
    (map.len() < MOST || map.contains_key(&key)).then(|| map.entry(key).or_default())
}
