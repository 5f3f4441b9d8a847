//! Tells one entry into a loop from the next.
//!
//! Events do not say when a loop starts or ends. But an op outside a loop shows that it has ended,
//! so the next op inside it belongs to a new entry.

use std::sync::Arc;

use dltop_loops::Loop;
use dltop_trace::{Frame, Location, NameId, Owner, StackId};

/// A loop, as one path of calls reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Level {
    pub caller: Option<StackId>,
    pub file: NameId,
    pub function: Option<NameId>,
    pub owner: Owner,
    pub found: Loop,
}

impl Level {
    pub fn new(frame: &Frame, found: Loop) -> Self {
        let Location { file, function, owner, .. } = frame.location;
        Self { caller: frame.caller, file, function, owner, found }
    }

    /// Whether both are one loop of one frame. Only some frames name their function.
    pub fn is(&self, other: &Self) -> bool {
        (self.caller, self.file, self.found) == (other.caller, other.file, other.found)
    }
}

/// For each loop around an op, outermost first, a number for the entry into it.
pub(crate) type Entries = Arc<[u64]>;

/// The loops that one thread is in.
#[derive(Default)]
pub(crate) struct Nesting {
    levels: Vec<Level>,
    entries: Entries,
}

impl Nesting {
    /// Moves to an op whose whole stack is known. `next_entry` numbers the new entries.
    pub fn enter(&mut self, levels: &[Level], next_entry: &mut u64) -> Entries {
        let kept = self.levels.iter().zip(levels).take_while(|(old, new)| old.is(new)).count();
        if kept < levels.len() || kept < self.entries.len() {
            let fresh = *next_entry..*next_entry + (levels.len() - kept) as u64;
            *next_entry = fresh.end;
            self.entries = self.entries[..kept].iter().copied().chain(fresh).collect();
            levels.clone_into(&mut self.levels);
        }
        self.entries.clone()
    }

    /// Ends the outermost loop that `has_ended`, and those inside it.
    pub fn leave(&mut self, has_ended: impl FnMut(&Level) -> bool) {
        if let Some(left) = self.levels.iter().position(has_ended) {
            self.levels.truncate(left);
        }
    }
}

/// The innermost loop whose one entry holds both ops.
pub(crate) fn innermost_shared(a: &Entries, b: &Entries) -> Option<usize> {
    a.iter().zip(b.iter()).take_while(|(a, b)| a == b).count().checked_sub(1)
}
