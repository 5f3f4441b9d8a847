//! The evidence of `untrained-parameter`, and its wording.

use std::sync::Arc;

use serde::Serialize;

use crate::finding::Details;
use crate::rules::learning::{has_onset, listed};
use crate::training::{Parameter, Training};
use crate::{Advice, Finding, Place, text};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Cause {
    NoOptimizer,
    NoGradient,
    /// The backward pass reaches them, and yet the update finds no gradient.
    Cleared,
    /// The update finds only zeros, which either the loss or `zero_grad` has made.
    Zeros,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Untrained {
    pub cause: Cause,
    parameters: Vec<Arc<str>>,
    modules: Vec<Arc<str>>,
    first_step: u64,
    /// Where the first of them is applied.
    use_site: Option<Place>,
    /// The optimisers' parameters that no module has, and that get no gradient.
    orphans: usize,
    /// The share of a step that their gradients take.
    pub saving_of_freezing: Option<f64>,
}

impl Untrained {
    pub fn new(cause: Cause, training: &Training, parameters: &[usize], first_step: u64) -> Self {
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
            Cause::NoGradient => Advice::new(format!("no gradient reaches {modules}"), "the graph is cut here, or just before")
                .help(
                    "keep the result in the graph",
                    "stay in the graph: use differentiable ops, and no `detach`, `.data`, `item`, NumPy or new tensor. If \
                     the cut is meant, freeze those parameters and run them under `no_grad`",
                )
                .note("evidence", format!("an optimiser has the {count}, with no gradient from step {step} on")),
            Cause::Cleared => Advice::new(format!("the update of {modules} has no gradient to apply"), "finds no gradient")
                .help("clear the gradients later", "call `zero_grad()` before the backward pass or after the update, and not between them")
                .note("evidence", format!("backward passes ran through the {count}, which never changed from step {step} on")),
            Cause::Zeros => Advice::new(format!("every gradient of {modules} is zero at its update"), "applies only zeros")
                .help(
                    "check the loss, and where the gradients are cleared",
                    "either the loss is constant, as a cross-entropy over one class is, or `zero_grad()` runs between the \
                     backward pass and the update",
                )
                .note("evidence", format!("backward passes ran through the {count}, which never changed from step {step} on")),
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
                            "to train them, give them to an optimiser that steps, and make that after the model's last change. To \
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
