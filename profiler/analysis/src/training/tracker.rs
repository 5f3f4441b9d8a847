//! Builds a [`Training`] from events.

use std::sync::Arc;

use dltop_trace::measure::MAX_ELEMENTS;
use dltop_trace::{Activation, Batch, NameId, ParameterFlags, StackId, Update};
use foldhash::{HashMap, HashSet};

use super::{
    Call, Layer, Loss, Metric, NonFinite, Optimizer, Parameter, Point, Quantity, Reading, Series,
    Training,
};
use crate::Definitions;
use crate::graph::Graph;
use crate::resolve::Event;

/// Further ones of each are left out.
const MAX_LOSSES: usize = 8;
const MAX_OPTIMIZERS: usize = 64;
const MAX_RATES: usize = 8;
const MAX_LAYERS: usize = 1 << 13;
const MAX_PARAMETERS: usize = 1 << 13;
const MAX_DEPTH: usize = 32;
/// So many of the first losses, readings and inputs are all kept, for a comparison of two runs.
const FIRST: usize = 16;
const MAX_KEPT: usize = 256;
const MAX_OPS: usize = 512;

#[derive(Clone, Default)]
pub(crate) struct Tracker {
    pub training: Arc<Training>,
    layers: HashMap<Arc<str>, usize>,
    parameters: HashMap<NameId, usize>,
    /// The parameters of the update that is to come.
    pending: Vec<dltop_trace::Parameter>,
    /// The latest step that had activations, and its first layer whose result had ceased to be finite.
    last_pass: Option<(u64, Option<usize>)>,
    has_scaler: bool,
    /// Whether a layer has an op that no graph has shown yet.
    lacks_sites: bool,
}

impl Tracker {
    #[inline]
    pub fn observe(&mut self, event: &Event, definitions: &Definitions) {
        match *event {
            Event::Loss(loss) => self.loss(loss, definitions),
            Event::Activation(activation) => self.activation(activation, definitions),
            Event::Parameter(record) if record.flags.contains(ParameterFlags::INITIAL) => {
                if let Some(parameter) = self.parameter(record, definitions) {
                    parameter.initial = record.weight;
                }
            }
            Event::Parameter(record) if self.pending.len() < MAX_PARAMETERS => {
                self.pending.push(*record);
            }
            Event::Update(update) => self.update(update, definitions),
            Event::Batch(batch) => self.input(batch, definitions),
            Event::StepsJoined(from) => Arc::make_mut(&mut self.training).join_from(from),
            Event::StepsWithdrawn => Arc::make_mut(&mut self.training).join_from(0),
            _ => {}
        }
    }

    /// Learns the sites of the layers' ops.
    pub fn note_graph(&mut self, graph: &Graph) {
        if !self.lacks_sites {
            return;
        }
        for layer in
            Arc::make_mut(&mut self.training).layers.iter_mut().filter(|it| it.site.is_none())
        {
            if let Some(position) =
                layer.ops.values().rev().take(2).find_map(|&op| graph.position(op))
            {
                Arc::make_mut(layer).site = graph.nodes[position].site();
            }
        }
        self.lacks_sites = false;
    }

    fn loss(&mut self, loss: &dltop_trace::Loss, definitions: &Definitions) {
        let training = Arc::make_mut(&mut self.training);
        let line = |stack| definitions.own_location(stack).map(|at| (at.file, at.line));
        let known = training
            .losses
            .iter()
            .position(|it| it.call.stack == loss.stack || line(it.call.stack) == line(loss.stack));
        if known.is_none() && training.losses.len() < MAX_LOSSES {
            training.losses.push(Loss {
                call: call(loss.stack, definitions),
                values: Series::default(),
                first: Vec::new(),
            });
        }
        let position = known.or(Some(training.losses.len() - 1)
            .filter(|&it| training.losses[it].call.stack == loss.stack));
        if let Some(own) = position.map(|it| &mut training.losses[it]) {
            own.values.push(loss.step, loss.value);
            own.first.extend(
                (own.first.len() < FIRST).then_some(Point { step: loss.step, value: loss.value }),
            );
        }
        if !loss.value.is_finite() && training.non_finite.is_none() {
            let pass = self.last_pass.filter(|(step, _)| *step == loss.step);
            training.non_finite = Some(NonFinite {
                quantity: Quantity::Loss,
                step: loss.step,
                value: loss.value,
                layer: pass.and_then(|(_, layer)| layer),
                has_activations: pass.is_some(),
                call: call(loss.stack, definitions),
            });
        }
    }

