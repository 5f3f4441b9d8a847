//! Spaces samples: closely in an activity's first steps, so that a short run has enough, and then
//! within a budget of processor time.

use dltop_trace::Timestamp;

const SHORTEST_NS: u64 = 500_000;
const USUAL_NS: u64 = 5_000_000;
/// A round that came much later would be taken for a stop of the process.
const LONGEST_NS: u64 = 300_000_000;
/// An interval is this fraction of the time since the latest activity ended its first step.
const INTERVALS_SO_FAR: u64 = 64;
/// The share of a core that sampling may take. Where the program uses every core, it loses that much.
const BUDGET: f64 = 0.007;
/// The part of that which is saved up for first steps, and the most that can be.
const SAVED: f64 = 0.001;
const MAX_CREDIT_NS: f64 = 80e6;
/// A worker has no steps, and may live for one short epoch.
const WORKERS_CREDIT_NS: f64 = 10e6;

/// When to sample.
pub struct Pace {
    is_in_a_worker: bool,
    activities: usize,
    activity_began: Option<Timestamp>,
    last: Timestamp,
    credit_ns: f64,
    /// The mean of the latest rounds.
    cost_ns: f64,
    random: u64,
}

impl Pace {
    /// For a sampler that starts at `time`.
    pub fn new(time: Timestamp, is_in_a_worker: bool) -> Self {
        Self {
            is_in_a_worker,
            activities: 0,
            activity_began: None,
            last: time,
            credit_ns: if is_in_a_worker { WORKERS_CREDIT_NS } else { MAX_CREDIT_NS },
            cost_ns: 0.0,
            random: 1,
        }
    }

    /// A compilation is under way. The reserve is kept for the steps that follow it.
    pub fn hold_back(&mut self) {
        self.activity_began = None;
    }

    /// A compilation has ended. The steps that follow may be far shorter than it.
    pub fn begin_again(&mut self, time: Timestamp) {
        self.activity_began = Some(time).filter(|_| self.activities > 0);
    }

    /// How long to wait after a round of samples that took `cost_ns` of processor time. `activities`
    /// counts those that have ended a step.
    pub fn next_ns(&mut self, time: Timestamp, cost_ns: u64, activities: usize) -> u64 {
        if std::mem::replace(&mut self.activities, activities) < activities {
            self.activity_began = Some(time);
        }
        let earned_ns = time.ns_since(std::mem::replace(&mut self.last, time)) as f64 * BUDGET;
        // A round that meets new files is costly once, and must not leave a long hole after it.
        let cost_ns = (cost_ns as f64).min((2.0 * self.cost_ns).max(USUAL_NS as f64 / 10.0));
        self.credit_ns = (self.credit_ns + earned_ns - cost_ns).min(MAX_CREDIT_NS);
        // The last round's cost alone would tie a sample's weight to what the one before it saw.
        self.cost_ns += (cost_ns - self.cost_ns) / 8.0;
        let budgeted_ns = ((self.cost_ns / (BUDGET - SAVED)) as u64).clamp(USUAL_NS, LONGEST_NS);
        let mean_ns = match self.activity_began {
            _ if self.credit_ns <= 0.0 => budgeted_ns,
            _ if self.is_in_a_worker => USUAL_NS,
            Some(began) => {
                (time.ns_since(began) / INTERVALS_SO_FAR).clamp(SHORTEST_NS, budgeted_ns)
            }
            None => budgeted_ns,
        };
        // A fixed interval could keep time with the steps, and always meet the same line.
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        mean_ns / 2 + (self.random >> 33) % mean_ns
    }
}
