//! Interprets records. No other code that reads a trace matches on [`Record`].
//!
//! A [`Resolver`] turns one process's records into [`Event`]s. It alone decides which step an op is
//! in, which module a backward op belongs to, what an op's self time is, how much memory is live,
//! and which op owns a block. The report, the screens and the exports agree because of that.

mod call_tree;
mod event;
mod holdings;
mod kernels;
mod memory;
mod op;
mod pending;
mod run;
mod scopes;
mod steps;

use dltop_trace::{
    Capabilities, MarkKind, Op, OpId, Phase, Process, RangeKind, Record, Role, Sample, SampleFlags,
    ThreadId, TimeKind,
};

pub use event::{
    Event, FinishedStep, MemoryChange, MemoryEvent, NestedOp, StallPicture, StepSource,
    UncapturedSteps,
};
pub(crate) use holdings::Span;
pub use kernels::{KernelOrigin, ResolvedKernel};
pub(crate) use memory::PeakLevel;
pub use memory::{Allocated, BlockOwner, OpMemory, Workspace};
pub use op::{Operand, ResolvedOp, SiteKey};
pub use run::RunEvent;

use crate::Definitions;
use call_tree::CallTree;
use holdings::Holdings;
use kernels::Kernels;
use memory::Memory;
use pending::Pending;
use scopes::Scopes;
use steps::Steps;

/// How many indices of [`Event::StepsInDoubt`] a reader follows. The probe lists no more, and a
/// damaged trace must not multiply the work.
pub const MAX_DOUBTS: usize = 4;

/// The state of idle threads is dropped after every so many ops, as well as after each step.
const THREAD_SWEEP_OPS: u64 = 1 << 17;

/// What is known of a process at the moment of an [`Event`].
#[non_exhaustive]
pub struct Context {
    /// The process. Until it is described, it has pid 0 and no capabilities.
    pub process: Process,
    /// The names, stacks and tensor types that its events refer to.
    pub definitions: Definitions,
    /// The index of the step under way. That step may yet be abandoned, withdrawn or joined.
    pub step: Option<u64>,
    /// The thread of the latest forward op.
    pub model_thread: ThreadId,
    /// The bytes in live tensors.
    pub live_bytes: u64,
    /// The maximum of `live_bytes` so far.
    pub peak_bytes: u64,
    /// Whether it has given an accelerator work, so that the times of its calls may say little.
    pub(crate) uses_device: bool,
    /// Whether it is in a group with other ranks.
    pub(crate) has_peers: bool,
    /// How many times `peak_bytes` has risen.
    pub(crate) peaks: u64,
    /// What those bytes are held for, if the source says enough to tell.
    pub(crate) holdings: Holdings,
}

impl Context {
    /// Whether a sample shows time that no op does. Other threads' waits for work are no such time.
    pub fn is_outside_ops(&self, sample: &Sample) -> bool {
        let is_idle = sample.kind == TimeKind::Other
            && (sample.thread != Some(self.model_thread) || self.process.role.is_worker());
        !is_idle && !sample.flags.contains(SampleFlags::IN_OP)
    }

    #[inline]
    pub(crate) fn has_holdings(&self) -> bool {
        self.process.capabilities.contains(Capabilities::HOLDINGS)
    }
}

impl Default for Context {
    fn default() -> Self {
        let process = Process {
            pid: 0,
            rank: None,
            role: Role::Main,
            command: Vec::new(),
            framework: "unknown".to_owned(),
            started_unix_ns: 0,
            capabilities: Capabilities::empty(),
        };
        let definitions = Definitions::default();
        Self {
            process,
            definitions,
            step: None,
            model_thread: ThreadId::default(),
            live_bytes: 0,
            peak_bytes: 0,
            uses_device: false,
            has_peers: false,
            peaks: 0,
            holdings: Holdings::default(),
        }
    }
}

