//! Records that mostly come from other tools' traces.

use serde::{Deserialize, Serialize};

use super::NameId;

/// Part of a file could not be read, or part of a job could not be watched.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flaw {
    /// What and where, in one clause.
    pub text: String,
    /// How many events were lost, as far as they can be counted.
    pub lost_events: u64,
}

/// A container that the original tool counts as an op, such as a node of the backward graph. This
/// record follows its [`Range`](super::Range), and the ops inside it count as top-level ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OuterOp {
    /// Its name.
    pub name: NameId,
    /// How long it ran, with the ops inside it.
    pub duration_ns: u64,
    /// How long it ran, without the ops inside it.
    pub self_ns: u64,
}

/// Who recorded a process, and where. Exports leave these names out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    /// The machine's name.
    pub host: Option<String>,
    /// The user's name.
    pub user: Option<String>,
}
