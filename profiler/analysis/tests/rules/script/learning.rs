//! What the probe would record of training: losses, updates, modes and batches.

use std::panic::Location;

use dltop_trace::{
    Activation, Batch, Loss, Mark, MarkKind, Measure, ModeFlags, ModelCall, Parameter,
    ParameterFlags, Update,
};

use super::Tensor;
use super::recorder::{THREAD, with};

/// A parameter at one moment. Equal sizes stand for equal values.
#[derive(Clone, Copy)]
pub struct Weight {
    pub name: &'static str,
    pub size: f32,
    pub gradient: Option<f32>,
    pub is_optimized: bool,
}

/// One that an optimiser has, with a gradient of size 1.
pub fn trained(name: &'static str, size: f32) -> Weight {
    Weight { name, size, gradient: Some(1.0), is_optimized: true }
}

fn measure(rms: f32) -> Measure {
    Measure { rms, zeros: 0.0, checksum: rms.to_bits(), is_constant: false }
}

fn read(weight: Weight, mut flags: ParameterFlags) {
    flags.set(ParameterFlags::OPTIMIZED, weight.is_optimized && flags.is_empty());
    flags.set(ParameterFlags::HAS_GRADIENT, weight.gradient.is_some());
    with(|recorder| {
        let (name, model) =
            (recorder.name(weight.name), weight.name.split('.').next().map(|it| recorder.name(it)));
        let (flags, gradient) = (flags | ParameterFlags::TRAINABLE, weight.gradient.map(measure));
        let change = weight.gradient.filter(|_| weight.is_optimized).map(|it| it / 100.0);
        recorder.push(Parameter {
            name,
            model,
            elements: 64,
            flags,
            weight: Some(measure(weight.size)),
            gradient,
            change,
        });
    });
}

/// A model is called for the first time.
pub fn begin_with(weights: &[Weight]) {
    weights.iter().for_each(|&it| read(it, ParameterFlags::INITIAL));
}

/// The optimiser's step, after which these weights are read. Each step has one.
#[track_caller]
pub fn update(weights: &[Weight]) {
    let at = Location::caller();
    weights.iter().for_each(|&it| read(it, ParameterFlags::empty()));
    with(|recorder| {
        let (step, optimizer, stack) =
            (recorder.finished_steps, recorder.name("SGD"), Some(recorder.stack(at)));
        recorder.push(Update {
            step,
            optimizer,
            number: step,
            stack,
            rates: [0.01][..].into(),
            is_scaled: false,
        });
    });
}

#[track_caller]
pub fn backward_from(value: f32) {
    let at = Location::caller();
    with(|recorder| {
        let stack = Some(recorder.stack(at));
        recorder.push(Loss { step: recorder.finished_steps, value, stack });
        recorder.push(Mark { thread: THREAD, stack, kind: MarkKind::Backward });
    });
}

/// Says that a tensor of this size is a layer's result.
#[track_caller]
pub fn result_of(layer: &str, result: &Tensor, size: f32) {
    let (at, op) = (Location::caller(), result.storage.producer.get());
    with(|recorder| {
        let (layer, stack) = (recorder.name(layer), Some(recorder.stack(at)));
        recorder.push(Activation {
            step: recorder.finished_steps,
            layer,
            op,
            stack,
            measure: measure(size),
        });
    });
}

/// `model`, which has batch norm, is called in another mode than before.
#[track_caller]
pub fn call_in_mode(flags: ModeFlags) {
    let at = Location::caller();
    with(|recorder| {
        let (model, stack) = (recorder.name("model"), Some(recorder.stack(at)));
        recorder.push(ModelCall {
            step: recorder.finished_steps,
            model,
            stack,
            flags: flags | ModeFlags::HAS_STATISTICS,
        });
    });
}

/// A loader of two workers delivers this step's batch, or a model is given it.
#[track_caller]
pub fn batch(model: Option<&str>, checksum: u64) {
    let at = Location::caller();
    with(|recorder| {
        let (step, model, stack) =
            (recorder.finished_steps, model.map(|it| recorder.name(it)), Some(recorder.stack(at)));
        recorder.push(Batch {
            step,
            model,
            stack,
            workers: 2,
            index: step,
            has_gradients: true,
            checksum: checksum as u32,
        });
    });
}
