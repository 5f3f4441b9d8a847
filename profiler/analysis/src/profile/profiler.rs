//! Folds a process's events into its totals and its [`Profile`].

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use dltop_trace::{ActivityId, Load, LoadCause, NameId, OpId};
use foldhash::HashMap;

use super::by_activity::ByActivity;
use super::holders::Holders;
use super::redundant::{Redundant, RepeatCounts};
use super::table::{RowKey, Table};
use super::{Granularity, LoadCost, Profile, Setting, by_op, settings, spans};
use crate::resolve::{
    BlockOwner, Context, Event, KernelOrigin, MemoryChange, MemoryEvent, ResolvedKernel,
    ResolvedOp, SiteKey,
};
use crate::rules::Repeat;
use crate::timeline::Part;
use crate::{Definitions, OpTotal, SpanTotal, StepFigures};

const MAX_LOADS: usize = 256;
/// A kernel whose op is further back than this counts for no shape.
const MAX_RECENT_OPS: usize = 1 << 18;

/// Where an op is counted in the table.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Rows {
    pub site: usize,
    pub shape: usize,
}

/// All but the table is kept only at [`Granularity::Full`].
#[derive(Clone, Default)]
pub(crate) struct Profiler {
    granularity: Granularity,
    table: Table,
    /// In the order of their ids.
    recent: VecDeque<(OpId, Rows)>,
    redundant: Redundant,
    holders: Holders,
    by_activity: ByActivity,
    loads: HashMap<NameId, LoadCost>,
    settings: Vec<Setting>,
    first_step_ns: Option<u64>,
    peak_step: Option<u64>,
    /// The count of peaks when the last interval ended.
    peaks_before: u64,
}

impl Profiler {
    pub fn new(granularity: Granularity) -> Self {
        Self { granularity, table: Table::new(granularity), ..Self::default() }
    }

    #[inline]
    pub fn observe(&mut self, event: &Event, context: &Context) {
        let is_full = self.granularity == Granularity::Full;
        match event {
            Event::Op(op) => {
                let site = self.table.count_op(op, context);
                if is_full {
                    self.follow_op(op, site, context);
                }
            }
            Event::NestedOp(op) => {
                if let Some(namesake_ns) = op.namesake_ns {
                    self.table.uncount_namesake(op.name, namesake_ns);
                }
                self.table.count_inner(op.name, op.self_ns, op.duration_ns);
                if is_full {
                    self.redundant.note_nested(op);
                    self.by_activity.count_nested(op);
                }
            }
            Event::OuterOp(op) => self.table.count_inner(op.name, op.self_ns, op.duration_ns),
            Event::StepsWithdrawn => {
                self.table.restart_measuring(Part::OutsideSteps);
                self.redundant.withdraw_steps();
                self.by_activity.withdraw_steps();
                self.first_step_ns = None;
                self.peak_step = None;
            }
            Event::Kernel(kernel) => self.count_kernel(kernel, context),
            _ if !is_full => {}
            Event::Memory(MemoryEvent {
                change: MemoryChange::Free(free, BlockOwner::Op(owner)),
                live_bytes: Some(_),
                ..
            }) => self.holders.free(*owner, free.bytes, context),
            Event::Gap => self.holders.forget(context),
            Event::Load(load) if load.cause != LoadCause::Shared => self.count_load(load),
            _ => {}
        }
    }

    /// Counts the redundant ops of a graph, each with whether it repeats an op of the step before.
    pub fn count_redundant(&mut self, part: Part, ops: &[(OpId, Repeat)]) {
        for &(op, repeat) in ops {
            if let Some(rows) = self.rows_of(op) {
                self.redundant.count(op, rows, part, repeat);
            }
        }
        self.redundant.close_interval();
    }

    /// Ends a step with this index, or what lay between two.
    pub fn close_interval(
        &mut self,
        part: Part,
        activity: Option<ActivityId>,
        index: u64,
        context: &Context,
    ) {
        if self.granularity == Granularity::Full {
            self.by_activity.close_interval(activity);
        }
        self.table.close_interval(part);
        if mem::replace(&mut self.peaks_before, context.peaks) != context.peaks {
            self.peak_step = (part != Part::OutsideSteps).then_some(index);
        }
    }

