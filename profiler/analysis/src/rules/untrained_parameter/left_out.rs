//! Parameters that get gradients, and that no optimiser has.

use dltop_trace::ParameterFlags;

use super::advice::{Cause, Untrained};
use super::{MIN_READINGS, RULE};
use crate::Finding;
use crate::rules::FindingBuilder;
use crate::training::{Parameter, Training};

/// A generator's optimiser may first step after five of its critic's.
const MIN_READINGS_OF_A_MODEL: u64 = 8;

pub(super) fn finding(builder: &FindingBuilder<'_>) -> Option<Finding> {
    let training = builder.training;
    let mut roots: Vec<_> = training.parameters.iter().filter_map(|it| it.root).collect();
    roots.sort_unstable();
    roots.dedup();
    let trains = |optimizer| {
        training
            .parameters
            .iter()
            .filter(move |it| it.optimizer == Some(optimizer) && it.is_trained())
    };
    // An optimiser that trains only a bare tensor, such as a picture, leaves the model alone on purpose.
    let is_idle = |&it: &usize| trains(it).next().is_none();
    let trains_a_model = |&it: &usize| trains(it).any(|parameter| parameter.root.is_some());
    let all = 0..training.optimizers.len();
    let optimizer = all.clone().find(is_idle).or_else(|| all.clone().find(trains_a_model))?;
    let parameters: Vec<_> =
        roots.iter().flat_map(|&root| of_model(training, root, &roots)).collect();
    let first = &training.parameters[*parameters.first()?];
    let details = Untrained::new(Cause::NoOptimizer, training, &parameters, first.first_step);
    let lines = [&training.optimizers[optimizer].call.places[..]];
    builder.fault(RULE, (first.readings, details), &lines, training.sites_of(&parameters))
}

/// Those of one model, unless that is plainly meant.
fn of_model(training: &Training, root: usize, roots: &[usize]) -> Vec<usize> {
    let is_trained = |root| training.parameters_in(root).any(Parameter::is_trained);
    let mut outside =
        training.parameters_in(root).filter(|it| it.optimizer.is_none() && it.readings > 0);
    let sizes = |root| training.parameters_in(root).map(|it| it.elements);
    let has_twin = || roots.iter().any(|&other| is_trained(other) && sizes(other).eq(sizes(root)));
    let is_a_copy = |own: &Parameter| {
        let initial = own.initial.filter(|it| !it.is_constant);
        initial.is_some()
            && training.parameters.iter().any(|it| it.is_trained() && it.initial == initial)
    };
    if outside.any(|it| it.changed_in.is_some() || is_a_copy(it)) || !is_trained(root) && has_twin()
    {
        return Vec::new();
    }
    let least = if is_trained(root) { MIN_READINGS } else { MIN_READINGS_OF_A_MODEL };
    let is_left_out = |&position: &usize| {
        let it = &training.parameters[position];
        it.optimizer.is_none()
            && it.with_gradient >= least
            && it.latest.weight.is_some()
            && !it.flags.contains(ParameterFlags::EVALUATING)
    };
    training.layers[root].parameters.iter().copied().filter(is_left_out).collect()
}
