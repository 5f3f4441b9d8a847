//! Spaces windows of captured steps so that watching costs little, and counts the steps between.
//!
//! Between windows torch calls the probe only for its own few ranges, and for one op in
//! [`ONE_OP_IN`]. In a backward pass it usually has no callback at all.

use std::mem;

use dltop_trace::{Skipped, ThreadId, Timestamp};

use crate::event::Now;
use crate::path::{Level, Progress};

/// Between windows, torch shows the probe one op in this many.
pub const ONE_OP_IN: u32 = 256;

const FIRST_WINDOW_STEPS: u64 = 10;
const LATER_WINDOW_STEPS: u64 = 3;
/// What watching costs, over what the probe measures as its own time: it also crowds the caches.
const COST_FACTOR: f64 = 1.5;
/// The share of the run that windows take, and what they may take to keep a pause short.
const USUAL_SHARE: f64 = 0.012;
const MAX_SHARE: f64 = 0.025;
const MIN_PAUSE_NS: u64 = 500_000_000;
const LONG_PAUSE_NS: u64 = 9_000_000_000;
/// A window outside any step ends at this cost: in a worker, and in a process that may yet have steps.
const WORKER_WINDOW_COST_NS: u64 = 50_000_000;
const STEPLESS_WINDOW_COST_NS: u64 = 2_000_000_000;
/// How often a loop's iterator is read, and the steps so far are reported.
const INTERVAL_NS: u64 = 10_000_000;

/// Who watches.
#[derive(Clone, Copy)]
pub struct Viewers {
    /// How many have joined so far. A new one has seen no window.
    pub joined: usize,
    /// Whether windows of steps are enough for all of them.
    pub allow_sampling: bool,
}

/// A range that steps can be counted by, if each has exactly one.
#[derive(Clone, Copy, PartialEq)]
pub enum StepMarker {
    /// An optimiser's step.
    OptimizerStep,
    /// The wait for a `DataLoader`'s batch.
    Batch,
}

/// What torch shows the probe between windows.
#[derive(Clone, Copy, PartialEq)]
pub enum Tick {
    /// One of about [`ONE_OP_IN`] ops.
    Op,
    /// The start of a range.
    Range(Option<StepMarker>),
}

/// How far a loop has come.
#[derive(Clone, Copy)]
pub struct LoopReading {
    /// The loop.
    pub level: Level,
    /// What its iterator says.
    pub progress: Progress,
}

/// How steps are counted between windows.
enum Counter {
    Marker(StepMarker),
    /// By the step loop's iterator, from its last reading.
    Iterator(LoopReading),
    Ops {
        per_step: u64,
        seen: u64,
    },
    None,
}

/// The time between two windows.
struct Pause {
    until: Timestamp,
    thread: ThreadId,
    counter: Counter,
    /// Whether the loop that it counts has an optimiser.
    trains: bool,
    /// The steps that have not been reported yet, and when they began and ended.
    steps: u64,
    start: Timestamp,
    end: Timestamp,
    last_look: Timestamp,
    step_ns: u64,
}

/// The decision to end a window.
pub(crate) struct WindowEnd {
    /// Whether steps can be counted with no callback in backward passes.
    pub can_skip_backward: bool,
    /// Whether their number will only be an estimate.
    pub is_estimated: bool,
}

/// What a [`Tick`] calls for.
pub(crate) enum Action {
    /// Stay paused, and report the steps so far.
    Report(Skipped),
    /// Report the last steps of the pause, and begin a window.
    Resume(Skipped),
}

/// What the current step has had so far.
#[derive(Default)]
struct StepTotals {
    start: Timestamp,
    ops: u64,
    overhead_ns: u64,
    optimizer_steps: u32,
    batches: u32,
}

#[derive(Default)]
pub(crate) struct Sampler {
    pause: Option<Pause>,
    /// Whether the latest viewer has had its first window.
    has_paused: bool,
    viewers_joined: usize,
    window_steps: u64,
    /// About how long the step takes in which the window began, if its marker is yet to come.
    uncounted_step_ns: Option<u64>,
    step: StepTotals,
    /// Whether a marker came in a backward pass, as when a gradient's hook steps an optimiser.
    has_marker_in_backward: bool,
}

impl Sampler {
    /// Adds ops, and the probe's own time, to the current step.
    #[inline]
    pub fn count(&mut self, ops: u64, overhead_ns: u64) {
        self.step.ops += ops;
        self.step.overhead_ns += overhead_ns;
    }

