//! The part of `step-invariant` that no line shows: autocast converts frozen weights on every call.

use dltop_trace::{OpFlags, Phase, TensorFlags, ValueId};
use foldhash::{HashMap, HashSet};

use super::Detector;
use super::judge::Judge;
use super::repeats::LEAST_COMPARABLE_STEPS;
use super::tally::{Cause, Cost};
use crate::definitions::{Definitions, Tensor};
use crate::graph::Graph;
use crate::{Advice, Finding, Remedy, Rule, text};

#[derive(Default)]
pub(super) struct FrozenCasts {
    /// The size of each weight that was cast in the last step.
    last_step: HashMap<ValueId, u64>,
    cause: Cause<()>,
}

impl Detector for FrozenCasts {
    fn can_judge(&self, graph: &Graph) -> bool {
        graph.stretch.is_step()
    }

    fn review(&mut self, graph: &Graph, _: &Definitions) {
        let trains = graph.nodes.iter().any(|node| node.phase == Phase::Backward);
        let mut this_step = HashMap::default();
        if !graph.nodes.iter().flat_map(|node| &node.inputs).any(|edge| edge.cast_ns > 0) {
            return;
        }
        // A weight that is also used in its own type has to keep that.
        let width = |tensor: &Tensor| tensor.bytes / tensor.elements.max(1);
        let uses =
            graph.nodes.iter().flat_map(|node| node.inputs.iter().map(move |edge| (node, edge)));
        let uncast = uses.filter(|(node, edge)| {
            edge.cast_ns == 0
                && node.outputs.iter().all(|(result, _)| width(result) >= width(&edge.tensor))
        });
        let needed_as_they_are: HashSet<_> = uncast.map(|(_, edge)| edge.value).collect();
        for node in
            graph.nodes.iter().filter(|node| node.scope.is_some() && node.phase == Phase::Forward)
        {
            // A module's weights follow its input, and no op of the step has made them.
            let weights = node.inputs.iter().skip(1).filter(|edge| {
                edge.cast_ns > 0 && edge.from.is_none() && !needed_as_they_are.contains(&edge.value)
            });
            for weight in
                weights.filter(|edge| !(trains && edge.flags.contains(TensorFlags::REQUIRES_GRAD)))
            {
                this_step.insert(weight.value, weight.tensor.bytes);
                if self.last_step.contains_key(&weight.value)
                    && !node.flags.contains(OpFlags::REFUTED)
                {
                    self.cause.charge(
                        graph,
                        node,
                        Cost::paid(weight.cast_ns.min(node.duration_ns), weight.tensor.bytes / 2),
                    );
                }
            }
        }
        if !this_step.is_empty() {
            self.last_step = this_step;
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        let (repeated, steps) = (self.cause.steps.count, judge.basis.steps(self.cause.step_loop));
        if repeated < LEAST_COMPARABLE_STEPS || repeated + 1 < steps {
            return Vec::new();
        }
        let Some(mut finding) = judge.finding(Rule::StepInvariant, &self.cause) else {
            return Vec::new();
        };
        // The first step's casts could not be compared, and were waste as well.
        let all = steps as f64 / repeated as f64;
        for figure in [
            &mut finding.share,
            &mut finding.paid_ns,
            &mut finding.redundant_ops,
            &mut finding.redundant_bytes,
        ] {
            *figure *= all;
        }
        let size = text::bytes(
            self.last_step.values().fold(0, |sum, bytes| bytes.saturating_add(sum)) as f64,
        );
        let advice = Advice {
            title: format!("autocast converts {size} of unchanged weights in every step"),
            label: "its weights are cast again on each call".to_owned(),
            suggestion: "cast these layers' frozen weights to autocast's type once, as in \
                         `layer.to(torch.bfloat16)`, and leave normalisation layers as they are"
                .to_owned(),
            hint: "cast the frozen weights once".to_owned(),
            notes: vec![
                (
                    "evidence",
                    format!(
                        "no op wrote them in {}; bytes were not compared",
                        text::plural(steps, "step")
                    ),
                ),
                ("assumes", "they are not trained later, nor used outside autocast".to_owned()),
            ],
            ..Advice::default()
        };
        vec![Finding { remedy: Remedy::Keep, advice, ..finding }]
    }
}
