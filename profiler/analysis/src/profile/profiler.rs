//! Folds a process's events into its [`Profile`].

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;

use dltop_trace::{Heap, InnerOp, LoadCause, NameId, Op, OpFlags, OpId, Phase, Record, StackId};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::holders::Holders;
use super::{Call, Cost, LoadCost, Profile, ShapeCost, SiteCost, settings};
use crate::definitions::Definitions;
use crate::graph::SiteKey;
use crate::op_totals::Counted;
use crate::rules::repeats::Repeats;
use crate::timeline::Part;
use crate::{Rule, StepFigures};

/// Past these, an op counts under its name alone.
const MOST_SITES: usize = 1 << 16;
const MOST_SHAPES: usize = 1 << 14;
const MOST_LOADS: usize = 256;
const MOST_WAITING: usize = 1 << 18;
const MOST_INSIDE: usize = 256;
const INPUTS_NAMED: usize = 4;

type Site = (NameId, Option<NameId>, Option<StackId>, Phase);

/// In each part of a run: the repeats within a step, and of the step before.
type Tally = [[u64; 2]; 3];

/// A change in memory that waits for the end of the op that it belongs to.
enum Change {
    Taken { block: u64, bytes: u64, from: Heap },
    GivenBack { block: u64, bytes: u64 },
}

#[derive(Default)]
pub(crate) struct Profiler {
    profile: Profile,
    calls: HashMap<StackId, usize>,
    sites: HashMap<Site, usize>,
    keys: Vec<Site>,
    shapes: HashMap<(NameId, Option<u64>), usize>,
    inner: HashMap<NameId, Cost>,
    loads: HashMap<NameId, LoadCost>,
    /// The site and the shape of each of the latest ops. A kernel may come steps after its op.
    recent: VecDeque<(OpId, [usize; 2])>,
    /// For each site and shape.
    repeats: HashMap<[usize; 2], Tally>,
    /// The same for the ops inside those, by their names.
    inner_repeats: HashMap<(usize, NameId), Tally>,
    /// The ops inside the one that is about to end, and inside each repeat of this stretch.
    inside: Vec<NameId>,
    inside_repeats: HashMap<OpId, Vec<NameId>>,
    changes: Vec<Change>,
    holders: Holders,
    peaks_placed: u64,
}

impl Profiler {
    /// Takes in a record that is no op.
    pub fn note(&mut self, record: &Record) {
        match *record {
            Record::Alloc(alloc) if alloc.from != Heap::Unwatched => {
                self.wait(Change::Taken {
                    block: alloc.block,
                    bytes: alloc.bytes,
                    from: alloc.from,
                });
            }
            Record::Free(free) if free.to != Heap::Unwatched => {
                self.wait(Change::GivenBack { block: free.block, bytes: free.bytes });
            }
            Record::OuterOp(op) => {
                self.inner.entry(op.name).or_default().count(op.self_ns, op.duration_ns);
            }
            Record::Kernel(kernel) => {
                let rows = kernel.op.and_then(|op| self.rows_of(op));
                for cost in rows.map(|rows| self.costs(rows)).into_iter().flatten() {
                    cost.device_ns = cost.device_ns.saturating_add(kernel.duration_ns);
                }
            }
            Record::Gauges(gauges) => {
                self.apply_changes(None);
                self.holders.set_live(gauges.live_bytes);
            }
            Record::Load(load)
                if load.cause != LoadCause::Shared
                    && (self.loads.len() < MOST_LOADS
                        || self.loads.contains_key(&load.resource)) =>
            {
                let cost = self.loads.entry(load.resource).or_default();
                cost.loads += 1;
                cost.duration_ns = cost.duration_ns.saturating_add(load.duration_ns);
            }
            _ => {}
        }
    }

    pub fn inner_op(&mut self, op: &InnerOp, counted: Counted) {
        self.uncount_namesake(op.name, counted);
        self.inner.entry(op.name).or_default().count(counted.self_ns, op.duration_ns);
        self.inside.extend((self.inside.len() < MOST_INSIDE).then_some(op.name));
    }

