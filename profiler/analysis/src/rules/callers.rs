//! Finds the line at which advice is safe.
//!
//! A line may be wasteful for one of its callers and needed as it is by another. The advice then
//! belongs at the innermost call that only the wasteful caller makes.

use std::hash::BuildHasher;

use dltop_trace::{Frame, Sees, StackId};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::definitions::Definitions;

/// The paths of calls that a change to a line would break.
#[derive(Default)]
pub(super) struct Callers {
    /// By the hash of a path's innermost frames, that of the whole path, or `None` if several
    /// paths end so.
    endings: HashMap<u64, Option<u64>>,
}

impl Callers {
    pub fn new(
        stacks: impl Iterator<Item = StackId>,
        definitions: &Definitions,
        sees: Sees,
    ) -> Self {
        let mut callers = Self::default();
        for stack in stacks.filter(|&stack| is_comparable(stack, definitions, sees)) {
            let whole = endings(stack, definitions).last().map(|(hash, _)| hash);
            for (ending, _) in endings(stack, definitions) {
                let known = callers.endings.entry(ending).or_insert(whole);
                known.take_if(|other| Some(*other) != whole);
            }
        }
        callers
    }

    /// The innermost frame of `stack` that none of the other paths reaches the line through. It is
    /// `None` if that is the line itself, or if no frame tells them apart.
    pub fn parting_frame(&self, stack: StackId, definitions: &Definitions) -> Option<Frame> {
        if self.endings.is_empty() {
            return None;
        }
        let whole = endings(stack, definitions).last().map(|(hash, _)| hash);
        let is_shared = |ending| self.endings.get(&ending).is_some_and(|other| *other != whole);
        let mut frames = endings(stack, definitions).enumerate();
        let (depth, (_, frame)) = frames.find(|(_, (ending, _))| !is_shared(*ending))?;
        (depth > 0).then_some(*frame)
    }
}

/// Another tool's line may stand for a whole function, and the runtime gives some stacks by their
/// innermost frame alone.
fn is_comparable(stack: StackId, definitions: &Definitions, sees: Sees) -> bool {
    !sees.contains(Sees::IMPORTED)
        && (sees.contains(Sees::WHOLE_STACKS) || definitions.frames(Some(stack)).nth(1).is_some())
}

/// Each frame outside the framework, innermost first, with a hash of the path from it to the line.
/// The line's own column is left out, as all of its ops have the same callers.
fn endings(stack: StackId, definitions: &Definitions) -> impl Iterator<Item = (u64, &Frame)> {
    definitions.own_frames(Some(stack)).scan(None, |inner: &mut Option<u64>, frame| {
        let at = frame.location;
        let hash = FixedState::default().hash_one((at.file, at.line, inner.zip(Some(at.column))));
        *inner = Some(hash);
        Some((hash, frame))
    })
}
