//! What watching costs an op besides the time that the probe can measure.
//!
//! Torch prepares each callback outside the probe's own clocks, and the probe's code and tables push
//! the program's out of the processor's caches. Both depend on the speed of the machine and the state
//! of its caches, as the probe's work does, so they are estimated from that.

/// The unmeasured cost within each op, and that before a top-level op or a range, in percent of the
/// median time for recording a top-level op's end. The benchmark's `reported` rows check them.
const INSIDE_PERCENT: u64 = 80;
const BEFORE_PERCENT: u64 = 440;
/// The time for writing more inner ops than this is left out of that median, as it would be most of it.
pub const MAX_USUAL_INNER_OPS: u64 = 8;

#[derive(Default)]
pub struct CallbackCost {
    median_ns: u64,
}

impl CallbackCost {
    /// Moves a little towards the time that one more op's end took to record.
    pub fn learn(&mut self, measured_ns: u64) {
        let step = self.median_ns / 64 + 1;
        self.median_ns = if measured_ns > self.median_ns {
            self.median_ns + step
        } else {
            self.median_ns.saturating_sub(step)
        };
    }

    /// The part of an op's time that watching it and its inner ops has cost. It is half at most, as
    /// the callbacks of many like inner ops find their code in the caches.
    pub fn inside(&self, duration_ns: u64, inner_ops: u64) -> u64 {
        ((1 + inner_ops) * self.median_ns * INSIDE_PERCENT / 100).min(duration_ns / 2)
    }

    /// The same for the time between two top-level ops, in which so many ranges have begun. It is
    /// three quarters at most.
    pub fn between(&self, duration_ns: u64, ranges: u64) -> u64 {
        ((1 + ranges) * self.median_ns * BEFORE_PERCENT / 100).min(duration_ns / 4 * 3)
    }
}
