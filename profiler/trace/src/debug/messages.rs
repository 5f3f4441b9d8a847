//! A debugger's commands, and their answers. Every text in an answer comes from the watched program.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Breakpoint;
use crate::{Cause, OpId, Owner, Phase, Slot, Statistics, StreamId};

/// The maximum number of values in one [`Answer::Window`].
pub const MAX_WINDOW_VALUES: u64 = 1 << 16;

/// The maximum number of bytes in one [`Answer::Bytes`].
pub const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// A debugger's command. The first command on a connection makes it the process's only debugger.
/// When that connection closes, the breakpoints are removed and the process resumes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Command {
    /// Report whether the process is paused.
    Status,
    /// Replace the breakpoints.
    Break(Vec<Breakpoint>),
    /// Resume. A breakpoint may stop the process sooner.
    Run(Until),
    /// Another process of the job is paused, so this step's time is meaningless.
    PeerIsPaused,
    /// Return some values of a tensor of the paused op.
    Window(Slot, Window),
    /// Return such a tensor's raw elements from this index on, in row-major order.
    Bytes(Slot, u64),
}

/// How far to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Until {
    /// To a breakpoint.
    #[default]
    Breakpoint,
    /// To the end of the next op. This is also how a running process is paused.
    NextOp,
    /// To the end of the next step's first op.
    NextStep,
}

/// What the process answers to a [`Command`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Answer {
    /// The answer to every command but `Window` and `Bytes`.
    Status(Status),
    /// The rows of a [`Window`], cut off at the tensor's edges.
    Window(Vec<Vec<Number>>),
    /// The bytes in hexadecimal. Empty past the last element.
    Bytes(String),
}

/// What a process is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The breakpoints that are set.
    pub breakpoints: Vec<Breakpoint>,
    /// How far it runs, when it is not paused.
    pub until: Until,
    /// Where it is paused, if it is.
    pub paused: Option<Box<Paused>>,
}

/// A process that is paused just after an op.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Paused {
    /// Counts the process's pauses, so that a new one can be told from the last.
    pub number: u64,
    /// Why it stopped.
    pub reason: Reason,
    /// A sentence that warns of what the pause may do to the job.
    pub warning: Option<String>,
    /// The stream that holds the op. It has been flushed up to that op.
    pub stream: StreamId,
    /// The index of the step, if the op is in one.
    pub step: Option<u64>,
    /// The op's number in the stream.
    pub op: OpId,
    /// Its name.
    pub name: String,
    /// The part of a step that it belongs to.
    pub phase: Phase,
    /// The path of its module or span.
    pub module: Option<String>,
    /// Its stack, innermost first. A backward op has that of its forward op.
    pub stack: Vec<StackFrame>,
    /// The numbers among its arguments.
    pub scalars: Vec<Number>,
    /// The tensors that it read.
    pub inputs: Vec<TensorReport>,
    /// The tensors that it made or wrote.
    pub outputs: Vec<TensorReport>,
    /// Why the outputs hold a NaN, if statistics are being recorded.
    pub nan: Option<Cause>,
    /// Why the outputs hold an infinity.
    pub inf: Option<Cause>,
}

/// Why a process stopped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// It hit this breakpoint.
    Breakpoint(Breakpoint),
    /// It was asked to pause, or to run one op.
    NextOp,
    /// It was asked to run to the next step.
    NextStep,
}

/// One frame of a stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackFrame {
    /// The path of the file.
    pub file: String,
    /// The line, from 1.
    pub line: u32,
    /// The function, where known.
    pub function: Option<String>,
    /// Whose code it is.
    pub owner: Owner,
}

/// A tensor of the op at which a process is paused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorReport {
    /// Identifies the tensor in a [`Command`].
    pub slot: Slot,
    /// The element type: `f32`.
    pub dtype: String,
    /// The device: `cpu`.
    pub device: String,
    /// The length of each axis.
    pub shape: Vec<u64>,
    /// The stride of each axis, in elements.
    pub strides: Vec<i64>,
    /// For an input that the op has overwritten, these are from before the op, if present.
    pub statistics: Option<Statistics>,
    /// The finite elements in bins of equal width, from the minimum to the maximum.
    pub histogram: Vec<u64>,
    /// Why its values cannot be read, if they cannot.
    pub unreadable: Option<String>,
}

/// A part of a tensor's last two axes. A vector is one row, and a scalar is a row of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// The index on each axis before the last two. A missing index is 0.
    pub leading: Vec<u64>,
    /// The rows.
    pub rows: std::ops::Range<u64>,
    /// The columns.
    pub columns: std::ops::Range<u64>,
}

/// An element of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Number {
    /// Of any floating-point type.
    Float(#[serde(with = "by_bits")] f64),
    /// Of any integer type.
    Int(i64),
    /// Of a mask.
    Bool(bool),
}

/// Honours a width and, for a float, a precision.
impl fmt::Display for Number {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(number) => fmt::Debug::fmt(number, out),
            Self::Int(number) => number.fmt(out),
            Self::Bool(flag) => write!(out, "{flag:>0$}", out.width().unwrap_or(0)),
        }
    }
}

/// JSON has no NaN and no infinity.
mod by_bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(number: &f64, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_u64(number.to_bits())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<f64, D::Error> {
        u64::deserialize(from).map(f64::from_bits)
    }
}
