//! What a shorter sequence would do to an op's time.

use dltop_frameworks::ops;

use super::tally::fraction_of;
use crate::Tensor;
use crate::definitions::Definitions;
use crate::graph::Node;

/// What a call costs however small its tensors are.
const CALL_NS: u64 = 4_000;
/// Reading a product's weights takes as long as applying them to this many rows: on a CPU, and on a GPU.
const WEIGHTS_AS_ROWS: f64 = 6.0;
const WEIGHTS_AS_ROWS_ON_A_DEVICE: f64 = 150.0;

/// Whether a tensor has an axis of this length, alone or merged with the batch's.
pub(super) fn has_positions(tensor: &Tensor, length: u64) -> bool {
    tensor.shape.contains(&length)
        || tensor.shape.len() <= 2
            && tensor.shape.first().is_some_and(|it| it.is_multiple_of(length))
}

/// Whether a node's work grows with the square of the length, as attention's does.
pub(super) fn is_quadratic(node: &Node, length: u64, definitions: &Definitions) -> bool {
    let inputs = node.inputs.iter().map(|edge| &edge.tensor);
    let mut tensors = inputs.chain(node.outputs.iter().map(|(tensor, _)| tensor));
    ops::is_attention_kernel(definitions.op(node.name))
        || tensors.any(|it| it.shape.len() > 2 && it.shape.ends_with(&[length, length]))
}

/// How much of `duration_ns`, which is a node's time, goes if it does only the fraction `kept` of its work.
pub(super) fn saved_ns(node: &Node, duration_ns: u64, kept: f64, definitions: &Definitions) -> u64 {
    let mut scaled = 1.0;
    if let Some((result, _)) = node.outputs.first()
        && ops::applies_a_matrix(definitions.op(node.name))
        && node.inputs.iter().any(|edge| edge.from.is_none())
    {
        let rows = (result.elements / result.row.map_or(1, |(length, _)| length.max(1))) as f64;
        let fixed = if result.is_on_host { WEIGHTS_AS_ROWS } else { WEIGHTS_AS_ROWS_ON_A_DEVICE };
        scaled = rows / (rows + fixed);
    }
    // On a GPU the host's time only stands for that of the kernels, which have no cost by the call.
    let call_ns = if node.is_on_host() { CALL_NS } else { 0 };
    fraction_of(duration_ns.saturating_sub(call_ns), scaled * (1.0 - kept))
}
