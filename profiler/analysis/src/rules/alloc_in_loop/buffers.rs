//! Tells a scratch buffer from one whose contents last.

use dltop_trace::OpFlags;

use crate::graph::{Edge, Graph};

/// `None` unless a buffer is written into and done with before `next`. Otherwise, whether what it
/// held at first is read.
pub(super) fn use_of_buffer(graph: &Graph, made: usize, next: usize) -> Option<bool> {
    let buffer = &graph.nodes[made];
    let (mut state, mut replaced) = (made, Vec::<&Edge>::new());
    let mut reads_first_contents = false;
    loop {
        let node = &graph.nodes[state];
        if node.outlives() || node.needs_gradient() {
            return None;
        }
        let mut writer = None;
        for (reader, edge) in graph.readers(state) {
            let covers = |written: &&Edge| {
                written.tensor.elements >= buffer.elements()
                    || (written.offset, &written.tensor.text) == (edge.offset, &edge.tensor.text)
            };
            let flags = graph.nodes[reader].flags;
            if reader > next
                || flags.contains(OpFlags::OPAQUE)
                || state == made && edge.is_written() && flags.contains(OpFlags::IMPURE)
            {
                return None;
            }
            reads_first_contents |=
                !edge.is_replaced() && !replaced.iter().rev().take(16).any(covers);
            replaced.extend(edge.is_replaced().then_some(edge));
            writer = writer.or(edge.is_written().then_some(reader));
        }
        match writer {
            Some(writer) => state = writer,
            None => {
                return (state != made)
                    .then_some(reads_first_contents && !buffer.flags.contains(OpFlags::IMPURE));
            }
        }
    }
}
