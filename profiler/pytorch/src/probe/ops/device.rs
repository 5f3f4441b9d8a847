//! What is done around a top-level op on a GPU.

use dltop_pytorch_core::{Device, Kind, TensorMeta, TopLevelOp};
use dltop_trace::{KernelKind, OpFlags};
use smallvec::SmallVec;

use crate::probe::encoder::Encoder;
use crate::probe::gpu::timing::Timer;
use crate::probe::gpu::{self, reads};
use crate::probe::op_names::communicates;
use crate::probe::process::Probe;

/// Accelerators to wait for, each with whether a tensor is known to be on it.
#[derive(Default)]
pub struct Devices(SmallVec<[(Device, bool); 2]>);

impl Devices {
    /// Those that these tensors are on.
    pub fn of<'a>(tensors: impl Iterator<Item = &'a TensorMeta>) -> Self {
        let mut devices = Self::default();
        for meta in tensors {
            devices.add(meta.device, true);
        }
        devices
    }

    /// Those of an op's arguments and results, and the op's own. That one also fills a result in main
    /// memory, as after `non_blocking`.
    pub fn of_op(op: &TopLevelOp) -> Self {
        let results = op.results.iter().filter_map(|result| result.tensor.meta.as_ref());
        let mut devices = Self::of(results.chain(op.inputs().map(|(_, meta)| meta)));
        if let Some(device) = op.device {
            devices.add(device, op.has_device_tensor);
        }
        devices
    }

    /// Returns whether all are done, and adds the time to `waited_ns`. No lock may be held.
    pub fn wait(&self, probe: &Probe, waited_ns: &mut u64) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let (started, _place) = (probe.recorder.now(), probe.gpus.waiting.enter());
        let are_done = self.0.iter().all(|&(device, has_tensor)| reads::wait(device, has_tensor));
        *waited_ns += probe.recorder.now().ns_since(started);
        are_done
    }

    fn add(&mut self, device: Device, has_tensor: bool) {
        if device.is_accelerator() && !self.0.iter().any(|(known, _)| *known == device) {
            self.0.push((device, has_tensor));
        }
    }
}

/// Starts to time an op. It comes last before the op runs, with no lock held.
#[cold]
pub fn before_op(probe: &Probe, timer: &mut Timer, op: &mut TopLevelOp) {
    if let Some(device) = op.device
        && !matches!(op.kind, Kind::View | Kind::Uninitialised)
        && timer.begin(probe, device, op.has_device_tensor)
    {
        // It is being captured into a graph: it does not run now, and may run often later.
        op.set_impure();
        op.input_digest = None;
        op.flags |= OpFlags::OPAQUE;
        probe.write(|state, sink| state.note_graph(sink, op.context.thread));
    }
}

/// Follows an op's record with those of the kernels that have run, and with the device's blind spots.
#[cold]
pub fn after_op(sink: &mut Encoder<'_>, timer: &mut Timer, op: &TopLevelOp) {
    let kind = if op.flags.contains(OpFlags::VIEW) {
        None
    } else if communicates(op.name.text()) {
        Some(KernelKind::Communication)
    } else if op.flags.contains(OpFlags::BLANK) {
        Some(KernelKind::Fill)
    } else if op.flags.contains(OpFlags::HOST_READ) || op.kind == Kind::Copy {
        Some(KernelKind::Copy)
    } else {
        Some(KernelKind::Compute)
    };
    timer.write(sink, op, kind);
    if let Some(device) = op.device {
        gpu::name_blind_spots(sink, device);
    }
}
