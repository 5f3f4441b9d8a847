//! Figures for each step.

use std::collections::VecDeque;

/// The steps and metric values kept for charts.
const KEPT: usize = 1024;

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
    /// Those of them that are redundant.
    redundant_ops,
    /// The size of the working ops' results.
    result_bytes,
    /// Results that the operation cache returned.
    cache_hits,
    /// Results that it did not have.
    cache_misses,
    /// Blocks taken from the system.
    allocations,
    /// Blocks taken from a pool.
    reuses,
    /// The size of the blocks taken from the system.
    allocated_bytes,
}

/// One step.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Step {
    /// The number of steps that its process finished before it.
    pub index: u64,
    /// What happened in it.
    pub figures: StepFigures,
    /// The most memory that tensors held at once during it.
    pub peak_bytes: u64,
    /// What the pool held idle at its end.
    pub pool_bytes: u64,
    /// What the operation cache held at its end.
    pub cache_bytes: u64,
}

/// Appends to a series that keeps its latest entries only.
pub(crate) fn append<T>(series: &mut VecDeque<T>, entry: T) {
    if series.len() == KEPT {
        series.pop_front();
    }
    series.push_back(entry);
}

/// Which part of a run a stretch of it counts towards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    OutsideSteps,
    WarmUp,
    LaterSteps,
}

impl Part {
    /// The part that the figures of a run rest on, and how many steps that is.
    pub fn measured(steps: u64, warm_up_steps: u64) -> (Self, u64) {
        match steps {
            0 => (Self::OutsideSteps, 1),
            _ if steps <= warm_up_steps => (Self::WarmUp, steps),
            _ => (Self::LaterSteps, steps - warm_up_steps),
        }
    }
}
