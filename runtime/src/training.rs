//! Reports losses, updates and the statistics of layers, while a subscriber wants them.
//!
//! Tensors on a GPU are left out, as reading one would wait for its stream.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use dltop_trace::measure::{self, Cadence, LossAlarm, MAX_ELEMENTS, Runs};
use dltop_trace::{
    Activation, Loss, Measure, NameId, OpId, Parameter, ParameterFlags, Phase, Update,
};
use foldhash::{HashMap, HashSet};

use crate::call::Call;
use crate::context::{self, Context};
use crate::{Device, Tensor, events, lock, step};

/// Models that are constructed again and again would otherwise fill the table.
const MAX_NAMES: usize = 1 << 14;
const MAX_ELEMENTS_OF_A_RESULT: usize = 1024;

#[derive(Default)]
struct Watch {
    /// By the parameter's id.
    names: HashMap<u64, Arc<str>>,
    /// How many models there are of each type.
    models: HashMap<String, u64>,
    /// The parameters whose ops have been sampled since the last update.
    applied: HashSet<u64>,
    /// By the optimiser's kind, and the least id among its parameters.
    optimizers: HashMap<(&'static str, u64), (Arc<str>, Cadence)>,
    alarm: LossAlarm,
}

impl Watch {
    /// A type's name, with a number from its second model on.
    fn new_model(&mut self, kind: &str) -> String {
        let count = self.models.entry(kind.to_owned()).or_default();
        *count += 1;
        if *count == 1 { kind.to_owned() } else { format!("{kind}#{count}") }
    }
}

static WATCH: LazyLock<Mutex<Watch>> = LazyLock::new(Mutex::default);
/// Whether the next update will be read, so that the results before it are too.
static SAMPLES_OPS: AtomicBool = AtomicBool::new(false);

/// Learns the paths of the parameters of a model of type `model`.
pub(crate) fn name_parameters(model: &str, tensors: &[(String, &mut Tensor)]) {
    if !events::wants_training() {
        return;
    }
    let model = model.split('<').next().and_then(|path| path.rsplit("::").next()).unwrap_or(model);
    let mut numbered = None;
    for (path, tensor) in tensors {
        let Some(id) = tensor.parameter_id().filter(|id| !lock(&WATCH).names.contains_key(id))
        else {
            continue;
        };
        let mut watch = lock(&WATCH);
        let model = numbered.get_or_insert_with(|| watch.new_model(model));
        let name: Arc<str> = format!("{model}.{path}").into();
        if watch.names.len() == MAX_NAMES {
            watch.names.clear();
        }
        watch.names.insert(id, name.clone());
        drop(watch);
        let weight = Measure::of(&sample(tensor, MAX_ELEMENTS));
        let record = Parameter { weight, ..describe(tensor, ParameterFlags::INITIAL) };
        events::training(&name, record.into(), 0, context::site());
    }
}

/// An op has ended. If it applies a layer's parameter, its result is that layer's activation.
#[inline]
pub(crate) fn op_ended(call: &Call<'_>, serial: u64, results: &[Tensor]) {
    if SAMPLES_OPS.load(Relaxed)
        && let Some(id) = call.inputs.iter().find_map(|input| input.parameter_id())
        && let [result] = results
        && result.storage.origin.serial == serial
        && result.storage.pending().is_none()
        && Context::current().phase == Phase::Forward
    {
        let mut watch = lock(&WATCH);
        let name = watch.names.get(&id).cloned().filter(|_| watch.applied.insert(id));
        drop(watch);
        if let Some((layer, _)) = name.as_deref().and_then(|name| name.rsplit_once('.'))
            && let Some(measure) = Measure::of(&sample(result, MAX_ELEMENTS_OF_A_RESULT))
        {
            let (step, op) = (step::index(), OpId::default());
            let record = Activation { step, layer: NameId::default(), op, stack: None, measure };
            events::training(layer, record.into(), serial, call.site);
        }
    }
}

#[track_caller]
pub(crate) fn backward_starting(loss: &Tensor) {
    if events::wants_training()
        && let [value] = sample(loss, 1)[..]
    {
        let mut watch = lock(&WATCH);
        if watch.alarm.rings(value) {
            watch.optimizers.values_mut().for_each(|(_, cadence)| cadence.hurry());
        }
        drop(watch);
        events::training(
            "loss",
            Loss { step: step::index(), value, stack: None }.into(),
            0,
            context::site(),
        );
    }
}

/// One step of an optimiser, while a subscriber wants to know of it.
pub(crate) struct Updating {
    key: (&'static str, u64),
    name: Arc<str>,
    number: u64,
    is_read: bool,
    elements: u64,
}

impl Updating {
    pub fn begin(kind: &'static str, least_id: u64) -> Option<Self> {
        let mut watch = events::wants_training().then(|| lock(&WATCH))?;
        if watch.optimizers.len() == MAX_NAMES {
            watch.optimizers.clear();
        }
        let (key, count) = ((kind, least_id), watch.optimizers.len());
        let name = || if count == 0 { kind.into() } else { format!("{kind}#{}", count + 1).into() };
        let (name, cadence) =
            watch.optimizers.entry(key).or_insert_with(|| (name(), Cadence::default()));
        let number = cadence.next;
        Some(Self { key, name: name.clone(), number, is_read: cadence.is_due(number), elements: 0 })
    }

