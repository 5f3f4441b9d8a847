//! Says what tensors are held for, and counts those whose allocation no hook has seen.
//!
//! Only Python's objects know a parameter from any other tensor, and they can be read only with the
//! GIL. So a module is looked at as it is called, and an optimiser as its `step` switches gradients.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use dltop_pytorch_core::{Counted, Event, Now, Sink};
use dltop_trace::{Alloc, BackwardEnd, Heap, Holding, Purpose};
use foldhash::{HashMap, HashSet};

use super::context::Context;
use super::gpu;
use super::lock::lock;
use super::process::Probe;
use crate::sys::python::{Gil, Object, with_every_tensor};
use crate::sys::{Storage, Tensor};

/// Asking whether memory is mapped takes far longer than wrapping a small array, so that counts as borrowed.
const MIN_MAPPED_BYTES: usize = 64 << 10;

/// An object is looked at in these of its calls, and then in one of so many.
const FIRST_CALLS: [u32; 3] = [4, 16, 64];
const ONE_CALL_IN: u32 = 256;
/// The last switch of gradients in a `step` comes after its state is made. A closure may add others.
const LOOKS_IN_AN_UPDATE: u32 = 16;
/// Objects that are constructed in each step would otherwise fill the tables.
const MAX_ENTRIES: usize = 1 << 16;

#[derive(Default)]
pub struct Census {
    /// No other lock is taken while this is held.
    tables: Mutex<Tables>,
    /// Whether the recording began in a program that was running already.
    is_late: AtomicBool,
    /// Whether the tensors from before such a recording are still to be looked for.
    wants_every_tensor: AtomicBool,
    /// How often the optimiser that is running may still be looked at.
    looks_left: AtomicU32,
    backward_passes: AtomicU32,
}

#[derive(Default)]
struct Tables {
    /// By the address and the class of a module or an optimiser.
    calls: HashMap<(usize, usize), u32>,
    viewers_joined: usize,
    /// The module of each parameter, by the address of its tensor.
    modules: HashMap<usize, Arc<str>>,
}

impl Census {
    pub fn begin_late_recording(&self) {
        self.is_late.store(true, Relaxed);
        self.wants_every_tensor.store(true, Relaxed);
        self.look_again();
    }

    /// Tensors may have been replaced unseen, or a new model may stand where an old one did.
    pub fn look_again(&self) {
        lock(&self.tables).calls.clear();
    }

    pub fn set_updating(&self, is_updating: bool) {
        self.looks_left.store(if is_updating { LOOKS_IN_AN_UPDATE } else { 0 }, Relaxed);
    }

    pub fn wants_optimizer(&self) -> bool {
        self.looks_left.load(Relaxed) > 0
    }

    /// Whether a backward pass is running, which replaces gradients without the GIL.
    pub fn is_in_backward(&self) -> bool {
        self.backward_passes.load(Relaxed) > 0
    }

    pub fn enter_backward(&self) {
        self.backward_passes.fetch_add(1, Relaxed);
    }

    pub fn leave_backward(&self) {
        // Callers hold the GIL. A pass may have begun before the probe did.
        self.backward_passes.store(self.backward_passes.load(Relaxed).saturating_sub(1), Relaxed);
    }

    /// Counts a call, and returns whether to look at the object.
    fn is_due(&self, probe: &Probe, object: Object<'_>) -> bool {
        let (mut tables, joined) = (lock(&self.tables), probe.recorder.viewers_joined());
        if tables.viewers_joined != joined || tables.calls.len() == MAX_ENTRIES {
            tables.viewers_joined = joined;
            tables.calls.clear();
        }
        let calls = tables.calls.entry((object.address(), object.class())).or_default();
        let is_due = calls.is_multiple_of(ONE_CALL_IN) || FIRST_CALLS.contains(calls);
        *calls = calls.wrapping_add(1);
        is_due
    }

    fn module_of(&self, parameter: Tensor<'_>) -> Option<Arc<str>> {
        lock(&self.tables).modules.get(&parameter.address()).cloned()
    }