    pub fn op(&mut self, op: &Op, counted: Counted, result_bytes: u64, definitions: &Definitions) {
        self.uncount_namesake(op.name, counted);
        let rows = [self.site(op, definitions), self.shape(op, definitions)];
        for cost in self.costs(rows) {
            cost.count(counted.self_ns, op.duration_ns);
            cost.result_bytes = cost.result_bytes.saturating_add(result_bytes);
            cost.cache_hits += u64::from(op.flags.contains(OpFlags::CACHE_HIT));
        }
        self.apply_changes(Some(rows));
        if op.repeats() && !op.flags.contains(OpFlags::VIEW) && !self.inside.is_empty() {
            self.inside_repeats.insert(op.id, self.inside.clone());
        }
        self.inside.clear();
        if self.recent.len() == MOST_WAITING {
            self.recent.pop_front();
        }
        self.recent.push_back((op.id, rows));
    }

    /// Ends a stretch, whose redundant ops `repeats` has just found.
    pub fn settle(&mut self, part: Part, step: Option<u64>, repeats: &Repeats) {
        for &(op, is_across) in &repeats.latest {
            let is_kept =
                |rows: &_| self.repeats.len() < MOST_SITES || self.repeats.contains_key(rows);
            if let Some(rows) = self.rows_of(op).filter(is_kept) {
                let count = |tally: &mut Tally| tally[part as usize][usize::from(is_across)] += 1;
                count(self.repeats.entry(rows).or_default());
                for &name in self.inside_repeats.get(&op).into_iter().flatten() {
                    count(self.inner_repeats.entry((rows[0], name)).or_default());
                }
            }
        }
        self.inside_repeats.clear();
        if mem::replace(&mut self.peaks_placed, self.holders.peaks) != self.holders.peaks {
            self.profile.peak_step = step;
        }
    }

    pub fn step(&mut self, figures: &StepFigures, switches: &BTreeMap<Arc<str>, bool>) {
        self.profile.first_step_ns.get_or_insert(figures.duration_ns);
        settings::count(&mut self.profile.settings, switches, figures);
    }

    pub fn gap(&mut self) {
        self.apply_changes(None);
        self.holders.forget();
    }

    pub fn discount_steps(&mut self) {
        self.repeats.clear();
        self.inner_repeats.clear();
        (self.profile.first_step_ns, self.profile.peak_step) = (None, None);
    }

    pub fn profile(&self, measured: Part, repeats: &Repeats, definitions: &Definitions) -> Profile {
        let mut profile = self.profile.clone();
        let waste = |site: usize, tally: &Tally| -> u64 {
            let (op, _, stack, _) = self.keys[site];
            let rule = stack.and_then(|stack| repeats.rule_at(SiteKey { stack, op }, measured));
            let parts = if measured == Part::OutsideSteps { &tally[..1] } else { &tally[1..] };
            let count = |&[within, across]: &[u64; 2]| match rule {
                Some(Rule::StepInvariant) => within + across,
                Some(_) => within,
                None => 0,
            };
            parts.iter().map(count).sum()
        };
        for (&[site, shape], tally) in &self.repeats {
            let count = waste(site, tally);
            profile.sites[site].cost.repeats += count;
            profile.shapes[shape].cost.repeats += count;
        }
        let mut inner = self.inner.clone();
        for (&(site, name), tally) in &self.inner_repeats {
            inner.entry(name).or_default().repeats += waste(site, tally);
        }
        for (at, site) in profile.sites.iter_mut().enumerate() {
            site.cost.peak_bytes = self.holders.at_peak(at);
        }
        profile.inner =
            inner.into_iter().map(|(name, cost)| (definitions.name(name), cost)).collect();
        let load = |(&name, cost): (&NameId, &LoadCost)| LoadCost {
            resource: definitions.name(name),
            ..*cost
        };
        profile.loads = self.loads.iter().map(load).collect();
        profile.loads.sort_by_key(|load| (Reverse(load.duration_ns), load.resource.clone()));
        profile
    }

    /// The inner op that ended last has proved to be part of its parent's call.
    fn uncount_namesake(&mut self, name: NameId, counted: Counted) {
        if let Some(namesake_ns) = counted.namesake_ns
            && let Some(cost) = self.inner.get_mut(&name)
        {
            cost.calls = cost.calls.saturating_sub(1);
            cost.total_ns = cost.total_ns.saturating_sub(namesake_ns);
            cost.durations.uncount(namesake_ns);
            self.inside.pop_if(|last| *last == name);
        }
    }

