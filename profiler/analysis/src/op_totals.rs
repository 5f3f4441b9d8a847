//! Calls and time for each op.

use std::sync::Arc;

use dltop_trace::{NameId, OuterOp, ThreadId};
use foldhash::HashMap;

use crate::definitions::Definitions;
use crate::nesting::{MOST_THREADS, keep_threads};

/// One op over a whole run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpTotal {
    /// The op: `aten::linear`.
    pub name: Arc<str>,
    /// Its calls, with those inside other ops.
    pub calls: u64,
    /// Its time, with that of the ops inside it.
    pub inclusive_ns: u64,
    /// Its time without theirs.
    pub self_ns: u64,
    /// Its calls that were redundant.
    pub redundant: u64,
}

impl OpTotal {
    pub(crate) fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.inclusive_ns = self.inclusive_ns.saturating_add(other.inclusive_ns);
        self.self_ns = self.self_ns.saturating_add(other.self_ns);
        self.redundant += other.redundant;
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

#[derive(Default)]
pub(crate) struct OpTotals {
    by_name: HashMap<NameId, OpTotal>,
    /// For each thread, the ended ops whose parent has not ended: their depth and time.
    orphans: HashMap<ThreadId, Vec<(u16, u64)>>,
}

impl OpTotals {
    /// Counts an op, which ends after those inside it. Gives its time without theirs.
    pub fn count(&mut self, name: NameId, thread: ThreadId, depth: u16, duration_ns: u64) -> u64 {
        let orphans = self.orphans.entry(thread).or_default();
        let mut self_ns = duration_ns;
        while let Some((_, inner_ns)) = orphans.pop_if(|(inner, _)| *inner > depth) {
            self_ns = self_ns.saturating_sub(inner_ns);
        }
        match orphans.last_mut() {
            Some((last, sum)) if *last == depth => *sum = sum.saturating_add(duration_ns),
            _ if depth > 0 => orphans.push((depth, duration_ns)),
            _ => {}
        }
        self.count_whole(OuterOp { name, duration_ns, self_ns });
        self_ns
    }

    /// Counts an op whose own time is known.
    pub fn count_whole(&mut self, OuterOp { name, duration_ns, self_ns }: OuterOp) {
        let total = self.by_name.entry(name).or_default();
        total.calls += 1;
        total.inclusive_ns = total.inclusive_ns.saturating_add(duration_ns);
        total.self_ns = total.self_ns.saturating_add(self_ns);
    }

    /// Threads come and go, and no record says when one has gone.
    pub fn forget_idle_threads(&mut self) {
        if self.orphans.len() > MOST_THREADS {
            keep_threads(&mut self.orphans, |_, orphans| !orphans.is_empty());
        }
    }

    pub fn forget_open_ops(&mut self) {
        self.orphans.clear();
    }

    pub fn list(
        &self,
        definitions: &Definitions,
        redundant: &HashMap<NameId, u64>,
    ) -> Vec<OpTotal> {
        let named = |(&name, total): (&NameId, &OpTotal)| OpTotal {
            name: definitions.name(name),
            redundant: redundant.get(&name).copied().unwrap_or(0),
            ..*total
        };
        self.by_name.iter().map(named).collect()
    }
}