    pub fn count_step(&mut self, figures: &StepFigures, switches: &BTreeMap<Arc<str>, bool>) {
        if self.granularity == Granularity::Full {
            self.first_step_ns.get_or_insert(figures.duration_ns);
            settings::count(&mut self.settings, switches, figures);
        }
    }

    /// Each op's totals, given the redundant calls of each.
    pub fn ops(&self, redundant: &HashMap<NameId, u64>, definitions: &Definitions) -> Vec<OpTotal> {
        by_op::list(&self.table, redundant, definitions)
    }

    /// The ops that count as part of their parent's call, and so in no total.
    pub fn namesakes(&self) -> u64 {
        self.table.namesakes
    }

    /// The totals of a program whose ops are its spans. Any other has none.
    pub fn spans(&self, context: &Context) -> Vec<SpanTotal> {
        spans::list(&self.table, context)
    }

    /// `waste_at` says which of a site's repeats are waste, if any are.
    pub fn profile(
        &self,
        measured: Part,
        waste_at: impl Fn(SiteKey) -> Option<Repeat>,
        context: &Context,
    ) -> Profile {
        let definitions = &context.definitions;
        let mut profile = match self.granularity {
            Granularity::Ops => return Profile::default(),
            Granularity::Full => self.table.profile(definitions),
        };
        let wasted = |site: usize, counts: &RepeatCounts| {
            let RowKey { op, stack, .. } = self.table.rows[site].key;
            counts.wasted(stack.and_then(|stack| waste_at(SiteKey { stack, op })), measured)
        };
        for (rows, counts) in &self.redundant.by_rows {
            let count = wasted(rows.site, counts);
            profile.sites[rows.site].cost.repeats += count;
            profile.shapes[rows.shape].cost.repeats += count;
        }
        let mut inner = self.table.inner.clone();
        for (&(site, name), counts) in &self.redundant.inner {
            inner.entry(name).or_default().repeats += wasted(site, counts);
        }
        for (row, site) in profile.sites.iter_mut().enumerate() {
            site.cost.peak_bytes = self.holders.at_peak(row, context);
        }
        let load = |(&name, cost): (&NameId, &LoadCost)| LoadCost {
            resource: definitions.name(name),
            ..*cost
        };
        let mut loads: Vec<_> = self.loads.iter().map(load).collect();
        loads.sort_by_key(|load| (Reverse(load.duration_ns), load.resource.clone()));
        Profile {
            inner: inner.into_iter().map(|(name, cost)| (definitions.name(name), cost)).collect(),
            peak_step: self.peak_step,
            first_step_ns: self.first_step_ns,
            loads,
            settings: self.settings.clone(),
            by_activity: self.by_activity.list(definitions),
            ..profile
        }
    }

    fn follow_op(&mut self, op: &ResolvedOp, site: usize, context: &Context) {
        let shape = self.table.count_shape(op, &context.definitions);
        self.holders.add(op, site, context);
        self.redundant.note_op(op);
        self.by_activity.count_op(op, Rows { site, shape });
        if self.recent.len() == MAX_RECENT_OPS {
            self.recent.pop_front();
        }
        self.recent.push_back((op.id, Rows { site, shape }));
    }

    fn count_kernel(&mut self, kernel: &ResolvedKernel, context: &Context) {
        if let Some(KernelOrigin { name: op, scope, stack, phase, .. }) = kernel.origin {
            let row = self.table.row_of(RowKey { op, scope, stack, phase }, context);
            self.table.rows[row].closed.count_kernel(kernel);
        }
        if let Some(rows) = kernel.op.and_then(|op| self.rows_of(op)) {
            self.table.shapes[rows.shape].cost.count_kernel(kernel);
        }
    }

    fn count_load(&mut self, load: &Load) {
        if self.loads.len() < MAX_LOADS || self.loads.contains_key(&load.resource) {
            let cost = self.loads.entry(load.resource).or_default();
            cost.loads += 1;
            cost.duration_ns = cost.duration_ns.saturating_add(load.duration_ns);
        }
    }

    fn rows_of(&self, op: OpId) -> Option<Rows> {
        self.recent.binary_search_by_key(&op, |(id, _)| *id).ok().map(|at| self.recent[at].1)
    }
}
