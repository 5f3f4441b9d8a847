//! An event of any tool, as small as it can be kept until all are sorted.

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
    /// A block is taken, or with a negative size given back. Only a `device` has reserves.
    Memory {
        address: u64,
        bytes: i64,
        live: u64,
        reserved_mib: u32,
        device: Option<u8>,
    },
    /// An op of ONNX Runtime's or MXNet's.
    Node,
    /// Any other stretch of time.
    Span {
        correlation: u64,
        step: Option<u64>,
    },
}

impl Event {
    /// Of two that start together, the longer holds the shorter.
    pub fn order(&self) -> (i64, u64) {
        (self.start, !self.duration)
    }
}
