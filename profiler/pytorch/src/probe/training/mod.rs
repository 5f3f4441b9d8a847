//! Watches how training goes, in windows and between them. `docs/training.md` says what is read.
//!
//! It reads memory and Python's objects, and runs no op and no Python code. So it changes no bit, and
//! draws no random number.

mod activations;
mod models;
mod optimizers;
mod samples;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dltop_pytorch_core::{Event, FrameFlags, Stack, TopLevelOp};
use dltop_record::ElementType;
use dltop_trace::measure::{LossAlarm, MAX_ELEMENTS};
use dltop_trace::{Batch, Loss, ModelCall, NameId, OpFlags, Owner, Phase, Record, Update};

use super::context::{Context, write_all};
use super::lock::lock;
use super::process::Probe;
use crate::sys::python::{Ending, FrameBuffer, Gil, Object, Rate, Weak};
use crate::sys::{Frames, Tensor};
use activations::Pass;
use models::Models;
use optimizers::Optimizers;
use samples::{Draft, Sample, Samples};

const MAX_RATES: usize = 8;
/// These of a model's calls have their inputs hashed, and without an optimiser their results sampled.
const FIRST_CALLS: u64 = 16;
/// After those, one call in so many has its results sampled.
const ONE_CALL_IN: u64 = 32;
/// These of an epoch's batches are hashed, and so many in all.
const FIRST_BATCHES: u64 = 64;
const MAX_BATCHES: u64 = 1024;
const MAX_TENSORS_OF_A_BATCH: usize = 8;
/// How long an exit waits for a GPU's last samples.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Training {
    /// No other lock of the probe's is taken while this is held, but by CUPTI's callbacks.
    watch: Mutex<Watch>,
    /// Whether the ops of the pass under way are sampled.
    samples_ops: AtomicBool,
}

#[derive(Default)]
struct Watch {
    models: Models,
    optimizers: Optimizers,
    samples: Samples,
    /// With whether it records gradients.
    pass: Option<(Pass, bool)>,
    frames: FrameBuffer,
    scaler: Option<Weak>,
    alarm: LossAlarm,
    backward_passes: u64,
    batches: u64,
    /// Whether the recording has had a pause between windows.
    has_missed_ops: bool,
}

/// Where and when the program has called in.
#[derive(Clone, Copy)]
struct Call<'a> {
    probe: &'a Probe,
    frames: Frames<'a>,
    gil: Gil<'a>,
    step: u64,
    stack: Option<&'static Stack>,
}

/// An outermost module is being called, which the step finder has seen.
pub fn module_called(probe: &Probe, context: &mut Context, gil: Gil<'_>, has_gradients: bool) {
    // A loader's transforms may be modules too.
    if context.path.flags().contains(FrameFlags::FETCHING) {
        return;
    }
    let (stack, nodes) = (context.path.stack(), &context.path.nodes);
    let is_own = |depth: usize| nodes.get(depth).is_some_and(|node| node.owner != Owner::Framework);
    let entered = probe.recorder.now();
    let events = with_watch(probe, gil, stack, |watch, call| {
        let Some(module) = call.frames.modules().next() else { return };
        if !watch.models.knows(call.gil, module) {
            // A constructor may call a part, as `weight_norm` does, before the whole exists.
            if call.frames.is_constructing_a_module(call.gil) {
                return;
            }
            let depths = (0..call.frames.positions().len()).filter(|&depth| is_own(depth));
            let owner = || call.frames.owner_of(call.gil, module, depths);
            if let Some((name, root)) = watch.models.discover(call.gil, module, owner) {
                let tree = (name.clone(), models::walk(call.gil, name, root));
                optimizers::read_initial(call.gil, &vec![tree], &mut watch.samples);
            }
        }
        watch.model_called(call, module, has_gradients);
    });
    write(probe, context, entered, events);
}

/// A backward pass starts from `root`.
pub fn backward_starting(
    probe: &Probe,
    context: &mut Context,
    gil: Gil<'_>,
    root: Option<Tensor<'_>>,
) {
    let entered = probe.recorder.now();
    let events = with_watch(probe, gil, context.path.stack(), |watch, call| {
        watch.backward_passes += 1;
        watch.end_pass(probe);
        let root = root.filter(|it| {
            it.meta().is_some_and(|it| it.elements() == 1) && call.frames.is_accumulating()
        });
        if let Some(value) = root.and_then(|root| watch.samples.take(root, 1)) {
            let scale = watch.scaler.as_ref().and_then(|it| it.get(call.gil)?.scale(call.gil));
            let scale = scale.map(|it| watch.samples.take(it, 1).unwrap_or_default());
            let record = Loss { step: call.step, value: 0.0, stack: None };
            watch.samples.push(Draft::Loss { record, value, scale }, [None, None], call.stack);
        }
    });
    write(probe, context, entered, events);
}

