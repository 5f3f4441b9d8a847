//! Reads the threads and frames of a CPython, from inside its process or from another.
//!
//! It knows where each version keeps them, and leaves the reading of memory to its caller.

#![forbid(unsafe_code)]

pub mod layout;
mod memory;
mod state;
mod threads;

pub use memory::{AddressSpace, Blocks, Memory};
pub use state::state_in_call;
pub use threads::{Code, Gil, Look, MAX_DEPTH, PythonThread, Threads};
