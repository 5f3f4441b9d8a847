//! The PyTorch probe's logic: value lineage, step finding, sampling, and confirmation by bytes.
//!
//! This crate knows no address that it could read, and no clock, lock, file or trace writer. The
//! probe gives it plain data, and it answers with [`Event`]s in a [`Sink`]. [`State`] joins the
//! parts. Where a decision needs slow work, such as hashing a tensor, the core asks for it and the
//! caller does it with the lock released.

#![forbid(unsafe_code)]

mod borrowed;
pub mod compiler;
mod confirm;
mod content;
mod event;
mod launches;
mod lineage;
mod op;
mod path;
mod results;
pub mod samples;
mod sampling;
mod schema;
mod stack;
mod state;
mod steps;
mod storages;
mod tensor;

pub use borrowed::Counted;
pub use compiler::CompilerEvent;
pub use confirm::{Digest, InputDigest, MAX_HASHED_BYTES};
pub use content::{Look, Memory, Prefixes};
pub use event::{Event, Now, Sink, TrainingEvent};
pub use launches::{Caller, LaunchedBy, Launches};
pub use lineage::{AutogradNode, ForwardOp, Lineage};
pub use op::{Argument, Constant, Contents, Modes, Name, OpContext, OpResult, TopLevelOp};
pub use path::CallPath;
pub use sampling::{ONE_OP_IN, Viewers};
pub use schema::{Kind, Schema};
pub use stack::{Description, FrameFlags, IMPORTER, Node, Position, SourceFile, Stack, StackTable};
pub use state::{Control, State};
pub use steps::{Evidence, NamedStep, Observation, StepBoundary, Steps, TestPhase};
pub use storages::Storages;
pub use tensor::{DType, Device, StorageInfo, TensorInfo, TensorMeta, WeakHandle};
