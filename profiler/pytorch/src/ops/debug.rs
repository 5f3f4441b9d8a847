//! Shows the debugger a top-level op's tensors.
//!
//! It keeps none of them alive. It holds their storages weakly, and looks at each anew for every
//! read, since the op itself may have freed or moved one.

use std::borrow::Cow;

use dltop_record::{Stop, Writer, first_element, is_collective};
use dltop_trace::debug::Number;
use dltop_trace::debug::inspection::{Operands, View};
use dltop_trace::{Cause, NameId, Op, Scalar, Slot, Statistics};

use super::device::Sites;
use super::{Deferred, OpenOps, TopLevel};
use crate::callbacks::Thread;
use crate::probe::Probe;
use crate::schema::Kind;
use crate::state::State;
use crate::torch::{Call, Extent, Storage, Torch, WeakStorage};

/// The memory of a tensor from its first element to its last, in main memory. The debugger and
/// `--watch nan` read through here alone.
fn host_bytes<'a>(storage: Storage<'a>, extent: &Extent) -> Result<Cow<'a, [u8]>, &'static str> {
    if extent.elements() == 0 {
        return Ok(Cow::Borrowed(&[]));
    }
    crate::gpu::reads::bytes(storage, extent, extent.span())
}

struct Held {
    storage: WeakStorage,
    extent: Extent,
    before: Option<Statistics>,
    provenance: Cause,
    /// For an input, whether it is an output too. For an output, whether it may hold anything.
    is_left_out: bool,
}

/// The op that a thread is in, if it began while the program was being debugged.
#[derive(Default)]
pub struct Examined {
    pub is_open: bool,
    inputs: Vec<Held>,
    outputs: Vec<Held>,
    scalars: Vec<Number>,
    inner: Vec<NameId>,
    /// A collective goes on writing after its op has ended.
    is_collective: bool,
    /// Whether a device may yet write its results.
    is_in_flight: bool,
    stop: Option<Stop>,
}

impl Thread {
    /// Follows the reading of the op's arguments.
    pub(super) fn begin_examining(&mut self, probe: &Probe, state: &mut State, call: &Call<'_>) {
        let (torch, OpenOps { examined, arguments, scalars, .. }) =
            (&probe.host.torch, &mut self.ops);
        (examined.is_open, examined.is_collective) = (true, is_collective(call.name()));
        // Until its wait, a collective's result holds anything.
        let measures = probe.recorder.reads_tensors()
            && !examined.is_collective
            && !call.name().ends_with(b"::wait_tensor");
        examined.scalars.extend(scalars.iter().map(|&(_, scalar)| match scalar {
            Scalar::Bool(flag) => Number::Bool(flag),
            Scalar::Int(number) => Number::Int(number),
            Scalar::Float(number) => Number::Float(number),
        }));
        let has_unseen_code = state.lineage.doubts_everything;
        for argument in arguments.iter() {
            // SAFETY: the op is starting, so the call keeps its arguments alive.
            let tensor = unsafe { torch.tensor(argument.tensor) };
            let Some((storage, extent)) = tensor.and_then(|it| it.storage().zip(it.extent()))
            else {
                continue;
            };
            // It was taken for a number, and is among the scalars if it has the type of Python's.
            if argument.extent.is_none() {
                let view = view(torch, &extent);
                let bytes =
                    host_bytes(storage, &extent).ok().filter(|_| !view.dtype.ends_with("64"));
                examined.scalars.extend(bytes.and_then(|bytes| first_element(&view, &bytes)));
                continue;
            }
            let provenance = match state.lineage.at(argument.storage) {
                Some(tracked) if tracked.unexplained == Some(Cause::Unseen) => Cause::Unseen,
                _ if storage.is_foreign() => Cause::Data,
                Some(tracked) if tracked.is_exposed => Cause::Unseen,
                tracked => (tracked.and_then(|tracked| tracked.unexplained))
                    .unwrap_or(if has_unseen_code { Cause::Unseen } else { Cause::Data }),
            };
            let is_lost = argument.written && !argument.replaced && measures;
            let bytes = is_lost.then(|| host_bytes(storage, &extent).ok()).flatten();
            let before =
                bytes.and_then(|bytes| probe.recorder.measure(&view(torch, &extent), &bytes));
            let storage = storage.downgrade();
            examined.inputs.push(Held { storage, extent, before, provenance, is_left_out: false });
        }
    }

    /// Follows the op's record, with nothing locked. The program may pause here.
    pub(super) fn finish_examining(&mut self, probe: &Probe) {
        let examined = &mut self.ops.examined;
        let stop = examined.stop.take();
        if stop.is_some() && examined.is_in_flight {
            let mut sites = Sites::default();
            let held = examined.inputs.iter().chain(&examined.outputs);
            held.for_each(|held| sites.add(Some(&held.extent)));
            examined.is_in_flight = !sites.wait(probe, &mut self.overhead_ns);
        }
        probe.recorder.hold(stop, &Tensors { torch: &probe.host.torch, examined });
        let held = examined.inputs.drain(..).chain(examined.outputs.drain(..));
        self.dead.extend(held.map(|held| held.storage));
        examined.is_open = false;
        examined.scalars.clear();
        examined.inner.clear();
    }
}

impl OpenOps {
    /// Notes the inner ops that are about to be written.
    pub(super) fn note_inner_ops(&mut self, state: &mut State, writer: &mut Writer) {
        for deferred in &self.deferred {
            if let Deferred::Inner(name, _) = deferred {
                let name = state.name(writer, name);
                self.examined.inner.extend((!self.examined.inner.contains(&name)).then_some(name));
            }
        }
    }

