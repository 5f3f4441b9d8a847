//! Finds the ops that work on a padded batch, and whether anything reads the padding.

use dltop_frameworks::ops::{self, Mixer};
use dltop_trace::{Fact, Padding, Phase};

use crate::definitions::Definitions;
use crate::graph::{Graph, Node};
use crate::rules::sequences::has_positions;

pub(super) fn padding_of(node: &Node) -> Option<Padding> {
    node.facts().iter().find_map(|fact| if let Fact::Padding(it) = fact { Some(*it) } else { None })
}

/// The positions of the ops that are joined to `start` by tensors of this length, in order.
/// They are marked as `taken`.
pub(super) fn around(graph: &Graph, start: usize, length: u64, taken: &mut [bool]) -> Vec<usize> {
    let (mut region, mut next) = (Vec::new(), vec![start]);
    while let Some(position) = next.pop() {
        let node = &graph.nodes[position];
        if node.phase != Phase::Forward || std::mem::replace(&mut taken[position], true) {
            continue;
        }
        region.push(position);
        let sources = node.inputs.iter().filter_map(|edge| Some((edge.from?, edge)));
        let joined = sources.chain(graph.readers(position));
        next.extend(joined.filter(|(_, edge)| has_positions(&edge.tensor, length)).map(|it| it.0));
    }
    region.sort_unstable();
    region
}

/// Whether the padding can have no effect on what leaves a region, as far as its ops show.
pub(super) fn ignores(
    graph: &Graph,
    region: &[usize],
    padding: &Padding,
    definitions: &Definitions,
) -> bool {
    let padded = padding.sequences * padding.length - padding.used;
    let nodes = || region.iter().map(|&position| &graph.nodes[position]);
    // The targets may be shifted by one.
    let ignores_targets = |node: &Node| {
        let is_enough = |targets: u64| targets + 2 * padding.sequences >= padded;
        node.facts().iter().any(|it| matches!(it, &Fact::Ignored { targets } if is_enough(targets)))
    };
    let is_causal = padding.is_causal || nodes().filter_map(padding_of).any(|it| it.is_causal);
    let reads_padding = |node: &Node| {
        let name = definitions.op(node.name);
        let result = node.outputs.first().map(|(tensor, _)| tensor);
        let pools = ops::pools(name)
            && node.inputs.first().is_some_and(|edge| edge.tensor.shape.len() > 2)
            && result.is_some_and(|it| !it.shape.contains(&padding.length));
        let looks_ahead = match ops::mixer(name) {
            _ if padding.is_masked => ops::attends_to_all(name, node.inputs.len(), &node.scalars),
            Some(Mixer::Recurrence) => ops::is_bidirectional(&node.scalars),
            Some(Mixer::Attention) => !is_causal && !ops::is_told_to_be_causal(name, &node.scalars),
            mixer => mixer.is_some(),
        };
        pools || looks_ahead
    };
    (padding.is_masked || nodes().any(ignores_targets)) && !nodes().any(reads_padding)
}
