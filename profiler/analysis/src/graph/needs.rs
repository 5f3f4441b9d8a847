//! Finds how much of each op's result is needed.

use dltop_frameworks::{layers, ops};
use dltop_trace::{OpFlags, Phase, TensorFlags};
use foldhash::HashSet;

use super::{Graph, Node, Operand, UseFlags};
use crate::definitions::Definitions;

/// A smaller result is not worth slicing.
const MIN_SLICED_BYTES: u64 = 16 << 10;
/// A result is worth slicing if no more than this fraction of it is read.
pub(crate) const MAX_SLICE: f64 = 0.25;

/// How much of a node's result is needed.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub fraction: f64,
    /// The last op of the chain whose result is unused, or used only in fraction.
    pub end: usize,
    takes_whole_rows: bool,
}

/// Walks back from the last op, so that the needs of a node's readers are known before its own.
pub(super) fn of(graph: &Graph, definitions: &Definitions) -> Vec<Need> {
    let allocators = allocators(graph);
    let updates_weights = graph
        .nodes
        .iter()
        .any(|node| node.phase == Phase::Optimizer && node.inputs.iter().any(is_updated));
    let mut is_cleared = vec![false; graph.nodes.len()];
    let mut needs: Vec<_> = (0..graph.nodes.len())
        .map(|end| Need { fraction: 1.0, end, takes_whole_rows: true })
        .collect();
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let allocator = allocators[position].map(|allocator| &graph.nodes[allocator]);
        let overwrites = |edge: &Operand| allocator.unwrap_or(node).is_replaced_by(edge);
        // Nothing reads a gradient unseen between its computation and its clearing.
        is_cleared[position] = node.phase == Phase::Backward
            && (node.uses.intersects(UseFlags::REPLACED_LATER | UseFlags::FREED_GRADIENT)
                || graph
                    .readers(position)
                    .any(|(at, edge)| overwrites(edge) || edge.is_written() && is_cleared[at]));
        let stays_alive = allocator.is_none_or(may_stay_alive) && !is_cleared[position];
        let is_never_applied = updates_weights && only_accumulates(node);
        if (stays_alive || has_effects(node)) && !is_never_applied {
            continue;
        }
        let readers = graph.readers(position).filter(|(_, edge)| !overwrites(edge));
        let is_read = readers.clone().any(|(reader, _)| needs[reader].fraction > 0.0);
        if is_read || node.uses.contains(UseFlags::DIFFERENTIATED) {
            if let Some(need) = slice_needed(graph, position, &needs, definitions) {
                needs[position] = need;
            }
            continue;
        }
        let end = readers.map(|(reader, _)| needs[reader].end).last().unwrap_or(position);
        // The program cannot change what a backward formula leaves unread.
        if graph.nodes[end].phase != Phase::Backward
            || graph.nodes[end].uses.contains(UseFlags::GRADIENT)
        {
            needs[position] = Need { fraction: 0.0, end, takes_whole_rows: true };
        }
    }
    needs
}

fn is_updated(edge: &Operand) -> bool {
    edge.flags.contains(TensorFlags::WRITTEN | TensorFlags::REQUIRES_GRAD)
}

/// Whether a node stores a gradient that the next step only adds to.
pub(crate) fn only_accumulates(node: &Node) -> bool {
    node.uses.contains(UseFlags::GRADIENT)
        && (node.uses & UseFlags::USED_ELSEWHERE).bits() == UseFlags::ACCUMULATED_LATER.bits()
}

/// For each node, the node that allocated the memory which it writes. `None` if that is not in the graph.
fn allocators(graph: &Graph) -> Vec<Option<usize>> {
    let mut allocators: Vec<Option<usize>> = Vec::with_capacity(graph.nodes.len());
    for (position, node) in graph.nodes.iter().enumerate() {
        let mut written = node.inputs.iter().filter(|edge| edge.is_written());
        allocators.push(match (written.next(), written.next(), &node.outputs[..]) {
            (None, ..) => Some(position),
            (Some(edge), None, [(_, flags)]) if flags.contains(TensorFlags::WRITTEN) => {
                edge.from.and_then(|from| allocators[from])
            }
            _ => None,
        });
    }
    allocators
}

