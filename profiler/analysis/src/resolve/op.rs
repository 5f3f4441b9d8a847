//! A top-level op, with all that the trace says about it.

use std::sync::Arc;

use dltop_trace::{
    Fact, NameId, OpFlags, OpId, OpStatistics, Phase, Plan, Scalar, StackId, TensorFlags, ThreadId,
    Timestamp, ValueId,
};
use smallvec::SmallVec;

use super::{OpMemory, Workspace};
use crate::Tensor;

/// One op at one call stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteKey {
    /// The stack.
    pub stack: StackId,
    /// The op.
    pub op: NameId,
}

/// A top-level op. [`Definitions`](crate::Definitions) has the text of its names and its stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ResolvedOp {
    /// Its number.
    pub id: OpId,
    /// The op.
    pub name: NameId,
    /// The thread that ran it.
    pub thread: ThreadId,
    /// Where it, or its forward op, was called.
    pub stack: Option<StackId>,
    /// The module or span around it, or around its forward op.
    pub scope: Option<NameId>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
    /// What kind of work it was.
    pub flags: OpFlags,
    /// What it computed: its own id, or that of the earlier op that it repeats.
    pub value: ValueId,
    /// For a backward op, its forward op.
    pub forward: Option<OpId>,
    /// For a backward op, the call that started its pass.
    pub backward_call: Option<StackId>,
    /// The tensors that it was given.
    pub inputs: SmallVec<[Operand; 3]>,
    /// The tensors that it made or wrote.
    pub outputs: SmallVec<[(Arc<Tensor>, TensorFlags); 1]>,
    /// Its other arguments, each with its position.
    pub scalars: SmallVec<[(u8, Scalar); 2]>,
    /// When it started.
    pub start: Timestamp,
    /// How long it ran, with the ops inside it.
    pub duration_ns: u64,
    /// How much of that other top-level ops took. Only a program's spans nest so.
    pub nested_ns: u64,
    /// How much of it was spent waiting for a device, if it waited.
    pub wait_ns: Option<u64>,
    /// How long it ran, without any op inside it.
    pub self_ns: u64,
    /// The time of its only child, if that has its name. Such a child is no call of its own.
    pub namesake_ns: Option<u64>,
    /// The memory that it allocated.
    pub memory: OpMemory,
    /// The blocks that it allocated and freed again before it ended.
    pub workspaces: Vec<Workspace>,
    /// The plan that it needed.
    pub plan: Option<Plan>,
    /// The statistics of its tensors, if those were recorded.
    pub measured: Option<Box<OpStatistics>>,
    pub(crate) facts: Option<Arc<[Fact]>>,
}

/// A tensor that an op was given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operand {
    /// The op that made or last wrote its memory.
    pub producer: OpId,
    /// The producer's position in the graph or step that holds both ops. That holder sets it.
    pub from: Option<usize>,
    /// Which of the producer's results it is.
    pub output: u32,
    /// The value in its memory.
    pub value: ValueId,
    /// Its first element's place in that memory.
    pub offset: u64,
    /// Its type.
    pub tensor: Arc<Tensor>,
    /// How the op uses it.
    pub flags: TensorFlags,
    /// The time that the op spent converting it.
    pub cast_ns: u64,
}

impl Operand {
    /// Equal for operands that hold the same result of equal ops.
    pub fn identity(&self) -> (ValueId, u32) {
        (self.value, self.output)
    }

    /// Whether the op writes into it.
    pub fn is_written(&self) -> bool {
        self.flags.contains(TensorFlags::WRITTEN)
    }

    /// Whether the op writes every element of it, and reads none.
    pub fn is_replaced(&self) -> bool {
        self.flags.contains(TensorFlags::REPLACED)
    }
}

impl ResolvedOp {
    /// The op and its stack, if it has a stack.
    pub fn site(&self) -> Option<SiteKey> {
        Some(SiteKey { stack: self.stack?, op: self.name })
    }

    /// What was read in its tensors.
    pub fn facts(&self) -> &[Fact] {
        self.facts.as_deref().unwrap_or_default()
    }

    /// Whether it only made another view of its input's memory.
    pub fn is_view(&self) -> bool {
        self.flags.contains(OpFlags::VIEW)
    }

    /// Whether it is neither a view nor a deliberate recomputation.
    pub fn is_work(&self) -> bool {
        !self.flags.intersects(OpFlags::VIEW | OpFlags::DELIBERATE)
    }

    /// Whether, by lineage, an earlier op computed the same.
    pub fn repeats(&self) -> bool {
        self.value != self.id.as_value()
    }

    /// The earlier op whose work it surely does again: see [`OpFlags::trusts_repeat`].
    pub fn repeated_op(&self) -> Option<OpId> {
        (self.repeats() && self.flags.trusts_repeat()).then_some(OpId(self.value.0))
    }

    /// Whether it writes into one of its inputs.
    pub fn writes(&self) -> bool {
        self.inputs.iter().any(Operand::is_written)
    }

    /// The size of its results.
    pub fn bytes(&self) -> u64 {
        self.outputs.iter().fold(0, |sum, (tensor, _)| sum.saturating_add(tensor.bytes))
    }

    /// The size of its results if it [is work](Self::is_work), which is what totals count.
    pub fn result_bytes(&self) -> u64 {
        if self.is_work() { self.bytes() } else { 0 }
    }

    /// The elements of its largest result.
    pub fn elements(&self) -> u64 {
        self.outputs.iter().map(|(tensor, _)| tensor.elements).max().unwrap_or(0)
    }

    /// Whether any of its results needs a gradient.
    pub fn needs_gradient(&self) -> bool {
        self.outputs.iter().any(|(_, flags)| flags.contains(TensorFlags::REQUIRES_GRAD))
    }

    /// Whether all its tensors are in the CPU's memory.
    pub fn is_on_host(&self) -> bool {
        self.inputs.iter().all(|input| input.tensor.is_on_host)
            && self.outputs.iter().all(|(tensor, _)| tensor.is_on_host)
    }

    /// Whether it is part of the gradient of another op, and not a recomputation.
    pub fn is_formula(&self) -> bool {
        self.phase == Phase::Backward && !self.flags.contains(OpFlags::DELIBERATE)
    }
}
