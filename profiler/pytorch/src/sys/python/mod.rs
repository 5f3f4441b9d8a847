//! All that the probe knows of CPython's private layouts, and its hooks in built-in functions.

pub(super) mod collector;
mod contents;
mod frames;
pub mod hooks;
mod ipython;
mod iterators;
mod methods;
mod objects;
mod owners;
mod samples;
mod text;
mod threads;
mod training;
mod variables;

pub use contents::Weak;
use dltop_cpython::layout;
pub use dltop_cpython::{Look, PythonThread};
pub use frames::{Anchor, FrameBuffer, Frames, Python};
pub(super) use frames::{KnownFrames, calibrate};
pub use ipython::CellCode;
pub use objects::{Gil, Object};
pub use owners::with_every_tensor;
pub(super) use samples::Samples;
pub use threads::Threads;
pub use training::{Ending, Rate, Weight};
pub use variables::Named;
