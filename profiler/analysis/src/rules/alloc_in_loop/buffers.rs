//! Tells a scratch buffer from one whose contents last.

use dltop_trace::OpFlags;

use crate::graph::{Graph, Operand};

pub(super) struct ScratchUse {
    /// Whether something reads what the buffer was filled with at first.
    pub needs_refill: bool,
}

/// How the buffer that node `made` allocates is used, if it is scratch: it is written into, and
/// nothing uses it after node `next`.
pub(super) fn scratch_use(graph: &Graph, made: usize, next: usize) -> Option<ScratchUse> {
    let buffer = &graph.nodes[made];
    let mut last_writer = made;
    let mut replaced = Vec::<&Operand>::new();
    let mut reads_first_contents = false;
    loop {
        let node = &graph.nodes[last_writer];
        if node.outlives() || node.needs_gradient() {
            return None;
        }
        let mut next_writer = None;
        for (reader, edge) in graph.readers(last_writer) {
            let covers = |written: &&Operand| {
                written.tensor.elements >= buffer.elements()
                    || (written.offset, &written.tensor.text) == (edge.offset, &edge.tensor.text)
            };
            let flags = graph.nodes[reader].flags;
            if reader > next
                || flags.contains(OpFlags::OPAQUE)
                || last_writer == made && edge.is_written() && flags.contains(OpFlags::IMPURE)
            {
                return None;
            }
            reads_first_contents |=
                !edge.is_replaced() && !replaced.iter().rev().take(16).any(covers);
            if edge.is_replaced() {
                replaced.push(edge);
            }
            if edge.is_written() {
                next_writer.get_or_insert(reader);
            }
        }
        let Some(next_writer) = next_writer else { break };
        last_writer = next_writer;
    }
    let needs_refill = reads_first_contents && !buffer.flags.contains(OpFlags::IMPURE);
    (last_writer != made).then_some(ScratchUse { needs_refill })
}
