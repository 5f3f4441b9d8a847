//! What a [`Resolver`](super::Resolver) makes of records.

use dltop_trace::{
    ActivityId, Alloc, Author, Collection, Compilation, CompiledLines, CountedSteps, DeviceWait,
    End, Escape, FirstUse, Free, Gauges, GraphBreak, InnerOp, Load, LoopEntry, Mark, Metric, Name,
    NameId, OuterOp, Range, RegionCall, Sample, SlowSetting, StackId, StepCause, StepDoubts,
    Switch, ThreadId, Timestamp,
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
    /// The steps from each of these indices on may yet be joined, and no others.
    StepsInDoubt(&'a StepDoubts),
    /// The steps from this index on, and the ops between them, were parts of the interval under way.
    /// If that is a step, it has this index now.
    StepsJoined(u64),
    /// Steps have ended that have no ops of their own in the trace.
    StepsCounted(&'a UncapturedSteps),
    /// A sampled recording stops or resumes capturing ops at this time. It follows a `Gap`.
    Sampled(Timestamp),
    /// A test begins, or with `None` the one under way ends. No step is under way.
    Test(Option<NameId>),

    /// A top-level op ends.
    Op(&'a ResolvedOp),
    /// An op inside another ends.
    NestedOp(&'a NestedOp),
    /// Something that another tool counts as an op, but that only holds others, ends.
    OuterOp(&'a OuterOp),
    /// A named range ends.
    Range(&'a Range),
    /// A kernel's times are known. Its op may be several steps back.
    Kernel(&'a super::ResolvedKernel),
    /// A wait for a device ends.
    DeviceWait(&'a DeviceWait),
    /// The recorder has held a thread up until a device was done.
    RecorderWaited(&'a DeviceWait),
    /// It is known when a device reached an event that lay between ops.
    QueueMark(&'a dltop_trace::QueueMark),
    /// A GPU's own figures are read.
    GpuReading(&'a dltop_trace::GpuReading),
    /// Tensor memory is allocated, freed or measured.
    Memory(&'a MemoryEvent),
    /// The memory of the whole process is measured.
    Resident(&'a dltop_trace::Resident),
    /// The process is about to exit.
    Exiting(dltop_trace::ExitCause),
    /// An allocator refuses a request.
    FailedAlloc(&'a dltop_trace::FailedAlloc),

    /// A compilation ends, or a viewer that has joined learns of an earlier one. Each comes once.
    Compilation(&'a Compilation),
    /// Lines are part of a compiled region. The same ones may come again.
    CompiledLines(&'a CompiledLines),
    /// The compiler cannot put something in a graph. The same may come again.
    GraphBreak(&'a GraphBreak),
    /// A compiled region has run.
    RegionCall(&'a RegionCall),

    /// A thread's stack was sampled. It may come some time before or after its step's end.
    Sample(&'a Sample),
    /// A run of Python's garbage collector ends.
    Collection(&'a Collection),
    /// A setting slows the step under way.
    SlowSetting(&'a SlowSetting),

    /// A group of ranks is described. The same may come again.
    Group(&'a dltop_trace::Group),
    /// A collective call is made.
    Collective(&'a dltop_trace::Collective),
    /// One is over.
    CollectiveEnded(&'a dltop_trace::CollectiveEnd),
    /// The process makes no progress, or a viewer has joined it. This is where it stands.
    Stalled(&'a StallPicture),
    /// It has made progress since.
    Resumed(Timestamp),

    /// A backward pass starts from a number. This and the next five name their own steps.
    Loss(&'a dltop_trace::Loss),
    /// A module's result was sampled.
    Activation(&'a dltop_trace::Activation),
    /// A parameter was sampled: at first, or after the next `Update`.
    Parameter(&'a dltop_trace::Parameter),
    /// An optimiser's step ends.
    Update(&'a dltop_trace::Update),
    /// A model is called in a mode that is news.
    ModelCall(&'a dltop_trace::ModelCall),
    /// One of the first batches of a loader or a model was hashed.
    Batch(&'a dltop_trace::Batch),

    /// The backward pass is over, with the callbacks at its end.
    BackwardEnded,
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

/// Where a process stands.
#[derive(Debug)]
#[non_exhaustive]
pub struct StallPicture {
    /// Since when, and when it was seen.
    pub stall: dltop_trace::Stall,
    /// Its Python threads.
    pub threads: Vec<dltop_trace::StalledThread>,
    /// Its calls that are not over, and each group's latest, the oldest first.
    pub calls: Vec<dltop_trace::StalledCall>,
}

/// A step that counts, unless it is withdrawn or joined later.
#[derive(Debug)]
#[non_exhaustive]
pub struct FinishedStep {
    /// The number of steps that its process finished before it.
    pub index: u64,
    /// When it began.
    pub start: Timestamp,
    /// When it ended.
    pub end: Timestamp,
    /// How long it took. Where steps overlap, that is more than the time between those two.
    pub(crate) wall_ns: u64,
    /// The same, less the recorder's own time.
    pub duration_ns: u64,
    /// What it was a step of.
    pub source: StepSource,
    /// Whether the program stood at the source's stack as the step ended.
    pub(crate) ended_at_stack: bool,
}

/// What some steps were steps of.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepSource {
    /// Their activity.
    pub activity: ActivityId,
    /// The thread that ran them.
    pub thread: ThreadId,
    pub(crate) cause: StepCause,
    /// A stack inside the loop of which they are passes, or in the function of which they are calls.
    pub(crate) stack: Option<StackId>,
    /// That loop, after those around it.
    pub(crate) loops: Vec<Level>,
}

/// Steps that were counted and not recorded.
#[derive(Debug)]
#[non_exhaustive]
pub struct UncapturedSteps {
    /// The index of the first, if anything has said that.
    pub index: Option<u64>,
    /// How many.
    pub steps: u64,
    /// How long they took together, if that was measured.
    pub duration_ns: Option<u64>,
    /// When they were counted.
    pub time: Timestamp,
    /// What they were steps of.
    pub source: StepSource,
}

impl UncapturedSteps {
    /// A record of only the first so many.
    pub fn first(&self, steps: u64) -> CountedSteps {
        let StepSource { activity, thread, cause, stack, .. } = self.source;
        CountedSteps {
            index: self.index.unwrap_or(0),
            steps,
            duration_ns: self
                .duration_ns
                .map(|all| all / self.steps.max(1) * steps.min(self.steps)),
            activity,
            cause,
            stack,
            loop_line: self.source.loops.last().map(|level| level.found.line),
            time: self.time,
            thread: Some(thread),
        }
    }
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
    /// Whether it is a free that Python's collector has caused.
    pub is_collected: bool,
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