    pub fn begin_step(&mut self, start: Timestamp) {
        self.step = StepTotals { start, ..StepTotals::default() };
    }

    /// Notes a marker within a window. If it is that of the step in which the window began, and the
    /// pause has not counted that step, this returns the step's likely duration.
    pub fn step_marker(&mut self, marker: StepMarker, in_backward: bool) -> Option<u64> {
        self.has_marker_in_backward |= in_backward;
        match marker {
            StepMarker::Batch => {
                self.step.batches += 1;
                None
            }
            StepMarker::OptimizerStep => {
                self.step.optimizer_steps += 1;
                self.uncounted_step_ns.take()
            }
        }
    }

    /// Counts a step that has ended, the `finished`th. Returns whether the window has had enough.
    pub fn end_step(&mut self, finished: u64, viewers: Viewers, time: Timestamp) -> bool {
        // The step finder starts its count anew if the steps so far only prepared for the real ones.
        self.window_steps = self.window_steps.min(finished.saturating_sub(1));
        if mem::replace(&mut self.viewers_joined, viewers.joined) != viewers.joined {
            self.has_paused = false;
            self.window_steps = 0;
        }
        self.window_steps += 1;
        let is_cheap = (self.cost_ns() as f64) < time.ns_since(self.step.start) as f64 * MAX_SHARE;
        let wanted = if self.has_paused { LATER_WINDOW_STEPS } else { FIRST_WINDOW_STEPS };
        self.window_steps >= wanted && !is_cheap && viewers.allow_sampling
    }

    /// Ends the window after a step, and chooses how to count the next ones.
    pub fn pause_after_step(&mut self, step_loop: Option<LoopReading>, now: Now) -> WindowEnd {
        let counter = match step_loop {
            _ if self.step.optimizer_steps == 1 => Counter::Marker(StepMarker::OptimizerStep),
            Some(reading @ LoopReading { progress: Progress::At(_), .. }) => {
                Counter::Iterator(reading)
            }
            _ if self.step.batches == 1 => Counter::Marker(StepMarker::Batch),
            _ => Counter::Ops { per_step: self.step.ops.max(1), seen: 0 },
        };
        // A window starts in the middle of a step, which is captured for nothing.
        let window_cost_ns = self.cost_ns() * (LATER_WINDOW_STEPS + 1);
        self.pause(counter, window_cost_ns, self.step.optimizer_steps > 0, now)
    }

    /// Whether a window that is in no step has cost enough.
    #[inline]
    pub fn has_cost_enough(&self, may_have_steps: bool) -> bool {
        self.cost_ns()
            >= if may_have_steps { STEPLESS_WINDOW_COST_NS } else { WORKER_WINDOW_COST_NS }
    }

    /// Ends such a window.
    pub fn pause_outside_steps(
        &mut self,
        may_have_steps: bool,
        viewers: Viewers,
        now: Now,
    ) -> WindowEnd {
        self.viewers_joined = viewers.joined;
        let trains = self.step.optimizer_steps > 0 || !may_have_steps;
        self.pause(Counter::None, self.cost_ns(), trains, now)
    }

    /// The loop whose iterator the caller should read before [`Self::tick`], if it is time to.
    pub fn loop_to_read(&self, viewers: Viewers, now: Now) -> Option<Level> {
        let pause = self.pause.as_ref()?;
        let Counter::Iterator(LoopReading { level, .. }) = pause.counter else { return None };
        let is_time = self.is_over(viewers, now.time) || pause.is_time_to_look(now.time);
        (pause.thread == now.thread && is_time).then_some(level)
    }

    /// Counts steps between windows, and decides when the next window begins.
    pub fn tick(
        &mut self,
        tick: Tick,
        reading: Option<LoopReading>,
        viewers: Viewers,
        time: Timestamp,
    ) -> Option<Action> {
        let is_over = self.is_over(viewers, time);
        let pause = self.pause.as_mut()?;
        // The program has left a loop of another kind, and trains again.
        if tick == Tick::Range(Some(StepMarker::OptimizerStep)) && !pause.trains {
            pause.counter = Counter::Marker(StepMarker::OptimizerStep);
            pause.trains = true;
        }
        // Only at a marker is it known whether the current step has been counted.
        let awaits_marker = matches!(pause.counter, Counter::Marker(it) if tick != Tick::Range(Some(it)))
            && time.ns_since(pause.end) < pause.step_ns * 4 + INTERVAL_NS;
        let is_time_to_look = pause.is_time_to_look(time);
        let steps = pause.count(tick, reading, time);
        if steps > 0 {
            pause.steps += steps;
            pause.end = time;
        }
        if is_over && !awaits_marker {
            self.resume(steps > 0).map(Action::Resume)
        } else if steps > 0 && is_time_to_look {
            pause.last_look = time;
            Some(Action::Report(pause.take_skipped()))
        } else {
            None
        }
    }

