//! Tensor memory. An allocation belongs to the next op that ends.

use serde::{Deserialize, Serialize};

use super::{ThreadId, Timestamp};

/// A block of tensor memory was allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alloc {
    /// The thread that allocated it.
    pub thread: ThreadId,
    /// Numbers this use of the block, to pair it with its [`Free`].
    pub block: u64,
    /// Its size.
    pub bytes: u64,
    /// Where it came from.
    pub from: Heap,
    /// When.
    pub time: Timestamp,
}

/// A block of tensor memory was freed. Its [`Alloc`] may precede the recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Free {
    /// The thread that freed it.
    pub thread: ThreadId,
    /// The number that its [`Alloc`] had.
    pub block: u64,
    /// Its size.
    pub bytes: u64,
    /// Where it went.
    pub to: Heap,
    /// When.
    pub time: Timestamp,
}

open_enum! {
    /// Where a block of memory comes from or goes to.
    Heap {
        /// The system's allocator.
        System = 0,
        /// A pool of blocks kept for reuse.
        Pool = 1,
        /// An allocator that is not watched. The block holds an op's result, and its [`Free`] may
        /// come as late as the end of the step.
        Unwatched = 2,
        /// Memory that a tensor borrows from NumPy, a buffer or DLPack. It counts as live from the
        /// first op that reads the tensor, and is not attributed to any op.
        Borrowed = 3,
        /// A mapped file or shared memory, from when a tensor on it is first seen.
        Mapped = 4,
        /// Allocated before a recording that began in mid-run. It counts from when it is first seen.
        Earlier = 5,
        /// Allocated before the process's first op, as by the parent that forked it.
        Inherited = 6,
        /// An op's result in main memory from another allocator, as pinned memory is. Its [`Free`]
        /// may come as late as the end of the step.
        Pinned = 7,
    }
}

impl Heap {
    /// Whether its blocks count in [`Gauges::live_bytes`], and so towards budgets. The kernel shares
    /// mapped and inherited pages, and the frees of an unwatched allocator come late.
    pub fn counts_as_live(self) -> bool {
        !matches!(self, Self::Unwatched | Self::Mapped | Self::Inherited)
    }
}

/// Memory levels at one moment. They are absolute, so a viewer can join in mid-run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gauges {
    /// Bytes in live tensors.
    pub live_bytes: u64,
    /// Bytes that the pool holds idle.
    pub pool_bytes: u64,
    /// Bytes of results that the operation cache holds.
    pub cache_bytes: u64,
    /// When.
    pub time: Timestamp,
}
