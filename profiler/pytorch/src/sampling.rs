//! Spaces windows of captured steps so that watching costs little, and counts the steps between.
//!
//! Between windows torch calls the probe only for its own few ranges, and for one op in
//! [`ONE_OP_IN`]. In a backward pass it usually has no callback at all.

use std::sync::atomic::Ordering;

use dltop_record::{Writer, thread_id};
use dltop_trace::{Gauges, Skipped, ThreadId, Timestamp};

use crate::callbacks::Thread;
use crate::levels::Level;
use crate::probe::{self, Probe};
use crate::ranges::Role;
use crate::stacks::Path;
use crate::state::State;
use crate::switchboard::Mode;

pub const ONE_OP_IN: u32 = 256;

/// The whole steps in the first window, and in the later ones.
const WINDOW_STEPS: [u64; 2] = [10, 3];
/// What watching costs, over what the probe counts as its own time: it also crowds the caches.
const COST_FACTOR: f64 = 1.5;
/// The share of the run that windows take. They take more, up to the second, to come round in time.
const SHARE: [f64; 2] = [0.012, 0.025];
const PAUSE_NS: [u64; 2] = [500_000_000, 9_000_000_000];
/// A window outside any step ends at this cost: in a worker, and in a process that may yet have steps.
const STEPLESS_COST_NS: [u64; 2] = [50_000_000, 2_000_000_000];
/// How often a loop's counter is read, and the steps so far are written.
const INTERVAL_NS: u64 = 10_000_000;

const ESTIMATED: &str = "The step loop has no counter, optimiser or loader, so the steps between \
                         sampled windows are estimated from the number of ops.";

/// How steps are counted between windows.
enum Counter {
    /// By a range that each step has once.
    Beat(Role),
    /// By the step loop's iterator, and where that last stood.
    Iterator(Level, Option<i64>),
    /// By the ops that have gone by, of which a step has so many.
    Ops {
        per_step: u64,
        seen: u64,
    },
    None,
}

struct Pause {
    until: Timestamp,
    thread: ThreadId,
    counter: Counter,
    /// Whether the loop that it counts has an optimiser.
    trains: bool,
    /// The steps that have not been written yet, which began and ended at these times.
    steps: u64,
    span: (Timestamp, Timestamp),
    last_look: Timestamp,
    step_ns: u64,
}

#[derive(Default)]
pub struct Sampler {
    pause: Option<Pause>,
    /// Whether the window is not the first that the latest of this many viewers sees.
    has_paused: bool,
    viewers: usize,
    window_steps: u64,
    /// About how long the step takes in which the window began, if its beat is yet to come.
    uncounted_step_ns: Option<u64>,
    /// Since the last step ended: the ops, the probe's own time, and the two kinds of beat.
    ops: u64,
    overhead_ns: u64,
    beats: [u32; 2],
    /// Whether one came in a backward pass, as when a gradient's hook steps an optimiser.
    pub beats_in_backward: bool,
    step_began: Timestamp,
}

const BEATS: [Role; 2] = [Role::OptimizerStep, Role::Input];

impl Sampler {
    pub fn count(&mut self, ops: u64, overhead_ns: u64) {
        (self.ops, self.overhead_ns) = (self.ops + ops, self.overhead_ns + overhead_ns);
    }

    /// A pass of the step loop begins.
    pub fn begin_step(&mut self, now: Timestamp) {
        (self.ops, self.overhead_ns, self.beats, self.step_began) = (0, 0, [0; 2], now);
    }

    /// The steps so far only prepared for the real ones.
    pub fn count_from(&mut self, finished: u64) {
        self.window_steps = self.window_steps.min(finished);
    }

    fn cost_ns(&self) -> u64 {
        (self.overhead_ns as f64 * COST_FACTOR) as u64
    }
}