/// A `record_function` range is about to end.
pub fn range_ending(probe: &Probe, context: &mut Context, gil: Gil<'_>) {
    let entered = probe.recorder.now();
    let stack = context.look_aside(probe).stack();
    let events = with_watch(probe, gil, stack, |watch, call| match call.frames.ending(call.gil) {
        Some(Ending::Update { optimizer }) => watch.updated(call, optimizer),
        Some(Ending::Fetch { workers, index, tensors })
            if index < FIRST_BATCHES && watch.batches < MAX_BATCHES =>
        {
            watch.batches += 1;
            let record = Batch { workers: workers as u32, ..batch(call, index, true) };
            watch.hash(record, &tensors, None, call);
        }
        _ => {}
    });
    write(probe, context, entered, events);
}

/// A top-level op has been recorded. This runs without the GIL.
#[inline]
pub fn op_ended(probe: &Probe, context: &mut Context, op: &TopLevelOp, results: &[Tensor<'_>]) {
    if probe.training.samples_ops.load(Relaxed)
        && op.context.phase == Phase::Forward
        && !op.flags.contains(OpFlags::VIEW)
    {
        sample_op(probe, context, op, results);
    }
}

#[cold]
fn sample_op(probe: &Probe, context: &mut Context, op: &TopLevelOp, results: &[Tensor<'_>]) {
    let meta = op.results.first().and_then(|result| result.tensor.meta.as_ref());
    let is_float = |dtype| ElementType::named(dtype).is_some_and(ElementType::is_float);
    if context.path.module == 0
        || !meta.is_some_and(|it| it.elements() > 1 && is_float(&it.dtype.name))
    {
        return;
    }
    let entered = probe.recorder.now();
    if let Watch { models, samples, pass: Some((pass, _)), .. } = &mut *lock(&probe.training.watch)
    {
        let wants_more = pass.add(&models.layers, samples, context.path.module, op, results[0]);
        probe.training.samples_ops.store(wants_more, Relaxed);
    }
    context.write_aside(probe, entered, |_, _| ());
}

/// The process is about to end.
pub fn finish(probe: &Probe) {
    // A daemon thread may have been ended with the lock held.
    let Ok(mut watch) = probe.training.watch.try_lock() else { return };
    watch.end_pass(probe);
    let (started, mut events) = (Instant::now(), watch.samples.finished());
    while watch.samples.is_waiting() && started.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
        events.extend(watch.samples.finished());
    }
    drop(watch);
    probe.write_between_windows(|_, sink| write_all(sink, &mut events));
}

/// Runs `body`, and returns the records that are finished by then.
fn with_watch(
    probe: &Probe,
    gil: Gil<'_>,
    stack: Option<&'static Stack>,
    body: impl FnOnce(&mut Watch, Call<'_>),
) -> Vec<Event<'static>> {
    let Some(step) = probe.write_between_windows(|state, _| state.steps.index()) else {
        return Vec::new();
    };
    let mut watch = lock(&probe.training.watch);
    let mut buffer = std::mem::take(&mut watch.frames);
    probe.host.python.with_frames(&mut buffer, |frames| {
        body(&mut watch, Call { probe, frames, gil, step, stack });
    });
    watch.frames = buffer;
    let events = watch.samples.finished();
    for event in &events {
        if let Event::Training(event) = event
            && let Record::Loss(loss) = event.record
            && watch.alarm.rings(loss.value)
        {
            watch.optimizers.all.iter_mut().for_each(|optimizer| optimizer.cadence.hurry());
        }
    }
    events
}

fn write(
    probe: &Probe,
    context: &mut Context,
    entered: dltop_trace::Timestamp,
    mut events: Vec<Event<'static>>,
) {
    if !events.is_empty() {
        context.write_between_windows(probe, |_, sink, _| write_all(sink, &mut events));
    }
    if probe.is_capturing() {
        context.write_aside(probe, entered, |_, _| ());
    }
}

fn batch(call: Call<'_>, index: u64, has_gradients: bool) -> Batch {
    Batch {
        step: call.step,
        model: None,
        stack: None,
        workers: 0,
        index,
        has_gradients,
        checksum: 0,
    }
}

impl Watch {
    fn model_called<'a>(&mut self, call: Call<'a>, module: Object<'a>, has_gradients: bool) {
        let Some(model) = self.models.called.get_mut(&module.address()) else { return };
        let (name, index) = (model.name.clone(), model.calls[usize::from(has_gradients)]);
        if let Some(flags) = model.note_call(call.gil, module, has_gradients, self.backward_passes)
        {
            let record =
                ModelCall { step: call.step, model: NameId::default(), stack: None, flags };
            self.samples.push(Draft::Whole(record.into()), [Some(name.clone()), None], call.stack);
        }
        if index < FIRST_CALLS {
            self.hash(
                batch(call, index, has_gradients),
                &call.frames.module_inputs(call.gil),
                Some(name),
                call,
            );
        }
        // A pass with gradients may call several models, and ends at its backward pass.
        if self
            .pass
            .as_ref()
            .is_some_and(|(pass, had)| !(*had && has_gradients) || pass.step != call.step)
        {
            self.end_pass(call.probe);
        }
        self.has_missed_ops |= !call.probe.is_capturing();
        let is_due = match &self.optimizers.all[..] {
            [] => index < FIRST_CALLS || index.is_multiple_of(ONE_CALL_IN),
            // Windows are rare, so each of their steps counts.
            all => {
                has_gradients
                    && (self.has_missed_ops
                        || all.iter().any(|it| it.cadence.is_due(it.cadence.next)))
            }
        };
        if is_due && self.pass.is_none() && call.probe.is_capturing() {
            self.pass = Some((Pass::new(call.step), has_gradients));
            call.probe.training.samples_ops.store(true, Relaxed);
        }
    }

    fn end_pass(&mut self, probe: &Probe) {
        probe.training.samples_ops.store(false, Relaxed);
        if let Some((pass, _)) = self.pass.take() {
            pass.finish(&self.models.layers, &mut self.samples);
        }
    }

    fn hash(
        &mut self,
        record: Batch,
        tensors: &[Tensor<'_>],
        model: Option<std::sync::Arc<str>>,
        call: Call<'_>,
    ) {
        let first = tensors.iter().take(MAX_TENSORS_OF_A_BATCH);
        // A part of a batch could be the same in batches that differ.
        let samples = first.map(|&tensor| self.samples.take(tensor, MAX_ELEMENTS));
        if let Some(samples) = samples.collect() {
            self.samples.push(Draft::Batch(record, samples), [model, None], call.stack);
        }
    }

    fn updated<'a>(&mut self, call: Call<'a>, object: Object<'a>) {
        let Call { probe, gil, .. } = call;
        let Some(position) = self.optimizers.find(gil, object) else { return };
        self.end_pass(probe);
        let cadence = &self.optimizers.all[position].cadence;
        let number = cadence.next;
        if cadence.is_due(number) {
            self.read(call, position, object);
        } else if cadence.is_due(number + 1) {
            self.optimizers.prepare(position, &object.optimized_weights(gil), &mut self.samples);
        }
        if !self.optimizers.all[position].cadence.is_due(number + 1) {
            self.optimizers.forget_weights(position);
        }
        let rates = object.rates(gil).take(MAX_RATES).map(|rate| match rate {
            Rate::Number(number) => Sample::of(vec![number as f32]),
            Rate::Tensor(tensor) => self.samples.take(tensor, 1).unwrap_or_default(),
        });
        let (rates, optimizer) = (rates.collect(), &mut self.optimizers.all[position]);
        optimizer.cadence.next += 1;
        let record = Update {
            step: call.step,
            optimizer: NameId::default(),
            number,
            stack: None,
            rates: Default::default(),
            is_scaled: optimizer.is_scaled,
        };
        self.samples.push(
            Draft::Update(record, rates),
            [Some(optimizer.name.clone()), None],
            call.stack,
        );
    }

    fn read<'a>(&mut self, call: Call<'a>, position: usize, object: Object<'a>) {
        let Call { probe, gil, .. } = call;
        let (began, elements_before) = (probe.recorder.now(), self.samples.elements);
        let (trees, weights) = (self.models.refresh(gil), object.optimized_weights(gil));
        self.optimizers.read(
            gil,
            position,
            &weights,
            &trees,
            !probe.census.is_in_backward(),
            &mut self.samples,
        );
        let scaler = call.frames.scaler(gil);
        if let Some(earlier) = scaler.and_then(|it| self.scaler.replace(it.downgrade(gil)?)) {
            earlier.release(gil);
        }
        let optimizer = &mut self.optimizers.all[position];
        optimizer.is_scaled = scaler.is_some();
        let (now, number) = (probe.recorder.now(), optimizer.cadence.next);
        let (last_time, last_number) =
            std::mem::replace(&mut optimizer.last_reading, (now, number));
        let step_ns = began.ns_since(last_time) as f64 / (number - last_number).max(1) as f64;
        // Preparing for a reading, summing it up and writing it cost about as much again, each.
        let share = 3.0 * now.ns_since(began) as f64 / step_ns.max(1.0);
        optimizer.cadence.learn(
            self.samples.elements - elements_before,
            probe.recorder.may_sample().then_some(share),
        );
    }
}
