//! Numbers the entries into loops, so that two runs of one loop can be told apart.
//!
//! Events do not say when a loop starts or ends. But an op outside a loop shows that it has ended,
//! so the next op inside it belongs to a new entry.

use std::sync::Arc;

use dltop_loops::Loop;
use dltop_trace::{Capabilities, Frame, Location, LoopEntry, NameId, Owner, StackId, ThreadId};
use foldhash::HashMap;

use crate::definitions::Definitions;
use crate::resolve::Context;

/// Past this many threads, the state of the idle ones is dropped.
pub(crate) const MAX_THREADS: usize = 1024;

/// Forgets the threads that do not stay. `retain` would leave marks that make the table grow once
/// more, at a moment that depends on its random seed.
pub(crate) fn keep_threads<V>(
    all: &mut HashMap<ThreadId, V>,
    stays: impl Fn(ThreadId, &V) -> bool,
) {
    let kept: Vec<_> = all.drain().filter(|(thread, value)| stays(*thread, value)).collect();
    all.extend(kept);
}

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

/// The loops that each thread is in.
#[derive(Clone, Default)]
pub(crate) struct Threads {
    nesting: HashMap<ThreadId, Nesting>,
    next_entry: u64,
}

impl Threads {
    /// Notes where a thread stands, and returns the entries of the loops around it.
    pub fn follow(&mut self, thread: ThreadId, stack: StackId, context: &Context) -> Entries {
        let definitions = &context.definitions;
        let nesting = self.nesting.entry(thread).or_default();
        if !context.process.capabilities.contains(Capabilities::WHOLE_STACKS)
            && let Some(frame) = definitions.frames(Some(stack)).next()
            && frame.caller.is_none()
        {
            // A stack of one frame only shows which loops of its own function have ended.
            nesting.leave(|level| definitions.is_beside(&frame.location, level));
            return Entries::default();
        }
        nesting.enter(&definitions.levels(stack), &mut self.next_entry)
    }

    pub fn enter_anew(&mut self, entry: &LoopEntry, definitions: &Definitions) {
        let levels = definitions.levels(entry.stack);
        let entered = levels.iter().rfind(|level| level.found.line == entry.line);
        if let Some((nesting, entered)) = self.nesting.get_mut(&entry.thread).zip(entered) {
            nesting.leave(|level| level.is(entered));
        }
    }

    /// Threads come and go, and no record says when one has gone.
    pub fn forget_all_except(&mut self, active: &[Option<ThreadId>]) {
        if self.nesting.len() > MAX_THREADS {
            keep_threads(&mut self.nesting, |thread, _| active.contains(&Some(thread)));
        }
    }

    pub fn leave_all(&mut self) {
        self.nesting.clear();
    }
}

#[derive(Clone, Default)]
struct Nesting {
    levels: Vec<Level>,
    entries: Entries,
}

impl Nesting {
    /// Moves to an op whose whole stack is known. `next_entry` numbers the new entries.
    fn enter(&mut self, levels: &[Level], next_entry: &mut u64) -> Entries {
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
    fn leave(&mut self, has_ended: impl FnMut(&Level) -> bool) {
        if let Some(left) = self.levels.iter().position(has_ended) {
            self.levels.truncate(left);
        }
    }
}

/// The innermost loop whose one entry holds both ops.
pub(crate) fn innermost_shared(a: &Entries, b: &Entries) -> Option<usize> {
    a.iter().zip(b.iter()).take_while(|(a, b)| a == b).count().checked_sub(1)
}
