//! What all of a process's threads share, and how lineage, steps and sampling act on each other.

use std::mem;

use dltop_trace::{
    Gauges, MarkKind, OpFlags, Owner, Phase, Skipped, StepCause, TensorFlags, ThreadId, Timestamp,
};

use crate::borrowed::{self, Borrowed};
use crate::event::{Event, Now, Sink};
use crate::lineage::{AutogradNode, ForwardOp, Lineage};
use crate::op::{Argument, TopLevelOp};
use crate::path::{CallPath, Level};
use crate::sampling::{Action, LoopReading, Sampler, StepMarker, Tick, Viewers, WindowEnd};
use crate::schema::Kind;
use crate::stack::{FrameFlags, Stack};
use crate::steps::{Observation, StepBoundary, Steps};
use crate::tensor::{StorageInfo, WeakHandle};

const FORWARD_MODE: &str = "Forward-mode autograd carries tangents that no op shows, so no repeat is \
                            found while it is on.";
const GRAPHS: &str = "The program uses CUDA graphs. Their kernels are not seen, so nothing is \
                      compared across a replay, and no result is called dead.";
const ESTIMATED: &str = "The step loop has no counter, optimiser or loader, so the steps between \
                         sampled windows are estimated from the number of ops.";

/// Whether torch is to show the probe every op.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capture {
    /// It is: a window begins.
    Everything,
    /// Only [`Tick`]s are needed.
    Ticks,
    /// The same, and none in backward passes.
    TicksOutsideBackward,
}

/// What sampling needs of the process. None of it may be slow.
pub trait Control {
    /// Who watches now.
    fn viewers(&self) -> Viewers;
    /// The memory that torch has allocated and not freed.
    fn allocated_bytes(&self) -> u64;
    /// Changes what torch shows the probe.
    fn capture(&self, capture: Capture);
}

/// The state of one process's recording.
///
/// For each top-level op the caller uses [`Self::place_op`], [`Self::start_op`] and [`Self::end_op`].
/// Each [`StepBoundary`] calls for [`Self::mark_steps`].
pub struct State<W> {
    /// Values and computations.
    pub lineage: Lineage<W>,
    /// The step finder.
    pub steps: Steps,
    /// The handles that are no longer needed. The caller drops them once it holds no lock.
    pub dead: Vec<W>,
    /// Where the last backward pass was started. On a GPU its own thread has no frames to say.
    pub backward_call: Option<&'static Stack>,
    borrowed: Borrowed<W>,
    sampler: Sampler,
    /// Counts the periods that were captured without a gap. No op spans two.
    window: u64,
    /// Whether a C++ extension is loaded, as of the last step.
    has_extensions: bool,
    has_marked_unseen_reads: bool,
}

impl<W: WeakHandle> State<W> {
    /// The state before the first op.
    pub fn new(steps: Steps) -> Self {
        Self {
            lineage: Lineage::new(),
            steps,
            dead: Vec::new(),
            backward_call: None,
            borrowed: Borrowed::new(),
            sampler: Sampler::default(),
            window: 0,
            has_extensions: false,
            has_marked_unseen_reads: false,
        }
    }

    /// Starts afresh for a new recording, which has seen nothing so far.
    pub fn begin_recording(&mut self) {
        self.begin_gap();
        self.borrowed.stop_counting();
        self.sampler = Sampler::default();
        self.lineage.confirmer = Default::default();
    }

    /// Gives an op its stack, and shows it to the step finder. `forward` made the autograd node that
    /// the thread is running. For a backward op, `path` is read only if gradients are on.
    pub fn place_op(
        &mut self,
        op: &mut TopLevelOp,
        path: &CallPath,
        forward: Option<ForwardOp>,
    ) -> Option<StepBoundary> {
        op.window = self.window;
        if op.context.phase == Phase::Backward {
            if !(op.context.modes.grad && path.flags().contains(FrameFlags::CHECKPOINTING)) {
                op.forward = forward.map(|forward| forward.id);
                op.stack = forward.and_then(|forward| forward.stack);
                return None;
            }
            op.flags |= OpFlags::DELIBERATE;
        }
        op.stack = path.stack();
        op.scope.clone_from(&path.scope);
        op.frame_flags = path.flags();
        if op.frame_flags.contains(FrameFlags::CATCHING_ERRORS) {
            op.flags |= OpFlags::INFORMATIVE;
        }
        if op.frame_flags.contains(FrameFlags::STARTING_BACKWARD) {
            self.backward_call = op.stack;
        }
        if op.context.phase != Phase::Forward {
            return None;
        }
        self.steps.observe(path, Observation::Op(&op.name), op.start)
    }

