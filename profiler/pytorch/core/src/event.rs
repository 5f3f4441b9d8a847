//! The seam between following a program and writing its trace.
//!
//! An event is plain data. It holds no number from the trace's dictionary and no reference into
//! torch or Python, so a sink may encode it at once, or copy it and encode it on another thread.

use std::borrow::Cow;
use std::sync::Arc;

use dltop_trace::{
    Alloc, Collection, CountedSteps, Escape, Free, Gauges, InnerOp, Kernel, Load, MarkKind,
    RangeKind, Skipped, StepBegin, StepDoubts, StepEnd, StepRevision, ThreadId, Timestamp,
};
use dltop_trace::{BackwardEnd, Collected, Exit, FailedAlloc, Holding, Resident};
use dltop_trace::{DeviceWait, GpuReading, QueueMark, Record};

use crate::compiler::CompilerEvent;
use crate::launches::Caller;
use crate::op::{Name, TopLevelOp};
use crate::stack::Stack;

/// The calling thread and the time.
#[derive(Clone, Copy)]
pub struct Now {
    /// The thread.
    pub thread: ThreadId,
    /// The time.
    pub time: Timestamp,
}

/// Something to be recorded. Each variant becomes the record of its name. Where a record needs the
/// number of a name or a stack, the sink fills that in from the value beside it.
#[allow(missing_docs, reason = "the records document their fields")]
pub enum Event<'a> {
    Op(&'a TopLevelOp),
    InnerOp(Name, InnerOp),
    Kernel(Name, Option<Caller>, Kernel),
    QueueMark(QueueMark),
    GpuReading(GpuReading),
    DeviceWait(&'static str, DeviceWait),
    Range {
        name: Cow<'a, str>,
        thread: ThreadId,
        kind: RangeKind,
        start: Timestamp,
        duration_ns: u64,
    },
    Mark {
        thread: ThreadId,
        stack: Option<&'static Stack>,
        kind: MarkKind,
    },
    LoopEntry {
        thread: ThreadId,
        stack: &'static Stack,
        line: u32,
    },
    StepBegin(StepBegin),
    StepEnd(Option<&'static Stack>, StepEnd),
    CountedSteps(Option<&'static Stack>, CountedSteps),
    StepDoubts(StepDoubts),
    StepRevision(StepRevision),
    Test(Option<Arc<str>>, Timestamp),
    Compiler(CompilerEvent),
    Skipped(Skipped),
    Escape(Escape),
    Alloc(Alloc),
    Free(Free),
    Gauges(Gauges),
    Holding(Option<Arc<str>>, Holding),
    BackwardEnd(BackwardEnd),
    Collected(Collected),
    Resident(Resident),
    Exit(Exit),
    FailedAlloc(Option<&'static Stack>, FailedAlloc),
    Collection(Collection),
    Load {
        path: &'a str,
        stack: Option<&'static Stack>,
        load: &'a Load,
    },
    BlindSpot(Cow<'a, str>),
    Training(Box<TrainingEvent>),
}

/// One of the records on training, with the names and the stack that it refers to.
pub struct TrainingEvent {
    /// Its numbers for those are not filled in.
    pub record: Record,
    /// In the order of [`Record::references`].
    pub names: [Option<Arc<str>>; 2],
    /// The stack.
    pub stack: Option<&'static Stack>,
}

/// Takes events in their order.
pub trait Sink {
    /// Takes one.
    fn push(&mut self, event: Event<'_>);

    /// Names something that cannot be seen, in a sentence for the user.
    fn blind_spot(&mut self, sentence: &str) {
        self.push(Event::BlindSpot(sentence.into()));
    }
}

const _: () = {
    const fn can_leave_its_thread<T: Send + Sync>() {}
    can_leave_its_thread::<Event<'static>>();
};
