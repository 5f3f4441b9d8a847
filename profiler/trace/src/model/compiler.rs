//! What a compiler such as `torch.compile` does, and the calls of what it has compiled.
//!
//! A region is a function that is compiled as a whole, or what remains of one after a graph break.
//! The texts in these records come from the watched program: treat them as text only.

use serde::{Deserialize, Serialize};

use super::{StackId, ThreadId, Timestamp};

/// A region was compiled, or loaded from the compiler's cache. Written as that ends, also between
/// windows, after its [`CompiledLines`] and its [`GraphBreak`]s.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compilation {
    /// Counts the process's compilations. Each is written again for a viewer that joins later.
    pub number: u32,
    /// The thread.
    pub thread: ThreadId,
    /// The call that entered compiled code, with the region's first line as its innermost frame.
    pub stack: StackId,
    /// What was compiled, and how.
    pub flags: RegionFlags,
    /// How often the region was compiled before. A backward graph has its forward graph's version.
    pub version: u32,
    /// What came of it.
    pub outcome: CompileOutcome,
    /// Why the earlier versions did not fit: the first guard that failed in each, from the one that
    /// was used last.
    pub guards: Vec<String>,
    /// When it started.
    pub start: Timestamp,
    /// How long it took.
    pub duration_ns: u64,
}

bitflags::bitflags! {
    /// Describes a [`Compilation`] or a [`RegionCall`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct RegionFlags: u8 {
        /// It is of the graph that computes the region's gradients.
        const BACKWARD = 1;
        /// The region is what remains of its function after a graph break.
        const RESUMED = 1 << 1;
        /// The compiler was told never to make a shape dynamic.
        const STATIC_SHAPES = 1 << 2;
        /// The compilation is older than the record, and its start means nothing.
        const EARLIER = 1 << 3;
        /// The region is not known, so the stack ends at the call.
        const UNNAMED = 1 << 4;
    }
}

open_enum! {
    /// What came of a [`Compilation`].
    CompileOutcome {
        /// A new version of the region.
        Compiled = 0,
        /// The function runs as it is: it has nothing to compile, or cannot be split.
        Skipped = 1,
        /// The region has too many versions. Calls that fit none of them run uncompiled from now on.
        Limit = 2,
        /// An error.
        Failed = 3,
    }
}

/// Lines whose ops are in a region's graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompiledLines {
    /// The first of them, with the region's first line as its caller.
    pub stack: StackId,
    /// The last of them.
    pub last_line: u32,
    /// Whether the region is [resumed](RegionFlags::RESUMED).
    pub flags: RegionFlags,
}

/// The compiler met something that it cannot put in a graph.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GraphBreak {
    /// Where.
    pub stack: StackId,
    /// Why, in the compiler's words.
    pub reason: String,
    /// The function that runs uncompiled as a whole, as it cannot be split there.
    pub skipped: Option<String>,
}

/// A region has run. Written as it ends, before its [`Range`](super::Range).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionCall {
    /// As in [`Compilation::stack`].
    pub stack: StackId,
    /// What ran.
    pub flags: RegionFlags,
    /// How long it ran, without the regions and the compilations inside it.
    pub self_ns: u64,
}