    /// Looks up what an op's arguments hold, and decides whether to check it by bytes. `weak` gives
    /// a handle to the storage of the argument at an index.
    pub fn start_op(
        &mut self,
        sink: &mut impl Sink,
        op: &mut TopLevelOp,
        path: &CallPath,
        weak: impl Fn(usize) -> W,
    ) {
        let (context, thread) = (op.context, op.context.thread);
        self.borrowed.sweep(sink, &mut self.dead, borrowed::PER_OP, Now { thread, time: op.start });
        if context.has_tangents {
            self.mark_unseen_reads(sink, thread);
            sink.blind_spot(FORWARD_MODE);
        }
        if self.lineage.read_arguments(sink, op, weak) {
            op.flags |= OpFlags::OPAQUE;
            self.mark_unseen_reads(sink, thread);
        }
        if op.device.is_some() && context.phase == Phase::Backward {
            self.steps.note_autograd_thread(thread);
        }
        // Torch itself writes weights outside an optimiser only to load or to initialise them.
        let written_weight = TensorFlags::WRITTEN | TensorFlags::REQUIRES_GRAD;
        if !context.modes.grad
            && context.phase == Phase::Forward
            && op.arguments.iter().any(|argument| argument.flags.contains(written_weight))
            && path.nodes.last().is_some_and(|node| node.owner != Owner::Framework)
        {
            self.steps.learn_training_loop(path);
        }
        if self.lineage.has_unseen_writers || self.has_extensions {
            op.flags |= OpFlags::DOUBTFUL;
        }
        if op.hasher.is_some()
            && let Some(stack) = op.stack
        {
            // Parameters mapped from a checkpoint are shared too, but nobody edits them through NumPy.
            let reads_shared_data = self.has_extensions
                || op.inputs().any(|(argument, meta)| {
                    argument.is_shared && !argument.tensor.requires_grad && meta.device.is_cpu()
                });
            let confirmer = &self.lineage.confirmer;
            op.wants_check = confirmer.wants(stack, reads_shared_data, op.device.is_some());
        }
    }

    /// Whether an op has been captured from its start, with no gap since. Only then may it end.
    #[inline]
    pub fn is_in_window(&self, op: &TopLevelOp) -> bool {
        op.window == self.window
    }

    /// Gives an op its number and its value, after which the caller records it. `weak` gives a handle
    /// to the storage of the result at an index.
    pub fn end_op(
        &mut self,
        sink: &mut impl Sink,
        op: &mut TopLevelOp,
        next_node: AutogradNode,
        weak: impl Fn(usize) -> W,
    ) {
        self.lineage.record(sink, op, next_node, weak);
        let computes = op.kind == Kind::Ordinary
            && op.identity.is_some()
            && !op.flags.contains(OpFlags::VIEW)
            && !op.arguments.iter().any(Argument::is_written)
            && op.inputs().any(|(_, meta)| meta.elements() > 1);
        if computes {
            self.steps.note_computation(op.context.thread, op.frame_flags);
        }
    }

    /// Follows an op's record: removes freed storages.
    #[inline]
    pub fn sweep(&mut self, sink: &mut impl Sink, now: Now) {
        self.lineage.storages.sweep(sink, &mut self.dead, now);
    }

    /// Tells the sampler of ops and what they cost, and ends a costly window that is in no step.
    pub fn count_ops(
        &mut self,
        sink: &mut impl Sink,
        control: &impl Control,
        ops: u64,
        overhead_ns: u64,
        now: Now,
    ) {
        self.sampler.count(ops, overhead_ns);
        let may_have_steps = self.steps.is_enabled;
        if self.sampler.has_cost_enough(may_have_steps)
            && !self.steps.has_open_pass()
            && let viewers @ Viewers { allow_sampling: true, .. } = control.viewers()
        {
            let end = self.sampler.pause_outside_steps(may_have_steps, viewers, now);
            self.end_window(sink, control, &end, now.time);
        }
    }

    /// Writes the boundaries that the step finder has found, and ends the window if it has had enough steps. `has_extensions`
    /// says whether a C++ extension is loaded that may use tensors without an op.
    pub fn mark_steps(
        &mut self,
        sink: &mut impl Sink,
        control: &impl Control,
        has_extensions: bool,
        step_loop: Option<LoopReading>,
        now: Now,
    ) {
        if self.steps.boundaries.is_empty() {
            return;
        }
        self.lineage.storages.sweep_after_step(sink, &mut self.dead, now);
        self.borrowed.sweep(sink, &mut self.dead, borrowed::PER_STEP, now);
        self.has_extensions |= has_extensions;
        if self.lineage.has_unseen_writers || self.has_extensions {
            self.mark_unseen_reads(sink, now.thread);
        }
        let mut has_ended = false;
        for event in self.steps.boundaries.drain(..) {
            has_ended |=
                matches!(&event, Event::StepEnd(_, end) if end.cause != StepCause::Abandoned);
            sink.push(event);
        }
        self.has_marked_unseen_reads = false;
        if has_ended {
            self.lineage.begin_step();
            let is_enough =
                self.sampler.end_step(self.steps.finished(), control.viewers(), now.time);
            if is_enough && self.steps.has_open_pass() {
                let end = self.sampler.pause_after_step(step_loop, now);
                self.end_window(sink, control, &end, now.time);
            }
        }
        self.sampler.begin_step(now.time);
    }

