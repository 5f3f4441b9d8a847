//! The changes to a program that remove waste.

use std::sync::Arc;

use dltop_frameworks::{FusedOp, Optimization};
use serde::Serialize;

use super::Place;

/// The change that would remove a finding's waste. It is made at the finding's sites, and "the
/// loop" is [`Finding::the_loop`](super::Finding::the_loop).
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Remedy {
    /// Move it above the loop, in which nothing that it reads changes.
    Hoist {
        /// How many results must be kept. An inner loop may give it several.
        distinct_results: u64,
        /// Whether the loop assigns to its variable elsewhere too.
        needs_new_name: bool,
    },
    /// Allocate the buffer once, above the loop.
    HoistBuffer {
        /// Whether each pass must fill it again.
        needs_refill: bool,
    },
    /// Keep the result until an input changes, which is seldom.
    KeepUntilChanged,
    /// Pass the first caller's result to the second.
    Share {
        /// Where the first caller's path parts from the second's.
        first: Place,
        /// Where the second's parts from the first's.
        second: Place,
    },
    /// Compute it once and keep it. There is no loop to move it above.
    Keep,
    /// Leave it: the program does it on purpose, as checkpointing recomputes to save memory.
    Deliberate,
    /// Convert the frozen weights to autocast's type once.
    CastWeights,
    /// Do not compute a result that nothing reads.
    Skip {
        /// The last op of the unused chain.
        result: Place,
        /// Whether some of its calls are read.
        is_conditional: bool,
    },
    /// Slice the inputs in place of the result.
    SliceFirst {
        /// The first op that can be given a slice.
        op: Arc<str>,
        /// Where that op is called.
        site: Place,
        /// The module that it runs in.
        scope: Option<Arc<str>>,
        /// Whether the same call runs ops before it, which need the whole input.
        needs_split: bool,
    },
    /// Tell attention not to return its weights.
    SkipAttentionWeights,
    /// Compute only the gradients that are read.
    SkipGradients {
        /// A result that could be detached to that end.
        detach: Option<Place>,
    },
    /// Collect the parts in a list, and concatenate them after the loop.
    JoinOnce,
    /// Allocate the whole result before the loop, and write each part into its slice.
    Preallocate,
    /// Replace the loop's calls with one call on the whole batch.
    Batch,
    /// Compute a frozen model's result once for each sample, and look it up in later epochs.
    CacheResults,
    /// Keep what a causal model has computed of the prefix, and give it only the new positions.
    CachePrefix,
    /// Run it with gradients off.
    NoGrad {
        /// Whether other steps differentiate the same calls.
        is_conditional: bool,
    },
    /// Pad each batch only to its longest sequence.
    PadToLongest,
    /// Batch sequences of like length together.
    Bucket,
    /// Use fused and in-place ops.
    Fuse {
        /// The ops that each replace several.
        fused: Vec<FusedOp>,
        /// The ops that can write into their input.
        in_place: Vec<Arc<str>>,
    },
    /// Keep the numbers as tensors, and read them from the device together.
    ReadOnce,
    /// Detach a result that keeps its graph alive.
    Detach {
        /// The op that carries the graph into the next step, if one does.
        site: Option<Place>,
    },
    /// Compile for shapes that change.
    DynamicShapes,
    /// Give a compiled function a tensor in place of a Python number.
    PassAsTensor,
    /// Give the data loader workers, or more of them.
    AddWorkers,
    /// Index whole batches out of data that is in memory, and not its rows one by one.
    SliceBatches,
    /// Keep the data loader's workers from one epoch to the next.
    PersistWorkers,
    /// Turn on an optimisation of the runtime, or leave it on.
    Enable {
        /// The optimisation.
        optimization: Optimization,
    },
    /// No change follows from the data alone: a person must act on the suggestion.
    Manual,
}
