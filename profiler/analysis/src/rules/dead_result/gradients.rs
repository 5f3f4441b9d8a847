//! Gradients that nothing reads, of an op that gives several at once and whose others are needed.

use dltop_frameworks::ops;
use dltop_trace::Phase;

use crate::definitions::Definitions;
use crate::graph::needs::Need;
use crate::graph::{Graph, UseFlags};

/// The gradient of a bias or a scale takes about this much of the time of a matrix's or an input's.
const VECTOR_COST: f64 = 0.1;

/// The dead part of one op.
pub(super) struct DeadPart {
    /// The fraction of its time.
    pub fraction: f64,
    pub bytes: u64,
}

pub(super) fn dead_part(
    graph: &Graph,
    position: usize,
    needs: &[Need],
    definitions: &Definitions,
) -> Option<DeadPart> {
    let node = &graph.nodes[position];
    let is_read_unseen = UseFlags::USED_ELSEWHERE - UseFlags::ACCUMULATED_LATER;
    if node.phase != Phase::Backward
        || node.uses.intersects(is_read_unseen)
        || !ops::can_skip_gradients(definitions.op(node.name))
    {
        return None;
    }
    // A result that became a leaf's gradient as it was has no reader, and must have been freed.
    let were_freed = node.uses.contains(UseFlags::GRADIENT) && !node.outlives();
    let (mut dead, mut all, mut bytes) = (0.0, 0.0, 0);
    for ((tensor, _), output) in node.outputs.iter().zip(0..) {
        let mut readers =
            graph.readers(position).filter(|(_, edge)| edge.output == output).peekable();
        let is_dead = match readers.peek() {
            None => were_freed,
            Some(_) => readers.all(|(at, edge)| edge.is_replaced() || needs[at].fraction == 0.0),
        };
        let cost = if tensor.shape.len() > 1 { 1.0 } else { VECTOR_COST };
        all += cost;
        if is_dead {
            dead += cost;
            bytes += tensor.bytes;
        }
    }
    (dead > 0.0 && dead < all).then(|| DeadPart { fraction: dead / all, bytes })
}
