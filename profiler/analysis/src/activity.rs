//! The parts of a run that have steps of their own.

use std::fmt;
use std::sync::Arc;

use dltop_trace::ActivityId;
use serde::Serialize;

use crate::profile::Durations;
use crate::time::Account;
use crate::{Place, Step, StepLoop};

/// What an activity does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ActivityKind {
    /// It updates weights.
    Training,
    /// It does not: validation, a rollout, generation or a server's requests.
    Inference,
    /// It is a test, or a step loop inside one.
    Test,
}

impl fmt::Display for ActivityKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Training => "training",
            Self::Inference => "inference",
            Self::Test => "test",
        })
    }
}

/// The steps of one loop, of one kind of request or of one test.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Activity {
    /// Tells it from the others of its process.
    pub id: ActivityId,
    /// What it does.
    pub kind: ActivityKind,
    /// The test that it belongs to.
    pub test: Option<Arc<str>>,
    /// Its loop, or for requests and tests a line in their function.
    pub site: Option<Place>,
    /// The innermost line of the user's own code on the way there.
    pub user_site: Option<Place>,
    /// Whether its steps are calls with no loop around them, as a server's are.
    pub is_requests: bool,
    /// All its steps, with its warm-up.
    pub steps: u64,
    /// Those of them whose ops were recorded.
    pub captured_steps: u64,
    /// Those that its figures per step rest on: the captured ones after its warm-up, or with none,
    /// the warm-up.
    pub measured: StepLoop,
    /// Whether the rules have judged those. They pass over a warm-up where there are later steps.
    pub is_judged: bool,
    /// The mean time of a step after its warm-up, captured or not.
    pub step_ns: Option<f64>,
    /// The times that make up that mean.
    pub durations: Durations,
    /// The time of all its steps.
    pub total_ns: u64,
    /// Where the time of its steps after the warm-up went, if they were sampled.
    pub time: Option<Arc<Account>>,
    /// The most memory that tensors held in the measured steps, in bytes.
    pub peak_bytes: u64,
    /// Its latest steps, the oldest first.
    pub timeline: Vec<Step>,
}

impl Activity {
    /// Where its steps' time went, if samples enough have fallen in them to say.
    pub fn telling_time(&self) -> Option<&Account> {
        self.time.as_deref().filter(|account| account.is_telling())
    }

    /// The time within which `share` of its steps ended, if enough were timed to have one beyond that.
    pub fn percentile(&self, share: f64) -> Option<u64> {
        let is_measured = self.durations.calls() as f64 * (1.0 - share) > 0.999;
        self.durations.percentile(share).filter(|_| is_measured)
    }

    /// Whether both are the same activity of two processes, such as two ranks.
    pub fn is_like(&self, other: &Self) -> bool {
        let same_line = |a: &Option<Place>, b: &Option<Place>| match (a, b) {
            (Some(a), Some(b)) => a.same_line(b),
            _ => a.is_none() && b.is_none(),
        };
        (self.kind, &self.test) == (other.kind, &other.test)
            && same_line(&self.site, &other.site)
            && same_line(&self.user_site, &other.user_site)
    }
}