    fn set_module(&self, parameter: Tensor<'_>, module: Arc<str>) {
        let modules = &mut lock(&self.tables).modules;
        if modules.len() == MAX_ENTRIES {
            modules.clear();
        }
        modules.insert(parameter.address(), module);
    }
}

/// An outermost module is being called.
pub fn module_called(probe: &Probe, context: &mut Context, gil: Gil<'_>) {
    aside(probe, context, |context| {
        find_earlier_tensors(probe, context, gil);
        probe.host.with_frames(|frames| {
            if let Some(root) = frames.modules().next().filter(|&it| probe.census.is_due(probe, it))
            {
                label_modules(probe, context, gil, root);
            }
        });
    });
}

/// Gradients are switched on or off within an optimiser's `step`.
pub fn optimizer_running(probe: &Probe, context: &mut Context, gil: Gil<'_>) {
    let census = &probe.census;
    aside(probe, context, |context| {
        probe.host.with_frames(|frames| {
            let Some(optimizer) = frames.optimizer(gil) else { return };
            let looks_left = census.looks_left.load(Relaxed);
            if looks_left == LOOKS_IN_AN_UPDATE && !census.is_due(probe, optimizer) {
                return census.set_updating(false);
            }
            census.looks_left.store(looks_left.saturating_sub(1), Relaxed);
            for parameter in optimizer.updated(gil) {
                label_parameter(probe, context, gil, parameter, census.module_of(parameter));
            }
            for (parameter, tensors) in optimizer.state(gil) {
                let module = parameter.and_then(|it| census.module_of(it));
                for tensor in tensors {
                    label(probe, context, tensor, Purpose::OptimizerState, module.clone());
                }
            }
        });
    });
}

/// A program that calls no module may still run a backward pass.
pub fn backward_starting(probe: &Probe, context: &mut Context, gil: Gil<'_>) {
    if probe.census.wants_every_tensor.load(Relaxed) {
        aside(probe, context, |context| find_earlier_tensors(probe, context, gil));
    }
}

pub fn backward_ended(probe: &Probe, context: &mut Context) {
    // Checkpointing runs a pass inside another.
    if probe.host.torch.functions.backward_pass().is_none() {
        let end = BackwardEnd { thread: context.path.thread };
        probe.write(|_, sink| sink.push(Event::BackwardEnd(end)));
    }
}

/// An op initialises or updates a tensor that needs a gradient.
pub fn weight_written(probe: &Probe, context: &mut Context, weight: Tensor<'_>) {
    probe.census.look_again();
    label(probe, context, weight, Purpose::Parameter, None);
}

/// NumPy is about to have this memory too, and may lend it to another tensor.
pub fn exported(probe: &Probe, context: &mut Context, storage: Storage<'_>) {
    if count(probe, context, storage, Heap::Borrowed).is_some() {
        context.write(probe, |state, sink, _| {
            state.add_borrowed(sink, storage.info(), storage.downgrade(), None, probe.now());
        });
    }
}

