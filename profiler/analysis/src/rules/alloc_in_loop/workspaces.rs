//! The memory that kernels allocate for themselves, and the loops that make them do so often.

use dltop_trace::OpFlags;
use foldhash::HashSet;

use crate::graph::{Graph, Node, Workspace};
use crate::nesting::{self, Level};

const MIN_WORKSPACES: u64 = 8;

/// An op's most frequent workspace. A block of an operand's size does not count: it is only the
/// intermediate result of an op that is made of others.
pub(super) fn workspace(node: &Node) -> Option<Workspace> {
    let operands = node
        .inputs
        .iter()
        .map(|edge| &edge.tensor)
        .chain(node.outputs.iter().map(|(tensor, _)| tensor));
    let is_workspace = |each: &&Workspace| {
        is_per_matrix(node, **each) || operands.clone().all(|tensor| tensor.bytes != each.bytes)
    };
    node.workspaces.iter().filter(is_workspace).max_by_key(|each| (each.count, each.bytes)).copied()
}

pub(super) fn is_per_matrix(node: &Node, workspace: Workspace) -> bool {
    let Some([batch @ .., _, _]) = node.inputs.first().map(|edge| &edge.tensor.shape[..]) else {
        return false;
    };
    let matrices = batch.iter().fold(1_u64, |product, &length| product.saturating_mul(length));
    node.inputs.len() <= 2 && matrices >= MIN_WORKSPACES && workspace.count >= matrices
}

/// The loop inside the step whose passes make these calls, if one call could do for them all: they
/// are alike, take slices of one tensor in one module, and none builds on another.
pub(super) fn loop_over_a_batch(
    graph: &Graph,
    positions: &[usize],
    levels: &[Level],
) -> Option<usize> {
    if (positions.len() as u64) < MIN_WORKSPACES {
        return None;
    }
    let start = positions[0];
    let end = positions[positions.len() - 1];
    let first = &graph.nodes[start];
    let step_loops = &graph.interval.step_loops;
    let level = if first.entries.is_empty() {
        // The stack has only its innermost frame: take its innermost loop that is not the step's.
        levels.iter().rposition(|level| !step_loops.iter().any(|outer| outer.is(level)))
    } else {
        let shared = nesting::innermost_shared(&first.entries, &graph.nodes[end].entries);
        shared.filter(|&level| level >= step_loops.len())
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
        let builds_on_one = sources.any(|from| builds_on_a_call.contains(&from));
        let is_a_call = positions.binary_search(&position).is_ok();
        if builds_on_one && is_a_call {
            return None;
        }
        if builds_on_one || is_a_call {
            builds_on_a_call.insert(position);
        }
    }
    Some(level)
}
