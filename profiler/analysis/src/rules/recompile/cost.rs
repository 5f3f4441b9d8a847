//! What recompilations cost. They are seen in every step, captured or not, so their share is of all.

use std::collections::BTreeMap;

use dltop_trace::ActivityId;

use crate::Finding;
use crate::rules::EndedSteps;

/// The steps of one activity after its warm-up.
#[derive(Clone, Default)]
pub(super) struct LaterSteps {
    count: f64,
    compile_ns: f64,
    /// Those that were timed, and their time without compilations.
    timed: f64,
    running_ns: f64,
}

impl LaterSteps {
    pub fn add(&mut self, steps: &EndedSteps, compile_ns: u64) {
        self.count += steps.count as f64;
        self.compile_ns += compile_ns as f64;
        if let Some(duration_ns) = steps.duration_ns {
            self.timed += steps.count as f64;
            self.running_ns += duration_ns.saturating_sub(compile_ns) as f64;
        }
    }

    /// A step that was not timed counts with the mean, and with its own compilations.
    fn total_ns(&self) -> f64 {
        self.compile_ns + self.running_ns * self.count / self.timed.max(1.0)
    }
}

/// Gives a finding its figures, from the number and the time of recompilations in activities.
pub(super) fn charge(
    finding: &mut Finding,
    costs: impl Iterator<Item = (ActivityId, (u64, u64))>,
    steps: &BTreeMap<ActivityId, LaterSteps>,
) {
    let mut by_activity = BTreeMap::<_, (f64, f64)>::new();
    for (activity, (count, time_ns)) in costs {
        let sum = by_activity.entry(activity).or_default();
        *sum = (sum.0 + count as f64, sum.1 + time_ns as f64);
    }
    let worst = by_activity.iter().rev().max_by(|a, b| a.1.0.total_cmp(&b.1.0));
    let Some((activity, &(count, time_ns))) = worst else { return };
    let Some(own) = steps.get(activity) else { return };
    let share = |time_ns: f64, whole_ns: f64| (time_ns / whole_ns.max(1.0)).min(1.0);
    finding.activity = Some(*activity);
    finding.activities = by_activity.keys().copied().collect();
    finding.is_of_all_steps = true;
    finding.activity_share = share(time_ns, own.total_ns());
    finding.share = share(
        by_activity.values().map(|(_, time_ns)| time_ns).sum(),
        steps.values().map(LaterSteps::total_ns).sum(),
    );
    finding.paid_ns = time_ns / own.count.max(1.0);
    finding.redundant_ops = count / own.count.max(1.0);
    finding.sites[0].calls = count;
}
