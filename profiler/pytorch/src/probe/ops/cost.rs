//! What watching costs an op besides the time that the probe can measure.
//!
//! Torch boxes each op's arguments and results for the callback, outside the probe's own clocks.
//! That depends on the speed of the machine and the state of its caches, as the probe's work does,
//! so it is estimated from that.

/// An op's unmeasured cost over the median time for recording a top-level op's end. It is on the
/// low side of what the benchmark's workloads show, so that no saving is hidden.
const RATIO: f64 = 0.6;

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

    pub fn estimate_ns(&self) -> u64 {
        (self.median_ns as f64 * RATIO) as u64
    }

    /// A duration less an estimated cost, which is never taken for more than three quarters of it.
    pub fn without(duration_ns: u64, cost_ns: u64) -> u64 {
        duration_ns - cost_ns.min(duration_ns / 4 * 3)
    }
}
