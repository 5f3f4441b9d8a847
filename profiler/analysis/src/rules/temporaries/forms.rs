//! The fused and in-place ops that can stand in for part of a chain.

use dltop_frameworks::FusedOp;
use dltop_frameworks::ops::{self, Arithmetic};
use dltop_trace::Scalar;

use super::Temporary;
use crate::definitions::Definitions;
use crate::graph::{Graph, Node, Operand};

/// The constant in the tanh approximation of GELU.
const GELU_FACTOR: f64 = 0.044_715;
/// The maximum number of temporaries in that approximation.
const MAX_GELU_TEMPORARIES: usize = 8;

/// The one op that does the work of a whole chain, which lists its last temporary first.
pub(super) fn for_whole_chain(
    graph: &Graph,
    chain: &[Temporary],
    definitions: &Definitions,
) -> Option<FusedOp> {
    use Arithmetic::{Add, Multiply, Sigmoid, Subtract, Tanh};
    let is = |node: &Node, kind| ops::arithmetic(definitions.op(node.name)) == Some(kind);
    let nodes = || chain.iter().map(|each| &graph.nodes[each.position]);
    if chain.len() <= MAX_GELU_TEMPORARIES
        && nodes().any(|node| is(node, Tanh))
        && nodes().any(|node| factor(node) == Some(GELU_FACTOR))
    {
        return Some(FusedOp::Gelu);
    }
    match *chain {
        [Temporary { position: scaled, reader: sum }, Temporary { position: difference, .. }] => {
            let [difference, scaled, sum] = [difference, scaled, sum].map(|at| &graph.nodes[at]);
            let interpolates = is(difference, Subtract)
                && is(scaled, Multiply)
                && arithmetic(sum, definitions) == Some(Add)
                && difference.inputs.get(1).is_some_and(|start| reads(sum, start));
            interpolates.then_some(FusedOp::Interpolate)
        }
        [Temporary { position: gate, reader: product }] => {
            let [gate, product] = [gate, product].map(|at| &graph.nodes[at]);
            let gates_itself = is(gate, Sigmoid)
                && is(product, Multiply)
                && gate.inputs.first().is_some_and(|input| reads(product, input));
            gates_itself.then_some(FusedOp::Silu)
        }
        _ => None,
    }
}

/// The one op that does the work of `node` and of its `reader`.
pub(super) fn for_pair(
    graph: &Graph,
    node: &Node,
    reader: &Node,
    definitions: &Definitions,
) -> Option<FusedOp> {
    use Arithmetic::{Add, Copy, Divide, Multiply, Subtract};
    // The fused ops have slower backward passes.
    if reader.needs_gradient() {
        return None;
    }
    let is_weighted_mean = |sum: &Node| {
        let weight = |edge: &Operand| {
            let term = &graph.nodes[edge.from?];
            if arithmetic(term, definitions) == Some(Multiply) { factor(term) } else { None }
        };
        let total_weight = sum.inputs.iter().map(weight).sum::<Option<f64>>();
        arithmetic(sum, definitions) == Some(Add)
            && sum.inputs.len() == 2
            && total_weight.is_some_and(|total| (total - 1.0).abs() < 1e-6)
    };
    Some(match (arithmetic(node, definitions), arithmetic(reader, definitions)?) {
        (_, Copy) if is_weighted_mean(node) => FusedOp::WeightedMean,
        (_, Copy) => FusedOp::WriteToTarget,
        _ if reader.inputs.len() != 2 => return None,
        (Some(Multiply), Add) if is_weighted_mean(reader) => FusedOp::WeightedMean,
        (Some(Multiply), Add | Subtract) if factor(node).is_some() => FusedOp::AddScaled,
        (Some(Multiply), Add | Subtract) if node.inputs.len() == 2 => FusedOp::AddProduct,
        (Some(Divide), Add | Subtract) if node.inputs.len() == 2 => FusedOp::AddQuotient,
        _ => return None,
    })
}

/// What a node computes, in place or not.
fn arithmetic(node: &Node, definitions: &Definitions) -> Option<Arithmetic> {
    ops::arithmetic(ops::out_of_place(definitions.op(node.name)))
}

/// Whether a node reads the same tensor as another node does through `edge`.
fn reads(node: &Node, edge: &Operand) -> bool {
    node.inputs.iter().any(|own| {
        own.producer == edge.producer
            && own.offset == edge.offset
            && own.tensor.text == edge.tensor.text
    })
}

/// The number by which an op multiplies its one tensor.
fn factor(product: &Node) -> Option<f64> {
    match (product.inputs.len(), &product.scalars[..]) {
        (1, [(_, Scalar::Float(factor))]) => Some(*factor),
        (1, [(_, Scalar::Int(factor))]) => Some(*factor as f64),
        _ => None,
    }
}

/// Whether `reader`, an op called `name`, can write its result into the result of node `input`.
pub(super) fn works_in_place(reader: &Node, name: &str, input: usize) -> bool {
    let is_first = reader.inputs.first().is_some_and(|edge| edge.from == Some(input));
    !reader.writes()
        && (ops::is_commutative(name, &reader.scalars) || is_first && ops::has_in_place_form(name))
}
