//! Work on a GPU, which runs asynchronously to the thread that launched it.

use serde::{Deserialize, Serialize};

use super::{NameId, OpId, ThreadId, Timestamp};

/// Something that a device ran. Written once its times are known: after its op, and perhaps after
/// the end of its step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kernel {
    /// Its name.
    pub name: NameId,
    /// What it did.
    pub kind: KernelKind,
    /// The number of the device.
    pub device: u32,
    /// The number of the stream, on that device.
    pub stream: u32,
    /// The top-level op that launched it.
    pub op: Option<OpId>,
    /// When it started, on the process's clock.
    pub start: Timestamp,
    /// How long it ran.
    pub duration_ns: u64,
}

open_enum! {
    /// What a [`Kernel`] did.
    KernelKind {
        /// It computed.
        Compute = 0,
        /// It exchanged data with other ranks.
        Communication = 1,
        /// It copied memory: to, from or within the device.
        Copy = 2,
        /// It filled memory with a constant.
        Fill = 3,
    }
}

/// A thread waited for a device. Written as the wait ends, so before the op around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceWait {
    /// The call that waited: `cudaStreamSynchronize`.
    pub name: NameId,
    /// The thread.
    pub thread: ThreadId,
    /// When it started.
    pub start: Timestamp,
    /// How long it lasted.
    pub duration_ns: u64,
}
