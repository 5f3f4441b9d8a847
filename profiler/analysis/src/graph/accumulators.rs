//! Follows a gradient's memory through the ops that add to it, over any number of steps.

use dltop_trace::{GenerationalMap, OpId};

const MAX_GRADIENTS: usize = 1 << 16;

#[derive(Clone)]
pub(super) struct Accumulators {
    /// For the last op to add to a gradient, the op that allocated it; and the reverse.
    owners: GenerationalMap<OpId, OpId>,
    writers: GenerationalMap<OpId, OpId>,
}

impl Default for Accumulators {
    fn default() -> Self {
        Self {
            owners: GenerationalMap::new(MAX_GRADIENTS),
            writers: GenerationalMap::new(MAX_GRADIENTS),
        }
    }
}

impl Accumulators {
    /// Notes that `writer` has added to the result of `before`.
    pub fn add(&mut self, before: OpId, writer: OpId) {
        let owner = self.owners.get(before).map_or(before, |owner| *owner);
        self.owners.insert(writer, owner);
        self.writers.insert(owner, writer);
    }

    pub fn last_writer(&mut self, owner: OpId) -> Option<OpId> {
        self.writers.get(owner).copied()
    }

    pub fn end_interval(&mut self) {
        self.owners.age();
        self.writers.age();
    }
}
