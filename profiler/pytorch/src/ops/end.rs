//! The end of a top-level op: what it made and wrote, and whether it repeated an earlier one.

use dltop_record::{Writer, thread_id};
use dltop_trace::{
    Cast, EscapeKind, Input, LayoutId, Op, OpFlags, OpId, Output, Scalars, TensorFlags, Timestamp,
    ValueId,
};
use smallvec::SmallVec;

use super::{Argument, OpenOps, TopLevel};
use crate::confirm::{DEVICE_READ_BYTES, Digest};
use crate::gpu::{self, Device};
use crate::lineage::{Computation, Contents, Forward};
use crate::probe::Probe;
use crate::schema::Kind;
use crate::state::State;
use crate::torch::{Call, Extent, Tensor};

struct Made<'a> {
    tensor: Tensor<'a>,
    extent: Option<Extent>,
    /// The argument whose storage it shares.
    alias_of: Option<usize>,
}

pub(super) fn record(
    probe: &Probe,
    state: &mut State,
    writer: &mut Writer,
    ops: &mut OpenOps,
    call: &Call<'_>,
    mut top: TopLevel,
    (start, duration_ns): (Timestamp, u64),
) {
    let mut results = SmallVec::new();
    read_results(call, &ops.arguments, &mut results);
    note_inner_writes(state, writer, ops, &mut top);
    let arguments = &ops.arguments;
    let writes = arguments.iter().any(|argument| argument.written);
    let is_view =
        !writes && !results.is_empty() && results.iter().all(|made| made.alias_of.is_some());
    if call.outputs().len() == 0 || results.iter().any(|made| made.extent.is_none()) {
        top.identity = None;
    }
    top.flags |= nature(&top, arguments, &results);
    top.flags.set(OpFlags::VIEW, is_view);
    top.flags.set(OpFlags::IMPURE, top.identity.is_none() && !is_view);

    let id = writer.next_op();
    let first = results.first().filter(|_| top.check.is_some() && !is_view);
    let digest = first
        .filter(|_| !top.is_in_flight)
        .and_then(|made| Digest::of(&made.tensor, made.extent.as_ref()?));
    if let Some(stack) = top.stack.filter(|_| top.site.is_some() && top.check.is_some())
        && digest.is_none()
    {
        // Its waits count, though they came to nothing.
        state.confirmer.hashed(stack, DEVICE_READ_BYTES);
    }
    let value = if is_view { id.as_value() } else { number(state, &mut top, id, digest.as_ref()) };
    let doubtful = top.flags.contains(OpFlags::DOUBTFUL) && !top.flags.contains(OpFlags::CONFIRMED);
    let contents = |result: usize| Contents {
        producer: (id, result as u32),
        value: (value, result as u32),
        doubtful,
    };
    for (position, written) in arguments.iter().enumerate().filter(|(_, each)| each.written) {
        if let Some(tracked) = state.lineage.at(written.storage) {
            (tracked.contents, tracked.fresh_digest) = (contents(results.len() + position), None);
        }
    }
    for (position, made) in results.iter().enumerate() {
        let digest = digest.clone().filter(|_| position == 0);
        track(state, &top, arguments, made, contents(position), digest);
        if made.alias_of.is_none()
            && let Some((storage, extent)) = made.tensor.storage().zip(made.extent.as_ref())
            && !match Device::of(extent.device) {
                None => probe.host.sees_allocations(),
                Some(device) => gpu::memory::check_is_seen(probe, device, storage),
            }
        {
            state.lineage.take_unwatched(writer, storage, start);
        }
    }

    let (next_node, thread) = probe.host.torch.functions.next_node();
    for node in top.first_node..next_node {
        state
            .lineage
            .nodes
            .insert((node, thread), Forward { op: id, stack: top.stack, identity: top.identity });
    }
    if matches!(top.kind, Kind::Export | Kind::Import)
        && let Some(tracked) =
            arguments.first().and_then(|argument| state.lineage.at(argument.storage))
    {
        tracked.escape(
            writer,
            if top.kind == Kind::Export { EscapeKind::Exported } else { EscapeKind::Overwritten },
        );
    }
    if top.kind == Kind::Export
        && let [Made { tensor, extent: Some(extent), .. }] = &results[..]
        && let Some(storage) = tensor.storage().filter(|_| extent.is_on_host())
    {
        state.note_shared(probe, writer, storage);
    }
    let reads_data = arguments
        .iter()
        .any(|each| each.extent.as_ref().is_some_and(|extent| extent.elements() > 1));
    if reads_data && !is_view && !writes && top.kind == Kind::Ordinary && top.identity.is_some() {
        state.steps.computed(top.doing);
    }

    let (mut inputs, mut outputs) = (SmallVec::new(), SmallVec::new());
    let mut layout = |extent: &Extent| state.layouts.of(&probe.host.torch, writer, extent);
    for argument in arguments {
        if let Some(extent) = &argument.extent {
            inputs.push(input(argument, layout(extent), extent.offset));
        }
    }
    for made in &results {
        if let Some(extent) = &made.extent {
            let written = made.alias_of.is_some_and(|position| arguments[position].written);
            outputs.push(Output {
                layout: layout(extent),
                flags: flags(written, made.tensor.requires_grad()),
            });
        }
    }
    let TopLevel { name, stack, scope, phase, flags, forward, .. } = top;
    let thread = thread_id();
    if !is_view {
        if !ops.scalars.is_empty() {
            writer.emit(Scalars { thread, values: std::mem::take(&mut ops.scalars) });
        }
        let recorded = arguments.iter().filter(|argument| argument.extent.is_some()).zip(0..);
        for (argument, input) in recorded.filter(|(argument, _)| argument.cast_ns > 0) {
            writer.emit(Cast { thread, input, duration_ns: argument.cast_ns });
        }
    }
    let op = Op {
        id,
        name,
        thread,
        stack,
        scope,
        phase,
        flags,
        value,
        forward,
        inputs,
        outputs,
        start,
        duration_ns,
    };
    if ops.examined.is_open {
        ops.examine(probe, (state, writer), call, &op, &top);
    }
    match top.site {
        None => writer.emit(op),
        Some(_) => ops.write_on_device(writer, call, &top, op),
    }
}

