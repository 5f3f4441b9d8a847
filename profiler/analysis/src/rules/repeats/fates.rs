//! What was later written into each result. Two equal results can stand in for each other only if
//! that agrees too.

use dltop_trace::{Frame, Phase};

use super::site::SiteIndex;
use crate::definitions::Definitions;
use crate::graph::{Fate, Graph, Node};

/// A digest for each node, or `None` where the writes are not known.
pub(super) fn of(graph: &Graph, sites: &[Option<SiteIndex>]) -> Vec<Option<u64>> {
    let mut fates = vec![None; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        if sites[position].is_none() || node.fate.contains(Fate::ESCAPED) {
            continue;
        }
        let writers = graph.readers(position).filter(|(_, edge)| edge.is_written());
        // A state that is read and then overwritten is gone from a hoisted result, so whatever
        // read it must be hoisted too.
        let mut readers = 0;
        if writers.clone().next().is_some() {
            let reading = graph
                .readers(position)
                .filter(|&(at, edge)| !edge.is_written() && sites[at].is_some());
            readers = reading.fold(0, |digest, (at, _)| mix(digest, graph.nodes[at].value.0));
        }
        let mut writers = writers;
        fates[position] = writers
            .try_fold(mix(readers, node.value.0), |digest, (at, _)| Some(mix(digest, fates[at]?)));
    }
    fates
}

/// Who has written into a result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Writer {
    Nobody,
    /// The call of the function that made it.
    ItsMaker,
    /// Code outside that call.
    ACaller,
}

pub(super) fn writers(graph: &Graph, definitions: &Definitions) -> Vec<Writer> {
    let is_in_the_same_call = |maker: &Node, writer: &Node| {
        definitions.own_frames(maker.stack).next().is_none_or(|own| {
            let call = |at: &Frame| (at.caller, at.location.file, at.location.function);
            definitions.own_frames(writer.stack).any(|frame| call(frame) == call(own))
        })
    };
    let mut writers = vec![Writer::Nobody; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        for (at, _) in graph.readers(position).filter(|(_, edge)| edge.is_written()) {
            let is_inside =
                node.phase == Phase::Backward || is_in_the_same_call(node, &graph.nodes[at]);
            let writer = if is_inside { Writer::ItsMaker } else { Writer::ACaller };
            writers[position] = writers[position].max(writer).max(writers[at]);
        }
    }
    writers
}

fn mix(digest: u64, more: u64) -> u64 {
    (digest ^ more).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}
