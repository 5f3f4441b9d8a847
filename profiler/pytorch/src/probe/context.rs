//! Where a thread is in its Python code, and its way to the shared state.
//!
//! Each slow look at the thread or the process is taken here, between two turns of the probe's lock.

use std::sync::Arc;

use dltop_pytorch_core::{CallPath, Event, FrameFlags, Now, Observation, StepBoundary};
use dltop_record::thread_id;
use dltop_trace::Timestamp;

use super::encoder::Encoder;
use super::gpu;
use super::process::{Probe, State};
use super::settings::Environment;
use crate::sys::WeakStorage;
use crate::sys::python::FrameBuffer;
use crate::sys::torch::OpenName;

#[derive(Default)]
pub struct Context {
    /// Where the step finder last saw the thread.
    pub path: CallPath,
    /// For a look at the stack that the step finder is not to know of.
    side_path: CallPath,
    frames: FrameBuffer,
    /// The probe's own time on this thread.
    pub overhead_ns: u64,
    /// Between windows, when the loops' iterators were last read, and how long they can go unread.
    last_reading: Timestamp,
    reading_interval_ns: u64,
    /// Counts the top-level ops.
    pub ops_started: u64,
    /// What was found without the lock, to be written at its next turn.
    pending: Vec<Event<'static>>,
    /// To be dropped once nothing is locked or borrowed.
    pub dead: Vec<WeakStorage>,
    /// The correlation ids of the open op's launches, while kernels are traced.
    pub launches: Vec<u32>,
    environment: Option<Environment>,
    /// The top-level op that it is in, for the sampler to read.
    pub open_op: Arc<OpenName>,
}

impl Context {
    pub fn new(probe: &Probe) -> Self {
        let mut context = Self::default();
        context.path.thread = thread_id();
        probe.sampler.name_thread(context.path.thread, context.open_op.clone());
        context
    }

    pub fn at(&self, time: Timestamp) -> Now {
        Now { thread: self.path.thread, time }
    }

    /// Brings `path` up to date: its frames, its loops' passes and its module.
    pub fn locate(&mut self, probe: &Probe) {
        self.follow(probe, true);
    }

    fn follow(&mut self, probe: &Probe, reads_iterators: bool) {
        let Self { path, pending, .. } = self;
        probe.host.python.with_frames(&mut self.frames, |frames| {
            probe.stacks.trace(frames, path, pending);
            let entry = path.follow_loops(|depth, held| {
                reads_iterators.then(|| probe.stacks.progress(frames, depth, held))?
            });
            if let Some(entry) = entry.filter(|_| probe.is_capturing()) {
                pending.push(entry);
            }
            probe.modules.name(frames, path);
        });
        let in_a_task = path.handler().filter(|_| path.flags().contains(FrameFlags::IN_A_TASK));
        path.task = in_a_task.and_then(|depth| self.frames.address(depth));
        if path.handler().is_some() {
            probe.anchors.check_before_a_request(probe, path.thread);
        }
    }

    /// The thread's frames, with `path` left as it is.
    pub fn look_aside(&mut self, probe: &Probe) -> &CallPath {
        probe.host.python.with_frames(&mut self.frames, |frames| {
            probe.stacks.trace(frames, &mut self.side_path, &mut self.pending);
        });
        &self.side_path
    }

