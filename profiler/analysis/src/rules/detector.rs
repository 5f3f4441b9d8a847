//! The trait behind which every rule stands.

use std::sync::Arc;

use dltop_trace::{ActivityId, Timestamp};

use super::{FindingBuilder, Rule};
use crate::definitions::Definitions;
use crate::graph::Graph;
use crate::ranks::Standstill;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Finding, ProcessSummary};

/// Finds one rule's waste in one process. Every method is optional: a rule implements those for
/// what it reads.
///
/// | It reads | Methods |
/// |---|---|
/// | Each step's dataflow | [`check`](Self::check), and the three around it |
/// | Events as they come | [`event`](Self::event), and [`steps_ended`](Self::steps_ended) |
/// | Several processes | [`share`](Self::share) and [`check_run`](Self::check_run) |
///
/// It keeps what it needs of earlier steps in its own fields, whose size must be bounded.
pub(crate) trait Detector: Clone + Default + Send {
    /// The rules that it registers.
    const RULES: &[Rule];

    /// How much of a process's run one instance sees.
    const LIFETIME: Lifetime = Lifetime::Part;

    /// What it keeps of a process for [`Self::check_run`]. Most rules keep `()`.
    type Shared: Clone + Default + Send;

    /// Sees an event as it comes, with the part of the run that is under way.
    #[inline]
    fn event(&mut self, _event: &Event, _part: Part, _context: &Context) {}

    /// Sees each step end, captured or not.
    fn steps_ended(&mut self, _steps: &EndedSteps) {}

    /// Sees a graph as soon as its interval ends, and may add to the interval's figures. The graph
    /// does not yet know what the next interval does with its results.
    fn interval_ended(&mut self, _graph: &mut Graph, _definitions: &Definitions) {}

    /// Whether it can check a graph. Its figures per step rest on the graphs that it can.
    fn can_check(&self, _graph: &Graph) -> bool {
        true
    }

    /// Looks for waste in a graph, after the next interval has ended too.
    fn check(&mut self, _graph: &Graph, _definitions: &Definitions) {}

    /// Sees a graph that it has declined to check, or one that lies between its steps.
    fn observe(&mut self, _graph: &Graph) {}

    /// Sees every graph that it does not check, the warm-up's too. Advice at a line must be safe
    /// for that line's callers in these graphs as well.
    fn note_callers(&mut self, _graph: &Graph, _definitions: &Definitions) {}

    /// Events are missing here, so what came before must not be compared with what follows.
    fn gap(&mut self) {}

    /// The steps so far were only set-up. With [`Lifetime::Part`] it is replaced, and not told.
    fn withdraw_steps(&mut self) {}

    /// Its findings so far. A live run asks again and again.
    fn findings(&self, _builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        Vec::new()
    }

    /// What it has seen so far, in terms that hold outside the process.
    fn share(&self, _definitions: &Definitions) -> Self::Shared {
        Self::Shared::default()
    }

    /// A worker is dropped from the list of processes. Adds its data to that of later workers.
    fn fold_worker(_worker: &Self::Shared, _later_workers: &mut [&mut Self::Shared]) {}

    /// Adds, changes or removes findings in view of all processes. The main ones come first.
    fn check_run(_processes: &mut [ProcessView<'_, Self::Shared>]) {}
}

/// One step, or several in a row that were only counted.
pub(crate) struct EndedSteps {
    pub activity: ActivityId,
    pub part: Part,
    pub count: u64,
    /// When they began and how long they took, if they were timed.
    pub start: Option<Timestamp>,
    pub duration_ns: Option<u64>,
    pub end: Timestamp,
}

/// How much of a process's run one instance of a detector sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// One [`Part`]. Only the measured part's instance gives findings, so warm-up is left out.
    Part,
    /// All of it.
    Process,
}

/// One process of a run, as [`Detector::check_run`] sees it.
pub(crate) struct ProcessView<'a, Shared> {
    pub summary: &'a mut ProcessSummary,
    pub shared: &'a Shared,
    /// When its recording began and ended, in nanoseconds since 1970.
    pub began_unix_ns: u64,
    pub ended_unix_ns: u64,
    /// How the whole command ended, if it has.
    pub end: Option<dltop_trace::SessionEnd>,
    /// Where the run's processes stand still.
    pub standstills: &'a [Arc<Standstill>],
}
