//! Where a process stands while it makes no progress.
//!
//! A picture is some [`StalledThread`]s and [`StalledCall`]s, and then a [`Stall`].

use serde::{Deserialize, Serialize};

use super::{Collective, NameId, StackId, ThreadId, ThreadState, TimeKind, Timestamp};

/// One of Python's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StalledThread {
    /// The thread, if it has run an op.
    pub thread: Option<ThreadId>,
    /// The kernel's number for it.
    pub os_thread: u32,
    /// Its frames. Those in the framework may be left out, as for a [`Sample`](super::Sample).
    pub stack: Option<StackId>,
    /// The op that it is in, if that was seen to start.
    pub op: Option<NameId>,
    /// What its time goes to.
    pub kind: TimeKind,
    /// Whether it runs or waits.
    pub state: ThreadState,
    /// Whether it has used a core for more than polling, since the last picture.
    pub is_busy: bool,
    /// Whether it has been seen at another place since then.
    pub has_moved: bool,
}

impl StalledThread {
    /// Whether so much processor time within `elapsed_ns` is more than polling takes.
    pub fn is_work(processor_ns: u64, elapsed_ns: u64) -> bool {
        processor_ns > elapsed_ns / 25
    }
}

/// A call that is not over, or one of the latest of its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StalledCall {
    /// The call.
    pub collective: Collective,
    /// Whether it is not over, if its backend shows that.
    pub is_open: Option<bool>,
}

/// Ends a picture, which replaces any earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    /// When the process last began an op, a module's call or a backward pass, or began or ended a collective.
    pub since: Timestamp,
    /// When the picture was taken.
    pub time: Timestamp,
    /// The process id of its parent.
    pub parent: u32,
}

/// The process has made progress since its last [`Stall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumed {
    /// When that was seen.
    pub time: Timestamp,
}
