//! Figures for each step.

use std::collections::VecDeque;

use dltop_trace::ActivityId;

/// The steps and metric values kept for charts.
pub(crate) const KEPT: usize = 1024;

macro_rules! step_figures {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// What happened in a step, or in several together.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct StepFigures {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl StepFigures {
            /// Adds the figures of another step.
            pub fn add(&mut self, other: &Self) {
                $(self.$field = self.$field.saturating_add(other.$field);)*
            }

            /// The mean of the steps whose sum this is.
            pub fn per(&self, steps: u64) -> Self {
                Self { $($field: self.$field / steps.max(1),)* }
            }
        }
    };
}

step_figures! {
    /// The time on the clock, less the recorder's own.
    duration_ns,
    /// The time in ops of the model.
    forward_ns,
    /// The time in ops that compute gradients.
    backward_ns,
    /// The time in the optimiser's ops.
    optimizer_ns,
    /// The wait for batches.
    input_ns,
    /// The time in redundant ops, forward and backward.
    avoidable_ns,
    /// The time that the operation cache saved.
    absorbed_ns,
    /// Top-level ops that are neither views nor deliberate recomputation.
    working_ops,
    /// The working ops that are redundant.
    redundant_ops,
    /// The size of the working ops' results.
    result_bytes,
    /// Results that the operation cache returned.
    cache_hits,
    /// Results that the operation cache did not have.
    cache_misses,
    /// Blocks allocated from the system.
    allocations,
    /// Blocks allocated from a pool.
    reuses,
    /// The size of the blocks allocated from the system.
    allocated_bytes,
}

/// One step.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Step {
    /// The number of steps that its process finished before it.
    pub index: u64,
    /// The activity that it belongs to.
    pub activity: Option<ActivityId>,
    /// What happened in it.
    pub figures: StepFigures,
    /// The maximum of the bytes in live tensors during it.
    pub peak_bytes: u64,
    /// The bytes in live tensors at its end.
    pub live_bytes: u64,
    /// The bytes that the pool held idle at its end.
    pub pool_bytes: u64,
    /// The bytes that the operation cache held at its end.
    pub cache_bytes: u64,
    /// Whether it has no ops in the trace, as between two windows of a sampled recording. Nothing but
    /// its time is known then.
    pub is_skipped: bool,
    /// Whether its time was measured.
    pub is_timed: bool,
    /// Whether it is of its activity's warm-up.
    pub is_warm_up: bool,
}

/// Appends to a series that keeps its latest entries only.
pub(crate) fn append<T>(series: &mut VecDeque<T>, entry: T) {
    if series.len() == KEPT {
        series.pop_front();
    }
    series.push_back(entry);
}

/// Which part of a run an interval counts towards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    #[default]
    OutsideSteps,
    WarmUp,
    LaterSteps,
}

/// Some steps, such as those of one activity.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct StepLoop {
    /// How many of them were measured.
    pub steps: u64,
    /// Their sum.
    pub figures: StepFigures,
}

impl StepLoop {
    /// The mean per step of one of its figures.
    pub fn per_step(&self, total: u64) -> f64 {
        total as f64 / self.steps.max(1) as f64
    }
}
