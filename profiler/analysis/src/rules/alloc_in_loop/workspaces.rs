//! The memory that kernels take for themselves, and the loops that make them take it often.

use dltop_trace::OpFlags;
use foldhash::HashSet;

use crate::graph::{Graph, Node, Workspace};
use crate::nesting::{self, Level};

const LEAST_WORKSPACES: u64 = 8;

/// An op's most frequent workspace. A single block of an operand's size is none: it is only the
/// intermediate result of an op that is made of others.
pub(super) fn workspace(node: &Node) -> Option<Workspace> {
    let operands = node
        .inputs
        .iter()
        .map(|edge| &edge.tensor)
        .chain(node.outputs.iter().map(|(tensor, _)| tensor));
    let is_one = |each: &&Workspace| {
        is_per_matrix(node, **each) || operands.clone().all(|tensor| tensor.bytes != each.bytes)
    };
    node.workspaces.iter().filter(is_one).max_by_key(|each| (each.count, each.bytes)).copied()
}

pub(super) fn is_per_matrix(node: &Node, workspace: Workspace) -> bool {
    let Some([batch @ .., _, _]) = node.inputs.first().map(|edge| &edge.tensor.shape[..]) else {
        return false;
    };
    let matrices = batch.iter().fold(1_u64, |product, &length| product.saturating_mul(length));
    node.inputs.len() <= 2 && matrices >= LEAST_WORKSPACES && workspace.count >= matrices
}

/// The loop inside the step whose passes make these calls, if one call could do for them all: they
/// are alike, take slices of one tensor in one module, and none builds on another.
pub(super) fn loop_over_a_batch(
    graph: &Graph,
    positions: &[usize],
    levels: &[Level],
) -> Option<usize> {
    let (&start, &end) = positions
        .first()
        .zip(positions.last())
        .filter(|_| positions.len() as u64 >= LEAST_WORKSPACES)?;
    let first = &graph.nodes[start];
    // With the innermost frame alone, it is the innermost loop in sight, unless that is the step's.
    let is_inner = |level: &Level| !graph.stretch.step_loops.iter().any(|outer| outer.is(level));
    let level = match nesting::innermost_shared(&first.entries, &graph.nodes[end].entries) {
        Some(level) => Some(level).filter(|&level| level >= graph.stretch.step_loops.len()),
        None => levels.iter().rposition(is_inner).filter(|_| first.entries.is_empty()),
    }?;
    let is_alike = |node: &Node| {
        node.scope == first.scope
            && workspace(node).map(|each| each.bytes) == workspace(first).map(|each| each.bytes)
            && node
                .inputs
                .iter()
                .map(|edge| &edge.tensor.text)
                .eq(first.inputs.iter().map(|edge| &edge.tensor.text))
    };
    let mut inputs = first.inputs.iter().zip(&graph.nodes[end].inputs);
    let takes_slices =
        inputs.any(|(first, last)| first.producer == last.producer && first.offset != last.offset);
    if !takes_slices
        || first.flags.contains(OpFlags::IMPURE)
        || !positions.iter().all(|&at| is_alike(&graph.nodes[at]))
    {
        return None;
    }
    let mut builds_on_a_call = HashSet::default();
    for position in start..=end {
        let mut sources = graph.nodes[position].inputs.iter().filter_map(|edge| edge.from);
        match (
            sources.any(|from| builds_on_a_call.contains(&from)),
            positions.binary_search(&position).is_ok(),
        ) {
            (true, true) => return None,
            (false, false) => {}
            _ => _ = builds_on_a_call.insert(position),
        }
    }
    Some(level)
}
