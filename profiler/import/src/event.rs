//! An event from any tool, kept small because all are held until they are sorted.

use dltop_trace::KernelKind;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Event {
    /// In nanoseconds, as is the duration.
    pub start: i64,
    pub duration: u64,
    pub thread: u32,
    pub name: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// An op of PyTorch's. `link` numbers the call, in the execution trace too. `sequence` is
    /// autograd's count of its nodes, which only an op that may record one has.
    Operator {
        shapes: u32,
        link: u64,
        sequence: Option<u64>,
    },
    /// A range that the program or the framework named.
    Annotation {
        link: u64,
        sequence: Option<u64>,
    },
    /// A Python call, with the `file:line` that made it, if that is known.
    Python {
        called_from: u32,
    },
    /// A call to a GPU's runtime or driver.
    Launch {
        correlation: u64,
    },
    Kernel {
        kind: KernelKind,
        device: u32,
        stream: u32,
        correlation: u64,
    },
    /// An allocation, or with a negative size a free. Only a `device` has reserved memory.
    Memory {
        address: u64,
        bytes: i64,
        live: u64,
        reserved_mib: u32,
        device: Option<u8>,
    },
    /// An op of ONNX Runtime's or MXNet's.
    Node,
    /// Any other span of time.
    Span {
        correlation: u64,
        step: Option<u64>,
    },
}

impl Event {
    /// The sort key. Of two events that start together, the longer comes first and contains the
    /// other.
    pub fn order(&self) -> (i64, u64) {
        (self.start, !self.duration)
    }
}
