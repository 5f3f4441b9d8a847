//! How much memory a graph holds that would be freed with gradients off.

use crate::graph::{Freed, Graph};

/// By how much the peak of the results of `nodes`, which are in order, would fall if each were freed
/// after its last reader. A result that only the program reads lives as long as it did.
pub(super) fn held_bytes(graph: &Graph, nodes: &[usize]) -> u64 {
    let end = graph.nodes.len();
    let (mut actual, mut ideal) = (Vec::new(), Vec::new());
    for &position in nodes {
        let node = &graph.nodes[position];
        let bytes = node.memory.held_bytes as i64;
        // What lives into the next step stands for what the last one has left in this.
        let lifetimes = match node.freed {
            Some(Freed::Before(at)) => [position..at as usize, 0..0],
            Some(Freed::InTheNextBefore(at)) => [position..end, 0..at as usize],
            None => [position..end, 0..0],
        };
        let changes = |life: std::ops::Range<usize>| [(life.start, bytes), (life.end, -bytes)];
        actual.extend(lifetimes.clone().into_iter().flat_map(changes));
        match last_use(graph, position) {
            Some(last) if !node.outlives() => ideal.extend(changes(position..last + 1)),
            _ => ideal.extend(lifetimes.into_iter().flat_map(changes)),
        }
    }
    peak(actual).saturating_sub(peak(ideal))
}

/// The last op to read a result's memory, through any writes in place.
fn last_use(graph: &Graph, mut position: usize) -> Option<usize> {
    let mut last = None;
    loop {
        last = last.max(graph.readers(position).map(|(reader, _)| reader).max());
        match graph.readers(position).find(|(_, edge)| edge.is_written()) {
            Some((writer, _)) => position = writer,
            None => return last,
        }
    }
}

fn peak(mut changes: Vec<(usize, i64)>) -> u64 {
    changes.sort_unstable();
    let levels = changes.into_iter().scan(0_i64, |level, (_, change)| {
        *level = level.saturating_add(change);
        Some(*level)
    });
    levels.max().unwrap_or(0).max(0) as u64
}
