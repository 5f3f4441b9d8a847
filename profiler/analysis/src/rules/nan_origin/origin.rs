//! Where a NaN began, as data.

use std::sync::Arc;

use dltop_trace::{Cause, NameId, OpId, OpStatistics, Phase, Slot, StackId, Statistics};
use serde::{Serialize, Serializer};

use crate::Place;
use crate::definitions::Definitions;
use crate::resolve::ResolvedOp;

/// An optimiser's op may list thousands of tensors.
const MAX_INPUTS: usize = 6;

/// The evidence of a `nan-origin` finding.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NanOrigin {
    /// Why `op` has the NaN.
    #[serde(serialize_with = "cause_name")]
    pub cause: Cause,
    /// The op at which the NaN first shows.
    pub op: FlawedOp,
    /// The ops by which an infinity reached that one, from the first. A long chain lacks its middle.
    pub chain: Vec<FlawedOp>,
    /// How many ops the whole chain has.
    pub chain_length: u64,
    /// The first op that computed the NaN, or computed with it.
    pub first_use: Option<FlawedOp>,
}

/// An op whose result is not finite.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FlawedOp {
    /// Its number in its process's stream.
    #[serde(skip)]
    pub id: OpId,
    /// Its name, without the namespace.
    #[serde(rename = "op")]
    pub name: Arc<str>,
    /// Whether it is part of a backward pass.
    #[serde(rename = "backward")]
    pub is_backward: bool,
    /// For a backward op, the name of its forward op.
    pub forward_op: Option<Arc<str>>,
    /// The index of its step, if it is in one.
    pub step: Option<u64>,
    /// Its frames outside the framework, outermost first. A backward op has its forward op's.
    #[serde(rename = "site", serialize_with = "innermost")]
    pub stack: Vec<Place>,
    /// The module or span in which it ran.
    #[serde(skip)]
    pub scope: Option<Arc<str>>,
    /// Why its result has a NaN.
    #[serde(skip)]
    pub nan: Cause,
    /// Why its result has an infinity.
    #[serde(skip)]
    pub inf: Cause,
    /// Its floating-point inputs.
    pub inputs: Vec<TensorStatistics>,
    /// Its first result that is not finite.
    pub result: TensorStatistics,
}

/// What one of an op's tensors held.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TensorStatistics {
    /// Its elements, in a few numbers.
    #[serde(flatten)]
    pub statistics: Statistics,
    /// Its type: `f32[32, 128]`.
    pub tensor: Arc<str>,
}

impl FlawedOp {
    pub(super) fn new(
        op: &ResolvedOp,
        measured: &OpStatistics,
        step: Option<u64>,
        stack: Option<StackId>,
        forward_op: Option<NameId>,
        definitions: &Definitions,
    ) -> Self {
        let with_type = |&(slot, statistics): &(Slot, Statistics)| {
            let tensor = match slot {
                Slot::Output(at) => &op.outputs.get(at as usize)?.0,
                Slot::Input(at) | Slot::Written(at) => &op.inputs.get(at as usize)?.tensor,
            };
            Some(TensorStatistics { statistics, tensor: tensor.text.clone() })
        };
        let (mut inputs, results): (Vec<_>, Vec<_>) =
            measured.tensors.iter().partition(|(slot, _)| matches!(slot, Slot::Input(_)));
        let worst_first = |(_, it): &&(Slot, Statistics)| (it.nans == 0, it.infs() == 0);
        if inputs.len() > MAX_INPUTS {
            inputs.sort_by_key(worst_first);
        }
        let mut places = stack.map(|stack| definitions.own_places(stack)).unwrap_or_default();
        if places.is_empty() {
            places
                .extend(definitions.frames(stack).next().map(|it| definitions.place(&it.location)));
        }
        let result = results.into_iter().min_by_key(worst_first);
        Self {
            id: op.id,
            name: definitions.op(op.name).into(),
            is_backward: op.phase == Phase::Backward,
            forward_op: forward_op.map(|name| definitions.op(name).into()),
            step,
            stack: places,
            scope: op.scope.map(|scope| definitions.name(scope)),
            nan: measured.nan,
            inf: measured.inf,
            inputs: inputs.into_iter().filter_map(with_type).take(MAX_INPUTS).collect(),
            result: result.and_then(with_type).unwrap_or_default(),
        }
    }

    /// Its line.
    pub fn place(&self) -> Option<&Place> {
        self.stack.last()
    }
}

fn cause_name<S: Serializer>(cause: &Cause, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(match cause {
        Cause::Data | Cause::Constant => "data",
        Cause::Earlier | Cause::Unseen => "unseen",
        _ => "computed",
    })
}

fn innermost<S: Serializer>(stack: &[Place], out: S) -> Result<S::Ok, S::Error> {
    stack.last().serialize(out)
}
