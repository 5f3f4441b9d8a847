//! Spaces windows of captured steps so that watching costs little.
//!
//! Between windows torch calls the probe only for its own few ranges, and for one op in
//! [`ONE_OP_IN`]. In a backward pass it has no callback at all.

use std::mem;

use dltop_trace::Timestamp;

/// Between windows, torch shows the probe one op in this many.
pub const ONE_OP_IN: u32 = 256;

const FIRST_WINDOW_STEPS: u64 = 10;
const LATER_WINDOW_STEPS: u64 = 3;
/// Nothing is left out until recording has cost this much: if steps can be counted exactly between
/// windows, and if they cannot.
const MIN_COST_NS: u64 = 50_000_000;
const MIN_COST_FOR_ESTIMATES_NS: u64 = 400_000_000;
/// The share of the run that windows take, and what they may take to keep a pause short.
const USUAL_SHARE: f64 = 0.007;
const MAX_SHARE: f64 = 0.012;
const MIN_PAUSE_NS: u64 = 500_000_000;
const LONG_PAUSE_NS: u64 = 9_000_000_000;
/// A window outside any step ends at this cost: in a worker, and in a process that may yet have steps.
const WORKER_WINDOW_COST_NS: u64 = 50_000_000;
const STEPLESS_WINDOW_COST_NS: u64 = 2_000_000_000;
/// How often memory is measured between windows.
const GAUGE_INTERVAL_NS: u64 = 100_000_000;

/// Who watches.
#[derive(Clone, Copy)]
pub struct Viewers {
    /// How many have joined so far. A new one has seen no window.
    pub joined: usize,
    /// Whether windows of steps are enough for all of them.
    pub allow_sampling: bool,
}

#[derive(Default)]
pub(crate) struct Sampler {
    /// When the pause ends, if this is one.
    paused_until: Option<Timestamp>,
    /// Whether the latest viewer has had its first window.
    has_paused: bool,
    viewers_joined: usize,
    window_steps: u64,
    /// When the last step ended or the window began, and what watching has cost since.
    since: Timestamp,
    overhead_ns: u64,
    /// What it cost before that.
    earlier_overhead_ns: u64,
    last_gauge: Timestamp,
}

impl Sampler {
    #[inline]
    pub fn charge(&mut self, overhead_ns: u64) {
        self.overhead_ns += overhead_ns;
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until.is_some()
    }

    /// Counts a captured step, and returns whether a pause begins. `is_exact` is `None` if none may,
    /// and otherwise says whether the steps in it could be counted exactly.
    pub fn end_step(&mut self, is_exact: Option<bool>, viewers: Viewers, time: Timestamp) -> bool {
        if mem::replace(&mut self.viewers_joined, viewers.joined) != viewers.joined {
            self.has_paused = false;
            self.window_steps = 0;
        }
        self.window_steps += 1;
        let step_cost_ns = self.overhead_ns;
        let is_cheap = (step_cost_ns as f64) < time.ns_since(self.since) as f64 * MAX_SHARE;
        self.restart(time);
        let wanted = if self.has_paused { LATER_WINDOW_STEPS } else { FIRST_WINDOW_STEPS };
        let min_cost_ns =
            is_exact.map(|it| if it { MIN_COST_NS } else { MIN_COST_FOR_ESTIMATES_NS });
        let is_enough = self.window_steps >= wanted
            && min_cost_ns.is_some_and(|it| self.earlier_overhead_ns >= it);
        let pauses = is_enough && !is_cheap && viewers.allow_sampling;
        if pauses {
            // A window starts in the middle of a step, which is captured for nothing.
            self.pause(step_cost_ns * (LATER_WINDOW_STEPS + 1), time);
        }
        pauses
    }

    /// Whether a window that is in no step has cost enough.
    #[inline]
    pub fn has_cost_enough(&self, may_have_steps: bool) -> bool {
        let limit_ns = if may_have_steps { STEPLESS_WINDOW_COST_NS } else { WORKER_WINDOW_COST_NS };
        self.overhead_ns >= limit_ns
    }

    /// Ends such a window.
    pub fn pause_outside_steps(&mut self, viewers: Viewers, time: Timestamp) {
        self.viewers_joined = viewers.joined;
        self.pause(self.overhead_ns, time);
    }

    /// Whether it is time for the next window.
    pub fn is_pause_over(&self, viewers: Viewers, time: Timestamp) -> bool {
        let is_asked_for = !viewers.allow_sampling || viewers.joined != self.viewers_joined;
        self.paused_until.is_some_and(|until| time >= until || is_asked_for)
    }

    pub fn resume(&mut self, time: Timestamp) {
        self.paused_until = None;
        self.restart(time);
    }

    /// Whether to measure memory now, between windows.
    pub fn take_gauge(&mut self, time: Timestamp) -> bool {
        let is_due = time.ns_since(self.last_gauge) >= GAUGE_INTERVAL_NS;
        if is_due {
            self.last_gauge = time;
        }
        is_due
    }

    fn restart(&mut self, time: Timestamp) {
        self.earlier_overhead_ns += mem::take(&mut self.overhead_ns);
        self.since = time;
    }

    fn pause(&mut self, window_cost_ns: u64, time: Timestamp) {
        let usual_ns = (window_cost_ns as f64 / USUAL_SHARE) as u64;
        let shortest_ns = (window_cost_ns as f64 / MAX_SHARE) as u64;
        let pause_ns = usual_ns.min(LONG_PAUSE_NS.max(shortest_ns)).max(MIN_PAUSE_NS);
        self.paused_until = Some(Timestamp(time.0 + pause_ns));
        self.has_paused = true;
        self.window_steps = 0;
        self.last_gauge = time;
    }
}
