//! Works out how much of each op's result anything goes on to need.

use dltop_trace::{OpFlags, Phase, Scalar, TensorFlags};
use foldhash::HashSet;

use super::{Edge, Fate, Graph, Node};
use crate::definitions::Definitions;

/// A product is worth slicing if it is this large and no more than this much of it is read.
const LEAST_SLICED_BYTES: u64 = 16 << 10;
pub(crate) const MOST_READ: f64 = 0.25;
const PRODUCTS: [&str; 7] = ["einsum", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm"];

/// How much of a node's work is needed, and if not all, whose doing that is.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub part: f64,
    /// The last node on the way to nowhere.
    pub end: usize,
    takes_whole_rows: bool,
}

/// Works back from the last op to what each one is needed for.
pub(crate) fn of(graph: &Graph, definitions: &Definitions) -> Vec<Need> {
    let homes = homes(graph);
    let updates_weights = graph
        .nodes
        .iter()
        .any(|node| node.phase == Phase::Optimizer && node.inputs.iter().any(is_updated));
    let mut needs: Vec<_> =
        (0..graph.nodes.len()).map(|end| Need { part: 1.0, end, takes_whole_rows: true }).collect();
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let home = homes[position].map(|home| &graph.nodes[home]);
        let wipes = |edge: &Edge| home.unwrap_or(node).is_replaced_by(edge);
        let readers = graph.readers(position).filter(|(_, edge)| !wipes(edge));
        let is_wiped = node.fate.contains(Fate::REPLACED_LATER)
            || graph.readers(position).any(|(_, edge)| wipes(edge));
        // Nobody watches a gradient's memory between its computation and its clearing.
        let is_dropped = node
            .inputs
            .iter()
            .any(|edge| edge.is_written() && graph.emptied.contains(&edge.producer));
        let lasts = home.is_none_or(may_last)
            && !((is_wiped || is_dropped) && node.phase == Phase::Backward);
        let is_left_to_pile_up = updates_weights && piles_up(node);
        if (lasts || has_effects(node)) && !is_left_to_pile_up {
            continue;
        }
        let is_read = readers.clone().any(|(reader, _)| needs[reader].part > 0.0);
        if is_read || node.fate.contains(Fate::DIFFERENTIATED) {
            if let Some(need) = slice_needed(graph, position, &needs, definitions) {
                needs[position] = need;
            }
            continue;
        }
        let end = readers.map(|(reader, _)| needs[reader].end).last().unwrap_or(position);
        // What a backward formula leaves unread is not the program's doing.
        if graph.nodes[end].phase != Phase::Backward
            || graph.nodes[end].fate.contains(Fate::GRADIENT)
        {
            needs[position] = Need { part: 0.0, end, takes_whole_rows: true };
        }
    }
    needs
}

fn is_updated(edge: &Edge) -> bool {
    edge.flags.contains(TensorFlags::WRITTEN | TensorFlags::REQUIRES_GRAD)
}

/// Whether a node stores a gradient that the next step only adds to.
pub(crate) fn piles_up(node: &Node) -> bool {
    node.fate.contains(Fate::GRADIENT)
        && (node.fate & Fate::USED_ELSEWHERE).bits() == Fate::ADDED_TO_LATER.bits()
}

/// For each node, the one that took the memory which it fills. `None` if that is not in the graph.
fn homes(graph: &Graph) -> Vec<Option<usize>> {
    let mut homes: Vec<Option<usize>> = Vec::with_capacity(graph.nodes.len());
    for (position, node) in graph.nodes.iter().enumerate() {
        let mut written = node.inputs.iter().filter(|edge| edge.is_written());
        homes.push(match (written.next(), written.next(), &node.outputs[..]) {
            (None, ..) => Some(position),
            (Some(edge), None, [(_, flags)]) if flags.contains(TensorFlags::WRITTEN) => {
                edge.from.and_then(|from| homes[from])
            }
            _ => None,
        });
    }
    homes
}

