//! The structure of a source file, for a trace that holds no source.

use serde::{Deserialize, Serialize};

use super::NameId;

/// Where a file's loops and functions lie, without its text. It takes the place of a
/// [`Source`](super::Source).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skeleton {
    /// The path, as frames give it.
    pub file: NameId,
    /// The loops and functions. Each comes before those nested in it.
    pub blocks: Vec<Block>,
    /// The lines of each `while`, `break` and `return`.
    pub exits: Vec<u32>,
}

/// A loop or a function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    /// Its kind.
    pub kind: BlockKind,
    /// A function's name, and otherwise empty.
    pub name: String,
    /// The line by which it is identified.
    pub line: u32,
    /// The line and the byte in it, both from 1, at which it starts.
    pub start: (u32, u32),
    /// The line and the byte just past its end.
    pub end: (u32, u32),
}

open_enum! {
    /// What a [`Block`] is.
    BlockKind {
        /// A function with a name.
        Function = 0,
        /// A lambda or a closure.
        Anonymous = 1,
        /// A loop.
        Loop = 2,
        /// A loop that has a frame of its own in some versions of Python.
        Comprehension = 3,
    }
}
