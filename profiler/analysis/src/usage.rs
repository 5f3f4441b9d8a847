//! Calls, time and memory for each op at each line.

use std::sync::Arc;

use dltop_trace::{NameId, Op, StackId};
use foldhash::HashMap;

use crate::Place;
use crate::definitions::Definitions;
use crate::timeline::Part;

/// Ops at further stacks are counted with no line, and past as many rows, with no scope.
const MOST_ROWS: usize = 1 << 17;

/// What some top-level ops used.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Amounts {
    /// Their number.
    pub calls: u64,
    /// Their time.
    pub duration_ns: u64,
    /// The size of their results, views left out.
    pub result_bytes: u64,
    /// The blocks that they took from the system.
    pub allocations: u64,
    /// The size of those blocks.
    pub allocated_bytes: u64,
    /// The most that all tensors together held after one of them had taken a block.
    pub peak_bytes: u64,
}

impl Amounts {
    /// Adds what other ops used.
    pub fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.duration_ns = self.duration_ns.saturating_add(other.duration_ns);
        self.result_bytes = self.result_bytes.saturating_add(other.result_bytes);
        self.allocations += other.allocations;
        self.allocated_bytes = self.allocated_bytes.saturating_add(other.allocated_bytes);
        self.peak_bytes = self.peak_bytes.max(other.peak_bytes);
    }
}

/// One op at one call stack, over the measured steps. A backward op counts at its forward op's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// The op.
    pub op: Arc<str>,
    /// The module or span around it.
    pub scope: Option<Arc<str>>,
    /// Its innermost frame outside the framework.
    pub place: Option<Place>,
    /// What it used.
    pub amounts: Amounts,
}

type Key = (NameId, Option<NameId>, Option<StackId>);

#[derive(Default)]
pub(crate) struct Ledger {
    /// Memory taken since the last op ended, which belongs to the next.
    unclaimed: Amounts,
    current: HashMap<Key, Amounts>,
    parts: [HashMap<Key, Amounts>; 3],
    scopes: HashMap<StackId, Option<NameId>>,
}

impl Ledger {
    pub fn taken(&mut self, from_system: Option<u64>, live_bytes: u64) {
        let (allocations, allocated_bytes) = from_system.map_or((0, 0), |bytes| (1, bytes));
        let peak_bytes = live_bytes;
        self.unclaimed.add(&Amounts {
            allocations,
            allocated_bytes,
            peak_bytes,
            ..Amounts::default()
        });
    }

    pub fn op(&mut self, op: &Op, result_bytes: u64) {
        let stack =
            op.stack.filter(|at| self.scopes.len() < MOST_ROWS || self.scopes.contains_key(at));
        let scope = match (stack, op.forward) {
            (Some(stack), Some(_)) => self.scopes.get(&stack).copied().flatten(),
            (Some(stack), None) => {
                self.scopes.insert(stack, op.scope);
                op.scope
            }
            (None, _) => None,
        };
        let memory = std::mem::take(&mut self.unclaimed);
        let amounts = Amounts { calls: 1, duration_ns: op.duration_ns, result_bytes, ..memory };
        count(&mut self.current, (op.name, scope, stack), &amounts);
    }

    pub fn settle(&mut self, part: Part) {
        for (key, amounts) in self.current.drain() {
            count(&mut self.parts[part as usize], key, &amounts);
        }
    }

    pub fn discount_steps(&mut self) {
        self.parts = Default::default();
    }

    pub fn list(&self, part: Part, definitions: &Definitions) -> Vec<Usage> {
        let describe = |(&(op, scope, stack), &amounts): (&Key, &Amounts)| Usage {
            op: definitions.name(op),
            scope: scope.map(|scope| definitions.name(scope)),
            place: definitions.own_frames(stack).next().map(|at| definitions.place(&at.location)),
            amounts,
        };
        self.parts[part as usize].iter().map(describe).collect()
    }
}

/// A program may give its scopes a new name in every step.
#[inline]
fn count(rows: &mut HashMap<Key, Amounts>, mut key: Key, amounts: &Amounts) {
    if rows.len() >= MOST_ROWS && !rows.contains_key(&key) {
        key.1 = None;
    }
    rows.entry(key).or_default().add(amounts);
}
