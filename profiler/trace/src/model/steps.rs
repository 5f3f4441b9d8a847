//! Steps, the activities that they belong to, and tests.

use serde::{Deserialize, Serialize};

use super::{ActivityId, NameId, StackId, ThreadId, Timestamp};

/// A step begins. Ops between a [`StepEnd`] and the next `StepBegin` belong to no step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepBegin {
    /// The number of steps that the process finished before this one.
    pub index: u64,
    /// When.
    pub time: Timestamp,
}

/// The open step ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepEnd {
    /// What made it a step.
    pub cause: StepCause,
    /// A stack inside the loop of which the step was an iteration.
    pub stack: Option<StackId>,
    /// The line of that loop, which is in the stack's innermost frame. When absent, the loop is
    /// the innermost one around the stack.
    pub loop_line: Option<u32>,
    /// The recorder's own time within the step, which every figure excludes.
    pub overhead_ns: u64,
    /// When.
    pub time: Timestamp,
    /// The activity that it belongs to. When absent, each loop is an activity.
    #[serde(deserialize_with = "crate::appended")]
    pub activity: Option<ActivityId>,
    /// When it started, which is before its [`StepBegin`] if it overlaps another thread's step.
    #[serde(deserialize_with = "crate::appended")]
    pub start: Option<Timestamp>,
    /// The thread that ran it. When absent, it is that of the last forward op.
    #[serde(deserialize_with = "crate::appended")]
    pub thread: Option<ThreadId>,
}

impl StepEnd {
    /// The end of a step of which only the cause is known.
    pub fn new(cause: StepCause, time: Timestamp) -> Self {
        let (stack, loop_line, activity, start, thread) = Default::default();
        Self { cause, stack, loop_line, overhead_ns: 0, time, activity, start, thread }
    }
}

open_enum! {
    /// What made an interval of a run a step.
    StepCause {
        /// It was not a step after all: it only set things up, or the recording ended in it.
        Abandoned = 0,
        /// The program marked it.
        Explicit = 1,
        /// It belongs to an activity that has updated weights.
        Optimizer = 2,
        /// It was an iteration of a loop that runs a model.
        Loop = 3,
        /// It was an iteration of a loop that runs no model. Such steps stop counting once a step
        /// of another kind follows: they only prepared for it.
        BareLoop = 4,
        /// It was a call that runs a model with no loop around it, such as a server's request.
        Call = 5,
        /// It was a test, or a part of one that lies outside the test's step loops.
        Test = 6,
    }
}

/// Steps that have no ops of their own in the trace: they went by between two windows, or beside
/// another thread's training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CountedSteps {
    /// The index of the first.
    pub index: u64,
    /// How many.
    pub steps: u64,
    /// How long they took together, if that was measured.
    pub duration_ns: Option<u64>,
    /// The activity that they belong to.
    pub activity: ActivityId,
    /// As in [`StepEnd`].
    pub cause: StepCause,
    /// As in [`StepEnd`].
    pub stack: Option<StackId>,
    /// As in [`StepEnd`].
    pub loop_line: Option<u32>,
    /// When they were counted.
    pub time: Timestamp,
    /// As in [`StepEnd`].
    #[serde(deserialize_with = "crate::appended")]
    pub thread: Option<ThreadId>,
}

/// Says which steps a [`StepRevision`] may yet join. It holds until the next record of its kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepDoubts {
    /// Each index from which steps may be joined, in rising order. An index is first listed before
    /// its step ends.
    pub from: Vec<u64>,
    /// The one of those from which they probably will be.
    pub likely: Option<u64>,
}

/// Takes back the latest steps. The next step to end has the index of the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepRevision {
    /// The index of the first.
    pub from: u64,
    /// Whether they, and the ops between them, join the interval under way. If not, they were all
    /// the steps so far, and only set things up.
    pub joins: bool,
}

/// A sampled recording stops or resumes capturing ops here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    /// How many steps of the latest activity went by. The probe writes [`CountedSteps`] instead.
    pub steps: u64,
    /// How long they took together.
    pub duration_ns: u64,
    /// When the last of them ended.
    pub time: Timestamp,
}

/// A test begins or ends, between two steps. The steps in between are the test's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Test {
    /// The name of the test that begins. When absent, the test under way ends.
    pub name: Option<NameId>,
    /// When.
    pub time: Timestamp,
}