    /// Comes just before the op's record is written.
    pub(super) fn examine(
        &mut self,
        probe: &Probe,
        (state, writer): (&mut State, &mut Writer),
        call: &Call<'_>,
        op: &Op,
        top: &TopLevel,
    ) {
        let (examined, kind) = (&mut self.examined, top.kind);
        examined.is_in_flight = top.is_in_flight;
        // Torch's private ops return workspaces after their result, and so do not always fill them.
        let name = call.name();
        let has_workspaces = name.starts_with(b"aten::_")
            && !name.starts_with(b"aten::_foreach")
            && !name.ends_with(b"backward");
        for value in call.outputs() {
            value.for_each_tensor(&mut |tensor| {
                let Some((storage, extent)) = tensor.storage().zip(tensor.extent()) else { return };
                for input in &mut examined.inputs {
                    input.is_left_out |=
                        input.storage.address() == storage.address() && input.extent == extent;
                }
                let is_blank = kind == Kind::Uninitialised
                    || name.starts_with(b"aten::resize")
                    || has_workspaces && !examined.outputs.is_empty();
                // `set_` is how a loaded or shared storage becomes a tensor. Its reader will tell.
                let is_left_out = is_blank || examined.is_collective || name == b"aten::set_";
                let provenance = if is_blank { Cause::Uninitialised } else { Cause::Absent };
                let storage = storage.downgrade();
                examined.outputs.push(Held {
                    storage,
                    extent,
                    before: None,
                    provenance,
                    is_left_out,
                });
            });
        }
        self.note_unexplained(probe, state, kind);
        let examined = &self.examined;
        let tensors = Tensors { torch: &probe.host.torch, examined };
        self.examined.stop = probe.recorder.examine(writer, op, &examined.inner, &tensors);
    }

    /// Notes the memory that may come to hold a NaN with no op to have made it.
    fn note_unexplained(&self, probe: &Probe, state: &mut State, kind: Kind) {
        let Examined { inputs, outputs, is_collective, .. } = &self.examined;
        let mut note = |held: &Held, cause| {
            let tracked = state.lineage.at(held.storage.address());
            tracked.into_iter().for_each(|tracked| tracked.unexplained = cause);
        };
        outputs
            .iter()
            .filter(|it| it.provenance == Cause::Uninitialised)
            .for_each(|it| note(it, Some(Cause::Uninitialised)));
        // A functional collective fills a new tensor.
        outputs.iter().filter(|_| *is_collective).for_each(|it| note(it, Some(Cause::Unseen)));
        let arguments = self.arguments.iter().filter(|argument| argument.extent.is_some());
        for (held, argument) in inputs.iter().zip(arguments) {
            let is_whole = |storage: Storage<'_>| {
                held.extent.elements() * u64::from(held.extent.element_bytes)
                    >= storage.capacity() as u64
            };
            if *is_collective {
                note(held, Some(Cause::Unseen));
            } else if kind == Kind::Import {
                note(held, Some(Cause::Data));
            } else if argument.replaced
                // SAFETY: it is an argument of the op that is ending.
                && unsafe { probe.host.torch.storage(&held.storage) }.is_some_and(is_whole)
            {
                note(held, None);
            }
        }
    }
}

struct Tensors<'a> {
    torch: &'a Torch,
    examined: &'a Examined,
}

impl Tensors<'_> {
    fn held(&self, slot: Slot) -> Option<&Held> {
        let Examined { inputs, outputs, is_collective, .. } = self.examined;
        match slot {
            Slot::Input(at) => inputs.get(at as usize),
            Slot::Output(at) => outputs.get(at as usize),
            Slot::Written(at) => {
                inputs.get(at as usize).filter(|it| !it.is_left_out && !is_collective)
            }
        }
    }
}

impl Operands for Tensors<'_> {
    fn view(&self, slot: Slot) -> Option<View<'_>> {
        self.held(slot).map(|held| view(self.torch, &held.extent))
    }

    fn device(&self, slot: Slot) -> String {
        self.held(slot).map(|held| held.extent.device_name()).unwrap_or_default()
    }

    fn bytes(&self, slot: Slot) -> Result<Cow<'_, [u8]>, &'static str> {
        let held = self.held(slot).ok_or("its op has no such tensor")?;
        if self.examined.is_in_flight && held.extent.is_on_host() && !matches!(slot, Slot::Input(_))
        {
            return Err("its device may not have written it yet");
        }
        // SAFETY: an op's tensors are examined only within its own callback.
        let storage = unsafe { self.torch.storage(&held.storage) };
        host_bytes(storage.ok_or("it has been freed")?, &held.extent)
    }

    fn before(&self, input: u32) -> Option<Statistics> {
        self.held(Slot::Input(input))?.before
    }

    fn scalars(&self) -> Vec<Number> {
        self.examined.scalars.clone()
    }

    fn provenance(&self, input: u32) -> Cause {
        self.held(Slot::Input(input)).map_or(Cause::Unseen, |held| held.provenance)
    }

    fn is_scratch(&self, output: u32) -> bool {
        self.held(Slot::Output(output)).is_none_or(|held| held.is_left_out)
    }
}

fn view<'a>(torch: &'a Torch, extent: &Extent) -> View<'a> {
    let Extent { shape, strides, .. } = extent.clone();
    View { dtype: torch.dtype_name(extent), shape, strides }
}
