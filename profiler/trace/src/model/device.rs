//! Work on a GPU, which runs asynchronously to the thread that launched it.

use serde::{Deserialize, Serialize};

use super::{NameId, OpId, Phase, StackId, ThreadId, Timestamp};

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
    /// How its times were taken. When absent, it was traced by another tool, or else timed by events.
    #[serde(deserialize_with = "crate::appended")]
    pub timing: Option<KernelTiming>,
    /// When the host gave it to the device.
    #[serde(deserialize_with = "crate::appended")]
    pub launched: Option<Timestamp>,
    /// What launched it, if no op did.
    #[serde(deserialize_with = "crate::appended")]
    pub launcher: Option<Launcher>,
}

impl Kernel {
    /// One of which nothing else is known yet.
    pub fn new(name: NameId, kind: KernelKind, timing: KernelTiming) -> Self {
        let (device, stream, op, start, duration_ns, launched, launcher) = Default::default();
        let timing = Some(timing);
        Self { name, kind, device, stream, op, start, duration_ns, timing, launched, launcher }
    }
}

open_enum! {
    /// How a [`Kernel`]'s times were taken.
    KernelTiming {
        /// The device reported its start and its end, as it did for all its other work.
        Traced = 0,
        /// It stands for all that the stream did between two events. Other work may be missing.
        Events = 1,
        /// The same, but the events also hold so much of its launch that its own time is not known.
        TooShort = 2,
    }
}

/// Code outside ops that launches a [`Kernel`]: a compiled region, a graph's replay or a call of Triton.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Launcher {
    /// What it is.
    pub name: NameId,
    /// Where it was called.
    pub stack: Option<StackId>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
}

/// An event that was put on a stream between ops. It shows how long the work before it lasted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueMark {
    /// The number of the device.
    pub device: u32,
    /// When the host put it there.
    pub launched: Timestamp,
    /// When the device reached it.
    pub reached: Timestamp,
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

/// The state of a GPU at one moment. The driver's figures are of all the processes that use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuReading {
    /// The number of the device.
    pub device: u32,
    /// The percentage of the driver's last period in which a kernel ran.
    pub utilisation: Option<u32>,
    /// The bytes of its memory that are in use, and all that it has.
    pub memory_bytes: Option<(u64, u64)>,
    /// The power that it draws.
    pub milliwatts: Option<u32>,
    /// The most that it may draw.
    pub limit_milliwatts: Option<u32>,
    /// What holds its clocks down.
    pub throttling: Option<Throttling>,
    /// The most that the process's allocator has handed out so far, and the most that it has reserved.
    pub allocator_peaks: Option<(u64, u64)>,
}

bitflags::bitflags! {
    /// Why a GPU runs slower than it could.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Throttling: u8 {
        /// It has reached its power limit.
        const POWER = 1;
        /// It is too hot.
        const HEAT = 1 << 1;
        /// The hardware protects itself or its power supply.
        const HARDWARE = 1 << 2;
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
    /// Whether the recorder waited, to read a tensor. Unwatched, the host would have gone on.
    #[serde(deserialize_with = "crate::appended")]
    pub is_own: Option<bool>,
}
