//! A loss or a gradient that is not finite, in a run whose ops were not looked at.

use std::sync::Arc;

use serde::Serialize;

use super::RULE;
use crate::finding::Details;
use crate::rules::FindingBuilder;
use crate::rules::learning::has_onset;
use crate::training::Quantity;
use crate::{Advice, Finding, Place};

pub(super) fn finding(builder: &FindingBuilder<'_>) -> Option<Finding> {
    let first = builder.training.non_finite.as_ref()?;
    let layer = first.layer.map(|it| &builder.training.layers[it]);
    let details = NotFinite {
        quantity: first.quantity,
        is_nan: first.value.is_nan(),
        first_step: first.step,
        layer: layer.map(|it| it.name.clone()),
        layer_site: layer.and_then(|it| it.call.places.last().cloned()),
        has_activations: first.has_activations,
    };
    builder.fault(RULE, (1, details), &[&first.call.places], layer.and_then(|it| it.site))
}

#[derive(Debug, Serialize)]
struct NotFinite {
    quantity: Quantity,
    is_nan: bool,
    first_step: u64,
    layer: Option<Arc<str>>,
    layer_site: Option<Place>,
    /// Whether the layers' results were sampled in that step.
    has_activations: bool,
}

has_onset!(NotFinite);

impl Details for NotFinite {
    fn advice(&self, finding: &Finding) -> Advice {
        let (subject, label) = match self.quantity {
            Quantity::Loss => ("the loss", "starts from that loss"),
            Quantity::Gradient => ("a gradient", "applies that gradient"),
        };
        let value = if self.is_nan { "NaN" } else { "infinite" };
        let within =
            self.layer.as_ref().map(|layer| format!(", first in `{layer}`")).unwrap_or_default();
        let is_unplaced = self.layer.is_none() && self.quantity == Quantity::Loss;
        Advice::new(format!("{subject} is {value} in step {}{within}", self.first_step), label)
            .mark(self.layer_site.as_ref().filter(|it| !it.same_line(&finding.site().place)), "that layer runs here")
            .help("run it with `--watch nan`", "to find the op, run the same command under `dltop report --watch nan --`")
            .note_if(is_unplaced && self.has_activations, "evidence", "the samples of all layers' results were finite, so it may begin in the loss itself")
            .note_if(is_unplaced && !self.has_activations, "evidence", "the layers' results were not sampled in that step")
    }
}
