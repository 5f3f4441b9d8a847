//! What a [`Resolver`](super::Resolver) makes of records.

use dltop_trace::{
    Alloc, Author, DeviceWait, End, Escape, FirstUse, Free, Gauges, InnerOp, Kernel, Load,
    LoopEntry, Mark, Metric, Name, NameId, OuterOp, Range, Skipped, StackId, Switch, ThreadId,
    Timestamp,
};

use super::call_tree::Children;
use super::{BlockOwner, ResolvedOp};
use crate::nesting::Level;

/// One thing that happened in a process. It only borrows, so a reader clones what it keeps.
///
/// Each [`StepBegan`](Self::StepBegan) is followed by one [`StepEnded`](Self::StepEnded) or
/// [`StepAbandoned`](Self::StepAbandoned) before the next, unless the trace stops first.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A program that had only spans goes on to the runtime. All that came before was set-up.
    Restarted,
    /// The trace lacks the first events of the process.
    LateStart,
    /// Events are missing here, or no more will come. Nothing may be compared across it.
    Gap,
    /// The stream ends. It follows a `Gap`.
    Ended(&'a End),

    /// A step begins at this time. [`Context::step`](super::Context::step) has its index.
    StepBegan(Timestamp),
    /// The step under way ends, and counts.
    StepEnded(&'a FinishedStep),
    /// The ops since the last step were no step, whether or not one had begun.
    StepAbandoned,
    /// The steps that have ended were only set-up. A step that is under way becomes step 0.
    StepsWithdrawn,
    /// A sampled recording left ops out. It follows a `Gap`, and gives only steps that count.
    Skipped(SkippedSteps),

    /// A top-level op ends.
    Op(&'a ResolvedOp),
    /// An op inside another ends.
    NestedOp(&'a NestedOp),
    /// Something that another tool counts as an op, but that only holds others, ends.
    OuterOp(&'a OuterOp),
    /// A named range ends.
    Range(&'a Range),
    /// A kernel's times are known. Its op may be several steps back.
    Kernel(&'a Kernel),
    /// A wait for a device ends.
    DeviceWait(&'a DeviceWait),
    /// Tensor memory is allocated, freed or measured.
    Memory(&'a MemoryEvent),

    /// An op's result is used in a way that no op shows.
    Escape(&'a Escape),
    /// A thread is about to do something that is no op.
    Mark(&'a Mark),
    /// A thread enters a loop anew.
    LoopEntry(&'a LoopEntry),
    /// A file or a resource was loaded.
    Load(&'a Load),
    /// A resource that was warmed up is used.
    FirstUse(&'a FirstUse),
    /// The program reports a number.
    Metric(&'a Metric),
    /// An optimisation of the runtime is on or off.
    Switch(&'a Switch),

    /// A name as it was recorded. [`Definitions`](crate::Definitions) has it without control
    /// characters.
    Name(&'a Name),
    /// Who recorded the process, and where.
    Author(&'a Author),
}

/// A step that counts, unless it is withdrawn later.
#[derive(Debug)]
#[non_exhaustive]
pub struct FinishedStep {
    /// The number of steps that its process finished before it.
    pub index: u64,
    /// When it began.
    pub start: Timestamp,
    /// When it ended.
    pub end: Timestamp,
    /// The time between those, less the recorder's own.
    pub duration_ns: u64,
    /// A stack inside the loop of which it is a pass.
    pub(crate) stack: Option<StackId>,
    /// Whether the program stood at that stack as the step ended.
    pub(crate) ended_at_stack: bool,
    /// That loop, after those around it.
    pub(crate) loops: Vec<Level>,
}

/// A part of a run that was timed and not recorded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SkippedSteps {
    /// Its steps and their time. `None` if it came before any work that this viewer recorded: a
    /// viewer that joins between another's windows has missed nothing of its own.
    pub counted: Option<Skipped>,
    /// When it ended.
    pub time: Timestamp,
}

/// An op that ran inside another.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NestedOp {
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
    /// How long without them.
    pub self_ns: u64,
    /// See [`ResolvedOp::namesake_ns`].
    pub namesake_ns: Option<u64>,
}

impl NestedOp {
    pub(super) fn new(op: InnerOp, children: Children) -> Self {
        let InnerOp { name, thread, depth, start, duration_ns } = op;
        let self_ns = duration_ns.saturating_sub(children.duration_ns);
        Self { name, thread, depth, start, duration_ns, self_ns, namesake_ns: children.namesake_ns }
    }
}

/// A change in tensor memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MemoryEvent {
    /// When.
    pub time: Timestamp,
    /// The bytes in live tensors afterwards. `None` for a block that does not count towards them.
    pub live_bytes: Option<u64>,
    /// What changed.
    pub change: MemoryChange,
}

/// What a [`MemoryEvent`] is about.
#[derive(Clone, Copy, Debug)]
pub enum MemoryChange {
    /// A block was allocated. It is also in the [`memory`](ResolvedOp::memory) of its op.
    Alloc(Alloc),
    /// A block was freed.
    Free(Free, BlockOwner),
    /// The levels were measured.
    Gauges(Gauges),
}
