//! The rules. Each has a file with its detection, its message and its page.

mod alloc_in_loop;
mod callers;
mod dead_result;
mod frozen_casts;
mod growing_concat;
mod host_sync;
pub(crate) mod imported;
pub(crate) mod input_wait;
pub(crate) mod judge;
mod memory_growth;
pub(crate) mod nan_origin;
mod plan_rebuild;
pub(crate) mod repeated_load;
pub(crate) mod repeats;
pub(crate) mod tally;
mod temporaries;

use crate::Finding;
use crate::definitions::Definitions;
use crate::graph::Graph;
use judge::{Basis, Judge};

/// What `dltop explain` says of a rule.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Page {
    /// Its name in reports.
    pub name: &'static str,
    /// What it finds, in one sentence.
    pub about: &'static str,
    /// When it fires.
    pub fires: &'static str,
    /// When it stays quiet.
    pub quiet: &'static str,
    /// How its saving is worked out.
    pub saving: &'static str,
    /// Code that has the waste.
    pub before: &'static str,
    /// The same without it.
    pub after: &'static str,
}

macro_rules! rules {
    ($($(#[$doc:meta])* $rule:ident => $page:path,)*) => {
        /// A kind of waste.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $($(#[$doc])* $rule,)*
        }

        impl Rule {
            /// Every rule.
            pub const ALL: &[Self] = &[$(Self::$rule),*];

            /// Its page.
            pub fn page(self) -> &'static Page {
                match self {
                    $(Self::$rule => &$page,)*
                }
            }
        }
    };
}

rules! {
    /// One result is computed several times within a step.
    RepeatedOp => repeats::REPEATED_OP,
    /// One result is computed anew in every step.
    StepInvariant => repeats::STEP_INVARIANT,
    /// Scratch memory is taken anew on each pass of a loop.
    AllocInLoop => alloc_in_loop::PAGE,
    /// A chain of elementwise ops makes large results that are read once.
    Temporaries => temporaries::PAGE,
    /// An unchanged file or resource is loaded again.
    RepeatedLoad => repeated_load::PAGE,
    /// An op works out the same plan again and again.
    PlanRebuild => plan_rebuild::PAGE,
    /// Nothing reads a result, or most of one.
    DeadResult => dead_result::PAGE,
    /// A concatenation copies its own ever longer result.
    GrowingConcat => growing_concat::PAGE,
    /// Many numbers are read from the device one by one.
    HostSync => host_sync::PAGE,
    /// Live memory climbs step by step.
    MemoryGrowth => memory_growth::PAGE,
    /// Steps wait for their data.
    InputWait => input_wait::PAGE,
    /// An op makes a NaN, or one comes in with the data.
    NanOrigin => nan_origin::PAGE,
}

impl Rule {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        self.page().name
    }

    /// What it finds, in one sentence.
    pub fn about(self) -> &'static str {
        self.page().about
    }

    /// Whether its findings are made of redundant ops.
    pub fn finds_repeats(self) -> bool {
        matches!(self, Self::RepeatedOp | Self::StepInvariant)
    }

    /// Whether a faster or slower machine can make its findings come and go.
    pub fn depends_on_time(self) -> bool {
        self == Self::InputWait
    }
}

/// A rule that reads graphs.
trait Detector: Send {
    /// Whether it can judge a graph. Its figures per step rest on those that it can.
    fn can_judge(&self, _graph: &Graph) -> bool {
        true
    }

    fn review(&mut self, graph: &Graph, definitions: &Definitions);

    /// Sees a graph that it does not judge: one between its steps, or one that it has declined.
    fn glance(&mut self, _graph: &Graph) {}

    /// Sees every graph that it does not judge, the warm-up's too. Advice at a line must be safe
    /// for the callers of that line in them as well.
    fn note_callers(&mut self, _graph: &Graph, _definitions: &Definitions) {}

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding>;
}

/// The rules that read graphs, for one part of a run.
pub(crate) struct Detectors(Vec<(Box<dyn Detector>, Basis)>);

impl Default for Detectors {
    fn default() -> Self {
        // Where two could claim a site, the one that saves more of its time comes first.
        let all: Vec<Box<dyn Detector>> = vec![
            Box::<dead_result::DeadResults>::default(),
            Box::<growing_concat::GrowingConcats>::default(),
            Box::<alloc_in_loop::AllocsInLoops>::default(),
            Box::<temporaries::Temporaries>::default(),
            Box::<plan_rebuild::PlanRebuilds>::default(),
            Box::<frozen_casts::FrozenCasts>::default(),
            Box::<host_sync::HostSyncs>::default(),
            Box::<memory_growth::MemoryGrowth>::default(),
            Box::<input_wait::InputWaits>::default(),
        ];
        Self(all.into_iter().map(|detector| (detector, Basis::default())).collect())
    }
}

impl Detectors {
    pub fn review(&mut self, graph: &Graph, definitions: &Definitions) {
        for (detector, basis) in &mut self.0 {
            if detector.can_judge(graph) {
                basis.add(&graph.stretch);
                detector.review(graph, definitions);
            } else {
                detector.glance(graph);
                detector.note_callers(graph, definitions);
            }
        }
    }

    pub fn glance(&mut self, graph: &Graph) {
        self.0.iter_mut().for_each(|(detector, _)| detector.glance(graph));
    }

    pub fn note_callers(&mut self, graph: &Graph, definitions: &Definitions) {
        self.0.iter_mut().for_each(|(detector, _)| detector.note_callers(graph, definitions));
    }

    pub fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        let hear = |(detector, basis): &(Box<dyn Detector>, Basis)| {
            judge.hear_next(basis);
            detector.findings(judge)
        };
        self.0.iter().flat_map(hear).collect()
    }
}
