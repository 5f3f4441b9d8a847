//! One step, or what lies between two, op by op. It is read again from the trace on demand.

use std::ops::Deref;
use std::sync::Arc;

use dltop_trace::{
    Capabilities, Kernel, NameId, OpId, RangeKind, Sample, StackId, ThreadId, Timestamp,
};

use crate::resolve::ResolvedOp;
use crate::time::SampledStack;
use crate::{Finding, Place};

/// All that happened in a step, or between two.
#[derive(Debug)]
#[non_exhaustive]
pub struct StepTrace {
    /// What its source of events can see.
    pub capabilities: Capabilities,
    /// The ops of the interval before, if that was recorded, and then its own.
    pub ops: Vec<TracedOp>,
    /// The position of its first op.
    pub first: usize,
    /// The ranges, the waits for a device, and the ops inside others.
    pub spans: Vec<Span>,
    /// What devices ran, each with its name.
    pub kernels: Vec<(Arc<str>, Kernel)>,
    /// The bytes in live tensors, after each change.
    pub memory: Vec<(Timestamp, u64)>,
    /// What its threads did outside ops.
    pub samples: Vec<(Sample, Arc<SampledStack>)>,
    /// The loop of which a step is a pass, and those around it.
    pub step_loops: Vec<LoopId>,
}

impl StepTrace {
    /// The positions of its own ops.
    pub fn own(&self) -> std::ops::Range<usize> {
        self.first..self.ops.len()
    }

    /// The position of an op.
    pub fn position(&self, op: OpId) -> Option<usize> {
        self.ops.binary_search_by_key(&op, |each| each.id).ok()
    }
}

/// An op of a [`StepTrace`], with the text of its names and its place among the others.
#[derive(Debug)]
#[non_exhaustive]
pub struct TracedOp {
    /// The op. The `from` of its inputs are positions in [`StepTrace::ops`].
    pub op: ResolvedOp,
    /// Its name, with the namespace.
    pub full_name: Arc<str>,
    /// The path of its [`scope`](ResolvedOp::scope).
    pub module: Option<Arc<str>>,
    /// The frames of its [`stack`](ResolvedOp::stack) outside the framework, outermost first.
    pub frames: Arc<[StackFrame]>,
    /// For a backward op, the position of its forward op.
    pub forward_position: Option<usize>,
    /// The positions in [`StepTrace::spans`] of those that ended since the op before it.
    pub spans: std::ops::Range<usize>,
}

impl Deref for TracedOp {
    type Target = ResolvedOp;

    fn deref(&self) -> &ResolvedOp {
        &self.op
    }
}

impl TracedOp {
    /// Its name without the namespace.
    pub fn short_name(&self) -> &str {
        dltop_frameworks::ops::short_name(&self.full_name)
    }

    /// Its innermost frame outside the framework.
    pub fn place(&self) -> Option<&Place> {
        Some(&self.frames.last()?.place)
    }

    /// Whether a finding of the same process is about this op at this call stack.
    pub fn is_at_a_site_of(&self, finding: &Finding) -> bool {
        self.site().is_some_and(|site| finding.keys.binary_search(&site).is_ok())
    }

    /// Whether both are the same op, called along the same path.
    pub fn shares_a_site_with(&self, other: &Self) -> bool {
        (self.stack, self.name, self.scope, self.phase)
            == (other.stack, other.name, other.scope, other.phase)
    }
}

/// A frame of a call stack.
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

/// An interval of time on a thread that is no top-level op.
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
