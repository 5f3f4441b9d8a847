//! Finds the line at which advice is safe.
//!
//! A line may be wasteful for one of its callers and needed as it is by another. The advice then
//! belongs at the innermost call that only the wasteful caller makes.

use std::hash::BuildHasher;

use dltop_trace::{Capabilities, Frame, StackId};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::definitions::Definitions;

/// The call paths that a change to a line would break.
#[derive(Default)]
pub(super) struct Callers {
    /// Maps the hash of a path's innermost frames to the hash of the whole path, or to `None` if
    /// several paths end in those frames.
    suffixes: HashMap<u64, Option<u64>>,
}

impl Callers {
    pub fn new(
        stacks: impl Iterator<Item = StackId>,
        definitions: &Definitions,
        capabilities: Capabilities,
    ) -> Self {
        let mut callers = Self::default();
        for stack in stacks.filter(|&stack| is_comparable(stack, definitions, capabilities)) {
            let whole = suffixes(stack, definitions).last().map(|(hash, _)| hash);
            for (suffix, _) in suffixes(stack, definitions) {
                let known = callers.suffixes.entry(suffix).or_insert(whole);
                if *known != whole {
                    *known = None;
                }
            }
        }
        callers
    }

    /// The innermost frame of `stack` through which none of the other paths reaches the line.
    /// `None` if that frame is the line itself, or if no frame tells the paths apart.
    pub fn parting_frame(&self, stack: StackId, definitions: &Definitions) -> Option<Frame> {
        if self.suffixes.is_empty() {
            return None;
        }
        let whole = suffixes(stack, definitions).last().map(|(hash, _)| hash);
        let is_shared = |suffix| self.suffixes.get(&suffix).is_some_and(|other| *other != whole);
        let mut frames = suffixes(stack, definitions).enumerate();
        let (depth, (_, frame)) = frames.find(|(_, (suffix, _))| !is_shared(*suffix))?;
        (depth > 0).then_some(*frame)
    }
}

/// Whether a stack shows its callers. In another tool's trace a line may stand for a whole function,
/// and the runtime records only the innermost frame of some stacks.
fn is_comparable(stack: StackId, definitions: &Definitions, capabilities: Capabilities) -> bool {
    !capabilities.contains(Capabilities::IMPORTED)
        && (capabilities.contains(Capabilities::WHOLE_STACKS)
            || definitions.frames(Some(stack)).nth(1).is_some())
}

/// Each frame outside the framework, innermost first, with a hash of the path from it to the line.
/// The line's own column is left out, as all of its ops have the same callers.
fn suffixes(stack: StackId, definitions: &Definitions) -> impl Iterator<Item = (u64, &Frame)> {
    definitions.own_frames(Some(stack)).scan(None, |inner: &mut Option<u64>, frame| {
        let at = frame.location;
        let hash = FixedState::default().hash_one((at.file, at.line, inner.zip(Some(at.column))));
        *inner = Some(hash);
        Some((hash, frame))
    })
}
