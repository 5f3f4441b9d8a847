//! Joins `sys` to the core: it holds the locks, does the slow work outside them, and encodes events.
//!
//! Calls come in through `requests`, `callbacks`, `hooks`, `heap` and `fork`. They find the calling
//! thread's state in `thread`, and what the threads share in `process` and `host`.

mod anchors;
mod blocks;
mod callbacks;
mod cells;
mod census;
mod collectives;
mod collector;
mod compiler;
mod context;
mod encoder;
mod extensions;
mod files;
mod fork;
mod gpu;
mod hashing;
mod heap;
mod hooks;
mod host;
mod lifecycle;
mod lock;
mod modules;
mod op_names;
mod ops;
mod process;
mod python_events;
mod ranges;
mod requests;
mod resident;
mod sampler;
mod schemas;
mod settings;
mod sources;
mod stacks;
mod switchboard;
mod test_runner;
mod thread;
mod training;
mod unrecorded;
mod workers;

pub use requests::Requests;
