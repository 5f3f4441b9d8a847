//! The part of `step-invariant` that no line shows: autocast converts frozen weights on every call.

use dltop_trace::{OpFlags, Phase, TensorFlags, ValueId};
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::repeats::{MIN_COMPARABLE_STEPS, STEP_INVARIANT};
use super::tally::{Cause, Cost};
use super::{Detector, FindingBuilder, Rule};
use crate::definitions::{Definitions, Tensor};
use crate::finding::Details;
use crate::graph::{Graph, Operand};
use crate::{Advice, Finding, Remedy, text};

#[derive(Clone, Default)]
pub(super) struct FrozenCasts {
    /// The size of each weight that was cast in the last step.
    last_step: HashMap<ValueId, u64>,
    cause: Cause<()>,
}

impl Detector for FrozenCasts {
    /// The detector of repeats registers `step-invariant`.
    const RULES: &[Rule] = &[];
    type Shared = ();

    fn can_check(&self, graph: &Graph) -> bool {
        graph.interval.is_step()
    }

    fn check(&mut self, graph: &Graph, _: &Definitions) {
        if !graph.nodes.iter().flat_map(|node| &node.inputs).any(|edge| edge.cast_ns > 0) {
            return;
        }
        let trains = graph.nodes.iter().any(|node| node.phase == Phase::Backward);
        let used_uncast = values_used_uncast(graph);
        let is_frozen_and_cast = |edge: &&Operand| {
            let is_trained = trains && edge.flags.contains(TensorFlags::REQUIRES_GRAD);
            edge.cast_ns > 0
                && edge.from.is_none()
                && !is_trained
                && !used_uncast.contains(&edge.value)
        };
        let mut this_step = HashMap::default();
        for node in &graph.nodes {
            if node.scope.is_none() || node.phase != Phase::Forward {
                continue;
            }
            // A module's op takes its input first and its weights after that.
            for weight in node.inputs.iter().skip(1).filter(is_frozen_and_cast) {
                this_step.insert(weight.value, weight.tensor.bytes);
                if self.last_step.contains_key(&weight.value)
                    && !node.flags.contains(OpFlags::REFUTED)
                {
                    let cast_ns = weight.cast_ns.min(node.duration_ns);
                    self.cause.charge(graph, node, Cost::paid(cast_ns, weight.tensor.bytes / 2));
                }
            }
        }
        if !this_step.is_empty() {
            self.last_step = this_step;
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let repeated = self.cause.steps.count;
        let checked_steps = builder.basis.steps(self.cause.activity);
        if repeated < MIN_COMPARABLE_STEPS || repeated + 1 < checked_steps {
            return Vec::new();
        }
        let weight_bytes = self.last_step.values().copied().fold(0, u64::saturating_add);
        let details = Casts { weight_bytes, checked_steps };
        let Some(mut finding) = builder.finding(STEP_INVARIANT, &self.cause, details) else {
            return Vec::new();
        };
        // The first step's casts could not be compared, and were waste as well.
        let factor = checked_steps as f64 / repeated as f64;
        finding.share *= factor;
        finding.paid_ns *= factor;
        finding.redundant_ops *= factor;
        finding.redundant_bytes *= factor;
        vec![Finding { remedy: Remedy::CastWeights, ..finding }]
    }
}

/// The values that some op uses at their full precision, which they must therefore keep.
fn values_used_uncast(graph: &Graph) -> HashSet<ValueId> {
    let element_bytes = |tensor: &Tensor| tensor.bytes / tensor.elements.max(1);
    let mut values = HashSet::default();
    for node in &graph.nodes {
        for edge in node.inputs.iter().filter(|edge| edge.cast_ns == 0) {
            let width = element_bytes(&edge.tensor);
            if node.outputs.iter().all(|(result, _)| element_bytes(result) >= width) {
                values.insert(edge.value);
            }
        }
    }
    values
}

#[derive(Debug, Serialize)]
struct Casts {
    /// The size of the weights that are cast in each step.
    weight_bytes: u64,
    checked_steps: u64,
}

impl Details for Casts {
    fn advice(&self, finding: &Finding) -> Advice {
        let size = text::bytes(self.weight_bytes as f64);
        let steps = text::plural(self.checked_steps, "step");
        let title = format!("autocast converts {size} of unchanged weights in every step");
        let suggestion = format!(
            "cast these layers' frozen weights to autocast's type once, as in `{}`, and leave \
             normalisation layers as they are",
            finding.framework().idioms().cast_layer
        );
        Advice::new(title, "its weights are cast again on each call")
            .help("cast the frozen weights once", suggestion)
            .note("evidence", format!("no op wrote them in {steps}; bytes were not compared"))
            .note("assumes", "they are not trained later, nor used outside autocast")
    }
}