impl State {
    /// A range of this role starts within a window.
    pub fn beat(&mut self, writer: &mut Writer, role: Role, time: Timestamp) {
        if let Some(at) = BEATS.iter().position(|beat| *beat == role) {
            self.sampler.beats[at] += 1;
        }
        let owed = self.sampler.uncounted_step_ns.take_if(|_| role == Role::OptimizerStep);
        if let Some(duration_ns) = owed.filter(|_| self.steps.is_in_mid_step()) {
            writer.emit(Skipped { steps: 1, duration_ns, time });
            self.steps.skip(1);
        }
    }

    /// A step has ended. Pauses if that ends the window.
    pub fn pace_steps(&mut self, probe: &Probe, writer: &mut Writer, path: &Path, now: Timestamp) {
        let sampler = &mut self.sampler;
        if std::mem::replace(&mut sampler.viewers, probe.recorder.viewers_joined())
            != sampler.viewers
        {
            (sampler.has_paused, sampler.window_steps) = (false, 0);
        }
        sampler.window_steps += 1;
        let (cost_ns, step_ns) = (sampler.cost_ns(), now.ns_since(sampler.step_began));
        let is_cheap = (cost_ns as f64) < step_ns as f64 * SHARE[1];
        let is_due = sampler.window_steps >= WINDOW_STEPS[usize::from(sampler.has_paused)];
        let Some(level) =
            self.steps.open_pass().filter(|_| is_due && !is_cheap && probe.recorder.may_sample())
        else {
            return;
        };
        let progress = level.and_then(|level| Some((level, self.stacks.progress(path, level)?)));
        let counter = match (sampler.beats, progress) {
            ([1, _], _) => Counter::Beat(Role::OptimizerStep),
            (_, Some((level, progress))) => Counter::Iterator(level, Some(progress)),
            ([_, 1], _) => Counter::Beat(Role::Input),
            _ => {
                writer.blind_spot(ESTIMATED);
                Counter::Ops { per_step: sampler.ops.max(1), seen: 0 }
            }
        };
        // A window starts in the middle of a step, which is captured for nothing.
        self.pause(probe, writer, counter, cost_ns * (WINDOW_STEPS[1] + 1), now);
    }

    /// An op has ended. Pauses if it is in no step and the window has cost enough.
    pub fn pace_ops(&mut self, probe: &Probe, writer: &mut Writer, now: Timestamp) {
        let cost_ns = self.sampler.cost_ns();
        if cost_ns >= STEPLESS_COST_NS[usize::from(self.steps.are_marked())]
            && self.steps.open_pass().is_none()
            && probe.recorder.may_sample()
        {
            self.pause(probe, writer, Counter::None, cost_ns, now);
        }
    }

    /// Captures from the next op on, if this is between windows. Any thread may ask for that.
    pub fn open_window(&mut self, probe: &Probe, writer: &mut Writer, has_counted_step: bool) {
        let Some(pause) = &self.sampler.pause else { return };
        let is_off_beat =
            matches!(pause.counter, Counter::Beat(Role::OptimizerStep)) && !has_counted_step;
        self.sampler.uncounted_step_ns = is_off_beat.then_some(pause.step_ns);
        self.end_pause(probe, writer);
        self.rejoin();
        probe.host.switch(Mode::Capturing);
    }

    /// Writes the steps that are still uncounted, as the program ends or the next window begins.
    pub fn end_pause(&mut self, probe: &Probe, writer: &mut Writer) {
        let Some(pause) = &mut self.sampler.pause else { return };
        // The other counters count a step only once the next has begun.
        if matches!(pause.counter, Counter::Iterator(_, Some(_)) | Counter::Beat(Role::Input)) {
            pause.steps += 1;
            pause.span.1.0 += pause.step_ns;
        }
        self.write_skipped(probe, writer);
        self.sampler.pause = None;
    }

