//! How training goes: losses, updates, and statistics of weights, gradients and activations.
//!
//! A GPU's figures arrive late, so each record names its own step. They come in the order in which
//! they were taken, between the windows of a sampled recording too.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{NameId, OpId, Record, StackId};

impl Record {
    /// Fills in what [`Record::references`] gives, for one of the records on training.
    pub fn set_training_references(
        &mut self,
        [name, second]: [Option<NameId>; 2],
        stack: Option<StackId>,
    ) {
        let first = name.unwrap_or_default();
        match self {
            Self::Loss(it) => it.stack = stack,
            Self::Activation(it) => (it.layer, it.stack) = (first, stack),
            Self::Parameter(it) => (it.name, it.model) = (first, second),
            Self::Update(it) => (it.optimizer, it.stack) = (first, stack),
            Self::ModelCall(it) => (it.model, it.stack) = (first, stack),
            Self::Batch(it) => (it.model, it.stack) = (name, stack),
            _ => {}
        }
    }
}

/// A summary of a tensor, or of [a sample](crate::measure::Runs) of a large one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    /// The root of the mean square. It is not finite if an element is not.
    pub rms: f32,
    /// The share of elements that are zero.
    pub zeros: f32,
    /// Equal for equal elements.
    pub checksum: u32,
    /// Whether all elements are equal.
    pub is_constant: bool,
}

/// A backward pass starts from one number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The step.
    pub step: u64,
    /// The number, without a gradient scaler's factor once an [`Update`] has shown the scaler.
    pub value: f32,
    /// The call.
    pub stack: Option<StackId>,
}

/// The last result that a module has computed in one pass.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Activation {
    /// The step.
    pub step: u64,
    /// The module's path.
    pub layer: NameId,
    /// The op that made the result.
    pub op: OpId,
    /// Where that was called.
    pub stack: Option<StackId>,
    /// The result.
    pub measure: Measure,
}

/// A parameter as the next [`Update`] left it, or as it was first seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// Its path.
    pub name: NameId,
    /// The outermost module that has it.
    pub model: Option<NameId>,
    /// Its size.
    pub elements: u64,
    /// What is known of it.
    pub flags: ParameterFlags,
    /// Its values, if they can be read.
    pub weight: Option<Measure>,
    /// Its gradient's.
    pub gradient: Option<Measure>,
    /// The root of the mean square of its change since the update before.
    pub change: Option<f32>,
}

bitflags::bitflags! {
    /// What is known of a [`Parameter`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct ParameterFlags: u8 {
        /// Its model is being called for the first time. No [`Update`] follows.
        const INITIAL = 1;
        /// It requires a gradient.
        const TRAINABLE = 1 << 1;
        /// It has one.
        const HAS_GRADIENT = 1 << 2;
        /// The update's optimiser has it.
        const OPTIMIZED = 1 << 3;
        /// Only this rank's part of it was read.
        const SHARD = 1 << 4;
        /// Its module is in evaluation mode.
        const EVALUATING = 1 << 5;
    }
}

/// An optimiser's step ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    /// The step.
    pub step: u64,
    /// The optimiser: its class, and a number if there are several.
    pub optimizer: NameId,
    /// How many updates it was seen to make before.
    pub number: u64,
    /// The call.
    pub stack: Option<StackId>,
    /// The learning rate of each of its first groups.
    pub rates: SmallVec<[f32; 2]>,
    /// Whether a gradient scaler made the call, which expects gradients to overflow.
    pub is_scaled: bool,
}

/// An outermost module is called in another mode than before, or is still being called in the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelCall {
    /// The step.
    pub step: u64,
    /// The module's path.
    pub model: NameId,
    /// The call.
    pub stack: Option<StackId>,
    /// Its mode.
    pub flags: ModeFlags,
}

bitflags::bitflags! {
    /// The mode of a [`ModelCall`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct ModeFlags: u8 {
        /// Gradients are recorded.
        const GRADIENTS = 1;
        /// The module is in training mode.
        const TRAINING = 1 << 1;
        /// It has a layer that drops elements in training.
        const HAS_DROPOUT = 1 << 2;
        /// It has a layer with running statistics.
        const HAS_STATISTICS = 1 << 3;
        /// A layer that drops elements is in training mode.
        const DROPS = 1 << 4;
        /// A layer with running statistics is.
        const MOVES_STATISTICS = 1 << 5;
        /// It is the third such call with no backward pass between.
        const IN_A_ROW = 1 << 6;
    }
}

/// A loader with several workers delivers one of an epoch's first batches, or a model is given one of its first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The step.
    pub step: u64,
    /// The model, if it is one's input.
    pub model: Option<NameId>,
    /// The call.
    pub stack: Option<StackId>,
    /// The loader's workers.
    pub workers: u32,
    /// How many batches came before it: in this epoch, or to this model with the same `has_gradients`.
    pub index: u64,
    /// Whether gradients are recorded.
    pub has_gradients: bool,
    /// Equal for equal batches.
    pub checksum: u32,
}