/// Whether a node's memory is still in use, or cannot be told to have been given back.
fn may_last(node: &Node) -> bool {
    node.held_bytes > 0
        || node.fate.contains(Fate::ESCAPED)
        || !node.fate.contains(Fate::TOOK_MEMORY) && !node.flags.contains(OpFlags::FUSED)
}

fn has_effects(node: &Node) -> bool {
    // A bare draw may be made to move the generator on. Dropout is not.
    let is_a_draw = node.flags.contains(OpFlags::IMPURE)
        && !node.flags.contains(OpFlags::BLANK)
        && node.phase != Phase::Backward
        && (node.inputs.is_empty() || node.writes());
    is_a_draw
        || node.outputs.is_empty()
        || node.phase == Phase::Optimizer
        || node.fate.intersects(Fate::USED_ELSEWHERE)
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
    if node.phase == Phase::Backward || node.bytes() < LEAST_SLICED_BYTES || node.writes() {
        return None;
    }
    let name = definitions.op(node.name);
    let row = node.outputs.first()?.0.row;
    let is_separable = node.flags.contains(OpFlags::ELEMENTWISE) || PRODUCTS.contains(&name);
    // The last ops of attention cannot be given a slice from outside.
    let in_attention = || {
        node.stack
            .is_some_and(|stack| definitions.passes_through(stack, "multi_head_attention_forward"))
    };
    if !is_separable && !works_on_rows(node, name) {
        return None;
    }
    let (mut need, mut seen) =
        (Need { part: 0.0, end: position, takes_whole_rows: true }, HashSet::default());
    for (at, edge) in graph.readers(position).filter(|&(reader, _)| needs[reader].part > 0.0) {
        let (reader, mut part) = (&graph.nodes[at], edge.tensor.elements as f64 / whole as f64);
        let reader_name = definitions.op(reader.name);
        let maps =
            reader.flags.contains(OpFlags::ELEMENTWISE) || works_on_rows(reader, reader_name);
        let is_first = std::ptr::eq(edge, &reader.inputs[0]);
        let maps_rows = reader_name == "linear" && is_first && needs[at].takes_whole_rows;
        let passes_on = (maps_rows || maps && reader.elements() == edge.tensor.elements)
            && needs[at].part < 1.0;
        let picks_rows = ["index", "index_select"].contains(&reader_name)
            && is_first
            && reader.outputs.first().is_some_and(|(picked, _)| picked.row == row);
        if passes_on {
            (part, need.end) = (part * needs[at].part, needs[at].end);
        } else if picks_rows {
            part = reader.elements() as f64 / whole as f64;
        } else if let (&[rows, columns], "diag" | "trace") = (&*edge.tensor.shape, reader_name) {
            (part, need.takes_whole_rows) = (rows.min(columns) as f64 / whole as f64, false);
        }
        let takes_whole_rows = need.takes_whole_rows
            && edge.tensor.row == row
            && (!passes_on || needs[at].takes_whole_rows);
        if edge.is_written() || part > MOST_READ || !is_separable && !takes_whole_rows {
            return None;
        }
        need.takes_whole_rows = takes_whole_rows;
        if passes_on || picks_rows || seen.insert((edge.offset, &edge.tensor.text)) {
            need.part += part;
        }
    }
    (need.part > 0.0 && need.part <= MOST_READ && !in_attention()).then_some(need)
}

/// Whether each row of an op's result comes from the same row of its input.
fn works_on_rows(node: &Node, name: &str) -> bool {
    let rank = node.inputs.first().map_or(0, |edge| edge.tensor.shape.len() as i64);
    match (name, &node.scalars[..]) {
        ("softmax" | "log_softmax", [(1, Scalar::Int(axis)), ..]) => [-1, rank - 1].contains(axis),
        // The shape to normalise over has one length.
        ("layer_norm", [(1, _), (next, _), ..]) => *next > 1,
        _ => false,
    }
}
