//! What an op leaves in the storages that it made or wrote.

use dltop_trace::{OpFlags, Phase};

use crate::event::{Now, Sink};
use crate::op::{Argument, Contents, OpResult, TopLevelOp};
use crate::schema::Kind;
use crate::storages::Storages;
use crate::tensor::WeakHandle;

/// Notes the new contents of each, and each result's place in the autograd graph. The op has its
/// number and its value by now. `weak` gives a handle to the storage of the result at an index.
pub(crate) fn track<W: WeakHandle>(
    storages: &mut Storages<W>,
    sink: &mut impl Sink,
    op: &TopLevelOp,
    weak: impl Fn(usize) -> W,
    now: Now,
) {
    let contents = |output: usize| Contents {
        producer: op.id,
        output: output as u32,
        value: op.value,
        value_output: output as u32,
        is_doubtful: op.flags.contains(OpFlags::DOUBTFUL) && !op.flags.contains(OpFlags::CONFIRMED),
        origin: op.origin,
    };
    // The arguments of a sure view are not looked up.
    let is_recorded =
        || op.kind == Kind::View || op.arguments.iter().any(|it| it.graph_place.is_some());
    for (index, written) in op.arguments.iter().enumerate().filter(|(_, it)| it.is_written()) {
        if let Some(tracked) = storages.get(written.tensor.storage.address) {
            tracked.contents = contents(op.results.len() + index);
            tracked.fresh_digest = None;
            tracked.is_trained |= op.is_update;
        }
    }
    for (index, result) in op.results.iter().enumerate().filter(|(_, it)| it.tensor.meta.is_some())
    {
        let tensor = &result.tensor;
        let (tracked, place) = match result.alias_of.map(|index| &op.arguments[index]) {
            Some(viewed) if !viewed.is_written() => {
                // An op such as `to` may return its input, which then keeps its place.
                if viewed.tensor.address == tensor.address {
                    continue;
                }
                let Some(tracked) = storages.get(tensor.storage.address) else { continue };
                (tracked, viewed.graph_place)
            }
            None if op.kind == Kind::Wrap => {
                let Some(tracked) = storages.get(tensor.storage.address) else { continue };
                (tracked, None)
            }
            _ => {
                let mut contents = contents(index);
                let mut place = Some(op.value);
                if let Some(source) = exact_source(op, result) {
                    contents.value = source.contents.value;
                    contents.value_output = source.contents.value_output;
                    contents.is_doubtful |= op.flags.contains(OpFlags::DOUBTFUL);
                    place = source.graph_place;
                }
                let tracked = storages.write(tensor.storage, || weak(index), contents);
                tracked.fresh_digest = if index == 0 { op.result_digest.clone() } else { None };
                (tracked, place)
            }
        };
        // A factory, or an initialiser with gradients off, gives a leaf.
        tracked.is_weight |=
            tensor.requires_grad && op.context.phase == Phase::Forward && !is_recorded();
        tracked.set_graph_place(tensor.address, if tensor.requires_grad { place } else { None });
        if result.is_unwatched {
            storages.allocate_unwatched(sink, tensor.storage, now);
        }
    }
}

/// The argument of which `result` is an exact copy: every byte of the copy's storage equals the byte
/// at the same offset in the argument's.
fn exact_source<'a>(op: &'a TopLevelOp, result: &OpResult) -> Option<&'a Argument> {
    let mut inputs = op.inputs().map(|(argument, _)| argument);
    let (Kind::Copy, None, Some(source), None) =
        (op.kind, result.alias_of, inputs.next(), inputs.next())
    else {
        return None;
    };
    let (meta, capacity) = (result.tensor.meta.as_ref()?, result.tensor.storage.capacity);
    let is_exact = source.tensor.meta.as_ref() == Some(meta)
        && meta.span() == (0..capacity)
        && meta.bytes() == capacity as u64
        && op.identity.is_some()
        && !op.flags.contains(OpFlags::REFUTED);
    is_exact.then_some(source)
}