fn read_results<'a>(
    call: &Call<'a>,
    arguments: &[Argument],
    results: &mut SmallVec<[Made<'a>; 3]>,
) {
    for value in call.outputs() {
        value.for_each_tensor(&mut |tensor| {
            let shared = |storage: usize| arguments.iter().position(|each| each.storage == storage);
            let alias_of = tensor.storage().and_then(|storage| shared(storage.address()));
            results.push(Made { tensor, extent: tensor.extent(), alias_of });
        });
    }
}

/// What only an op's results show of the kind of work that it was.
fn nature(top: &TopLevel, arguments: &[Argument], results: &[Made<'_>]) -> OpFlags {
    if results.iter().any(|made| made.extent.is_none()) {
        return OpFlags::OPAQUE;
    }
    let ends = arguments
        .first()
        .and_then(|source| source.extent.as_ref())
        .zip(results.first().and_then(|made| made.extent.as_ref()));
    match ends.filter(|_| top.kind == Kind::Copy && !top.flags.contains(OpFlags::CONCAT)) {
        Some((source, copy)) if source.device == copy.device => OpFlags::ELEMENTWISE,
        Some((_, copy)) if copy.is_on_host() && copy.elements() == 1 => OpFlags::HOST_READ,
        _ => OpFlags::empty(),
    }
}

/// A schema may not declare what the ops inside it write. Storages unknown here were temporaries.
fn note_inner_writes(
    state: &mut State,
    writer: &mut Writer,
    ops: &mut OpenOps,
    top: &mut TopLevel,
) {
    for &storage in &ops.inner_writes {
        let Some(tracked) = state.lineage.at(storage) else { continue };
        let mut sharing =
            ops.arguments.iter_mut().filter(|each| each.storage == storage).peekable();
        if sharing.peek().is_none() {
            tracked.escape(writer, EscapeKind::Overwritten);
            tracked.arrive(writer);
            (top.identity, top.flags) = (None, top.flags | OpFlags::OPAQUE);
        }
        sharing.for_each(|argument| argument.written = true);
    }
}

/// The number of what the op computed: an earlier op's, if lineage and bytes allow, or its own.
fn number(state: &mut State, top: &mut TopLevel, id: OpId, digest: Option<&Digest>) -> ValueId {
    let Some((identity, stack)) = top.identity.zip(top.stack) else { return id.as_value() };
    let hash = top.check.zip(digest).map(|((inputs, bytes), result)| {
        state.confirmer.hashed(stack, bytes + result.result_bytes());
        inputs.rotate_left(7) ^ result.hash
    });
    let own = Computation { value: id.as_value(), stack: Some(stack), hash };
    let Some(earlier) = state.lineage.computations.get(identity) else {
        state.lineage.computations.insert(identity, own);
        return own.value;
    };
    earlier.stack.into_iter().chain([stack]).for_each(|stack| state.confirmer.suspect(stack));
    match earlier.hash.zip(hash) {
        Some((before, now)) if before != now => {
            top.flags |= OpFlags::REFUTED;
            state.confirmer.refute(stack);
            *earlier = own;
        }
        Some(_) => top.flags |= OpFlags::CONFIRMED,
        None => earlier.hash = earlier.hash.or(hash),
    }
    earlier.value
}

/// Notes what a result's storage now holds, and the result's place in the autograd graph.
fn track(
    state: &mut State,
    top: &TopLevel,
    arguments: &[Argument],
    made: &Made<'_>,
    mut contents: Contents,
    digest: Option<Digest>,
) {
    let Some(storage) = made.tensor.storage().filter(|_| made.extent.is_some()) else { return };
    let mut place = Some(contents.value.0);
    let tracked = match made.alias_of.map(|position| &arguments[position]) {
        Some(viewed) if !viewed.written => {
            // An op such as `to` may give its input back, whose place then stands.
            if viewed.tensor == made.tensor.address() {
                return;
            }
            place = viewed.place;
            state.lineage.at(storage.address())
        }
        alias => {
            if let ([source], Kind::Copy, None) = (arguments, top.kind, alias)
                && let Some(extent) = source.extent.as_ref().filter(|_| source.extent == made.extent)
                // The copy's memory must hold nothing that the source's does not hold at that place.
                && extent.span() == (0..storage.capacity())
                && extent.elements() * u64::from(extent.element_bytes) == storage.capacity() as u64
                && top.identity.is_some()
                && !top.flags.contains(OpFlags::REFUTED)
            {
                (contents.value, place) = (source.contents.value, source.place);
                contents.doubtful |= top.flags.contains(OpFlags::DOUBTFUL);
            }
            let tracked = state.lineage.write(storage, contents);
            tracked.fresh_digest = digest;
            Some(tracked)
        }
    };
    if let Some(tracked) = tracked {
        tracked.set_place(made.tensor.address(), place.filter(|_| made.tensor.requires_grad()));
    }
}

fn input(argument: &Argument, layout: LayoutId, offset: u64) -> Input {
    let Contents { producer: (producer, output), value: (value, _), .. } = argument.contents;
    let mut flags = flags(argument.written, argument.needs_gradient);
    flags.set(TensorFlags::REPLACED, argument.replaced);
    Input { producer, output, value, layout, offset, flags }
}

fn flags(written: bool, requires_grad: bool) -> TensorFlags {
    let mut flags = TensorFlags::empty();
    flags.set(TensorFlags::WRITTEN, written);
    flags.set(TensorFlags::REQUIRES_GRAD, requires_grad);
    flags
}
