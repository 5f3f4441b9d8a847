//! Where a NaN began, as data.

use std::sync::Arc;

use dltop_trace::{Cause, Measured, NameId, OpId, Phase, Slot, StackId, Statistics};

use crate::Place;
use crate::definitions::Definitions;
use crate::resolve::ResolvedOp;

/// An optimiser's op may list thousands of tensors.
const MOST_INPUTS: usize = 6;

/// What a finding of [`Rule::NanOrigin`](crate::Rule) rests on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NanOrigin {
    /// The op at which the NaN first shows.
    pub op: FlawedOp,
    /// The ops by which an infinity reached that one, from the first. A long chain lacks its middle.
    pub chain: Vec<FlawedOp>,
    /// How many ops the whole chain has.
    pub chain_length: u64,
}

/// An op whose result is not finite.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlawedOp {
    /// Its number in its process's stream.
    pub id: OpId,
    /// Its name, without the namespace.
    pub name: Arc<str>,
    /// For a backward op, that of its forward op.
    pub forward: Option<Arc<str>>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
    /// The index of its step, if it is in one.
    pub step: Option<u64>,
    /// Its frames outside the framework, outermost first. A backward op has its forward op's.
    pub stack: Vec<Place>,
    /// The module or span in which it ran.
    pub scope: Option<Arc<str>>,
    /// Why its result has a NaN.
    pub nan: Cause,
    /// Why it has an infinity.
    pub inf: Cause,
    /// Its floating-point inputs, each with its type: `f32[32, 128]`.
    pub inputs: Vec<(Arc<str>, Statistics)>,
    /// Its first result that is not finite.
    pub result: (Arc<str>, Statistics),
}

impl FlawedOp {
    pub(super) fn new(
        op: &ResolvedOp,
        measured: &Measured,
        step: Option<u64>,
        (stack, forward): (Option<StackId>, Option<NameId>),
        definitions: &Definitions,
    ) -> Self {
        let typed = |&(slot, statistics): &(Slot, Statistics)| {
            let tensor = match slot {
                Slot::Output(at) => &op.outputs.get(at as usize)?.0,
                Slot::Input(at) | Slot::Written(at) => &op.inputs.get(at as usize)?.tensor,
            };
            Some((tensor.text.clone(), statistics))
        };
        let (mut inputs, results): (Vec<_>, Vec<_>) =
            measured.tensors.iter().partition(|(slot, _)| matches!(slot, Slot::Input(_)));
        let gravity = |(_, it): &&(Slot, Statistics)| (it.nans == 0, it.infs() == 0);
        if inputs.len() > MOST_INPUTS {
            inputs.sort_by_key(gravity);
        }
        let mut places = stack.map(|stack| definitions.own_places(stack)).unwrap_or_default();
        if places.is_empty() {
            places.extend(
                definitions.frames(stack).take(1).map(|it| definitions.place(&it.location)),
            );
        }
        Self {
            id: op.id,
            name: definitions.op(op.name).into(),
            forward: forward.map(|name| definitions.op(name).into()),
            phase: op.phase,
            step,
            stack: places,
            scope: op.scope.map(|scope| definitions.name(scope)),
            nan: measured.nan,
            inf: measured.inf,
            inputs: inputs.into_iter().filter_map(typed).take(MOST_INPUTS).collect(),
            result: results.into_iter().min_by_key(gravity).and_then(typed).unwrap_or_default(),
        }
    }

    /// Its line.
    pub fn place(&self) -> Option<&Place> {
        self.stack.last()
    }
}