    fn pause(
        &mut self,
        probe: &Probe,
        writer: &mut Writer,
        counter: Counter,
        window_cost_ns: u64,
        now: Timestamp,
    ) {
        let [usual, shortest] = SHARE.map(|share| (window_cost_ns as f64 / share) as u64);
        let until = Timestamp(now.0 + usual.min(PAUSE_NS[1].max(shortest)).max(PAUSE_NS[0]));
        let step_ns =
            now.ns_since(self.sampler.step_began).saturating_sub(self.sampler.overhead_ns);
        let can_skip_backward = match counter {
            Counter::Beat(_) => !self.sampler.beats_in_backward,
            Counter::Iterator(..) => true,
            Counter::Ops { .. } | Counter::None => false,
        };
        probe.host.switchboard.can_skip_backward.store(can_skip_backward, Ordering::Relaxed);
        let pause = Pause {
            until,
            thread: thread_id(),
            counter,
            trains: self.sampler.beats[0] > 0 || !self.steps.are_marked(),
            steps: 0,
            span: (now, now),
            last_look: now,
            step_ns,
        };
        self.sampler = Sampler {
            pause: Some(pause),
            has_paused: true,
            viewers: probe.recorder.viewers_joined(),
            ..Sampler::default()
        };
        probe.host.switch(Mode::Idle);
        self.rejoin();
        self.write_skipped(probe, writer);
    }

    fn write_skipped(&mut self, probe: &Probe, writer: &mut Writer) {
        let Some(Pause { steps, span, step_ns, .. }) = &mut self.sampler.pause else { return };
        let (steps, duration_ns, time) = (std::mem::take(steps), span.1.ns_since(span.0), span.1);
        (span.0, *step_ns) = (time, duration_ns.checked_div(steps).unwrap_or(*step_ns));
        let allocated_bytes = probe::lock(&probe.blocks).live_bytes + probe.unrecorded.bytes();
        writer.emit(Gauges {
            live_bytes: allocated_bytes + self.borrowed.live_bytes,
            pool_bytes: 0,
            cache_bytes: 0,
            time,
        });
        writer.emit(Skipped { steps, duration_ns, time });
        self.steps.skip(steps);
    }
}

impl Thread {
    /// Between windows, a range of this role or a sampled op is starting.
    pub fn tick(&mut self, probe: &Probe, range: Option<Role>) {
        let now = probe.recorder.now();
        probe.write_between_windows(|state, writer| {
            let Some(pause) = &mut state.sampler.pause else { return };
            // The program has left a loop of another kind, and trains again.
            if range == Some(Role::OptimizerStep) && !pause.trains {
                (pause.counter, pause.trains) = (Counter::Beat(Role::OptimizerStep), true);
            }
            let is_asked = !probe.recorder.may_sample()
                || probe.recorder.viewers_joined() != state.sampler.viewers;
            // Only at a beat is it known whether the step under way has been counted.
            let awaits_a_beat = matches!(pause.counter, Counter::Beat(beat) if range != Some(beat))
                && now.ns_since(pause.span.1) < pause.step_ns * 4 + INTERVAL_NS;
            let is_due = (now >= pause.until || is_asked) && !awaits_a_beat;
            let is_late = now.ns_since(pause.last_look) >= INTERVAL_NS;
            let passed = match &mut pause.counter {
                Counter::Beat(beat) => u64::from(range == Some(*beat)),
                Counter::Iterator(level, last)
                    if pause.thread == thread_id() && (is_due || is_late) =>
                {
                    state.stacks.trace(writer, &mut self.side_path);
                    let progress = state.stacks.progress(&self.side_path, *level);
                    pause.last_look = now;
                    match (std::mem::replace(last, progress), progress) {
                        (Some(before), Some(progress)) if progress >= before => {
                            progress.abs_diff(before)
                        }
                        // The loop has ended or begun anew, and the time between is no step's.
                        _ => {
                            pause.span = (now, now);
                            0
                        }
                    }
                }
                Counter::Ops { per_step, seen } if range.is_none() => {
                    *seen += u64::from(ONE_OP_IN);
                    std::mem::replace(seen, *seen % *per_step) / *per_step
                }
                _ => 0,
            };
            if passed > 0 {
                (pause.steps, pause.span.1) = (pause.steps + passed, now);
            }
            if is_due {
                state.open_window(probe, writer, passed > 0);
            } else if passed > 0 && is_late {
                pause.last_look = now;
                state.write_skipped(probe, writer);
            }
        });
    }
}
