//! What was later written into each result. Two equal results can stand in for each other only if
//! the same was written into both.

use dltop_trace::{Frame, Phase};

use super::site::SiteIndex;
use crate::definitions::Definitions;
use crate::graph::{Graph, Node, UseFlags};

/// For each node, a hash of its value and of all later writes into it. `None` where those writes
/// are not known.
pub(super) fn mutation_hashes(graph: &Graph, sites: &[Option<SiteIndex>]) -> Vec<Option<u64>> {
    let mut hashes = vec![None; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        if sites[position].is_none() || node.uses.contains(UseFlags::ESCAPED) {
            continue;
        }
        let mut writers = graph.readers(position).filter(|(_, edge)| edge.is_written()).peekable();
        // A state that is read and then overwritten is gone from a hoisted result, so whatever
        // read it must be hoisted too.
        let mut readers_hash = 0;
        if writers.peek().is_some() {
            for (reader, edge) in graph.readers(position) {
                if !edge.is_written() && sites[reader].is_some() {
                    readers_hash = mix(readers_hash, graph.nodes[reader].value.0);
                }
            }
        }
        let own_hash = mix(readers_hash, node.value.0);
        hashes[position] = writers.try_fold(own_hash, |hash, (at, _)| Some(mix(hash, hashes[at]?)));
    }
    hashes
}

/// Who has written into a result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Writer {
    Nobody,
    /// The call of the function that made it.
    SameCall,
    /// Code outside that call.
    Caller,
}

/// Who has written into the result of each node that has a site.
pub(super) fn writers(
    graph: &Graph,
    sites: &[Option<SiteIndex>],
    definitions: &Definitions,
) -> Vec<Writer> {
    let mut writers = vec![Writer::Nobody; graph.nodes.len()];
    // Comparing stacks is slow. Most writes are the optimiser's, into memory that no site has made.
    let mut holds_a_sites_result = vec![false; graph.nodes.len()];
    let mut writes = Vec::new();
    for (writer, node) in graph.nodes.iter().enumerate() {
        for edge in &node.inputs {
            if let Some(target) = edge.from
                && edge.is_written()
                && (sites[target].is_some() || holds_a_sites_result[target])
            {
                holds_a_sites_result[writer] = true;
                writes.push((target, writer));
            }
        }
    }
    for &(target, writer) in writes.iter().rev() {
        let producer = &graph.nodes[target];
        let is_inside = producer.phase == Phase::Backward
            || is_in_the_same_call(producer, &graph.nodes[writer], definitions);
        let direct = if is_inside { Writer::SameCall } else { Writer::Caller };
        writers[target] = writers[target].max(direct).max(writers[writer]);
    }
    writers
}

fn is_in_the_same_call(producer: &Node, writer: &Node, definitions: &Definitions) -> bool {
    let call = |at: &Frame| (at.caller, at.location.file, at.location.function);
    let Some(own) = definitions.own_frames(producer.stack).next() else { return true };
    definitions.own_frames(writer.stack).any(|frame| call(frame) == call(own))
}

fn mix(hash: u64, more: u64) -> u64 {
    (hash ^ more).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}
