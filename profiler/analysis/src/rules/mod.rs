//! The rules. Each has one file, or one folder, with its page, its [`Detector`], its evidence and
//! its wording.

mod alloc_in_loop;
mod checkpoint_stall;
mod dead_result;
mod duplicate_data;
mod epoch_invariant;
mod frozen_casts;
mod gc_pause;
mod gradient_explosion;
mod graph_break;
mod growing_concat;
mod hang;
mod host_sync;
mod input_wait;
mod memory_growth;
mod nan_origin;
mod out_of_memory;
mod padding;
mod plan_rebuild;
mod prefix_recompute;
mod python_time;
mod rank_divergence;
mod recompile;
mod redundant_collective;
mod repeated_load;
mod repeats;
mod resident_growth;
mod slow_setting;
mod stale_gradient;
mod straggler;
mod suspect_loss;
mod temporaries;
mod unbatched_loop;
mod untrained_parameter;
mod unused_graph;
mod wrong_mode;

// What the rules have in common.
mod builder;
mod callers;
mod calls;
mod detector;
mod learning;
mod registry;
mod replicas;
mod rule;
mod sampled;
mod sequences;
mod tally;

pub use builder::TOO_FEW_STEPS;
pub(crate) use builder::{FindingBuilder, Scale};
pub(crate) use detector::EndedSteps;
use detector::{Detector, Lifetime, ProcessView};
pub use nan_origin::{FlawedOp, NanOrigin, TensorStatistics};
pub use repeats::Repetition;
pub(crate) use repeats::{MIN_COMPARABLE_STEPS, Repeat, Repeats};
use rule::{Category, Spec};
pub use rule::{Needs, Page, Rule};
pub use straggler::Straggling;
pub(crate) use tally::Longest;

use crate::Finding;
use crate::definitions::Definitions;
use crate::device::Spent;
use crate::graph::Graph;
use crate::process::Digest;
use crate::resolve::{Context, Event};
use crate::timeline::Part;

/// Why the rules on `torch.compile` are unchecked in a trace that an older probe wrote.
const NO_COMPILATIONS: &str = "the trace does not show what was compiled";

/// The same for the rules on ranks.
const NO_COLLECTIVES: &str = "the trace does not show collectives";

// If two detectors find waste at one site, the earlier gets it. So those that save more come first,
// but for `unbatched-loop`, which takes what the rules for particular ops in such loops leave.
registry::registry! {
    repeats::Repeats,
    epoch_invariant::EpochInvariants,
    prefix_recompute::PrefixRecomputes,
    padding::Paddings,
    dead_result::DeadResults,
    growing_concat::GrowingConcats,
    alloc_in_loop::AllocsInLoops,
    temporaries::Temporaries,
    plan_rebuild::PlanRebuilds,
    frozen_casts::FrozenCasts,
    host_sync::HostSyncs,
    unbatched_loop::UnbatchedLoops,
    unused_graph::UnusedGraphs,
    memory_growth::MemoryGrowth,
    resident_growth::ResidentGrowth,
    out_of_memory::OutOfMemory,
    repeated_load::RepeatedLoads,
    recompile::Recompilations,
    graph_break::GraphBreaks,
    input_wait::InputWaits,
    python_time::PythonTimes,
    gc_pause::GcPauses,
    checkpoint_stall::CheckpointStalls,
    slow_setting::SlowSettings,
    redundant_collective::RedundantCollectives,
    straggler::Stragglers,
    hang::Hangs,
    gradient_explosion::GradientExplosions,
    nan_origin::NanOrigins,
    untrained_parameter::UntrainedParameters,
    stale_gradient::StaleGradients,
    suspect_loss::SuspectLosses,
    wrong_mode::WrongModes,
    rank_divergence::RankDivergences,
    duplicate_data::DuplicateData,
}

impl Detectors {
    /// The detector of repeats. The totals and the profile count the redundant ops that it finds.
    pub fn repeats(&self) -> &Repeats {
        self.repeats.of(Part::LaterSteps)
    }
}