    fn activation(&mut self, activation: &Activation, definitions: &Definitions) {
        let &Activation { step, op, stack, measure, .. } = activation;
        let Some(position) = self.layer(&definitions.name(activation.layer)) else { return };
        let layer = Arc::make_mut(&mut Arc::make_mut(&mut self.training).layers[position]);
        // A mask may be infinite in every step.
        let was_infinite = layer.series(Metric::Activation).last().is_some_and(f32::is_infinite);
        let is_spoilt = measure.rms.is_nan() || measure.rms.is_infinite() && !was_infinite;
        let earlier = self.last_pass.filter(|(last, _)| *last == step).and_then(|(_, it)| it);
        self.last_pass = Some((step, earlier.or(is_spoilt.then_some(position))));
        layer.series[Metric::Activation as usize].push(step, measure.rms);
        layer.series[Metric::Zeros as usize].push(step, measure.zeros);
        if layer.call.stack != stack {
            layer.call = call(stack, definitions);
        }
        layer.op = Some(op);
        layer.ops.insert(step, op);
        if layer.ops.len() > MAX_OPS {
            let charted: HashSet<_> =
                layer.series(Metric::Activation).points().map(|it| it.step).collect();
            layer.ops.retain(|step, _| charted.contains(step));
        }
        self.lacks_sites |= layer.site.is_none();
    }

    fn input(&mut self, batch: &Batch, definitions: &Definitions) {
        let Some(model) = batch.model.filter(|_| batch.index < FIRST as u64) else { return };
        let inputs = &mut Arc::make_mut(&mut self.training).inputs;
        let order = inputs.len();
        if order < MAX_LAYERS {
            let own = inputs.entry((definitions.name(model), batch.has_gradients)).or_default();
            if own.checksums.is_empty() {
                own.order = order;
                (own.call, own.first_step) = (call(batch.stack, definitions), batch.step);
            }
            own.checksums.insert(batch.index, batch.checksum);
        }
    }

    fn update(&mut self, update: &Update, definitions: &Definitions) {
        let records = std::mem::take(&mut self.pending);
        let Some(optimizer) = self.optimizer(update, definitions) else { return };
        let (mut layers, mut squares, mut spoilt) = (HashSet::default(), None, Vec::new());
        for record in &records {
            let Some(parameter) = self.parameter(record, definitions) else { continue };
            parameter.read(record, update);
            let Parameter { layer, latest, elements, .. } = *parameter;
            if record.flags.contains(ParameterFlags::OPTIMIZED) {
                parameter.optimizer = Some(optimizer);
                squares = add_square(squares, latest.gradient, elements);
                spoilt.extend(latest.gradient.filter(|it| !it.is_finite()).map(|it| (layer, it)));
            }
            layers.extend(self.training.outwards(layer));
        }
        let training = Arc::make_mut(&mut self.training);
        if let Some(squares) = squares {
            training.optimizers[optimizer].gradient.push(update.step, squares.sqrt() as f32);
        }
        layers.into_iter().for_each(|layer| training.sum_up(layer, update.step));
        // A backward pass comes first to the layer that ran last.
        let first = spoilt
            .into_iter()
            .max_by_key(|(layer, _)| layer.map(|it| (training.layers[it].op, it)));
        if let Some((layer, value)) = first.filter(|_| training.non_finite.is_none()) {
            let call = training.optimizers[optimizer].call.clone();
            let (quantity, step) = (Quantity::Gradient, update.step);
            training.non_finite =
                Some(NonFinite { quantity, step, value, layer, has_activations: false, call });
        }
    }