    /// Notes the start of a range that steps can be counted by, within a window.
    pub fn step_marker(
        &mut self,
        sink: &mut impl Sink,
        marker: StepMarker,
        in_backward: bool,
        time: Timestamp,
    ) {
        if let Some(duration_ns) = self.sampler.step_marker(marker, in_backward)
            && self.steps.is_in_mid_step()
        {
            sink.push(Event::Skipped(Skipped { steps: 1, duration_ns, time }));
            self.steps.skip(1);
        }
    }

    /// Between windows, the loop whose iterator the caller should read for [`Self::tick`].
    pub fn loop_to_read(&self, control: &impl Control, now: Now) -> Option<Level> {
        self.sampler.loop_to_read(control.viewers(), now)
    }

    /// Between windows, counts steps, and begins the next window when that is due.
    pub fn tick(
        &mut self,
        sink: &mut impl Sink,
        control: &impl Control,
        tick: Tick,
        reading: Option<LoopReading>,
        time: Timestamp,
    ) {
        match self.sampler.tick(tick, reading, control.viewers(), time) {
            Some(Action::Report(skipped)) => self.report_skipped(sink, control, skipped),
            Some(Action::Resume(skipped)) => self.begin_window(sink, control, skipped),
            None => {}
        }
    }

    /// Captures from the next op on, if this is between windows. Any thread may ask for that.
    pub fn resume(&mut self, sink: &mut impl Sink, control: &impl Control) {
        if let Some(skipped) = self.sampler.resume(false) {
            self.begin_window(sink, control, skipped);
        }
    }

    /// Reports the steps of a pause in which the program ends.
    pub fn finish_pause(&mut self, sink: &mut impl Sink, control: &impl Control) {
        if let Some(skipped) = self.sampler.resume(false) {
            self.report_skipped(sink, control, skipped);
        }
    }

    /// Counts main memory that torch shares with other code, unless torch has allocated it.
    pub fn add_borrowed(
        &mut self,
        sink: &mut impl Sink,
        storage: StorageInfo,
        handle: W,
        is_torchs: bool,
        now: Now,
    ) {
        self.borrowed.add(sink, &mut self.dead, (storage, handle), is_torchs, now);
    }

    /// Records, once a step, that code runs which may read tensors without an op.
    pub fn mark_unseen_reads(&mut self, sink: &mut impl Sink, thread: ThreadId) {
        if !mem::replace(&mut self.has_marked_unseen_reads, true) {
            sink.push(Event::Mark { thread, stack: None, kind: MarkKind::UnseenReads });
        }
    }

    /// Notes a CUDA graph, which reads and writes tensors without an op.
    pub fn note_graph(&mut self, sink: &mut impl Sink, thread: ThreadId) {
        self.lineage.has_unseen_writers = true;
        self.lineage.forget_computations();
        self.mark_unseen_reads(sink, thread);
        sink.blind_spot(GRAPHS);
    }

    /// What the program does from here to the next captured op is not seen.
    fn begin_gap(&mut self) {
        self.window += 1;
        self.lineage.forget_all();
        self.steps.begin_gap();
    }

    fn begin_window(&mut self, sink: &mut impl Sink, control: &impl Control, skipped: Skipped) {
        self.report_skipped(sink, control, skipped);
        self.begin_gap();
        control.capture(Capture::Everything);
    }

    fn end_window(
        &mut self,
        sink: &mut impl Sink,
        control: &impl Control,
        end: &WindowEnd,
        time: Timestamp,
    ) {
        if end.is_estimated {
            sink.blind_spot(ESTIMATED);
        }
        control.capture(match end.can_skip_backward {
            true => Capture::TicksOutsideBackward,
            false => Capture::Ticks,
        });
        self.begin_gap();
        self.report_skipped(sink, control, Skipped { steps: 0, duration_ns: 0, time });
    }

    fn report_skipped(&mut self, sink: &mut impl Sink, control: &impl Control, skipped: Skipped) {
        let live_bytes = control.allocated_bytes() + self.borrowed.live_bytes;
        let gauges = Gauges { live_bytes, pool_bytes: 0, cache_bytes: 0, time: skipped.time };
        sink.push(Event::Gauges(gauges));
        sink.push(Event::Skipped(skipped));
        self.steps.skip(skipped.steps);
    }
}