/// Receives events, each with the state of its process.
pub trait Sink: FnMut(Event<'_>, &Context) {}

impl<F: FnMut(Event<'_>, &Context)> Sink for F {}

/// Turns the records of one process into events, in bounded memory.
#[derive(Default)]
pub struct Resolver {
    context: Context,
    steps: Steps,
    memory: Memory,
    call_tree: CallTree,
    scopes: Scopes,
    kernels: Kernels,
    pending: Pending,
    ops: u64,
    /// The number of the latest compilation.
    last_compilation: Option<u32>,
    /// The thread of the latest op. Neither it nor the model's is ever taken for idle.
    last_thread: ThreadId,
}

impl Resolver {
    /// What is known of the process now.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Reads the next record, and gives `sink` the events that it completes.
    pub fn feed(&mut self, record: &Record, sink: &mut impl Sink) {
        let context = &mut self.context;
        let event = match record {
            Record::Op(op) => return sink(Event::Op(&self.resolve_op(op)), &self.context),
            Record::InnerOp(op) => {
                let children = self.call_tree.end_op(op.name, op.thread, op.depth, op.duration_ns);
                return sink(Event::NestedOp(&NestedOp::new(*op, children)), context);
            }
            Record::Alloc(alloc) => Event::Memory(&self.memory.allocate(*alloc, context)),
            Record::Free(free) => Event::Memory(&self.memory.free(*free, context)),
            Record::Gauges(gauges) => Event::Memory(&memory::measure(*gauges, context)),
            Record::Holding(holding) => {
                return context.holdings.name(holding, &context.definitions);
            }
            Record::BackwardEnd(_) => {
                context.holdings.end_backward();
                Event::BackwardEnded
            }
            Record::Collected(collected) => return self.memory.note_collected(collected.block),
            Record::Resident(resident) => Event::Resident(resident),
            Record::Exit(exit) => Event::Exiting(exit.cause),
            Record::FailedAlloc(failed) => Event::FailedAlloc(failed),

            Record::StepBegin(begin) => {
                context.holdings.begin_step();
                return self.steps.begin(*begin, context, sink);
            }
            Record::StepEnd(end) => {
                context.holdings.end_step();
                self.steps.end(*end, context, sink);
                return self.forget_idle_threads();
            }
            Record::Skipped(skipped) => {
                context.holdings.pause();
                self.interrupt(sink);
                return self.steps.skip(*skipped, &self.context, sink);
            }
            Record::CountedSteps(counted) => return self.steps.count(counted, context, sink),
            Record::StepDoubts(doubts) => Event::StepsInDoubt(doubts),
            Record::StepRevision(revision) => return self.steps.revise(*revision, context, sink),
            Record::Test(test) => {
                self.steps.abandon(context, sink);
                Event::Test(test.name)
            }
            Record::End(end) => {
                self.gap(sink);
                Event::Ended(end)
            }
            Record::Mark(mark) => {
                match mark.kind {
                    MarkKind::Backward => {
                        self.pending.backward_call = mark.stack;
                        context.holdings.begin_backward();
                    }
                    MarkKind::PeerPaused => self.steps.note_paused_peer(),
                    _ => {}
                }
                Event::Mark(mark)
            }

            Record::Compilation(compilation) => {
                // All of them are written again for each viewer that joins.
                if self.last_compilation >= Some(compilation.number) {
                    return;
                }
                self.last_compilation = Some(compilation.number);
                Event::Compilation(compilation)
            }
            Record::CompiledLines(lines) => Event::CompiledLines(lines),
            Record::GraphBreak(found) => Event::GraphBreak(found),
            Record::RegionCall(call) => Event::RegionCall(call),

            Record::Group(group) => {
                context.has_peers |= group.members.len() > 1;
                Event::Group(group)
            }
            Record::Collective(collective) => Event::Collective(collective),
            Record::CollectiveEnd(end) => Event::CollectiveEnded(end),
            Record::StalledThread(thread) => return self.pending.add_stalled_thread(*thread),
            Record::StalledCall(call) => return self.pending.add_stalled_call(*call),
            Record::Stall(stall) => Event::Stalled(&self.pending.take_picture(*stall)),
            Record::Resumed(resumed) => Event::Resumed(resumed.time),

            Record::Loss(it) => Event::Loss(it),
            Record::Activation(it) => Event::Activation(it),
            Record::Parameter(it) => Event::Parameter(it),
            Record::Update(it) => Event::Update(it),
            Record::ModelCall(it) => Event::ModelCall(it),
            Record::Batch(it) => Event::Batch(it),

            Record::OuterOp(op) => Event::OuterOp(op),
            Record::Range(range) => {
                match range.kind {
                    RangeKind::Compiling => {
                        // What the compiler has allocated is not the next op's.
                        self.memory.claim(range.thread, OpId::default(), context);
                    }
                    RangeKind::Optimizer => context.holdings.end_update(),
                    _ => {}
                }
                Event::Range(range)
            }
            Record::Kernel(kernel) => {
                Event::Kernel(&self.kernels.resolve(kernel, context.process.capabilities))
            }
            Record::DeviceWait(wait) if wait.is_own == Some(true) => Event::RecorderWaited(wait),
            Record::DeviceWait(wait) => {
                self.kernels.note_wait(*wait);
                Event::DeviceWait(wait)
            }
            Record::QueueMark(mark) => Event::QueueMark(mark),
            Record::GpuReading(reading) => Event::GpuReading(reading),
            Record::Sample(sample) => Event::Sample(sample),
            Record::Collection(collection) => Event::Collection(collection),
            Record::SlowSetting(setting) => Event::SlowSetting(setting),
            Record::Escape(escape) => Event::Escape(escape),
            Record::LoopEntry(entry) => Event::LoopEntry(entry),
            Record::Load(load) => Event::Load(load),
            Record::FirstUse(used) => Event::FirstUse(used),
            Record::Metric(metric) => Event::Metric(metric),
            Record::Switch(switch) => Event::Switch(switch),

            Record::Scalars(scalars) => return self.pending.scalars = Some(scalars.clone()),
            Record::OpStatistics(measured) => {
                return self.pending.measured = Some(Box::new(measured.clone()));
            }
            Record::Content(content) => return self.pending.content = Some(content.clone()),
            Record::Nested(nested) => return self.pending.nested_ns = nested.duration_ns,
            Record::Cast(cast) => return self.pending.add_cast(*cast),
            Record::Plan(plan) => return self.pending.add_plan(*plan),

            Record::Process(process) => return self.describe(process.clone(), sink),
            Record::Author(author) => Event::Author(author),
            Record::Name(name) => {
                context.definitions.add_name(name);
                Event::Name(name)
            }
            Record::Frame(frame) => return context.definitions.add_frame(*frame),
            Record::Layout(layout) => return context.definitions.add_layout(layout),
            Record::Source(source) => return context.definitions.add_source(source),
            Record::Skeleton(skeleton) => {
                return context.definitions.add_skeleton(skeleton.clone());
            }
            // The rest are about the whole run: see `RunEvent`.
            _ => return,
        };
        sink(event, &self.context);
    }

    /// Says that records are missing here, or that no more will come.
    pub fn gap(&mut self, sink: &mut impl Sink) {
        self.context.holdings.pause();
        self.context.holdings.lose_events();
        self.pending.stalled = Default::default();
        self.interrupt(sink);
    }

    fn interrupt(&mut self, sink: &mut impl Sink) {
        self.steps.abandon(&mut self.context, sink);
        self.call_tree = CallTree::default();
        self.pending.nested_ns = 0;
        sink(Event::Gap, &self.context);
    }

    /// Says that the trace lacks the first records of the process.
    pub fn start_late(&mut self, sink: &mut impl Sink) {
        self.memory.start_late();
        sink(Event::LateStart, &self.context);
    }

    /// Prepares to read from another place in the same stream. Only the definitions are kept.
    pub(crate) fn seek(&mut self) {
        let context = Context {
            step: None,
            holdings: Holdings::default(),
            ..std::mem::take(&mut self.context)
        };
        *self = Self { context, ..Self::default() };
    }

    pub(crate) fn set_live_bytes(&mut self, bytes: u64) {
        self.context.live_bytes = bytes;
    }

    /// Each segment describes its process again. Only the end of a program's spans changes anything.
    fn describe(&mut self, process: Process, sink: &mut impl Sink) {
        let had_only_spans = self.context.process.capabilities.contains(Capabilities::SPANS);
        if had_only_spans && !process.capabilities.contains(Capabilities::SPANS) {
            self.steps.abandon(&mut self.context, sink);
            self.steps.withdraw(&mut self.context, sink);
            *self = Self::default();
            sink(Event::Restarted, &self.context);
        }
        // Another tool may give no tensor's device.
        self.context.uses_device |=
            process.capabilities.contains(Capabilities::IMPORTED | Capabilities::KERNELS);
        self.context.process = process;
    }

    fn resolve_op(&mut self, op: &Op) -> ResolvedOp {
        self.ops += 1;
        if self.ops.is_multiple_of(THREAD_SWEEP_OPS) {
            self.forget_idle_threads();
        }
        self.last_thread = op.thread;
        if op.phase == Phase::Forward {
            self.context.model_thread = op.thread;
        }

        let Self { context, pending, .. } = self;
        let nested_ns = std::mem::take(&mut pending.nested_ns);
        let own_ns = op.duration_ns.saturating_sub(nested_ns);
        let children = self.call_tree.end_op(op.name, op.thread, 0, own_ns);
        let (memory, workspaces) = self.memory.claim(op.thread, op.id, context);
        let tensor = |layout| context.definitions.tensor(layout);
        let inputs = op.inputs.iter().zip(0..).map(|(input, position)| Operand {
            producer: input.producer,
            from: None,
            output: input.output,
            value: input.value,
            offset: input.offset,
            tensor: tensor(input.layout),
            flags: input.flags,
            cast_ns: pending.cast_ns(position),
        });
        let resolved = ResolvedOp {
            id: op.id,
            name: op.name,
            thread: op.thread,
            stack: op.stack,
            scope: self.scopes.of(op),
            phase: op.phase,
            flags: op.flags,
            value: op.value,
            forward: op.forward,
            backward_call: if op.phase == Phase::Backward { pending.backward_call } else { None },
            inputs: inputs.collect(),
            outputs: op.outputs.iter().map(|it| (tensor(it.layout), it.flags)).collect(),
            scalars: pending.take_scalars(op.thread),
            start: op.start,
            duration_ns: op.duration_ns,
            nested_ns,
            wait_ns: self.kernels.take_waits(op),
            self_ns: own_ns.saturating_sub(children.duration_ns),
            namesake_ns: children.namesake_ns,
            memory,
            workspaces,
            plan: pending.take_plan(op.thread),
            measured: pending.measured.take().filter(|measured| measured.op == op.id),
            facts: pending.content.take().filter(|it| it.op == op.id).map(|it| it.facts.into()),
        };
        pending.clear_casts();
        context.uses_device |= resolved.outputs.first().is_some_and(|(it, _)| it.is_on_accelerator);
        if context.uses_device {
            self.kernels.note_op(&resolved);
        }
        if context.has_holdings() {
            let is_its_thread = |thread| thread == op.thread || self.memory.is_helper(thread);
            context.holdings.claim(&resolved, is_its_thread, &context.definitions);
        }
        if resolved.is_work() {
            self.steps.note_work();
        }
        resolved
    }

    /// Threads come and go, and no record says when one has gone.
    fn forget_idle_threads(&mut self) {
        let active = [self.last_thread, self.context.model_thread];
        self.memory.forget_threads_except(&active);
        self.pending.forget_threads_except(&active);
        self.call_tree.forget_idle_threads();
    }
}
