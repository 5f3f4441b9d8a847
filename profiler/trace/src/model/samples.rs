//! What Python's threads do between ops, and the settings that slow them.

use serde::{Deserialize, Serialize};

use super::{StackId, ThreadId, Timestamp};

/// What a thread was found doing. It stands for the time since the sample before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// The thread, if it has run an op.
    pub thread: Option<ThreadId>,
    /// The kernel's number for it.
    pub os_thread: u32,
    /// Its frames outside the framework, and then the first and the last of those that they called.
    pub stack: Option<StackId>,
    /// What the time went to.
    pub kind: TimeKind,
    /// Whether it ran or waited.
    pub state: ThreadState,
    /// More about it.
    pub flags: SampleFlags,
    /// When that time began.
    pub start: Timestamp,
    /// How long it was. The samples of a thread that stays asleep are joined.
    pub duration_ns: u64,
}

impl Sample {
    /// When it was taken.
    pub fn end(&self) -> Timestamp {
        Timestamp(self.start.0.saturating_add(self.duration_ns))
    }
}

open_enum! {
    /// What a moment of a step goes to.
    TimeKind {
        /// The framework's native code: ops, the backward pass and compiled regions.
        Ops = 0,
        /// Python, and the native code that it calls outside the framework.
        Python = 1,
        /// Python's garbage collector.
        Collector = 2,
        /// Making a batch, or waiting for one.
        Input = 3,
        /// Compiling.
        Compile = 4,
        /// A call that exchanges data with other ranks.
        Communication = 5,
        /// Saving state.
        Checkpoint = 6,
        /// Sleeping or being blocked for any other reason.
        Other = 7,
    }
}

open_enum! {
    /// Whether a thread runs, or what it waits for.
    ThreadState {
        /// It is on a core, or ready for one.
        Running = 0,
        /// It has asked to sleep.
        Sleeping = 1,
        /// It waits for a lock, a file, a socket or another process.
        Blocked = 2,
        /// It waits for the GIL.
        WaitingForGil = 3,
        /// It waits for a GPU, which may keep it on a core.
        WaitingForGpu = 4,
    }
}

bitflags::bitflags! {
    /// More about a [`Sample`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct SampleFlags: u8 {
        /// The thread was in the framework's native code, whatever the sample's kind.
        const IN_OP = 1;
        /// It held the GIL.
        const HOLDS_GIL = 1 << 1;
        /// The collection was one that the program asked for.
        const FORCED = 1 << 2;
        /// Ops were being captured.
        const CAPTURED = 1 << 3;
        /// Anomaly mode was noting the stack of an op.
        const ANOMALY_MODE = 1 << 4;
        /// The op is code that a compiler wrote.
        const COMPILED = 1 << 5;
    }
}

/// A run of Python's garbage collector that the program forced, or that took a millisecond or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collection {
    /// Whether the program asked for it.
    pub is_forced: bool,
    /// The number of objects that it freed.
    pub freed: u64,
    /// When it started.
    pub start: Timestamp,
    /// How long it took.
    pub duration_ns: u64,
}

/// A setting that slows a program is in force in the step under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlowSetting {
    /// Which.
    pub kind: SettingKind,
    /// Where it was set, if that was seen.
    pub stack: Option<StackId>,
    /// For a number of threads, that number and the cores that the process may use.
    pub threads_and_cores: Option<(u32, u32)>,
}

open_enum! {
    /// A [`SlowSetting`].
    SettingKind {
        /// Autograd's anomaly detection is on.
        AnomalyMode = 0,
        /// Ops are split over more threads than there are cores.
        TooManyThreads = 1,
        /// Each launch waits for its kernel.
        BlockingLaunches = 2,
        /// A GPU's freed memory is not kept for reuse.
        NoMemoryCaching = 3,
        /// Each collective is checked across the ranks first.
        DistributedDebug = 4,
    }
}
