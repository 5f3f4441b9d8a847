//! One stretch of a run, op by op. It is read again from the trace when somebody asks for it.

use std::sync::Arc;

use dltop_trace::{
    Kernel, Measured, NameId, OpFlags, OpId, Phase, RangeKind, Scalar, Sees, StackId, TensorFlags,
    ThreadId, Timestamp, ValueId,
};

use crate::graph::SiteKey;
use crate::{Finding, Place, Tensor};

/// All that happened in a step, or between two.
#[derive(Debug)]
#[non_exhaustive]
pub struct Detail {
    /// What its source of events can see.
    pub sees: Sees,
    /// The ops of the stretch before, if that was recorded, and then its own.
    pub ops: Vec<Traced>,
    /// The position of its first op.
    pub first: usize,
    /// The ranges, the waits for a device, and the ops inside others.
    pub spans: Vec<Span>,
    /// What devices ran, each with its name.
    pub kernels: Vec<(Arc<str>, Kernel)>,
    /// What tensors held, after each change.
    pub memory: Vec<(Timestamp, u64)>,
    /// The loop of which a step is a pass, and those around it.
    pub step_loops: Vec<LoopId>,
}

impl Detail {
    /// The positions of its own ops.
    pub fn own(&self) -> std::ops::Range<usize> {
        self.first..self.ops.len()
    }

    /// The position of an op.
    pub fn position(&self, op: OpId) -> Option<usize> {
        self.ops.binary_search_by_key(&op, |each| each.id).ok()
    }
}

/// A top-level op. It names other ops by their positions in [`Detail::ops`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Traced {
    /// Its number.
    pub id: OpId,
    /// The op.
    pub name: Arc<str>,
    /// The thread that ran it.
    pub thread: ThreadId,
    /// The part of a step that it belongs to.
    pub phase: Phase,
    /// What kind of work it was.
    pub flags: OpFlags,
    /// The module or span around it, or around its forward op.
    pub scope: Option<Arc<str>>,
    /// Where it, or its forward op, was called.
    pub stack: Option<Arc<Stack>>,
    /// What it computed.
    pub value: ValueId,
    /// For a backward op, its forward op.
    pub forward: Option<usize>,
    /// The tensors that it was given.
    pub inputs: Vec<Operand>,
    /// The tensors that it made or wrote.
    pub outputs: Vec<Arc<Tensor>>,
    /// Its other arguments, each with its position.
    pub scalars: Vec<(u8, Scalar)>,
    /// When it started.
    pub start: Timestamp,
    /// How long it ran.
    pub duration_ns: u64,
    /// How much of that other ops took, which only a program's spans hold.
    pub nested_ns: u64,
    /// The memory that it took.
    pub taken_bytes: u64,
    /// What was in its tensors, if that was recorded.
    pub measured: Option<Box<Measured>>,
    /// Whether the breakpoint `redundant` holds for it.
    pub is_redundant: bool,
    /// The positions in [`Detail::spans`] of those that ended since the op before it.
    pub spans: std::ops::Range<usize>,
    pub(crate) site: Option<SiteKey>,
}

impl Traced {
    /// Its name without the namespace.
    pub fn short_name(&self) -> &str {
        self.name.strip_prefix("aten::").unwrap_or(&self.name)
    }

    /// Its innermost frame outside the framework.
    pub fn place(&self) -> Option<&Place> {
        Some(&self.stack.as_ref()?.frames.last()?.place)
    }

    /// Whether, by lineage, an earlier op computed the same.
    pub fn repeats(&self) -> bool {
        self.value != self.id.as_value()
    }

    /// Whether it only made another view of its input's memory.
    pub fn is_view(&self) -> bool {
        self.flags.contains(OpFlags::VIEW)
    }

    /// Whether it wrote into one of its inputs.
    pub fn writes(&self) -> bool {
        self.inputs.iter().any(|input| input.flags.contains(TensorFlags::WRITTEN))
    }

    /// The size of its results.
    pub fn bytes(&self) -> u64 {
        self.outputs.iter().fold(0, |sum, tensor| sum.saturating_add(tensor.bytes))
    }

    /// Whether a finding of the same process is about this op at this call stack.
    pub fn is_at_a_site_of(&self, finding: &Finding) -> bool {
        self.site.is_some_and(|site| finding.keys.binary_search(&site).is_ok())
    }

    /// Whether both are the same op, called along the same path.
    pub fn shares_a_site_with(&self, other: &Self) -> bool {
        (self.site, &self.name, &self.scope, self.phase)
            == (other.site, &other.name, &other.scope, other.phase)
    }
}

/// A tensor that an op was given.
#[derive(Debug)]
#[non_exhaustive]
pub struct Operand {
    /// The op that made or last wrote it, if that is in the [`Detail`].
    pub from: Option<usize>,
    /// The value in its memory, and which of its op's results that is.
    pub value: (ValueId, u32),
    /// Its first element's place in that memory.
    pub offset: u64,
    /// Its type.
    pub tensor: Arc<Tensor>,
    /// How the op uses it.
    pub flags: TensorFlags,
}

/// A call stack.
#[derive(Debug)]
#[non_exhaustive]
pub struct Stack {
    /// Its number.
    pub id: StackId,
    /// Its frames outside the framework, outermost first.
    pub frames: Vec<StackFrame>,
}

/// A frame of a [`Stack`].
#[derive(Debug)]
#[non_exhaustive]
pub struct StackFrame {
    /// Where it stands.
    pub place: Place,
    /// The stack that called it.
    pub caller: Option<StackId>,
    /// The loops that it is running, outermost first, each with its first line.
    pub loops: Vec<(LoopId, Place)>,
}

/// Tells a loop from the others in a process's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoopId(pub(crate) NameId, pub(crate) u32);

/// A stretch of time on a thread that is no top-level op.
#[derive(Debug)]
#[non_exhaustive]
pub struct Span {
    /// Its name.
    pub name: Arc<str>,
    /// The thread.
    pub thread: ThreadId,
    /// What it is.
    pub kind: SpanKind,
    /// When it started.
    pub start: Timestamp,
    /// How long it lasted.
    pub duration_ns: u64,
}

/// What a [`Span`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SpanKind {
    /// A range around ops.
    Range(RangeKind),
    /// An op inside this many others.
    Inner(u16),
    /// A wait for a device.
    Wait,
}
