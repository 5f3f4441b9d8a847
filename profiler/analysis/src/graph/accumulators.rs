//! Follows a gradient's memory through the ops that add to it, over any number of steps.

use dltop_trace::{GenerationalMap, OpId};
use smallvec::SmallVec;

const MAX_GRADIENTS: usize = 1 << 16;
const MAX_RESULTS: usize = 16;

#[derive(Clone)]
pub(super) struct Accumulators {
    /// For the last op to add to a gradient, the op that allocated it.
    owners: GenerationalMap<OpId, OpId>,
    /// The reverse. One op may have made the gradients of a weight and of its bias.
    writers: GenerationalMap<OpId, SmallVec<[OpId; 2]>>,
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
        let mut writers = self.last_writers(owner);
        writers.retain(|it| *it != before);
        writers.truncate(MAX_RESULTS - 1);
        writers.push(writer);
        self.writers.insert(owner, writers);
    }

    pub fn last_writers(&mut self, owner: OpId) -> SmallVec<[OpId; 2]> {
        self.writers.get(owner).cloned().unwrap_or_default()
    }

    pub fn end_interval(&mut self) {
        self.owners.age();
        self.writers.age();
    }
}
