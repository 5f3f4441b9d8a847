//! Whether the rules have seen enough of a part of the run to say that it has no waste.

use dltop_frameworks::layers;
use dltop_trace::{OpFlags, Phase, TensorFlags};

use crate::definitions::Definitions;
use crate::graph::{Graph, Node, Operand};

#[derive(Clone, Default)]
pub(super) struct Coverage {
    /// Whether an interval had too many ops to be compared whole.
    pub was_split: bool,
    /// Whether some of the model ran where its ops cannot be compared.
    has_hidden_work: bool,
    /// Whether some of it ran where they can.
    has_compared_work: bool,
}

impl Coverage {
    pub fn note(&mut self, graph: &Graph, definitions: &Definitions) {
        if self.has_compared_work {
            return;
        }
        let forward = || graph.nodes.iter().filter(|node| node.phase == Phase::Forward);
        self.has_hidden_work |= graph.has_hidden_calls
            || forward().any(|node| node.scope.is_some() && node.flags.contains(OpFlags::OPAQUE));
        self.has_compared_work = forward().any(|node| is_compared_layer(graph, node, definitions));
    }

    /// Why the waste in the model's ops cannot be ruled out, if it cannot.
    pub fn gap(&self) -> Option<&'static str> {
        if self.was_split {
            Some("a step has too many ops to be compared whole")
        } else if self.has_hidden_work && !self.has_compared_work {
            Some("the whole model is compiled or opaque, so none of its ops can be compared")
        } else {
            None
        }
    }
}

/// Whether a node is an op of the model that can be compared. The model's ops read weights, which
/// are older than the step. A loss's targets and a loader's dataset may be as old, and are no weights.
fn is_compared_layer(graph: &Graph, node: &Node, definitions: &Definitions) -> bool {
    let is_in_a_layer = || node.scope.is_some_and(|it| !layers::is_loss(&definitions.name(it)));
    let is_a_weight = |edge: &Operand| {
        edge.producer < graph.nodes[0].id
            && !edge.is_written()
            && (edge.flags.contains(TensorFlags::REQUIRES_GRAD) || is_in_a_layer())
    };
    !node.flags.contains(OpFlags::IMPURE) && node.inputs.iter().any(is_a_weight)
}
