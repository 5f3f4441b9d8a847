//! Work that prepares for ops: loading a resource, building a plan, switching an optimisation.

use serde::{Deserialize, Serialize};

use super::{NameId, Phase, StackId, ThreadId, Timestamp};

/// A file or a named resource was loaded. Written as the load ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// The file's absolute path, or the resource's name.
    pub resource: NameId,
    /// Equal for loads of equal contents, in every process: a hash of a file's size, inode and
    /// time of change, or of a resource's recipe.
    pub version: u64,
    /// How much was read, or 0 when that is not known.
    pub bytes: u64,
    /// Why it was loaded.
    pub cause: LoadCause,
    /// The thread that loaded it.
    pub thread: ThreadId,
    /// Where it was asked for.
    pub stack: Option<StackId>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
    /// When it started.
    pub start: Timestamp,
    /// How long it took.
    pub duration_ns: u64,
}

open_enum! {
    /// Why there was a [`Load`].
    LoadCause {
        /// The program read a file.
        Read = 0,
        /// A resource was about to be used.
        Use = 1,
        /// A resource was warmed up ahead of any use. A [`FirstUse`] follows if one comes.
        WarmUp = 2,
        /// A resource that would have been loaded again was shared instead. The duration is what
        /// its load had taken.
        Shared = 3,
    }
}

/// A process uses, for the first time, a resource that it had warmed up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirstUse {
    /// The resource, as its [`Load`] names it.
    pub resource: NameId,
}

/// The next op to end on this thread needed a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The thread.
    pub thread: ThreadId,
    /// A hash of everything that the plan depends on.
    pub signature: u64,
    /// Where the plan came from.
    pub origin: PlanOrigin,
    /// How long the plan took to build. For a cached plan, this is the time of the original build.
    pub build_ns: u64,
}

open_enum! {
    /// Where a [`Plan`] came from.
    PlanOrigin {
        /// It was built, and no cache was asked.
        Uncached = 0,
        /// It was built because the plan cache did not have it.
        Miss = 1,
        /// The plan cache had it.
        Hit = 2,
    }
}

/// Whether one of a runtime's optimisations is on. Written as a recording starts, and on a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    /// The optimisation, as `DLTOP_OPTIMIZE` names it.
    pub name: NameId,
    /// Whether it is on.
    pub on: bool,
    /// When.
    pub time: Timestamp,
}
