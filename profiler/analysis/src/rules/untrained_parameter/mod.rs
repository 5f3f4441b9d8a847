//! The rule `untrained-parameter`: a trainable parameter that is in no optimiser, or that gets no gradient.

mod advice;
mod cuts;
mod left_out;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use dltop_trace::{NameId, OpId, Phase};

use super::learning::SAVING;
use super::tally::{self, Line};
use super::{Detector, FindingBuilder, Lifetime, Page, ProcessView, Rule, Spec};
use crate::graph::{Graph, UseFlags};
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::training::{Optimizer, Parameter};
use crate::{Definitions, Evidence, Finding, Remedy};
use advice::{Cause, Untrained};
use cuts::Cut;

const RULE: Rule = Rule(&Spec::of_training(PAGE, "parameter"));

const PAGE: Page = Page {
    name: "untrained-parameter",
    about: "No update reaches a trainable parameter, or no gradient reaches an optimiser's.",
    needs: "Four updates",
    fires: "A parameter gets gradients, is in no optimiser that steps, and never changes. For a model \
            none of which is trained, that takes eight updates. Or an optimiser's parameter gets no \
            gradient, though its layer's result is used: the line is where that leaves the graph. \
            Or an optimiser finds all its gradients cleared.",
    quiet: "Frozen layers, and those that run under `no_grad` or in evaluation mode. Heads and experts \
            that take turns. A layer whose result nothing uses. Weights that something else changes, as \
            in a momentum teacher or under master weights, and a copy of a trained model.",
    saving: SAVING,
    before: "optimizer = SGD(model.parameters())\nmodel.head = nn.Linear(128, 5)",
    after: "model.head = nn.Linear(128, 5)\noptimizer = SGD(model.parameters())",
};

const MIN_READINGS: u64 = 4;
/// A parameter that has had gradients must lack them for this many readings, and for half of all.
const MIN_READINGS_AFTER_TRAINING: u64 = 32;
const MAX_OUTPUTS: usize = 1 << 14;

#[derive(Clone, Default)]
pub(super) struct UntrainedParameters {
    /// The ops behind activations whose graphs are yet to be checked, with their layers.
    outputs: VecDeque<(OpId, NameId)>,
    /// For each layer, the latest cut behind it, and in how many steps in a row there was one.
    cuts: BTreeMap<NameId, (Cut, u64)>,
    /// The layers that a backward pass has run through.
    differentiated: BTreeSet<NameId>,
}

