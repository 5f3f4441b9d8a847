//! Shows the debugger a top-level op's tensors.
//!
//! It keeps none of them alive. It holds their storages weakly, and looks at each anew for every
//! read, since the op itself may have freed or moved one.

use std::borrow::Cow;

use dltop_pytorch_core::{Kind, Name, TensorMeta, TopLevelOp};
use dltop_record::{Examination, Readings, Stop, first_element};
use dltop_trace::debug::Number;
use dltop_trace::debug::inspection::{Operands, View};
use dltop_trace::{Cause, OpFlags, Scalar, Slot, Statistics, TensorFlags};

use super::arguments::Tensors;
use super::device::Devices;
use crate::probe::context::Context;
use crate::probe::encoder::Encoder;
use crate::probe::gpu::reads;
use crate::probe::op_names;
use crate::probe::process::{Probe, State};
use crate::sys::Storage;
use crate::sys::torch::{Ending, Operand, Starting};

struct Held {
    operand: Operand,
    meta: TensorMeta,
    /// What a written input held before the op ran.
    before: Option<Statistics>,
    /// How it may have come to hold a NaN that no op computed.
    provenance: Cause,
    /// For an input, whether it is an output too. For an output, whether it may hold anything.
    is_left_out: bool,
}

/// The op that a thread is in, if it began while the program was being debugged.
#[derive(Default)]
pub struct Examined {
    is_open: bool,
    inputs: Vec<Held>,
    outputs: Vec<Held>,
    scalars: Vec<Number>,
    inner: Vec<Name>,
    /// A collective goes on writing after its op has ended.
    is_collective: bool,
    /// Whether a device may yet write its results.
    is_in_flight: bool,
    readings: Option<Readings>,
    stop: Option<Stop>,
}