    fn wait(&mut self, change: Change) {
        self.changes.push(change);
        if self.changes.len() >= MOST_WAITING {
            self.apply_changes(None);
        }
    }

    fn apply_changes(&mut self, owner: Option<[usize; 2]>) {
        let mut changes = mem::take(&mut self.changes);
        for change in changes.drain(..) {
            match change {
                Change::GivenBack { block, bytes } => self.holders.give_back(block, bytes),
                Change::Taken { block, bytes, from } => {
                    self.holders.take(block, bytes, owner.map(|[site, _]| site));
                    for cost in owner.map(|rows| self.costs(rows)).into_iter().flatten() {
                        let (blocks, size) = match from {
                            Heap::Borrowed => break,
                            Heap::Pool => (&mut cost.reuses, &mut cost.reused_bytes),
                            _ => (&mut cost.allocations, &mut cost.allocated_bytes),
                        };
                        (*blocks, *size) = (*blocks + 1, size.saturating_add(bytes));
                    }
                }
            }
        }
        self.changes = changes;
    }

    fn costs(&mut self, [site, shape]: [usize; 2]) -> [&mut Cost; 2] {
        [&mut self.profile.sites[site].cost, &mut self.profile.shapes[shape].cost]
    }

    fn rows_of(&self, op: OpId) -> Option<[usize; 2]> {
        self.recent.binary_search_by_key(&op, |(id, _)| *id).ok().map(|at| self.recent[at].1)
    }

    fn site(&mut self, op: &Op, definitions: &Definitions) -> usize {
        let of_forward = || self.keys[self.rows_of(op.forward?)?[0]].1;
        let mut key = (op.name, op.scope.or_else(of_forward), op.stack, op.phase);
        if self.sites.len() >= MOST_SITES && !self.sites.contains_key(&key) {
            key = (op.name, None, None, op.phase);
        }
        if let Some(&row) = self.sites.get(&key) {
            return row;
        }
        let (_, scope, stack, phase) = key;
        let (op, scope) = (definitions.name(op.name), scope.map(|scope| definitions.name(scope)));
        let call = self.call(stack, definitions);
        self.profile.sites.push(SiteCost { op, scope, call, phase, cost: Cost::default() });
        self.sites.insert(key, self.keys.len());
        self.keys.push(key);
        self.keys.len() - 1
    }

    fn call(&mut self, stack: Option<StackId>, definitions: &Definitions) -> Option<usize> {
        let frames: Vec<_> = definitions.own_frames(stack).collect();
        frames.into_iter().rev().fold(None, |caller: Option<usize>, frame| {
            Some(*self.calls.entry(frame.id).or_insert_with(|| {
                let calls = &mut self.profile.calls;
                let wrapper = caller.map(|at| &calls[at]).filter(|call| call.place.only_forwards());
                let caller = wrapper.map_or(caller, |wrapper| wrapper.caller);
                calls.push(Call { caller, place: definitions.place(&frame.location) });
                calls.len() - 1
            }))
        })
    }

    fn shape(&mut self, op: &Op, definitions: &Definitions) -> usize {
        let inputs = || op.inputs.iter().take(INPUTS_NAMED).map(|input| input.layout);
        let signature = inputs()
            .fold(0, |all, id| FixedState::default().hash_one((all, definitions.type_key(id))));
        let mut key = (op.name, Some(signature));
        if self.shapes.len() >= MOST_SHAPES && !self.shapes.contains_key(&key) {
            key.1 = None;
        }
        *self.shapes.entry(key).or_insert_with(|| {
            let mut types: Vec<_> =
                inputs().map(|id| definitions.tensor(id).text.clone()).collect();
            types.extend((op.inputs.len() > INPUTS_NAMED).then(|| "…".into()));
            let inputs = key.1.map_or("(other shapes)".into(), |_| types.join(" ").into());
            let op = definitions.name(op.name);
            self.profile.shapes.push(ShapeCost { op, inputs, cost: Cost::default() });
            self.profile.shapes.len() - 1
        })
    }
}
