//! The fused and in-place ops that can stand in for part of a chain.

use dltop_trace::Scalar;

use super::Temporary;
use crate::definitions::Definitions;
use crate::graph::{Edge, Graph, Node};

pub(super) const LERP: &str = "`lerp_` for the weighted mean";

/// The framework's own op for a whole chain that spells an activation out.
pub(super) fn named_function(
    graph: &Graph,
    chain: &[Temporary],
    definitions: &Definitions,
) -> Option<&'static str> {
    /// The constant in the usual approximation of GELU.
    const GELU: f64 = 0.044_715;
    let nodes = || chain.iter().map(|each| &graph.nodes[each.position]);
    let name = |node: &Node| definitions.op(node.name);
    if chain.len() <= 8
        && nodes().any(|node| name(node) == "tanh")
        && nodes().any(|node| factor(node) == Some(GELU))
    {
        return Some("`F.gelu(x, approximate=\"tanh\")`");
    }
    let key = |edge: &Edge| (edge.producer, edge.offset, edge.tensor.text.clone());
    if let [Temporary { position: scaled, reader: sum }, Temporary { position: difference, .. }] =
        *chain
    {
        let [difference, scaled, sum] = [difference, scaled, sum].map(|at| &graph.nodes[at]);
        let starts_from_it = difference
            .inputs
            .get(1)
            .is_some_and(|start| sum.inputs.iter().any(|edge| key(edge) == key(start)));
        if (name(difference), name(scaled), name(sum).trim_end_matches('_'))
            == ("sub", "mul", "add")
            && starts_from_it
        {
            return Some("`lerp` for `x + (y - x) * k`");
        }
    }
    let [Temporary { position, reader }] = *chain else { return None };
    let (gate, product) = (&graph.nodes[position], &graph.nodes[reader]);
    let gates_itself = gate
        .inputs
        .first()
        .is_some_and(|x| product.inputs.iter().any(|other| key(other) == key(x)));
    ((name(gate), name(product)) == ("sigmoid", "mul") && gates_itself).then_some("`F.silu`")
}

pub(super) fn fused_form(
    graph: &Graph,
    node: &Node,
    reader: &Node,
    definitions: &Definitions,
) -> Option<&'static str> {
    // The fused ops have slower backward passes.
    if reader.needs_gradient() {
        return None;
    }
    let name = |node: &Node| definitions.op(node.name).trim_end_matches('_');
    let is_mix = |sum: &Node| {
        let terms = sum.inputs.iter().map(|edge| edge.from.map(|from| &graph.nodes[from]));
        let factors = terms.map(|term| term.filter(|term| name(term) == "mul").and_then(factor));
        name(sum) == "add"
            && sum.inputs.len() == 2
            && factors.sum::<Option<f64>>().is_some_and(|sum| (sum - 1.0).abs() < 1e-6)
    };
    match (name(node), name(reader)) {
        (_, "copy") if is_mix(node) => Some(LERP),
        ("mul", "add") if is_mix(reader) => Some(LERP),
        (_, "copy") => Some("`out=` on the last op in place of `copy_`"),
        ("mul", "add" | "sub") if factor(node).is_some() && reader.inputs.len() == 2 => {
            Some("`add(x, y, alpha=k)` for `x + k * y`")
        }
        ("mul", "add" | "sub") if node.inputs.len() == 2 && reader.inputs.len() == 2 => {
            Some("`addcmul` for `x + y * z`")
        }
        ("div", "add" | "sub") if node.inputs.len() == 2 && reader.inputs.len() == 2 => {
            Some("`addcdiv` for `x + y / z`")
        }
        _ => None,
    }
}

/// The number by which an op multiplies its one tensor.
fn factor(product: &Node) -> Option<f64> {
    match (product.inputs.len(), &product.scalars[..]) {
        (1, [(_, Scalar::Float(factor))]) => Some(*factor),
        (1, [(_, Scalar::Int(factor))]) => Some(*factor as f64),
        _ => None,
    }
}

/// Whether a reader can write its result into this input of its own.
pub(super) fn works_in_place(reader: &Node, name: &str, input: usize) -> bool {
    const EITHER_WAY: [&str; 3] = ["add", "mul", "multiply"];
    const ON_THE_FIRST: &str = "sub div pow square sqrt rsqrt reciprocal neg abs exp expm1 log log1p log2 sin cos tanh erf \
                                sigmoid relu clamp clip clamp_min clamp_max round floor ceil sign masked_fill lerp \
                                addcmul addcdiv remainder nan_to_num";
    let is_first = reader.inputs.first().is_some_and(|edge| edge.from == Some(input));
    // An `alpha` makes a sum one-sided.
    let is_symmetric = EITHER_WAY.contains(&name)
        && reader.scalars.iter().all(|(_, number)| *number == Scalar::Int(1));
    !reader.writes()
        && (is_symmetric
            || is_first
                && ON_THE_FIRST.split_whitespace().chain(EITHER_WAY).any(|each| each == name))
}