impl Examined {
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Follows the reading of the op's arguments. Returns the time spent waiting for devices.
    pub fn begin<'a>(
        &mut self,
        probe: &Probe,
        op: &TopLevelOp,
        call: &Starting<'a>,
        tensors: &Tensors<'a>,
    ) -> u64 {
        self.is_open = true;
        self.is_collective = op_names::is_collective(op.name.text());
        let mut waited_ns = 0;
        if probe.recorder.reads_tensors() {
            Devices::of(op.inputs().map(|(_, meta)| meta)).wait(probe, &mut waited_ns);
        }
        let measures =
            probe.recorder.reads_tensors() && !op_names::has_unsettled_inputs(op.name.text());
        self.scalars.extend(op.scalars.iter().map(|&(_, scalar)| match scalar {
            Scalar::Bool(flag) => Number::Bool(flag),
            Scalar::Int(number) => Number::Int(number),
            Scalar::Float(number) => Number::Float(number),
        }));
        for (argument, tensor) in op.arguments.iter().zip(tensors) {
            let Some((storage, meta)) = tensor.storage().zip(tensor.meta()) else { continue };
            let bytes = || host_bytes(storage, &meta).ok();
            if argument.tensor.meta.is_none() {
                // It wraps a number, and is among the scalars already if it has a type of Python's.
                if !meta.dtype.name.ends_with("64") {
                    self.scalars
                        .extend(bytes().and_then(|bytes| first_element(&view(&meta), &bytes)));
                }
                continue;
            }
            let mut before = None;
            if measures && argument.is_written() && !argument.flags.contains(TensorFlags::REPLACED)
            {
                before = bytes().and_then(|bytes| probe.recorder.measure(&view(&meta), &bytes));
            }
            let (operand, provenance) = (call.operand(storage), Cause::Data);
            self.inputs.push(Held { operand, meta, before, provenance, is_left_out: false });
        }
        probe.write(|state, _| {
            let lineage = &mut state.lineage;
            let otherwise = if lineage.has_unseen_writers { Cause::Unseen } else { Cause::Data };
            for (held, (argument, _)) in self.inputs.iter_mut().zip(op.inputs()) {
                held.provenance =
                    lineage.storages.nan_cause(argument.tensor.storage).unwrap_or(otherwise);
            }
        });
        waited_ns
    }

    #[inline]
    pub fn note_inner_op(&mut self, name: &Name) {
        if self.is_open && !self.inner.contains(name) {
            self.inner.push(name.clone());
        }
    }

    /// Whether the op's results will be read, so that its device must be waited for.
    pub fn reads_results(&self, probe: &Probe, op: &TopLevelOp) -> bool {
        self.is_open
            && probe.recorder.reads_tensors()
            && op.kind != Kind::View
            && !self.is_collective
    }

    /// Notes the op's results, and takes their statistics if those are wanted. No lock may be held.
    pub fn read_results<'a>(
        &mut self,
        probe: &Probe,
        op: &TopLevelOp,
        call: &Ending<'a>,
        tensors: &Tensors<'a>,
        is_ready: bool,
    ) {
        if !self.is_open {
            return;
        }
        self.is_in_flight = !is_ready;
        let name = op.name.text();
        for (result, tensor) in op.results.iter().zip(tensors) {
            let Some((storage, meta)) = tensor.storage().zip(result.tensor.meta.clone()) else {
                continue;
            };
            for input in &mut self.inputs {
                input.is_left_out |= input.operand.storage_address()
                    == result.tensor.storage.address
                    && input.meta == meta;
            }
            let is_blank = op.kind == Kind::Uninitialised
                || op_names::is_uninitialised(name, self.outputs.len());
            self.outputs.push(Held {
                operand: call.operand(storage),
                meta,
                before: None,
                provenance: if is_blank { Cause::Uninitialised } else { Cause::Absent },
                // What a loaded or shared storage holds is found out by the op that reads it.
                is_left_out: is_blank || self.is_collective || op_names::replaces_storage(name),
            });
        }
        let inputs: Vec<_> = op.inputs().map(|(argument, _)| argument.flags).collect();
        let (operands, outputs) = (HeldTensors { examined: self, call }, self.outputs.len());
        self.readings =
            probe.recorder.read_results(op.flags & OpFlags::VIEW, &inputs, outputs, &operands);
    }

    /// Writes the op, and decides whether to pause at it.
    pub fn write(
        &mut self,
        probe: &Probe,
        state: &mut State,
        sink: &mut Encoder<'_>,
        op: &TopLevelOp,
        call: &Ending<'_>,
    ) {
        self.note_nan_causes(state, op);
        let inner: Vec<_> = self.inner.iter().map(|name| sink.name(name)).collect();
        let (readings, traits) = (self.readings.take(), op_names::traits(op));
        let mut stop = None;
        sink.op(op, |writer, op| {
            let operands = &HeldTensors { examined: self, call };
            stop = probe
                .recorder
                .examine(writer, Examination { op, inner: &inner, traits, operands, readings });
        });
        self.stop = stop;
    }

    /// Follows the op's record, with no lock held. The program may pause here.
    pub fn finish(
        &mut self,
        probe: &Probe,
        context: &mut Context,
        op: &TopLevelOp,
        call: &Ending<'_>,
    ) {
        let stop = self.stop.take();
        if stop.is_some() && self.is_in_flight {
            self.is_in_flight = !Devices::of_op(op).wait(probe, &mut context.overhead_ns);
        }
        probe.recorder.pause_at(stop, &HeldTensors { examined: self, call });
        let held = self.inputs.drain(..).chain(self.outputs.drain(..));
        context.dead.extend(held.map(|held| held.operand.into_weak()));
        self.is_open = false;
        self.scalars.clear();
        self.inner.clear();
    }

    /// Notes the memory that may come to hold a NaN that no op has computed.
    fn note_nan_causes(&self, state: &mut State, op: &TopLevelOp) {
        let mut set = |held: &Held, cause| {
            state.lineage.storages.set_nan_cause(held.operand.storage_address(), cause);
        };
        for output in &self.outputs {
            if self.is_collective {
                // A functional collective fills a new tensor.
                set(output, Some(Cause::Unseen));
            } else if output.provenance == Cause::Uninitialised {
                set(output, Some(Cause::Uninitialised));
            }
        }
        for (input, (argument, meta)) in self.inputs.iter().zip(op.inputs()) {
            let is_whole = meta.bytes() >= argument.tensor.storage.capacity as u64;
            if self.is_collective {
                set(input, Some(Cause::Unseen));
            } else if op.kind == Kind::Import {
                set(input, Some(Cause::Data));
            } else if argument.flags.contains(TensorFlags::REPLACED) && is_whole {
                set(input, None);
            }
        }
    }
}

struct HeldTensors<'a> {
    examined: &'a Examined,
    call: &'a Ending<'a>,
}

impl HeldTensors<'_> {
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

impl Operands for HeldTensors<'_> {
    fn view(&self, slot: Slot) -> Option<View<'_>> {
        self.held(slot).map(|held| view(&held.meta))
    }

    fn device(&self, slot: Slot) -> String {
        self.held(slot).map(|held| held.meta.device.to_string()).unwrap_or_default()
    }

    fn bytes(&self, slot: Slot) -> Result<Cow<'_, [u8]>, &'static str> {
        let held = self.held(slot).ok_or("its op has no such tensor")?;
        if self.examined.is_in_flight
            && held.meta.device.is_cpu()
            && !matches!(slot, Slot::Input(_))
        {
            return Err("its device may not have written it yet");
        }
        host_bytes(self.call.storage(&held.operand).ok_or("it has been freed")?, &held.meta)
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

/// A tensor's memory from its first element to its last, in main memory.
fn host_bytes<'a>(storage: Storage<'a>, meta: &TensorMeta) -> Result<Cow<'a, [u8]>, &'static str> {
    if meta.elements() == 0 {
        return Ok(Cow::Borrowed(&[]));
    }
    reads::bytes(storage, meta.span())
}

fn view(meta: &TensorMeta) -> View<'static> {
    View { dtype: &meta.dtype.name, shape: meta.shape.clone(), strides: meta.strides.clone() }
}