    /// What [`Self::after`] needs of a parameter from before its update.
    pub fn before(&self, parameter: &Tensor) -> Option<Vec<f32>> {
        self.is_read.then(|| sample(parameter, MAX_ELEMENTS))
    }

    pub fn after(
        &mut self,
        position: usize,
        parameter: &Tensor,
        gradient: Option<&Tensor>,
        before: &[f32],
    ) {
        let known = parameter.parameter_id().and_then(|id| lock(&WATCH).names.get(&id).cloned());
        let name = known.unwrap_or_else(|| format!("{}.{position}", self.name).into());
        let mut record = describe(parameter, ParameterFlags::OPTIMIZED);
        record.flags.set(ParameterFlags::HAS_GRADIENT, gradient.is_some());
        let values = sample(parameter, MAX_ELEMENTS);
        (record.weight, record.change) = (Measure::of(&values), measure::change(before, &values));
        record.gradient = gradient.and_then(|it| Measure::of(&sample(it, MAX_ELEMENTS)));
        self.elements += 3 * values.len() as u64;
        events::training(&name, record.into(), 0, context::site());
    }

    pub fn end(self, rate: f32) {
        let mut watch = lock(&WATCH);
        watch.applied.clear();
        if let Some((_, cadence)) = watch.optimizers.get_mut(&self.key) {
            if self.is_read {
                cadence.learn(self.elements, None);
            }
            cadence.next += 1;
            SAMPLES_OPS.store(cadence.is_due(cadence.next), Relaxed);
        }
        drop(watch);
        let (step, number, rates) = (step::index(), self.number, [rate].into_iter().collect());
        let record = Update {
            step,
            optimizer: NameId::default(),
            number,
            stack: None,
            rates,
            is_scaled: false,
        };
        events::training(&self.name, record.into(), 0, context::site());
    }
}

fn describe(parameter: &Tensor, flags: ParameterFlags) -> Parameter {
    let (elements, flags) = (parameter.elements() as u64, flags | ParameterFlags::TRAINABLE);
    Parameter { elements, flags, ..Parameter::default() }
}

/// Up to `limit` of the values of a dense tensor in main memory. Of any other, none.
fn sample(tensor: &Tensor, limit: usize) -> Vec<f32> {
    let is_readable = tensor.device() == Device::Cpu && tensor.layout.is_dense();
    let memory = is_readable.then(|| tensor.host::<f32>().ok()).flatten();
    let values = memory.and_then(|all| all.get(tensor.layout.offset()..)?.get(..tensor.elements()));
    let values = values.unwrap_or_default();
    Vec::from_iter(Runs::over(values.len(), limit).ranges().map(|run| &values[run])).concat()
}
