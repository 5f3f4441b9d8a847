//! The progress of a run: its marks, its metrics, its beginning and its end.

use serde::{Deserialize, Serialize};

use super::{NameId, StackId, ThreadId, Timestamp};

/// A thread has re-entered a loop, which the stacks of its ops alone would not show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoopEntry {
    /// The thread.
    pub thread: ThreadId,
    /// A stack whose innermost frame runs the loop.
    pub stack: StackId,
    /// The loop's line.
    pub line: u32,
}

/// A thread is about to do something that is not an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The thread.
    pub thread: ThreadId,
    /// Its stack.
    pub stack: Option<StackId>,
    /// What it is about to do.
    pub kind: MarkKind,
}

open_enum! {
    /// What a [`Mark`] marks.
    MarkKind {
        /// A backward pass.
        Backward = 0,
        /// Making the next batch in this process.
        Fetch = 1,
        /// Taking the next batch from workers.
        FetchFromWorkers = 2,
        /// Running code that may read tensors with no op to show it.
        UnseenReads = 3,
        /// Perhaps waiting for another process, which a debugger has paused.
        PeerPaused = 4,
        /// Handing a task's result to its pool. If the process is killed before its next op, its
        /// stream is still whole.
        TaskDone = 5,
        /// Replaying a CUDA graph, whose work no op shows.
        GraphReplay = 6,
        /// Losing kernels: some that were launched since the last one recorded never will be.
        KernelsLost = 7,
    }
}

/// A number that the program reports, such as its loss.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metric {
    /// What it measures.
    pub name: NameId,
    /// The number.
    pub value: f64,
    /// When.
    pub time: Timestamp,
}

/// The last record of a stream. A stream without one was cut short, or is still being written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    /// Why the recorder gave up, if it did.
    pub failure: Option<String>,
    /// When.
    pub time: Timestamp,
}

/// dltop starts to watch. It opens a saved trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionBegin {
    /// The command that is watched.
    pub command: Vec<String>,
    /// Whether dltop attached to a process that was running already.
    pub attached: bool,
}

/// dltop stops watching. It closes a saved trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionEnd {
    /// How the command ended.
    pub outcome: Outcome,
    /// The exit status or the signal's number, for the outcomes that have one.
    pub code: i32,
}

open_enum! {
    /// How watching a command came to an end.
    Outcome {
        /// dltop detached, and the command kept running.
        Detached = 0,
        /// The command exited, with a status.
        Exited = 1,
        /// A signal ended the command.
        Signalled = 2,
        /// The command ended, and dltop, not being its parent, could not learn how.
        Gone = 3,
    }
}
