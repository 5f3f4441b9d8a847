//! The table of totals, summed by op.

use std::sync::Arc;

use dltop_trace::NameId;
use foldhash::HashMap;

use super::Cost;
use super::table::Table;
use crate::Definitions;

/// One op over a whole run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpTotal {
    /// The op: `aten::linear`.
    pub name: Arc<str>,
    /// Its calls, with those inside other ops. As in torch's `key_averages()`, an op whose only
    /// child has its own name is one call.
    pub calls: u64,
    /// Its time, with that of the ops inside it.
    pub inclusive_ns: u64,
    /// Its time without theirs.
    pub self_ns: u64,
    /// Its calls that were redundant.
    pub redundant: u64,
    /// The time of the kernels that its top-level calls launched.
    pub device_ns: u64,
    /// Their launches that were too short to time.
    pub too_short: u64,
}

impl OpTotal {
    pub(super) fn new(name: Arc<str>, cost: &Cost) -> Self {
        let Cost { calls, total_ns, self_ns, device_ns, too_short, .. } = *cost;
        Self { name, calls, inclusive_ns: total_ns, self_ns, redundant: 0, device_ns, too_short }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.inclusive_ns = self.inclusive_ns.saturating_add(other.inclusive_ns);
        self.self_ns = self.self_ns.saturating_add(other.self_ns);
        self.redundant += other.redundant;
        self.device_ns = self.device_ns.saturating_add(other.device_ns);
        self.too_short += other.too_short;
    }
}

/// Adds up the ops of one name, and puts the greatest self time first.
pub(crate) fn merge<'a>(all: impl Iterator<Item = &'a OpTotal>) -> Vec<OpTotal> {
    let mut by_name = HashMap::<&str, OpTotal>::default();
    for op in all {
        by_name.entry(&op.name).and_modify(|total| total.add(op)).or_insert_with(|| op.clone());
    }
    let mut merged: Vec<_> = by_name.into_values().collect();
    merged.sort_by(|a, b| (b.self_ns, b.calls, &a.name).cmp(&(a.self_ns, a.calls, &b.name)));
    merged
}

pub(super) fn list(
    table: &Table,
    redundant: &HashMap<NameId, u64>,
    definitions: &Definitions,
) -> Vec<OpTotal> {
    let mut by_name = table.inner.clone();
    for row in &table.rows {
        by_name.entry(row.key.op).or_default().add(&row.total());
    }
    let named = |(name, cost): (NameId, Cost)| OpTotal {
        redundant: redundant.get(&name).copied().unwrap_or(0),
        ..OpTotal::new(definitions.name(name), &cost)
    };
    by_name.into_iter().map(named).collect()
}
