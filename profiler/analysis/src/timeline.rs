//! Figures for each step.

use std::collections::VecDeque;

use crate::nesting::Level;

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
    /// Whether it went by between two windows of a sampled recording, so that only its time and
    /// the memory at its end are known.
    pub is_skipped: bool,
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

/// The steps of one loop, such as a run's training loop or its validation loop.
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

/// Further loops count as the last of these.
const MAX_STEP_LOOPS: usize = 256;

#[derive(Default)]
pub(crate) struct StepLoops {
    levels: Vec<Option<Level>>,
    by_part: [Vec<StepLoop>; 3],
    latest: usize,
}

impl StepLoops {
    /// The number of the innermost of `levels`, of which a step has just been a pass.
    pub fn number(&mut self, levels: &[Level]) -> usize {
        let level = levels.last().copied();
        let known = self.levels.iter().position(|known| *known == level);
        if known.is_none() && self.levels.len() < MAX_STEP_LOOPS {
            self.levels.push(level);
        }
        self.latest = known.unwrap_or(self.levels.len() - 1);
        self.latest
    }

    /// The number of the loop that the last step was a pass of.
    pub fn latest(&self) -> usize {
        self.latest
    }

    pub fn count(&mut self, number: usize, part: Part, figures: &StepFigures) {
        let loops = &mut self.by_part[part as usize];
        loops.resize(loops.len().max(number + 1), StepLoop::default());
        loops[number].steps = if part == Part::OutsideSteps { 1 } else { loops[number].steps + 1 };
        loops[number].figures.add(figures);
    }

    pub fn list(&self, part: Part) -> Vec<StepLoop> {
        self.by_part[part as usize].clone()
    }
}
