//! Ops, the values that they read and write, and the ranges around them.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{LayoutId, NameId, OpId, StackId, ThreadId, Timestamp, ValueId};

/// A top-level op: one that the program called, or that a backward formula called. Written as it
/// ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Op {
    /// Its number.
    pub id: OpId,
    /// The op: `aten::linear`, `matmul`.
    pub name: NameId,
    /// The thread that ran it.
    pub thread: ThreadId,
    /// Where it was called. A backward op has the stack of its forward op.
    pub stack: Option<StackId>,
    /// The path of the module or span around it: `encoder.layer.3`.
    pub scope: Option<NameId>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
    /// What kind of work it was.
    pub flags: OpFlags,
    /// What it computed: `id` itself, or the id of the earlier op that it repeats.
    pub value: ValueId,
    /// For a backward op, the forward op whose gradient it computes.
    pub forward: Option<OpId>,
    /// The tensors that it read or wrote, as they were before it ran.
    pub inputs: SmallVec<[Input; 3]>,
    /// The tensors that it made or wrote.
    pub outputs: SmallVec<[Output; 1]>,
    /// When it started.
    pub start: Timestamp,
    /// How long it ran, with the ops inside it and without the recorder's own work.
    pub duration_ns: u64,
}

impl Op {
    /// Whether, by lineage, an earlier op computed the same.
    pub fn repeats(&self) -> bool {
        self.value != self.id.as_value()
    }
}

open_enum! {
    /// The part of a step that an op belongs to.
    #[derive(Default)]
    Phase {
        /// The model, and whatever is none of the others.
        #[default]
        Forward = 0,
        /// The computation of gradients.
        Backward = 1,
        /// The optimiser's step.
        Optimizer = 2,
        /// Fetching the next batch.
        Input = 3,
    }
}

bitflags::bitflags! {
    /// What kind of work an [`Op`] was.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct OpFlags: u32 {
        /// It only made another view of its input's memory.
        const VIEW = 1;
        /// Its result differs even for equal arguments: it is random, uninitialised or not
        /// understood.
        const IMPURE = 1 << 1;
        /// The operation cache returned an earlier result.
        const CACHE_HIT = 1 << 2;
        /// The operation cache was asked and had no result.
        const CACHE_MISS = 1 << 3;
        /// It recomputes on purpose, as activation checkpointing does.
        const DELIBERATE = 1 << 4;
        /// Its lineage passes through memory that can change unseen: a repeat needs confirming.
        const DOUBTFUL = 1 << 5;
        /// It is a repeat, and its tensors had the same bytes as the earlier op's.
        const CONFIRMED = 1 << 6;
        /// Lineage called it a repeat, and the bytes differed.
        const REFUTED = 1 << 7;
        /// Each element of its result depends only on the elements at the same position in its
        /// inputs.
        const ELEMENTWISE = 1 << 8;
        /// It ran inside a later op's pass, and no memory was allocated for its result.
        const FUSED = 1 << 9;
        /// It joins its inputs end to end.
        const CONCAT = 1 << 10;
        /// It hands a value to the program, which on a GPU waits for the device.
        const HOST_READ = 1 << 11;
        /// It only allocates memory, which it leaves uninitialised or fills with a constant.
        const BLANK = 1 << 12;
        /// It may do more than its inputs and outputs show.
        const OPAQUE = 1 << 13;
        /// The program can learn from it without reading its result: from a size that depends on
        /// the data, or from whether it raises an error.
        const INFORMATIVE = 1 << 14;
    }
}

impl OpFlags {
    /// Whether an op that repeats another by lineage surely does work again that it need not.
    /// Breakpoints and exports go by this. A finding also needs the first result to be reusable.
    pub fn trusts_repeat(self) -> bool {
        let is_unproven = self.contains(Self::DOUBTFUL) && !self.contains(Self::CONFIRMED);
        !is_unproven
            && !self.intersects(Self::VIEW | Self::IMPURE | Self::DELIBERATE | Self::REFUTED)
    }
}

/// A tensor that an op was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// The op that made or last wrote its memory; views are looked through. No op has this id when
    /// the value came from outside, or from before the recording.
    pub producer: OpId,
    /// Which of that op's outputs it is.
    pub output: u32,
    /// The value in its memory.
    pub value: ValueId,
    /// Its type.
    pub layout: LayoutId,
    /// The offset of its first element in that memory, in elements.
    pub offset: u64,
    /// How the op uses it.
    pub flags: TensorFlags,
}

/// A tensor that an op made or wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// Its type.
    pub layout: LayoutId,
    /// Whether it is new memory, and whether it needs a gradient.
    pub flags: TensorFlags,
}

bitflags::bitflags! {
    /// How an op uses a tensor.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct TensorFlags: u8 {
        /// The op writes into it in place.
        const WRITTEN = 1;
        /// It needs a gradient.
        const REQUIRES_GRAD = 1 << 1;
        /// The op writes every element of it, and reads none.
        const REPLACED = 1 << 2;
    }
}

/// The numbers and flags among the arguments of the next op to end on this thread.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scalars {
    /// The thread.
    pub thread: ThreadId,
    /// Each value with its argument's position. The items of a list share one position.
    pub values: SmallVec<[(u8, Scalar); 4]>,
}

/// An argument that is not a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scalar {
    /// A flag.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A floating-point number.
    Float(f64),
}

/// The next op to end on this thread converted an input first, as it does under autocast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cast {
    /// The thread.
    pub thread: ThreadId,
    /// Which of the op's inputs.
    pub input: u32,
    /// How much of the op's time that took.
    pub duration_ns: u64,
}

/// The op in the next record contains earlier ops. Only a process that has
/// [`SPANS`](super::Capabilities::SPANS) nests its top-level ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nested {
    /// The time of the ops directly inside it.
    pub duration_ns: u64,
}

/// An op that ran inside another. Written as it ends, so before the op around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InnerOp {
    /// The op.
    pub name: NameId,
    /// The thread that ran it.
    pub thread: ThreadId,
    /// How many ops are around it: 1 or more.
    pub depth: u16,
    /// When it started.
    pub start: Timestamp,
    /// How long it ran, with the ops inside it.
    pub duration_ns: u64,
}

/// A named interval that is not itself an op. Written as it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    /// Its name.
    pub name: NameId,
    /// The thread that it ran on.
    pub thread: ThreadId,
    /// What it covers.
    pub kind: RangeKind,
    /// When it started.
    pub start: Timestamp,
    /// How long it lasted, without the recorder's own work.
    pub duration_ns: u64,
}

open_enum! {
    /// What a [`Range`] covers.
    RangeKind {
        /// Whatever the program named: a `record_function` range or a span.
        Named = 0,
        /// One node of the backward graph.
        BackwardNode = 1,
        /// An optimiser's step.
        Optimizer = 2,
        /// The wait for a batch.
        Input = 3,
        /// A compiled region, whose kernels cannot be seen.
        Compiled = 4,
        /// The compiler's work, whose ops are not recorded.
        Compiling = 5,
    }
}

/// An op's result was used in a way that no op shows, so an equal result cannot replace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Escape {
    /// The op that made the result.
    pub producer: OpId,
    /// What became of it.
    pub kind: EscapeKind,
}

open_enum! {
    /// What became of a result in an [`Escape`].
    EscapeKind {
        /// It was handed to code outside the framework, which may read or write it.
        Exported = 0,
        /// Its bytes changed outside any recorded op.
        Overwritten = 1,
        /// It was made a trainable leaf.
        BecameLeaf = 2,
        /// It was read by code outside the framework, which cannot write it.
        Read = 3,
    }
}