    /// Ends the pause, if there is one, and returns its unreported steps. `has_counted_step` says
    /// that the current step is among them.
    pub fn resume(&mut self, has_counted_step: bool) -> Option<Skipped> {
        let mut pause = self.pause.take()?;
        self.uncounted_step_ns = None;
        match pause.counter {
            Counter::Marker(StepMarker::OptimizerStep) if !has_counted_step => {
                self.uncounted_step_ns = Some(pause.step_ns);
            }
            // These count a step only once the next has begun.
            Counter::Iterator(LoopReading { progress: Progress::At(_), .. })
            | Counter::Marker(StepMarker::Batch) => {
                pause.steps += 1;
                pause.end.0 += pause.step_ns;
            }
            _ => {}
        }
        Some(pause.take_skipped())
    }

    fn is_over(&self, viewers: Viewers, time: Timestamp) -> bool {
        let is_asked_for = !viewers.allow_sampling || viewers.joined != self.viewers_joined;
        self.pause.as_ref().is_some_and(|pause| time >= pause.until || is_asked_for)
    }

    #[inline]
    fn cost_ns(&self) -> u64 {
        (self.step.overhead_ns as f64 * COST_FACTOR) as u64
    }

    fn pause(
        &mut self,
        counter: Counter,
        window_cost_ns: u64,
        trains: bool,
        now: Now,
    ) -> WindowEnd {
        let Now { thread, time } = now;
        let usual_ns = (window_cost_ns as f64 / USUAL_SHARE) as u64;
        let shortest_ns = (window_cost_ns as f64 / MAX_SHARE) as u64;
        let pause_ns = usual_ns.min(LONG_PAUSE_NS.max(shortest_ns)).max(MIN_PAUSE_NS);
        let end = WindowEnd {
            can_skip_backward: match counter {
                Counter::Marker(_) => !self.has_marker_in_backward,
                Counter::Iterator(_) => true,
                Counter::Ops { .. } | Counter::None => false,
            },
            is_estimated: matches!(counter, Counter::Ops { .. }),
        };
        let pause = Some(Pause {
            until: Timestamp(time.0 + pause_ns),
            thread,
            counter,
            trains,
            steps: 0,
            start: time,
            end: time,
            last_look: time,
            step_ns: time.ns_since(self.step.start).saturating_sub(self.step.overhead_ns),
        });
        let viewers_joined = self.viewers_joined;
        *self = Self { pause, has_paused: true, viewers_joined, ..Self::default() };
        end
    }
}

impl Pause {
    fn is_time_to_look(&self, time: Timestamp) -> bool {
        time.ns_since(self.last_look) >= INTERVAL_NS
    }

    /// How many steps a tick shows to have gone by.
    fn count(&mut self, tick: Tick, reading: Option<LoopReading>, time: Timestamp) -> u64 {
        match (&mut self.counter, reading) {
            (Counter::Marker(marker), _) => u64::from(tick == Tick::Range(Some(*marker))),
            (Counter::Iterator(last), Some(reading)) if last.level == reading.level => {
                self.last_look = time;
                match (mem::replace(last, reading).progress, reading.progress) {
                    (Progress::At(before), Progress::At(now)) if now >= before => {
                        now.abs_diff(before)
                    }
                    // The loop has ended or begun anew, and the time between is no step's.
                    _ => {
                        self.start = time;
                        self.end = time;
                        0
                    }
                }
            }
            (Counter::Ops { per_step, seen }, _) if tick == Tick::Op => {
                let ops = *seen + u64::from(ONE_OP_IN);
                *seen = ops % *per_step;
                ops / *per_step
            }
            _ => 0,
        }
    }

    fn take_skipped(&mut self) -> Skipped {
        let steps = mem::take(&mut self.steps);
        let duration_ns = self.end.ns_since(self.start);
        self.start = self.end;
        self.step_ns = duration_ns.checked_div(steps).unwrap_or(self.step_ns);
        Skipped { steps, duration_ns, time: self.end }
    }
}
