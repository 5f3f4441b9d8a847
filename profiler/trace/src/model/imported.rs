//! What only the traces of other tools have to say.

use serde::{Deserialize, Serialize};

use super::NameId;

/// Part of a file could not be read, or part of a job could not be watched.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flaw {
    /// What and where, in one clause.
    pub text: String,
    /// How many events that cost, as far as they can be counted.
    pub lost_events: u64,
}

/// Something that its tool counts as an op, but that only holds others: a node of the backward
/// graph, say. It follows its [`Range`](super::Range), and the ops inside it are top-level ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OuterOp {
    /// Its name.
    pub name: NameId,
    /// How long it ran, with the ops inside it.
    pub duration_ns: u64,
    /// How long without them.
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