    /// [`Probe::write`], with `path`. A `body` that can leave dead handles must come through here, so
    /// that they are dropped as this callback ends, and not in one where taking the GIL could deadlock.
    pub fn write<T>(
        &mut self,
        probe: &Probe,
        body: impl FnOnce(&mut State, &mut Encoder<'_>, &CallPath) -> T,
    ) -> Option<T> {
        self.write_between_windows(probe, |state, sink, path| {
            probe.is_capturing().then(|| body(state, sink, path))
        })?
    }

    /// [`Probe::write_between_windows`], with `path`.
    pub fn write_between_windows<T>(
        &mut self,
        probe: &Probe,
        body: impl FnOnce(&mut State, &mut Encoder<'_>, &CallPath) -> T,
    ) -> Option<T> {
        probe.write_between_windows(|state, sink| {
            if !self.pending.is_empty() {
                write_all(sink, &mut self.pending);
            }
            let result = body(state, sink, &self.path);
            if !state.dead.is_empty() {
                self.dead.append(&mut state.dead);
            }
            result
        })
    }

    /// [`Probe::write`] for work that is no part of an op. The time since `entered` is the probe's own.
    pub fn write_aside<T>(
        &mut self,
        probe: &Probe,
        entered: Timestamp,
        body: impl FnOnce(&mut State, &mut Encoder<'_>) -> T,
    ) -> Option<T> {
        let spent_ns = probe.recorder.now().ns_since(entered);
        self.overhead_ns += spent_ns;
        self.write(probe, |state, sink, path| {
            state.steps.charge(path.thread, gpu::unhidden(spent_ns));
            body(state, sink)
        })
    }

    /// Shows the step finder something that is no op, in a window or between two. Returns when that
    /// was, if somebody watches.
    pub fn observe(&mut self, probe: &Probe, observation: Observation<'_>) -> Option<Timestamp> {
        probe.sampler.note_progress();
        let (time, was_capturing) = (probe.recorder.now(), probe.is_capturing());
        let is_due = time.ns_since(self.last_reading) >= self.reading_interval_ns;
        let reads_iterators = is_due || was_capturing || observation == Observation::Sample;
        self.follow(probe, reads_iterators);
        if reads_iterators {
            self.last_reading = time;
        }
        let mut interval_ns = 0;
        let boundary = self.write_between_windows(probe, |state, sink, path| {
            let mut boundary = state.steps.observe(path, observation, time);
            if !was_capturing {
                // The end of a range is not seen between windows.
                if observation == Observation::OptimizerStep {
                    boundary = state.steps.optimizer_ended(path, time).or(boundary);
                }
                interval_ns = state.steps.reading_interval_ns(path.thread);
                state.tick(sink, probe, time);
            }
            boundary
        })?;
        self.reading_interval_ns = interval_ns;
        if let Some(boundary) = boundary {
            self.mark_steps(probe, boundary, time);
        }
        if was_capturing {
            self.write_aside(probe, time, |_, _| ());
        }
        Some(time)
    }

    /// Writes what the step finder has just found on this thread.
    pub fn mark_steps(&mut self, probe: &Probe, boundary: StepBoundary, time: Timestamp) {
        let has_extensions = probe.is_capturing() && probe.host.extensions.any();
        let anchor = boundary.anchor.and_then(|depth| self.frames.anchor(depth));
        probe.anchors.set(self.path.thread, anchor);
        let now = self.at(time);
        self.write_between_windows(probe, |state, sink, _| {
            state.mark_steps(sink, probe, has_extensions, now);
            probe.sampler.note_activities(state.steps.activities());
        });
        probe.compiler.history.tell_new_viewers(probe);
        probe.meter.at_boundary(probe);
        if probe.is_capturing() && probe.sampler.has_steps() {
            self.record_settings(probe);
        }
    }

    pub fn record_settings(&mut self, probe: &Probe) {
        self.environment.get_or_insert_with(Environment::read).record(probe);
    }

    /// Between windows, a sampled op is starting, or a range that says nothing of steps.
    pub fn sample(&mut self, probe: &Probe, is_op: bool) {
        let time = probe.recorder.now();
        if is_op {
            probe.sampler.note_progress();
        }
        // Most ops are in a module, whose call says all that they would.
        let may_tell = is_op && !probe.host.python.is_in_a_module();
        if may_tell {
            self.side_path.thread = self.path.thread;
            self.look_aside(probe);
        }
        let is_wanted = probe.write_between_windows(|state, sink| {
            let is_wanted = may_tell && state.steps.wants_sample(&self.side_path);
            if !is_wanted {
                state.tick(sink, probe, time);
            }
            is_wanted
        });
        if is_wanted == Some(true) {
            self.observe(probe, Observation::Sample);
        }
    }
}

/// Empties a queue of events into the sink.
pub fn write_all(sink: &mut Encoder<'_>, events: &mut Vec<Event<'static>>) {
    for event in events.drain(..) {
        sink.push_any(event);
    }
}
