//! What memory is held for, how much the process has in all, and requests that fail.

use serde::{Deserialize, Serialize};

use super::{Heap, NameId, StackId, ThreadId, Timestamp};

/// What a block of tensor memory is held for. It is said again now and then, so that a viewer
/// which lacks the block's [`Alloc`](super::Alloc) learns of the block too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    /// The block's number.
    pub block: u64,
    /// Its size.
    pub bytes: u64,
    /// Where it came from. [`Heap::System`] stands for any allocator that is watched.
    pub from: Heap,
    /// What it is held for.
    pub purpose: Purpose,
    /// The module whose tensor it is, or whose parameter it serves.
    pub module: Option<NameId>,
    /// Whether it is in a GPU's memory.
    pub is_on_device: bool,
}

open_enum! {
    /// What a [`Holding`] is for.
    Purpose {
        /// None of the others, as with a module's buffer.
        Other = 0,
        /// A parameter, trained or frozen.
        Parameter = 1,
        /// A parameter's gradient.
        Gradient = 2,
        /// An optimiser's state.
        OptimizerState = 3,
    }
}

/// A backward pass has returned to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackwardEnd {
    /// The thread that called it.
    pub thread: ThreadId,
}

/// Python's collector causes the [`Free`](super::Free) of this block, which follows. So only
/// reference cycles held it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collected {
    /// The block's number.
    pub block: u64,
}

/// The main memory of a whole process at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resident {
    /// The bytes that are resident.
    pub bytes: u64,
    /// The most that ever were, also before the recording.
    pub peak_bytes: u64,
    /// Those of `bytes` that belong to no file and to no shared memory.
    pub anonymous_bytes: u64,
    /// The private memory that it has asked the kernel for, resident or not.
    pub data_bytes: u64,
    /// How much of that `malloc` holds free, if that was measured.
    pub idle_bytes: Option<u64>,
    /// How much of that torch's allocator has handed out.
    pub tensor_bytes: u64,
    /// How much of that the recorder uses.
    pub recorder_bytes: u64,
    /// The machine's memory, or its control group's limit if that is less.
    pub limit_bytes: Option<u64>,
    /// When.
    pub time: Timestamp,
}

impl Resident {
    /// The resident bytes of torch's allocator, of all else that is the process's own, and of files
    /// and shared memory. A tensor that was never written is taken to be resident.
    pub fn parts(&self) -> [u64; 3] {
        let own = self.anonymous_bytes.min(self.bytes);
        let tensors = self.tensor_bytes.min(own);
        [tensors, own - tensors, self.bytes - own]
    }
}

/// An allocator has refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedAlloc {
    /// The thread that asked.
    pub thread: ThreadId,
    /// Its stack.
    pub stack: Option<StackId>,
    /// The size of the request.
    pub bytes: u64,
    /// The state of the GPU's allocator. `None` for main memory.
    pub device: Option<DevicePool>,
    /// Whether the next [`Op`](super::Op) of its thread is the one that asked.
    pub is_in_op: bool,
    /// When.
    pub time: Timestamp,
}

/// What a GPU's caching allocator has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DevicePool {
    /// The GPU.
    pub index: u8,
    /// The bytes that it has handed out.
    pub used_bytes: u64,
    /// The bytes that it has taken from the driver.
    pub reserved_bytes: u64,
}

/// The process is about to exit. It tells a failed request that was caught from one that was not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// Why.
    pub cause: ExitCause,
}

open_enum! {
    /// Why a process exits.
    ExitCause {
        /// No error is known.
        Done = 0,
        /// An error that nothing caught, or a status other than 0.
        Error = 1,
        /// An allocator's error, or one that was raised while that was handled.
        OutOfMemory = 2,
    }
}
