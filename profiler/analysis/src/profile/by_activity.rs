//! The same costs as the table's, for each activity alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{ActivityId, NameId};
use foldhash::HashMap;

use super::profiler::Rows;
use super::{Cost, Profile, ShapeCost, SiteCost};
use crate::Definitions;
use crate::resolve::{NestedOp, ResolvedOp};

/// Past this many rows, an activity that is new gets none.
const MAX_ROWS: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Row {
    Site(usize),
    Shape(usize),
    Inner(NameId),
}

/// The costs of one activity. Sites and shapes go by their positions in the whole [`Profile`].
#[derive(Clone, Debug, Default)]
pub(super) struct ActivityCosts {
    sites: Vec<(usize, Cost)>,
    shapes: Vec<(usize, Cost)>,
    inner: Vec<(Arc<str>, Cost)>,
}

#[derive(Clone, Default)]
pub(super) struct ByActivity {
    /// The interval under way, whose activity is known only when it ends.
    open: HashMap<Row, Cost>,
    /// An activity that has ended is shared between copies of the analysis.
    closed: BTreeMap<ActivityId, Arc<HashMap<Row, Cost>>>,
    rows: usize,
}

impl ByActivity {
    pub fn count_op(&mut self, op: &ResolvedOp, rows: Rows) {
        self.uncount_namesake(op.name, op.namesake_ns);
        for row in [Row::Site(rows.site), Row::Shape(rows.shape)] {
            let cost = self.open.entry(row).or_default();
            cost.count_op(op);
            cost.durations.count(op.duration_ns);
        }
    }

    pub fn count_nested(&mut self, op: &NestedOp) {
        self.uncount_namesake(op.name, op.namesake_ns);
        let cost = self.open.entry(Row::Inner(op.name)).or_default();
        cost.count_call(op.self_ns, op.duration_ns);
        cost.durations.count(op.duration_ns);
    }

    pub fn close_interval(&mut self, activity: Option<ActivityId>) {
        let has_room = |id: &ActivityId| self.rows < MAX_ROWS || self.closed.contains_key(id);
        let Some(activity) = activity.filter(has_room) else { return self.open.clear() };
        let closed = Arc::make_mut(self.closed.entry(activity).or_default());
        self.rows -= closed.len();
        self.open.drain().for_each(|(row, cost)| closed.entry(row).or_default().add(&cost));
        self.rows += closed.len();
    }

    pub fn withdraw_steps(&mut self) {
        self.closed.clear();
        self.rows = 0;
    }

    pub fn list(&self, definitions: &Definitions) -> BTreeMap<ActivityId, ActivityCosts> {
        let list = |rows: &HashMap<Row, Cost>| {
            let mut costs = ActivityCosts::default();
            for (row, cost) in rows {
                match *row {
                    Row::Site(at) => costs.sites.push((at, cost.clone())),
                    Row::Shape(at) => costs.shapes.push((at, cost.clone())),
                    Row::Inner(name) => costs.inner.push((definitions.name(name), cost.clone())),
                }
            }
            costs.sites.sort_unstable_by_key(|(at, _)| *at);
            costs.shapes.sort_unstable_by_key(|(at, _)| *at);
            costs
        };
        self.closed.iter().map(|(&id, rows)| (id, list(rows))).collect()
    }

    fn uncount_namesake(&mut self, name: NameId, namesake_ns: Option<u64>) {
        if let Some((cost, duration_ns)) = self.open.get_mut(&Row::Inner(name)).zip(namesake_ns) {
            cost.uncount_call(duration_ns);
        }
    }
}

impl Profile {
    /// The costs of one activity's steps.
    pub(crate) fn of_activity(&self, id: ActivityId) -> Self {
        let none = ActivityCosts::default();
        let costs = self.by_activity.get(&id).unwrap_or(&none);
        let site = |(at, cost): &(usize, Cost)| {
            let whole = &self.sites[*at];
            let cost = with_late_figures(cost, &whole.cost);
            SiteCost { measured: cost.clone(), cost, ..whole.clone() }
        };
        let shape = |(at, cost): &(usize, Cost)| {
            let whole = &self.shapes[*at];
            ShapeCost { cost: with_late_figures(cost, &whole.cost), ..whole.clone() }
        };
        let inner = |(name, cost): &(Arc<str>, Cost)| {
            let whole = self.inner.iter().find(|(other, _)| other == name);
            (name.clone(), with_late_figures(cost, whole.map_or(cost, |(_, whole)| whole)))
        };
        Self {
            calls: self.calls.clone(),
            sites: costs.sites.iter().map(site).collect(),
            shapes: costs.shapes.iter().map(shape).collect(),
            inner: costs.inner.iter().map(inner).collect(),
            peak_step: self.peak_step,
            loads: self.loads.clone(),
            settings: self.settings.clone(),
            ..Self::default()
        }
    }
}

/// Repeats, kernels and the memory at the peak are known only after a step has ended, and only for
/// a whole row. A site's stack seldom lets it run in two activities. If it does, they share by calls.
fn with_late_figures(own: &Cost, whole: &Cost) -> Cost {
    let part =
        |of: u64| (u128::from(of) * u128::from(own.calls) / u128::from(whole.calls.max(1))) as u64;
    Cost {
        repeats: part(whole.repeats),
        device_ns: part(whole.device_ns),
        too_short: part(whole.too_short),
        peak_bytes: part(whole.peak_bytes),
        ..own.clone()
    }
}
