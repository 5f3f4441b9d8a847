//! Records that events refer to, or that hold for a whole stream.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{LayoutId, NameId, StackId};

/// The process that a stream comes from. It opens every segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its process id.
    pub pid: u32,
    /// Its rank in a distributed job.
    pub rank: Option<u32>,
    /// Its part in the job.
    pub role: Role,
    /// Its command line.
    pub command: Vec<String>,
    /// What runs its ops, with the version: `torch 2.16.0`.
    pub framework: String,
    /// The origin of its timestamps, in nanoseconds since 1970.
    pub started_unix_ns: u64,
    /// What this source of events can see.
    #[serde(rename = "sees")]
    pub capabilities: Capabilities,
}

open_enum! {
    /// The part that a process plays in a job.
    Role {
        /// It runs the model.
        Main = 0,
        /// It serves another process, as a data loader's worker does.
        Worker = 1,
        /// It runs the tasks of a process pool, which may have steps of their own.
        PoolWorker = 2,
    }
}

impl Role {
    /// Whether it is either kind of worker.
    pub fn is_worker(self) -> bool {
        matches!(self, Self::Worker | Self::PoolWorker)
    }
}

bitflags::bitflags! {
    /// What a source of events can see, which tells "none" apart from "cannot say".
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Capabilities: u32 {
        /// Ops carry value numbers.
        const IDENTITY = 1;
        /// No write can go unseen, so lineage needs no confirmation by bytes.
        const EVERY_WRITE = 1 << 1;
        /// Tensor memory is reported as it is allocated and freed.
        const ALLOCATIONS = 1 << 2;
        /// There is an operation cache, whose hits and misses are marked.
        const CACHE = 1 << 3;
        /// Every stack reaches its thread's first frame. Otherwise some stacks hold only their
        /// innermost frame.
        const WHOLE_STACKS = 1 << 4;
        /// No read goes unseen: each is an op's input or an [`Escape`](super::Escape).
        const EVERY_READ = 1 << 5;
        /// Work on a device is reported, as [`Kernel`](super::Kernel)s.
        const KERNELS = 1 << 6;
        /// Its ops are the program's `tracing` spans, which nest. Each has a frame for itself and
        /// for each span around it, and their names as its scope. A step with the index 0 restarts
        /// the count. If a later segment lacks this flag, all that came before was set-up.
        const SPANS = 1 << 7;
        /// Each [`Compilation`](super::Compilation) of a compiled region is reported.
        const COMPILATIONS = 1 << 10;
        /// It says what memory is held for, by [`Holding`](super::Holding)s.
        const HOLDINGS = 1 << 11;
        /// Its threads' stacks are [sampled](super::Sample).
        const SAMPLES = 1 << 20;
        /// Each [`Collective`](super::Collective) is reported.
        const COLLECTIVES = 1 << 21;
        /// Each [`Stall`](super::Stall) is reported.
        const STALLS = 1 << 22;
        /// It was only looked at from outside, or dumped once, so the stream has nothing but stalls.
        const ONLY_STALLS = 1 << 23;
        /// It reads the [`Content`](super::Content) of some tensors.
        const CONTENT = 1 << 24;
        /// Losses, updates and the statistics of layers.
        const TRAINING = 1 << 25;
        /// It is another tool's trace, which has no source and may name functions instead of lines.
        const IMPORTED = 1 << 12;
        /// It has no clock: every time is zero.
        const UNTIMED = 1 << 13;
    }
}

/// A string, such as the name of an op, a file or a function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    /// The number that stands for it.
    pub id: NameId,
    /// The string. It comes from the watched program: treat it as text only.
    pub text: Arc<str>,
}

/// The innermost frame of a call stack, with a link to the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    /// The stack that ends in this frame. It is greater than its caller's.
    pub id: StackId,
    /// The stack of its caller.
    pub caller: Option<StackId>,
    /// The frame's source location.
    pub location: Location,
}

/// A place in a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Location {
    /// The path of the file.
    pub file: NameId,
    /// The function, where the source of events knows it.
    pub function: Option<NameId>,
    /// The line, from 1.
    pub line: u32,
    /// The byte in that line at which the expression starts, from 1; 0 when unknown.
    pub column: u32,
    /// The byte in that line just past the expression; 0 when unknown or on a later line.
    pub end_column: u32,
    /// Whose code it is.
    pub owner: Owner,
}

open_enum! {
    /// Whose code a frame runs.
    Owner {
        /// The user's own.
        User = 0,
        /// An installed library's.
        Library = 1,
        /// The framework's or the language's. Never the site of a finding.
        Framework = 2,
    }
}

impl Owner {
    /// Whose a Python file is, as far as its path alone shows.
    pub fn of_python_file(path: &str) -> Self {
        match path.rsplit_once("-packages/") {
            Some((_, within)) if within.starts_with("torch/") => Self::Framework,
            Some(_) => Self::Library,
            None if path.contains("/lib/python3.") || path.contains("/lib64/python3.") => {
                Self::Framework
            }
            None if path.starts_with('<') && !matches!(path, "<string>" | "<stdin>") => {
                Self::Framework
            }
            None => Self::User,
        }
    }
}

/// The text of a source file, so that a trace reads the same on another machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The path, as frames give it.
    pub file: NameId,
    /// The whole file.
    pub text: Arc<str>,
}

/// Defines a [`LayoutId`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The number that stands for it.
    pub id: LayoutId,
    /// The tensor's type.
    pub tensor: TensorType,
}

/// A tensor's element type, device, shape and strides.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    /// The element type: `f32`.
    pub dtype: NameId,
    /// The size of one element.
    pub element_bytes: u8,
    /// The device: `cpu`, `cuda:0`.
    pub device: NameId,
    /// The length of each axis.
    pub shape: SmallVec<[u64; 5]>,
    /// The stride of each axis, in elements.
    pub strides: SmallVec<[i64; 5]>,
}

impl TensorType {
    /// The number of elements.
    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &length| product.saturating_mul(length))
    }

    /// The size that the elements would have if stored densely.
    pub fn bytes(&self) -> u64 {
        self.elements().saturating_mul(self.element_bytes.into())
    }
}

/// Something that the source of events knows it cannot see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlindSpot {
    /// One sentence for the user.
    pub text: Arc<str>,
}
