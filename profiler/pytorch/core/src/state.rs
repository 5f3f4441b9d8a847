//! What all of a process's threads share, and how lineage, steps and sampling act on each other.

use std::mem;

use dltop_trace::{Gauges, Heap, MarkKind, OpFlags, Phase, Skipped, ThreadId, Timestamp};

use crate::borrowed::{self, Borrowed, Counted};
use crate::content::Planner;
use crate::event::{Event, Now, Sink};
use crate::lineage::{AutogradNode, ForwardOp, Lineage};
use crate::op::{Origin, TopLevelOp};
use crate::path::CallPath;
use crate::sampling::{Sampler, Viewers};
use crate::stack::{FrameFlags, Stack};
use crate::steps::{self, Evidence, NamedStep, Observation, StepBoundary, Steps, TestPhase};
use crate::tensor::{StorageInfo, WeakHandle};

const FORWARD_MODE: &str = "Forward-mode autograd carries tangents that no op shows, so no repeat is \
                            found while it is on.";
const GRAPHS: &str = "The program uses CUDA graphs. No op shows what they read or write, so nothing \
                      is compared across a replay, and no result is called dead.";

/// What sampling needs of the process. None of it may be slow.
pub trait Control {
    /// Who watches now.
    fn viewers(&self) -> Viewers;
    /// The memory that torch has allocated and not freed.
    fn allocated_bytes(&self) -> u64;
    /// Has torch show the probe every op, or only a sample of them and its ranges.
    fn capture(&self, is_on: bool);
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
    content: Planner,
    sampler: Sampler,
    /// Counts the periods that were captured without a gap. No op spans two.
    window: u64,
    /// Whether a C++ extension is loaded, as of the last step.
    has_extensions: bool,
    has_marked_unseen_reads: bool,
    /// Whether `torch.func` has computed gradients, which it does on tensors that hide their storage.
    has_hidden_gradients: bool,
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
            content: Planner::default(),
            sampler: Sampler::default(),
            window: 0,
            has_extensions: false,
            has_marked_unseen_reads: false,
            has_hidden_gradients: false,
        }
    }

    /// Starts afresh for a new recording, which has seen nothing so far.
    pub fn begin_recording(&mut self, named: Option<NamedStep>) {
        self.begin_gap();
        self.steps = Steps::new(self.steps.is_enabled(), named, true);
        self.borrowed.forget_all(&mut self.dead);
        self.lineage.storages.forget_counts();
        self.content = Planner::default();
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
        if op.frame_flags.contains(FrameFlags::PINNING) {
            op.context.phase = Phase::Input;
        }
        if op.context.phase != Phase::Forward {
            return None;
        }
        self.steps.observe(path, Observation::Op(&op.name, Evidence::of_call(op)), op.start)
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
            self.has_hidden_gradients |= op.frame_flags.contains(FrameFlags::STARTING_BACKWARD);
            self.mark_unseen_reads(sink, thread);
        }
        if op.frame_flags.contains(FrameFlags::DEEP_COPYING) {
            op.read_as_part_of_a_deep_copy();
        }
        if op.device.is_some() && context.phase == Phase::Backward {
            self.steps.note_autograd_thread(thread);
        }
        self.trace_origin(op, path);
        self.content.plan(op, &mut self.lineage.storages);
        if self.lineage.has_unseen_writers || self.has_extensions {
            op.flags |= OpFlags::DOUBTFUL;
        }
        if op.hasher.is_some()
            && let Some(stack) = op.stack
        {
            // Parameters mapped from a checkpoint are shared too, but nobody edits them through NumPy.
            let reads_shared_data = self.has_extensions
                || op.arguments.iter().any(|argument| argument.tensor.is_sparse)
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
        if op.context.phase == Phase::Forward {
            let now = Now { thread: op.context.thread, time: op.start };
            self.steps.note(now, Evidence::of_result(op));
            // What it has shown may give its thread the trace's open step.
            if self.steps.has_events() {
                self.steps.write_events(sink);
            }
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
        self.sampler.charge(overhead_ns);
        self.steps.count_ops(now.thread, self.lineage.storages.ids.last(), ops);
        let may_have_steps = self.steps.is_enabled();
        if self.sampler.has_cost_enough(may_have_steps)
            && !self.steps.has_open_pass()
            && let viewers @ Viewers { allow_sampling: true, .. } = control.viewers()
        {
            self.sampler.pause_outside_steps(viewers, now.time);
            self.switch_capture(sink, control, false, now.time);
        }
    }

    /// Writes what the step finder has found, and begins or ends a window if that calls for it.
    /// `has_extensions` says whether a C++ extension is loaded that may use tensors without an op.
    pub fn mark_steps(
        &mut self,
        sink: &mut impl Sink,
        control: &impl Control,
        has_extensions: bool,
        now: Now,
    ) {
        if self.steps.has_events() && !self.sampler.is_paused() {
            self.lineage.storages.sweep_after_step(sink, &mut self.dead, now);
            self.borrowed.sweep(sink, &mut self.dead, borrowed::PER_STEP, now);
            self.has_extensions |= has_extensions;
            if self.lineage.has_unseen_writers || self.has_extensions {
                self.mark_unseen_reads(sink, now.thread);
            }
            self.has_marked_unseen_reads = false;
        }
        let news = self.steps.write_events(sink);
        if let Some(id) = news.captured {
            self.content.begin_step();
            // The first whole step will be compared with all the parts that are joined into it.
            if !self.steps.is_in_doubt(id) {
                self.lineage.begin_step();
            }
            let is_exact = self.steps.may_pause(id, now.thread).then(|| self.steps.is_marked(id));
            if self.sampler.end_step(is_exact, control.viewers(), now.time) {
                self.switch_capture(sink, control, false, now.time);
            }
        } else if news.wants_window {
            self.resume(sink, control, now.time);
            self.steps.capture_new_pass(now);
            self.steps.write_events(sink);
        } else if self.sampler.is_paused() && self.sampler.take_gauge(now.time) {
            self.measure_memory(sink, control, now.time);
        }
    }

    /// Notes what a process that runs tests does from now on. No test repeats another's work.
    pub fn begin_test_phase(
        &mut self,
        sink: &mut impl Sink,
        control: &impl Control,
        phase: Option<TestPhase>,
        has_extensions: bool,
        now: Now,
    ) {
        let is_test = matches!(phase, Some(TestPhase::Test(_)));
        if !self.steps.begin_test_phase(phase, now.time) {
            return;
        }
        self.mark_steps(sink, control, has_extensions, now);
        if is_test {
            self.resume(sink, control, now.time);
            self.lineage.forget_computations();
            self.lineage.confirmer = Default::default();
        }
    }

    /// Between windows, begins the next one if that is due.
    pub fn tick(&mut self, sink: &mut impl Sink, control: &impl Control, time: Timestamp) {
        if self.sampler.is_pause_over(control.viewers(), time) {
            self.resume(sink, control, time);
        }
    }

    /// Captures from the next op on, if this is between windows. Any thread may ask for that.
    pub fn resume(&mut self, sink: &mut impl Sink, control: &impl Control, time: Timestamp) {
        if self.sampler.is_paused() {
            self.sampler.resume(time);
            self.switch_capture(sink, control, true, time);
        }
    }

    /// Counts main memory that torch shares with other code. It has no heap if torch has allocated it.
    pub fn add_borrowed(
        &mut self,
        sink: &mut impl Sink,
        storage: StorageInfo,
        handle: W,
        heap: Option<Heap>,
        now: Now,
    ) {
        self.borrowed.add(sink, &mut self.dead, (storage, handle), heap, now);
    }

    /// The block that counts such memory already.
    pub fn borrowed_block(&self, storage: StorageInfo) -> Option<Counted> {
        self.borrowed.block_of(storage)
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

    /// Follows gradients and the results of inference through an op, and notes an update by hand.
    #[inline]
    fn trace_origin(&mut self, op: &mut TopLevelOp, path: &CallPath) {
        let (phase, thread) = (op.context.phase, op.context.thread);
        let origins = || op.arguments.iter().map(|argument| argument.contents.origin);
        let read = origins().filter_map(|origin| origin.inference).max();
        if let Some(id) = read
            && (phase == Phase::Backward || op.frame_flags.contains(FrameFlags::STARTING_BACKWARD))
        {
            self.steps.note_read(id);
        }
        let position = self.steps.position(thread);
        let is_update = position.after_backward.is_some_and(|before| {
            steps::is_update(op, path, self.has_hidden_gradients, |weight| {
                weight.contents.producer <= before
            })
        });
        // However it was computed, the last step has updated that weight.
        if is_update || op.reads_a_new_weight && phase == Phase::Forward {
            self.steps.note(Now { thread, time: op.start }, Evidence::UPDATES);
        }
        op.is_update = is_update || phase == Phase::Optimizer;
        op.origin = match phase {
            Phase::Backward => Origin { is_from_gradient: true, ..Origin::default() },
            _ if op.is_update => Origin::default(),
            _ => Origin {
                is_from_gradient: origins().any(|origin| origin.is_from_gradient),
                inference: read.max(position.inference),
                ..Origin::default()
            },
        };
    }

    /// What the program does from here to the next captured op is not seen.
    fn begin_gap(&mut self) {
        self.window += 1;
        self.lineage.forget_all();
    }

    fn switch_capture(
        &mut self,
        sink: &mut impl Sink,
        control: &impl Control,
        is_on: bool,
        time: Timestamp,
    ) {
        self.steps.write_events(sink);
        self.steps.set_capturing(is_on);
        self.begin_gap();
        control.capture(is_on);
        self.measure_memory(sink, control, time);
        sink.push(Event::Skipped(Skipped { steps: 0, duration_ns: 0, time }));
    }

    /// Records how much memory is live, which between windows no event says.
    pub fn measure_memory(&self, sink: &mut impl Sink, control: &impl Control, time: Timestamp) {
        let live_bytes = control.allocated_bytes() + self.borrowed.live_bytes;
        sink.push(Event::Gauges(Gauges { live_bytes, pool_bytes: 0, cache_bytes: 0, time }));
    }
}