/// Whether a node's memory is still in use, or its free cannot be seen.
fn may_stay_alive(node: &Node) -> bool {
    node.held_bytes > 0
        || node.uses.contains(UseFlags::ESCAPED)
        || !node.uses.contains(UseFlags::ALLOCATED) && !node.flags.contains(OpFlags::FUSED)
}

fn has_effects(node: &Node) -> bool {
    // A program may draw random numbers only to advance the generator. Dropout is no such draw.
    let is_a_draw = node.flags.contains(OpFlags::IMPURE)
        && !node.flags.contains(OpFlags::BLANK)
        && node.phase != Phase::Backward
        && (node.inputs.is_empty() || node.writes());
    is_a_draw
        || node.outputs.is_empty()
        || node.phase == Phase::Optimizer
        || node.uses.intersects(UseFlags::USED_ELSEWHERE)
        || node.flags.intersects(
            OpFlags::OPAQUE
                | OpFlags::HOST_READ
                | OpFlags::CACHE_HIT
                | OpFlags::DELIBERATE
                | OpFlags::INFORMATIVE,
        )
}

/// How little of a result is read, if that part could be computed alone.
fn slice_needed(
    graph: &Graph,
    position: usize,
    needs: &[Need],
    definitions: &Definitions,
) -> Option<Need> {
    let node = &graph.nodes[position];
    let whole = node.elements();
    if node.phase == Phase::Backward || node.bytes() < MIN_SLICED_BYTES || node.writes() {
        return None;
    }
    let name = definitions.op(node.name);
    let row = node.outputs.first()?.0.row;
    let is_separable = node.flags.contains(OpFlags::ELEMENTWISE) || ops::is_matrix_product(name);
    // The last ops of attention cannot be given a slice from outside.
    let in_attention = || {
        node.stack
            .is_some_and(|stack| definitions.passes_through(stack, layers::ATTENTION_FUNCTION))
    };
    if !is_separable && !works_on_rows(node, name) {
        return None;
    }
    let mut need = Need { fraction: 0.0, end: position, takes_whole_rows: true };
    let mut seen = HashSet::default();
    for (at, edge) in graph.readers(position).filter(|&(reader, _)| needs[reader].fraction > 0.0) {
        let reader = &graph.nodes[at];
        let mut fraction = edge.tensor.elements as f64 / whole as f64;
        let reader_name = definitions.op(reader.name);
        let maps =
            reader.flags.contains(OpFlags::ELEMENTWISE) || works_on_rows(reader, reader_name);
        let is_first = std::ptr::eq(edge, &reader.inputs[0]);
        let maps_rows = ops::projects_rows(reader_name) && is_first && needs[at].takes_whole_rows;
        let passes_on = (maps_rows || maps && reader.elements() == edge.tensor.elements)
            && needs[at].fraction < 1.0;
        let picks_rows = ops::selects_by_index(reader_name)
            && is_first
            && reader.outputs.first().is_some_and(|(picked, _)| picked.row == row);
        if passes_on {
            fraction *= needs[at].fraction;
            need.end = needs[at].end;
        } else if picks_rows {
            fraction = reader.elements() as f64 / whole as f64;
        } else if let [rows, columns] = *edge.tensor.shape
            && ops::reads_diagonal(reader_name)
        {
            fraction = rows.min(columns) as f64 / whole as f64;
            need.takes_whole_rows = false;
        }
        let takes_whole_rows = need.takes_whole_rows
            && edge.tensor.row == row
            && (!passes_on || needs[at].takes_whole_rows);
        if edge.is_written() || fraction > MAX_SLICE || !is_separable && !takes_whole_rows {
            return None;
        }
        need.takes_whole_rows = takes_whole_rows;
        if passes_on || picks_rows || seen.insert((edge.offset, &edge.tensor.text)) {
            need.fraction += fraction;
        }
    }
    (need.fraction > 0.0 && need.fraction <= MAX_SLICE && !in_attention()).then_some(need)
}

/// Whether each row of an op's result comes from the same row of its input.
fn works_on_rows(node: &Node, name: &str) -> bool {
    let rank = node.inputs.first().map_or(0, |edge| edge.tensor.shape.len());
    ops::normalises_rows(name, &node.scalars, rank)
}
