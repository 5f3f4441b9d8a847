//! All of the probe's `unsafe` code: torch's and Python's private layouts, the hooks in them, the
//! GPU's driver, and the exported entry point. It knows nothing of the rest of the probe.
//!
//! No function that is visible outside reads an address of its caller's choice. A layout is used only
//! after calibration has checked it, and a handle such as [`Tensor`] or [`Frames`] is made only here,
//! with a lifetime that ends before the callback or hook that it came from.

pub mod cuda;
pub mod entry;
mod library;
pub mod os;
pub mod own_memory;
mod peek;
pub mod python;
pub mod scheduler;
pub mod torch;

pub(crate) use entry::export_entry_point;
pub use library::libraries_since;
pub use peek::Checked as ProcessMemory;
pub use python::{Frames, Python};
pub use torch::{Storage, Tensor, Torch, WeakStorage};

pub type MemoryBlocks = dltop_cpython::Blocks<peek::Own>;

/// Why the probe cannot work, as a clause for the user.
pub type Failure = String;