impl Detector for UntrainedParameters {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, _: &Context) {
        if let Event::Activation(activation) = event {
            self.outputs.drain(..self.outputs.len().saturating_sub(MAX_OUTPUTS));
            self.outputs.push_back((activation.op, activation.layer));
        }
    }

    fn check(&mut self, graph: &Graph, _: &Definitions) {
        let Some(last) = graph.nodes.last() else { return };
        let mut cuts = None;
        let mut has_backward = None;
        while let Some((op, layer)) = self.outputs.pop_front_if(|(op, _)| *op <= last.id) {
            let Some(position) = graph.position(op).filter(|&it| graph.nodes[it].needs_gradient())
            else {
                continue;
            };
            if graph.nodes[position].uses.contains(UseFlags::DIFFERENTIATED) {
                self.cuts.remove(&layer);
                self.differentiated
                    .extend((self.differentiated.len() < MAX_OUTPUTS).then_some(layer));
            } else if *has_backward
                .get_or_insert_with(|| graph.nodes.iter().any(|it| it.phase == Phase::Backward))
                && let Some(cut) = cuts.get_or_insert_with(|| cuts::of(graph))[position]
                && self.cuts.len() < MAX_OUTPUTS
            {
                let steps = self.cuts.get(&layer).map_or(0, |(_, steps)| *steps);
                self.cuts.insert(layer, (cut, steps + 1));
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_training(RULE);
        let mut findings = self.without_gradient(builder);
        findings.extend(self.cleared(builder));
        findings.extend(left_out::finding(builder));
        findings
    }

    /// Gradients that no optimiser reads are one cause, so this finding takes over their saving.
    fn check_run(processes: &mut [ProcessView<'_, ()>]) {
        for ProcessView { summary, .. } in
            processes.iter_mut().filter(|it| it.summary.training.optimizers.len() == 1)
        {
            let is_left_out = |it: &Finding| {
                it.evidence.details::<Untrained>().is_some_and(|it| it.cause == Cause::NoOptimizer)
            };
            let is_of_gradients = |it: &Finding| matches!(it.remedy, Remedy::SkipGradients { .. });
            let counts = [&is_left_out as &dyn Fn(&Finding) -> bool, &is_of_gradients]
                .map(|is| summary.findings.iter().filter(|it| is(it)).count());
            if counts != [1, 1] {
                continue;
            }
            let saving =
                summary.findings.extract_if(.., |it| is_of_gradients(it)).map(|it| it.share).last();
            for finding in summary.findings.iter_mut().filter(|it| is_left_out(it)) {
                let details = finding.evidence.details::<Untrained>().cloned();
                if let Some(mut details) = details {
                    details.saving_of_freezing = saving;
                    finding.evidence = Evidence::new(finding.evidence.steps, details);
                }
            }
        }
    }
}

impl UntrainedParameters {
    /// The optimisers that have never had anything to apply, though their layers are differentiated.
    fn cleared(&self, builder: &FindingBuilder<'_>) -> Vec<Finding> {
        let training = builder.training;
        let differentiated: BTreeSet<_> =
            self.differentiated.iter().map(|&it| builder.definitions.name(it)).collect();
        let finding = |(optimizer, known): (usize, &Optimizer)| {
            let own = || {
                training
                    .parameters
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| it.optimizer == Some(optimizer))
            };
            let is_idle = |it: &Parameter| {
                it.readings >= MIN_READINGS
                    && it.latest.weight.is_some()
                    && it.changed_in.is_none()
                    && !it.has_had_a_slope
            };
            let is_reached = |it: &Parameter| {
                it.layer.is_some_and(|it| differentiated.contains(&training.layers[it].name))
            };
            let parameters: Vec<_> =
                own().filter(|(_, it)| is_reached(it)).map(|(at, _)| at).collect();
            let first = &training.parameters
                [*parameters.first().filter(|_| own().all(|(_, it)| is_idle(it)))?];
            let cause = if first.with_gradient == 0 { Cause::Cleared } else { Cause::Zeros };
            let details = Untrained::new(cause, training, &parameters, first.first_step);
            builder.fault(
                RULE,
                (first.readings, details),
                &[&known.call.places],
                training.sites_of(&parameters),
            )
        };
        training.optimizers.iter().enumerate().filter_map(finding).collect()
    }

    fn without_gradient(&self, builder: &FindingBuilder<'_>) -> Vec<Finding> {
        let training = builder.training;
        let cuts: BTreeMap<_, _> =
            self.cuts.iter().map(|(&layer, &cut)| (builder.definitions.name(layer), cut)).collect();
        let lacks_gradient = |it: &Parameter| {
            it.without_gradient.is_some_and(|(since, readings)| {
                let least = if it.with_gradient == 0 {
                    MIN_READINGS
                } else {
                    MIN_READINGS_AFTER_TRAINING.max(it.readings / 2)
                };
                readings >= least && it.changed_in.is_none_or(|step| step <= since)
            })
        };
        let mut by_line = BTreeMap::<Line, (Option<Cut>, Vec<usize>)>::new();
        for (position, parameter) in training.parameters.iter().enumerate() {
            if parameter.optimizer.is_none() || !lacks_gradient(parameter) {
                continue;
            }
            // A module may apply a child's parameters itself, as attention does.
            let Some(layer) =
                training.outwards(parameter.layer).find(|&it| training.layers[it].op.is_some())
            else {
                continue;
            };
            if let Some(&(cut, 2..)) = cuts.get(&training.layers[layer].name)
                && training.parameters_in(layer).all(|it| it.readings == 0 || lacks_gradient(it))
                && let Some(group) = Line::of(Some(cut.stack), builder.definitions)
                    .and_then(|it| tally::entry(&mut by_line, it))
            {
                group.0 = Some(cut);
                group.1.push(position);
            }
        }
        let finding = |(cut, parameters): (Option<Cut>, Vec<usize>)| {
            let (first_step, readings) = training.parameters[parameters[0]].without_gradient?;
            let details = Untrained::new(Cause::NoGradient, training, &parameters, first_step);
            let lines = [&builder.callers(Some(cut?.stack))[..]];
            builder.fault(RULE, (readings, details), &lines, training.sites_of(&parameters))
        };
        by_line.into_values().filter_map(finding).collect()
    }
}
