//! Reads an optimiser's parameters after some of its updates, and those that no optimiser has.

use std::sync::Arc;

use dltop_trace::measure::{Cadence, MAX_ELEMENTS};
use dltop_trace::{Parameter, ParameterFlags, Timestamp};
use foldhash::{HashMap, HashSet};

use super::models::Found;
use super::samples::{Draft, Sample, Samples};
use crate::sys::python::{Gil, Object, Weak, Weight};

/// Further ones are left out.
const MAX_OPTIMIZERS: usize = 64;
const MAX_PARAMETERS: usize = 2048;

pub struct Optimizer {
    pub name: Arc<str>,
    object: Weak,
    pub cadence: Cadence,
    pub is_scaled: bool,
    /// When it was last read, and the number of that update.
    pub last_reading: (Timestamp, u64),
    /// The addresses of its parameters.
    owned: HashSet<usize>,
    /// Their samples after its last update, if the next is to be read.
    before: HashMap<usize, Sample>,
}

#[derive(Default)]
pub struct Optimizers {
    pub all: Vec<Optimizer>,
}

/// Each root's name and modules.
pub type Trees<'a> = Vec<(Arc<str>, Vec<Found<'a>>)>;

impl Optimizers {
    /// The position of an optimiser in `all`.
    pub fn find<'a>(&mut self, gil: Gil<'a>, object: Object<'a>) -> Option<usize> {
        let is_it = |known: &Optimizer| {
            known.object.get(gil).is_some_and(|it| it.address() == object.address())
        };
        if let Some(position) = self.all.iter().position(is_it) {
            return Some(position);
        }
        // One that is made anew for each step or epoch takes its forerunner's place and its count.
        let class = object.class_name();
        let is_forerunner = |known: &Optimizer| {
            known.object.get(gil).is_none() && known.name.split('#').next() == Some(&class)
        };
        if let Some(position) = self.all.iter().position(is_forerunner) {
            let known = &mut self.all[position];
            std::mem::replace(&mut known.object, object.downgrade(gil)?).release(gil);
            known.before.clear();
            return Some(position);
        }
        let namesakes =
            self.all.iter().filter(|it| it.name.split('#').next() == Some(&class)).count();
        let name = if namesakes == 0 { class } else { format!("{class}#{}", namesakes + 1) };
        let (cadence, is_scaled, last_reading, owned, before) = Default::default();
        let object = (self.all.len() < MAX_OPTIMIZERS).then(|| object.downgrade(gil))??;
        self.all.push(Optimizer {
            name: name.into(),
            object,
            cadence,
            is_scaled,
            last_reading,
            owned,
            before,
        });
        Some(self.all.len() - 1)
    }

    /// Samples an optimiser's weights, so that its next update can be measured.
    pub fn prepare(&mut self, position: usize, weights: &[Weight<'_>], samples: &mut Samples) {
        let sample = |it: &Weight<'_>| {
            Some((it.tensor.address(), samples.take(it.shard.unwrap_or(it.tensor), MAX_ELEMENTS)?))
        };
        let trainable = weights.iter().filter(|it| it.tensor.info().requires_grad);
        self.all[position].before = trainable.take(MAX_PARAMETERS).filter_map(sample).collect();
    }

    /// `reads_gradients` is false while a backward pass may be replacing them.
    pub fn read<'a>(
        &mut self,
        gil: Gil<'a>,
        position: usize,
        weights: &[Weight<'a>],
        trees: &Trees<'a>,
        reads_gradients: bool,
        samples: &mut Samples,
    ) {
        self.all[position].owned = weights.iter().map(|it| it.tensor.address()).collect();
        let (mut before, mut after) =
            (std::mem::take(&mut self.all[position].before), HashMap::default());
        let own = &self.all[position];
        let unnamed = weights
            .iter()
            .enumerate()
            .map(|(index, &weight)| (format!("{}.{index}", own.name), None, true, weight));
        let mut seen = HashSet::default();
        for (name, model, is_training, weight) in of_models(gil, trees).chain(unnamed) {
            let address = weight.tensor.address();
            let is_own = own.owned.contains(&address);
            let is_anothers = !is_own && self.all.iter().any(|it| it.owned.contains(&address));
            if is_anothers
                || !weight.tensor.info().requires_grad
                || seen.len() == MAX_PARAMETERS
                || !seen.insert(address)
            {
                continue;
            }
            let gradient = reads_gradients.then(|| weight.tensor.gradient(gil)).flatten();
            let (mut record, values) = describe(weight, is_training, samples);
            record.flags.set(ParameterFlags::OPTIMIZED, is_own);
            record.flags.set(
                ParameterFlags::HAS_GRADIENT,
                gradient.is_some() || !reads_gradients && is_own,
            );
            after.extend(values.clone().filter(|_| is_own).map(|it| (address, it)));
            let gradient = gradient.and_then(|it| samples.take(it, MAX_ELEMENTS));
            let draft = Draft::Parameter {
                record,
                weight: values,
                gradient,
                before: before.remove(&address),
            };
            samples.push(draft, [Some(name.into()), model], None);
        }
        self.all[position].before = after;
    }

    pub fn forget_weights(&mut self, position: usize) {
        self.all[position].before.clear();
    }
}

/// Writes the parameters of a model that is called for the first time.
pub fn read_initial<'a>(gil: Gil<'a>, trees: &Trees<'a>, samples: &mut Samples) {
    let mut seen = HashSet::default();
    let distinct =
        of_models(gil, trees).filter(|(.., weight)| seen.insert(weight.tensor.address()));
    for (name, model, is_training, weight) in distinct.take(MAX_PARAMETERS) {
        let (mut record, weight) = describe(weight, is_training, samples);
        record.flags |= ParameterFlags::INITIAL;
        samples.push(
            Draft::Parameter { record, weight, gradient: None, before: None },
            [Some(name.into()), model],
            None,
        );
    }
}

/// Each parameter with its path, its root, and whether its module is in training mode.
fn of_models<'a>(
    gil: Gil<'a>,
    trees: &Trees<'a>,
) -> impl Iterator<Item = (String, Option<Arc<str>>, bool, Weight<'a>)> {
    let modules = trees.iter().flat_map(|(root, found)| found.iter().map(move |it| (root, it)));
    modules.flat_map(move |(root, Found { name, module, .. })| {
        let weights = module.named_weights(gil).into_iter();
        weights.map(move |(key, weight)| {
            (format!("{name}.{key}"), Some(root.clone()), module.is_training(gil), weight)
        })
    })
}

fn describe(
    weight: Weight<'_>,
    is_training: bool,
    samples: &mut Samples,
) -> (Parameter, Option<Sample>) {
    let (mut flags, values) = (ParameterFlags::empty(), weight.shard.unwrap_or(weight.tensor));
    flags.set(ParameterFlags::TRAINABLE, weight.tensor.info().requires_grad);
    flags.set(ParameterFlags::SHARD, weight.shard.is_some());
    flags.set(ParameterFlags::EVALUATING, !is_training);
    let elements = values.meta().map_or(0, |meta| meta.elements());
    let record = Parameter { elements, flags, ..Parameter::default() };
    (record, samples.take(values, MAX_ELEMENTS))
}