    /// Counts an update, and returns its optimiser's position.
    fn optimizer(&mut self, update: &Update, definitions: &Definitions) -> Option<usize> {
        let (training, name) =
            (Arc::make_mut(&mut self.training), definitions.name(update.optimizer));
        if update.is_scaled && !std::mem::replace(&mut self.has_scaler, true) {
            // Those losses still have the scaler's factor.
            training.losses.clear();
        }
        let known = training.optimizers.iter().position(|it| it.name == name);
        if known.is_none() {
            let (call, updates, rates, gradient) = Default::default();
            let has_room = training.optimizers.len() < MAX_OPTIMIZERS;
            training.optimizers.push(has_room.then_some(Optimizer {
                name,
                call,
                updates,
                rates,
                gradient,
            })?);
        }
        let position = known.unwrap_or(training.optimizers.len() - 1);
        let own = &mut training.optimizers[position];
        own.updates += 1;
        if own.call.stack != update.stack {
            own.call = call(update.stack, definitions);
        }
        own.rates
            .resize_with(own.rates.len().max(update.rates.len().min(MAX_RATES)), Series::default);
        own.rates
            .iter_mut()
            .zip(&update.rates)
            .for_each(|(series, &rate)| series.push(update.step, rate));
        Some(position)
    }

    fn parameter(
        &mut self,
        record: &dltop_trace::Parameter,
        definitions: &Definitions,
    ) -> Option<&mut Parameter> {
        if !self.parameters.contains_key(&record.name) && self.parameters.len() < MAX_PARAMETERS {
            let (name, position) = (definitions.name(record.name), self.parameters.len());
            let layer = name.rsplit_once('.').and_then(|(layer, _)| self.layer(layer));
            let around: Vec<_> = self.training.outwards(layer).collect();
            // A model's own name may have dots, as that of an item of a list does.
            let root =
                record.model.and_then(|model| self.layers.get(&definitions.name(model)).copied());
            let training = Arc::make_mut(&mut self.training);
            for &each in &around {
                let each = Arc::make_mut(&mut training.layers[each]);
                each.parameters.push(position);
            }
            layer.inspect(|&own| Arc::make_mut(&mut training.layers[own]).is_end = true);
            training.parameters.push(Arc::new(Parameter {
                name,
                layer,
                root,
                ..Parameter::default()
            }));
            self.parameters.insert(record.name, position);
        }
        let position = *self.parameters.get(&record.name)?;
        let parameter = Arc::make_mut(&mut Arc::make_mut(&mut self.training).parameters[position]);
        (parameter.elements, parameter.flags) = (record.elements, record.flags);
        Some(parameter)
    }

    /// The position of a layer, which is added with those around it if it is new.
    fn layer(&mut self, name: &str) -> Option<usize> {
        if let Some(&position) = self.layers.get(name) {
            return Some(position);
        }
        if self.layers.len() >= MAX_LAYERS || name.matches('.').count() > MAX_DEPTH {
            return None;
        }
        let parent = name.rsplit_once('.').and_then(|(parent, _)| self.layer(parent));
        let training = Arc::make_mut(&mut self.training);
        if let Some(parent) = parent {
            let has_its_own = training.parameters_in(parent).any(|it| it.layer == Some(parent));
            Arc::make_mut(&mut training.layers[parent]).is_end = has_its_own;
        }
        let name: Arc<str> = name.into();
        training.layers.push(Arc::new(Layer {
            name: name.clone(),
            parent,
            is_end: true,
            ..Layer::default()
        }));
        self.layers.insert(name, training.layers.len() - 1);
        Some(training.layers.len() - 1)
    }
}

