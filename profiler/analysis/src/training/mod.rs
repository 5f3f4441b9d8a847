//! How a process's training goes: its losses, its optimisers, and each layer over the run.

mod comparison;
mod explosion;
mod series;
mod tracker;
mod unusual;

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{Measure, OpId, ParameterFlags, StackId};
use serde::Serialize;

pub use comparison::{Results, compare};
pub(crate) use explosion::Explosion;
pub use series::{Point, Series};
pub(crate) use tracker::Tracker;
pub use unusual::{Oddity, Unusual};

use crate::Place;
use crate::graph::SiteKey;

/// All that is known of a process's training.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Training {
    /// One for each line that starts backward passes.
    pub losses: Vec<Loss>,
    /// In the order of their first updates.
    pub optimizers: Vec<Optimizer>,
    /// Each comes after its parent.
    pub layers: Vec<Arc<Layer>>,
    pub(crate) parameters: Vec<Arc<Parameter>>,
    /// The checksums of each model's first inputs, without gradients and with them.
    pub(crate) inputs: BTreeMap<(Arc<str>, bool), Inputs>,
    pub(crate) non_finite: Option<NonFinite>,
}

/// A call in the program.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Call {
    pub(crate) stack: Option<StackId>,
    /// Its frames outside the framework, outermost first.
    pub places: Arc<[Place]>,
}

/// The numbers that one line's backward passes start from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// The call.
    pub call: Call,
    /// The numbers.
    pub values: Series,
    /// The first of them, in order.
    pub(crate) first: Vec<Point>,
}

/// An optimiser.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Optimizer {
    /// Its class, and a number if there are several.
    pub name: Arc<str>,
    /// The latest call of its step.
    pub call: Call,
    /// How many updates were seen.
    pub updates: u64,
    /// The learning rate of each of its first groups.
    pub rates: Vec<Series>,
    /// The norm of all its gradients.
    pub(crate) gradient: Series,
}

/// What is charted for each layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// The root of the mean square of its result.
    Activation,
    /// The norm of its parameters' gradients.
    Gradient,
    /// The norm of its parameters.
    Weight,
    /// The norm of one update of them, over that.
    Update,
    /// The share of zeros in its result.
    Zeros,
}

impl Metric {
    /// All of them.
    pub const ALL: [Self; 5] =
        [Self::Activation, Self::Gradient, Self::Weight, Self::Update, Self::Zeros];

    /// What it is called.
    pub fn name(self) -> &'static str {
        ["activation", "gradient", "weight", "update", "zeros"][self as usize]
    }
}

/// A module, with all that are in it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Layer {
    /// Its path: `model.blocks.3`.
    pub name: Arc<str>,
    /// The position of the module around it.
    pub parent: Option<usize>,
    /// Whether it has parameters of its own, or no module in it.
    pub is_end: bool,
    /// The call of the op that made its latest result.
    pub call: Call,
    series: [Series; 5],
    /// That op, and its site once a graph has shown that.
    pub(crate) op: Option<OpId>,
    pub(crate) site: Option<SiteKey>,
    /// The op behind each of its latest activations, by their steps.
    ops: BTreeMap<u64, OpId>,
    /// The positions of its parameters and of those in it.
    pub(crate) parameters: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Parameter {
    pub name: Arc<str>,
    /// The positions of its own layer, and of its outermost.
    pub layer: Option<usize>,
    pub root: Option<usize>,
    pub elements: u64,
    pub flags: ParameterFlags,
    /// The position of the optimiser that has it.
    pub optimizer: Option<usize>,
    pub initial: Option<Measure>,
    pub latest: Reading,
    /// Its first readings, and ever fewer of the later ones, as every rank keeps them.
    pub kept: Vec<Reading>,
    pub readings: u64,
    pub with_gradient: u64,
    /// Whether any of those may have been other than zero.
    pub has_had_a_slope: bool,
    /// The step from which on it has had no gradient, and the readings since.
    pub without_gradient: Option<(u64, u64)>,
    /// The step of its first reading, and that in which it last changed.
    pub first_step: u64,
    pub changed_in: Option<u64>,
}

/// A parameter after one update.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub step: u64,
    /// That of the update.
    pub number: u64,
    pub weight: Option<Measure>,
    pub has_gradient: bool,
    /// Each is the root of a mean square.
    pub gradient: Option<f32>,
    pub change: Option<f32>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Inputs {
    pub call: Call,
    pub first_step: u64,
    /// How many models were called before this one.
    pub order: usize,
    /// By the number of the call.
    pub checksums: BTreeMap<u64, u32>,
}

/// The first loss or gradient that was not finite.
#[derive(Clone, Debug)]
pub(crate) struct NonFinite {
    pub quantity: Quantity,
    pub step: u64,
    pub value: f32,
    /// The position of the first layer whose result, or whose gradient, was not.
    pub layer: Option<usize>,
    /// Whether that step's activations were sampled.
    pub has_activations: bool,
    pub call: Call,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Quantity {
    Loss,
    Gradient,
}

impl Layer {
    /// One of its figures over the run.
    pub fn series(&self, metric: Metric) -> &Series {
        &self.series[metric as usize]
    }

    /// The op that made its result in a step, or else in the nearest step that is known.
    pub fn op_near(&self, step: u64) -> Option<(u64, OpId)> {
        let around = [self.ops.range(..=step).next_back(), self.ops.range(step..).next()];
        around
            .into_iter()
            .flatten()
            .map(|(&at, &op)| (at, op))
            .min_by_key(|(at, _)| at.abs_diff(step))
    }
}

impl Training {
    /// Whether nothing is known.
    pub fn is_empty(&self) -> bool {
        self.losses.is_empty() && self.layers.is_empty() && self.optimizers.is_empty()
    }

    /// The first and the last step that any layer has a figure for.
    pub fn steps(&self) -> (u64, u64) {
        let all = || self.layers.iter().flat_map(|layer| &layer.series).map(Series::points);
        let first = all().filter_map(|mut points| Some(points.next()?.step)).min();
        (
            first.unwrap_or(0),
            all().filter_map(|mut points| Some(points.next_back()?.step)).max().unwrap_or(0),
        )
    }

    /// Puts layers in the order in which they first ran. Those that never did come last.
    pub fn sort_as_they_run(&self, layers: &mut [usize]) {
        layers.sort_by_key(|&it| self.layers[it].ops.values().next().map_or(u64::MAX, |op| op.0));
    }

    pub(crate) fn layer_named(&self, name: &str) -> Option<usize> {
        self.layers.iter().position(|layer| *layer.name == *name)
    }

    /// A layer's position, and those of the layers around it.
    pub(crate) fn outwards(&self, layer: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(layer, |&it| self.layers[it].parent)
    }

    pub(crate) fn parameters_in(&self, layer: usize) -> impl Iterator<Item = &Parameter> + Clone {
        self.layers[layer].parameters.iter().map(|&it| &*self.parameters[it])
    }
}

impl Parameter {
    pub fn is_trained(&self) -> bool {
        self.optimizer.is_some() && self.with_gradient > 0
    }
}

impl Quantity {
    /// The figure of a layer that shows it.
    fn metric(self) -> Metric {
        if self == Self::Loss { Metric::Activation } else { Metric::Gradient }
    }
}
