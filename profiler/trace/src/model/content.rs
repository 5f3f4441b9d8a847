//! What a few elements of an op's tensors show. No element's value is stored.

use serde::{Deserialize, Serialize};

use super::OpId;

/// What was read in the tensors of the op in the next [`Op`](super::Op) record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    /// The op.
    pub op: OpId,
    /// What was found.
    pub facts: Vec<Fact>,
}

/// One thing that a [`Content`] says. A new kind needs a record of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    /// A batch enters a model whose weights are not being trained.
    Samples {
        /// Which of the op's inputs it is.
        input: u32,
        /// A hash of part of each sample, under a key that the trace does not hold.
        hashes: Vec<u64>,
    },
    /// That model's results reach an op that is trained, or random.
    Results {
        /// Which of the op's inputs they are.
        input: u32,
        /// One for each sample.
        sketches: Vec<Sketch>,
    },
    /// See [`Growth`].
    Growth(Growth),
    /// See [`Padding`].
    Padding(Padding),
    /// A loss ignores some of its targets.
    Ignored {
        /// How many.
        targets: u64,
    },
}

/// Stands for some numbers, so that they can be compared within rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sketch {
    /// Their sum, under fixed weights of either sign.
    pub projection: f32,
    /// Their Euclidean norm.
    pub norm: f32,
}

/// An op's result is longer than it was in the last call with the same weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Growth {
    /// The length of the axis that has grown, as it was.
    pub old_length: u64,
    /// Its length now.
    pub length: u64,
    /// Whether the position that was last then holds the same numbers now, if they were compared.
    pub keeps_prefix: Option<bool>,
}

/// How much of a batch of sequences is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Padding {
    /// Whether attention masks the rest. Otherwise the rest only repeats one token.
    pub is_masked: bool,
    /// Whether attention also hides later positions from earlier ones.
    pub is_causal: bool,
    /// The positions of each sequence, with its padding.
    pub length: u64,
    /// The number of sequences.
    pub sequences: u64,
    /// The positions in use in the longest.
    pub longest: u64,
    /// The positions in use in all.
    pub used: u64,
}
