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
    /// Its calls, with those inside other ops. As in torch's `key_averages()`, an op whose only
    /// child has its own name is one call.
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

/// The ended ops of one depth whose parent has not ended.
struct Siblings {
    depth: u16,
    duration_ns: u64,
    /// The name of the op, while there is only one.
    only: Option<NameId>,
}

/// What an op's children tell of it.
#[derive(Clone, Copy)]
pub(crate) struct Counted {
    /// Its time without theirs.
    pub self_ns: u64,
    /// The time of its only child, if that has its name and so is no call of its own.
    pub namesake_ns: Option<u64>,
}

#[derive(Default)]
pub(crate) struct OpTotals {
    by_name: HashMap<NameId, OpTotal>,
    /// For each thread, the outermost first.
    orphans: HashMap<ThreadId, Vec<Siblings>>,
    /// The ops that count as part of their parent's call.
    pub namesakes: u64,
}

impl OpTotals {
    /// Counts an op, which ends after those inside it.
    pub fn count(
        &mut self,
        name: NameId,
        thread: ThreadId,
        depth: u16,
        duration_ns: u64,
    ) -> Counted {
        let orphans = self.orphans.entry(thread).or_default();
        let mut counted = Counted { self_ns: duration_ns, namesake_ns: None };
        while let Some(inner) = orphans.pop_if(|inner| inner.depth > depth) {
            counted.self_ns = counted.self_ns.saturating_sub(inner.duration_ns);
            // With a coarse clock, a call that took no time only seems to be inside its neighbour.
            let is_a_namesake = inner.only == Some(name) && inner.duration_ns > 0;
            counted.namesake_ns = is_a_namesake.then_some(inner.duration_ns);
        }
        match orphans.last_mut() {
            Some(last) if last.depth == depth => {
                last.duration_ns = last.duration_ns.saturating_add(duration_ns);
                last.only = None;
            }
            _ if depth > 0 => orphans.push(Siblings { depth, duration_ns, only: Some(name) }),
            _ => {}
        }
        self.count_whole(OuterOp { name, duration_ns, self_ns: counted.self_ns });
        if let Some(namesake_ns) = counted.namesake_ns {
            let total = self.by_name.entry(name).or_default();
            total.calls -= 1;
            total.inclusive_ns = total.inclusive_ns.saturating_sub(namesake_ns);
            self.namesakes += 1;
        }
        counted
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
