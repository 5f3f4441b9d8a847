//! The rule `untrained-parameter`: a trainable parameter that is in no optimiser, or that gets no gradient.

mod cuts;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use dltop_trace::{NameId, OpId, ParameterFlags, Phase};
use serde::Serialize;

use super::learning::{SAVING, has_onset, listed};
use super::tally::{self, Line};
use super::{Detector, FindingBuilder, Lifetime, Page, ProcessView, Rule, Spec};
use crate::finding::Details;
use crate::graph::{Graph, UseFlags};
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::training::{Parameter, Training};
use crate::{Advice, Definitions, Evidence, Finding, Place, Remedy, text};
use cuts::Cut;

const RULE: Rule = Rule(&Spec::of_training(PAGE, "parameter"));

const PAGE: Page = Page {
    name: "untrained-parameter",
    about: "No update reaches a trainable parameter, or no gradient reaches an optimiser's.",
    needs: "Four updates",
    fires: "A parameter gets gradients, is in no optimiser that steps, and never changes. For a model \
            none of which is trained, that takes eight updates. Or an optimiser's parameter gets no \
            gradient, though its layer's result is used: the line is where that leaves the graph.",
    quiet: "Frozen layers, and those that run under `no_grad` or in evaluation mode. Heads and experts \
            that take turns. A layer whose result nothing uses. Weights that something else changes, as \
            in a momentum teacher or under master weights, and a copy of a trained model.",
    saving: SAVING,
    before: "optimizer = SGD(model.parameters())\nmodel.head = nn.Linear(128, 5)",
    after: "model.head = nn.Linear(128, 5)\noptimizer = SGD(model.parameters())",
};

const MIN_READINGS: u64 = 4;
/// A generator's optimiser may first step after five of its critic's.
const MIN_READINGS_OF_A_MODEL: u64 = 8;
/// A parameter that has had gradients must lack them for this many readings, and for half of all.
const MIN_READINGS_AFTER_TRAINING: u64 = 32;
const MAX_OUTPUTS: usize = 1 << 14;

#[derive(Clone, Default)]
pub(super) struct UntrainedParameters {
    /// The ops behind activations whose graphs are yet to be checked, with their layers.
    outputs: VecDeque<(OpId, NameId)>,
    /// For each layer, the latest cut behind it, and in how many steps in a row there was one.
    cuts: BTreeMap<NameId, (Cut, u64)>,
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
        findings.extend(without_optimizer(builder));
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
                let details = finding
                    .evidence
                    .details::<Untrained>()
                    .map(|it| Untrained { saving_of_freezing: saving, ..it.clone() });
                details
                    .into_iter()
                    .for_each(|it| finding.evidence = Evidence::new(finding.evidence.steps, it));
            }
        }
    }
}

impl UntrainedParameters {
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

fn without_optimizer(builder: &FindingBuilder<'_>) -> Option<Finding> {
    let training = builder.training;
    let mut roots: Vec<_> = training.parameters.iter().filter_map(|it| it.root).collect();
    roots.sort_unstable();
    roots.dedup();
    let parameters: Vec<_> =
        roots.iter().flat_map(|&root| left_out(training, root, &roots)).collect();
    let first = &training.parameters[*parameters.first()?];
    let optimizer =
        training.parameters.iter().find_map(|it| it.optimizer.filter(|_| it.is_trained()))?;
    let details = Untrained::new(Cause::NoOptimizer, training, &parameters, first.first_step);
    let lines = [&training.optimizers[optimizer].call.places[..]];
    builder.fault(RULE, (first.readings, details), &lines, training.sites_of(&parameters))
}

/// The parameters of one model that get gradients and no update, unless that is plainly meant.
fn left_out(training: &Training, root: usize, roots: &[usize]) -> Vec<usize> {
    let is_trained = |root| training.parameters_in(root).any(Parameter::is_trained);
    let outside =
        training.parameters_in(root).filter(|it| it.optimizer.is_none() && it.readings > 0);
    let sizes = |root| training.parameters_in(root).map(|it| it.elements);
    let has_twin = || roots.iter().any(|&other| is_trained(other) && sizes(other).eq(sizes(root)));
    let is_a_copy = |own: &Parameter| {
        let initial = own.initial.filter(|it| !it.is_constant);
        initial.is_some()
            && training.parameters.iter().any(|it| it.optimizer.is_some() && it.initial == initial)
    };
    if outside.clone().any(|it| it.changed_in.is_some() || is_a_copy(it))
        || !is_trained(root) && (has_twin() || !roots.iter().copied().any(is_trained))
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Cause {
    NoOptimizer,
    NoGradient,
}

#[derive(Clone, Debug, Serialize)]
struct Untrained {
    cause: Cause,
    parameters: Vec<Arc<str>>,
    modules: Vec<Arc<str>>,
    first_step: u64,
    /// Where the first of them is applied.
    use_site: Option<Place>,
    /// The optimisers' parameters that no module has, and that get no gradient.
    orphans: usize,
    /// The share of a step that their gradients take.
    saving_of_freezing: Option<f64>,
}

impl Untrained {
    fn new(cause: Cause, training: &Training, parameters: &[usize], first_step: u64) -> Self {
        let mut layers = training.outwards(training.parameters[parameters[0]].layer);
        let is_orphan = |it: &&Arc<Parameter>| {
            it.root.is_none() && it.optimizer.is_some() && it.with_gradient == 0
        };
        Self {
            cause,
            parameters: training.names_of(parameters),
            modules: training.paths_of(parameters),
            first_step,
            use_site: layers.find_map(|it| training.layers[it].call.places.last().cloned()),
            orphans: training.parameters.iter().filter(is_orphan).count(),
            saving_of_freezing: None,
        }
    }
}

has_onset!(Untrained);

impl Details for Untrained {
    fn advice(&self, finding: &Finding) -> Advice {
        let (modules, step) = (listed(&self.modules), self.first_step);
        let count = text::plural(self.parameters.len() as u64, "parameter");
        let use_site = self.use_site.as_ref().filter(|it| !it.same_line(&finding.site().place));
        let advice = match self.cause {
            Cause::NoGradient => Advice::new(format!("no gradient reaches {modules}"), "the graph is cut here")
                .help(
                    "keep the result in the graph",
                    "stay in the graph: use differentiable ops, and no `detach`, `item`, NumPy or new tensor. If \
                     the cut is meant, freeze those parameters and run them under `no_grad`",
                )
                .note("evidence", format!("an optimiser has the {count}, with no gradient from step {step} on")),
            Cause::NoOptimizer => {
                let saving = self.saving_of_freezing.map(|share| format!(", which saves {} of a step", text::percent(share)));
                let orphans = format!(
                    "the optimiser has {} that no module has, so it may be older than these",
                    text::plural(self.orphans as u64, "parameter")
                );
                Advice::new(format!("no optimiser updates {modules}"), "this step leaves them out")
                    .help(
                        "add them to an optimiser, or freeze them",
                        format!(
                            "to train them, give them to the optimiser, and make that after the model's last change. To \
                             keep them as they are, call `requires_grad_(False)` on them{}",
                            saving.unwrap_or_default()
                        ),
                    )
                    .note("evidence", format!("the {count} got gradients from step {step} on, and never changed"))
                    .note_if(self.orphans > 0, "also", &orphans)
            }
        };
        advice.mark(use_site, "they are applied here")
    }
}