impl Parameter {
    fn read(&mut self, record: &dltop_trace::Parameter, update: &Update) {
        let &Update { step, number, is_scaled, .. } = update;
        // A sample can miss the few rows of an embedding that a batch has touched.
        let is_whole = record.elements <= MAX_ELEMENTS as u64;
        let is_telling = |rms: &f32| is_whole || *rms != 0.0;
        let gradient = record
            .gradient
            .map(|it| it.rms)
            .filter(|it| is_telling(it) && (it.is_finite() || !is_scaled));
        let has_gradient = record.flags.contains(ParameterFlags::HAS_GRADIENT);
        let before = self.latest.weight.or(self.initial);
        if before.zip(record.weight).is_some_and(|(old, new)| old.checksum != new.checksum) {
            self.changed_in = Some(step);
        }
        if self.readings == 0 {
            self.first_step = step;
        }
        self.readings += 1;
        self.with_gradient += u64::from(has_gradient);
        self.has_had_a_slope |= has_gradient && record.gradient.is_none_or(|it| it.rms != 0.0);
        let (since, count) = self.without_gradient.unwrap_or((step, 0));
        self.without_gradient = (!has_gradient).then_some((since, count + 1));
        let change = record.change.filter(|it| is_telling(it) || !has_gradient);
        self.latest =
            Reading { step, number, weight: record.weight, has_gradient, gradient, change };
        // Eight numbers in each doubling have no more than four significant bits.
        let is_round = number.leading_zeros() + number.trailing_zeros() >= u64::BITS - 4;
        if is_round
            && self.kept.len() < MAX_KEPT
            && record.flags.contains(ParameterFlags::OPTIMIZED)
        {
            self.kept.push(self.latest);
        }
    }
}

impl Training {
    /// The steps from this one on have proved to be one.
    fn join_from(&mut self, step: u64) {
        let of_losses = self.losses.iter_mut().map(|it| &mut it.values);
        let of_optimizers =
            self.optimizers.iter_mut().flat_map(|it| it.rates.iter_mut().chain([&mut it.gradient]));
        of_losses.chain(of_optimizers).for_each(|series| series.join_from(step));
        for layer in self.layers.iter_mut().map(Arc::make_mut) {
            layer.series.iter_mut().for_each(|series| series.join_from(step));
            let latest = layer.ops.split_off(&step).pop_last();
            layer.ops.extend(latest.map(|(_, op)| (step, op)));
        }
        let mut steps: Vec<&mut u64> =
            self.inputs.values_mut().map(|it| &mut it.first_step).collect();
        steps.extend(self.non_finite.as_mut().map(|it| &mut it.step));
        steps.extend(self.losses.iter_mut().flat_map(|it| &mut it.first).map(|it| &mut it.step));
        for parameter in self.parameters.iter_mut().map(Arc::make_mut) {
            steps.extend(parameter.kept.iter_mut().map(|it| &mut it.step));
            steps.extend(parameter.without_gradient.as_mut().map(|(since, _)| since));
            steps.extend(parameter.changed_in.as_mut());
            steps.push(&mut parameter.first_step);
        }
        steps.into_iter().for_each(|own| *own = step.min(*own));
    }

    /// Charts a layer by the latest readings of its parameters.
    fn sum_up(&mut self, layer: usize, step: u64) {
        let [mut gradients, mut weights, mut changes, mut changed] = [None; 4];
        for Parameter { latest, elements, .. } in self.parameters_in(layer) {
            let weight = latest.weight.map(|it| it.rms);
            gradients = add_square(gradients, latest.gradient, *elements);
            weights = add_square(weights, weight, *elements);
            changes = add_square(changes, latest.change, *elements);
            changed = add_square(changed, latest.change.and(weight), *elements);
        }
        let update =
            changes.zip(changed).filter(|(_, of)| *of != 0.0).map(|(change, of)| change / of);
        let series = &mut Arc::make_mut(&mut self.layers[layer]).series;
        for (metric, squares) in
            [(Metric::Gradient, gradients), (Metric::Weight, weights), (Metric::Update, update)]
        {
            if let Some(squares) = squares {
                series[metric as usize].push(step, squares.sqrt() as f32);
            }
        }
    }
}

fn add_square(sum: Option<f64>, rms: Option<f32>, elements: u64) -> Option<f64> {
    rms.map(|rms| sum.unwrap_or(0.0) + f64::from(rms).powi(2) * elements as f64).or(sum)
}

fn call(stack: Option<StackId>, definitions: &Definitions) -> Call {
    Call { stack, places: stack.map(|it| definitions.own_places(it)).unwrap_or_default().into() }
}