/// Counts a storage unless that has been done, and returns its block. `from` is its heap if it is in
/// main memory that is neither torch's allocator's nor mapped.
pub fn count(
    probe: &Probe,
    context: &mut Context,
    storage: Storage<'_>,
    from: Heap,
) -> Option<Counted> {
    let (info, device) = (storage.info(), storage.device());
    if !probe.host.sees_allocations || info.data == 0 || info.capacity == 0 {
        return None;
    }
    let is_torchs = probe.blocks.has(info.data)
        || match device.is_cpu() {
            true => storage.is_torchs(),
            false => !info.is_foreign && gpu::memory::is_counted(device),
        };
    if !is_torchs && !device.is_cpu() {
        return None;
    }
    if !is_torchs {
        if let Some(known) = probe.write(|state, _| state.borrowed_block(info))? {
            return Some(known);
        }
        let is_mapped = info.is_foreign && info.capacity >= MIN_MAPPED_BYTES && storage.is_mapped();
        let from = if is_mapped { Heap::Mapped } else { from };
        return context.write(probe, |state, sink, _| {
            state.add_borrowed(sink, info, storage.downgrade(), Some(from), probe.now());
            state.borrowed_block(info)
        })?;
    }
    let earlier = if probe.census.is_late.load(Relaxed) { Heap::Earlier } else { Heap::Inherited };
    context.write(probe, |state, sink, _| {
        let now @ Now { thread, time } = probe.now();
        let (bytes, is_on_device) = (info.capacity as u64, !device.is_cpu());
        let (counted, is_new) = probe.blocks.number(info.data, bytes, earlier, is_on_device);
        if is_new {
            let Counted { block, bytes, from } = counted;
            sink.push(Event::Alloc(Alloc { thread, block, bytes, from, time }));
            if is_on_device {
                sink.push(Event::Holding(None, holding(counted, Purpose::Other, true)));
            }
        }
        // NumPy has this memory too, and may lend it to another tensor.
        if info.is_foreign && !is_on_device {
            state.add_borrowed(sink, info, storage.downgrade(), None, now);
        }
        counted
    })
}

/// Runs `body`, whose time is the probe's own.
fn aside(probe: &Probe, context: &mut Context, body: impl FnOnce(&mut Context)) {
    if probe.host.sees_allocations {
        let entered = probe.recorder.now();
        body(context);
        context.write_aside(probe, entered, |_, _| ());
    }
}

fn find_earlier_tensors(probe: &Probe, context: &mut Context, gil: Gil<'_>) {
    if !probe.census.wants_every_tensor.swap(false, Relaxed) {
        return;
    }
    with_every_tensor(gil, |tensors| {
        let mut storages: Vec<_> = tensors.iter().filter_map(Tensor::storage).collect();
        // Memory counts for its owner, and not for a tensor that borrows it.
        storages.sort_by_key(|storage| !storage.is_torchs());
        for storage in storages {
            count(probe, context, storage, Heap::Borrowed);
        }
    });
}

fn label_modules<'a>(probe: &Probe, context: &mut Context, gil: Gil<'a>, root: Object<'a>) {
    let mut seen = HashSet::default();
    let mut pending = vec![(Arc::<str>::from(root.class_name()), root)];
    while let Some((name, module)) = pending.pop() {
        if !seen.insert(module.address()) {
            continue;
        }
        for parameter in module.parameters(gil) {
            // A tied weight belongs to the first module that has it.
            if seen.insert(parameter.address()) {
                probe.census.set_module(parameter, name.clone());
                label_parameter(probe, context, gil, parameter, Some(name.clone()));
            }
        }
        for buffer in module.buffers(gil) {
            label(probe, context, buffer, Purpose::Other, Some(name.clone()));
        }
        let children = module.children(gil).into_iter().rev();
        pending.extend(children.map(|(child, it)| (format!("{name}.{child}").into(), it)));
    }
}

fn label_parameter(
    probe: &Probe,
    context: &mut Context,
    gil: Gil<'_>,
    parameter: Tensor<'_>,
    module: Option<Arc<str>>,
) {
    label(probe, context, parameter, Purpose::Parameter, module.clone());
    if !probe.census.is_in_backward()
        && let Some(gradient) = parameter.gradient(gil)
    {
        label(probe, context, gradient, Purpose::Gradient, module);
    }
}

fn label(
    probe: &Probe,
    context: &mut Context,
    tensor: Tensor<'_>,
    purpose: Purpose,
    module: Option<Arc<str>>,
) {
    let Some(storage) = tensor.storage() else { return };
    if let Some(counted) = count(probe, context, storage, Heap::Borrowed) {
        let holding = holding(counted, purpose, !storage.device().is_cpu());
        probe.write(|_, sink| sink.push(Event::Holding(module, holding)));
    }
}

fn holding(counted: Counted, purpose: Purpose, is_on_device: bool) -> Holding {
    let Counted { block, bytes, from } = counted;
    Holding { block, bytes, from, purpose, module: None, is_on_device }
}
