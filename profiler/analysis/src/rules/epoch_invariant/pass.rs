//! Finds the ops between a batch and the results of the frozen model that it enters.

use std::hash::BuildHasher;

use dltop_frameworks::ops;
use dltop_trace::{Fact, OpFlags, Sketch, StackId};
use foldhash::HashSet;
use foldhash::fast::FixedState;

use crate::definitions::Definitions;
use crate::graph::{Graph, Node};

/// One batch's way through a frozen model.
pub(super) struct Pass<'a> {
    pub entry: StackId,
    pub hashes: &'a [u64],
    /// For each sample, all its results in one.
    pub sketches: Vec<Sketch>,
    /// The size of one sample's results.
    pub result_bytes: u64,
    pub is_half_precision: bool,
    /// The positions of the ops that the results come from.
    pub nodes: Vec<usize>,
    /// A hash of the values of their weights.
    pub weights: u64,
}

pub(super) fn passes<'a>(graph: &'a Graph, definitions: &Definitions) -> Vec<Pass<'a>> {
    let entries = graph.nodes.iter().enumerate().flat_map(|(position, node)| {
        node.facts().iter().filter_map(move |fact| match fact {
            Fact::Samples { input, hashes } => Some((position, *input as usize, &hashes[..])),
            _ => None,
        })
    });
    entries.filter_map(|entry| follow(graph, entry, definitions)).collect()
}

fn follow<'a>(
    graph: &'a Graph,
    (entry, batch_input, hashes): (usize, usize, &'a [u64]),
    definitions: &Definitions,
) -> Option<Pass<'a>> {
    let mut pass = Pass {
        entry: graph.nodes[entry].stack?,
        hashes,
        sketches: vec![Sketch::default(); hashes.len()],
        result_bytes: 0,
        is_half_precision: false,
        nodes: Vec::new(),
        weights: 0,
    };
    let mut reached = HashSet::from_iter([entry]);
    let mut ends = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate().skip(entry + 1) {
        let follows = |input: usize| node.inputs.get(input)?.from.filter(|it| reached.contains(it));
        let mut is_an_end = false;
        for fact in node.facts() {
            let Fact::Results { input, sketches } = fact else { continue };
            is_an_end = true;
            if let Some(from) = follows(*input as usize).filter(|_| sketches.len() == hashes.len())
            {
                ends.push(from);
                pass.add_results(sketches, node.inputs[*input as usize].tensor.bytes);
            }
        }
        if !is_an_end && is_fixed(node) && (0..node.inputs.len()).any(|at| follows(at).is_some()) {
            reached.insert(position);
        }
    }
    while let Some(position) = ends.pop() {
        if !reached.remove(&position) {
            continue;
        }
        pass.nodes.push(position);
        let node = &graph.nodes[position];
        ends.extend(node.inputs.iter().filter_map(|edge| edge.from));
        pass.is_half_precision |= node.bytes() < 4 * node.elements();
        // A normalisation in training mode updates its statistics, which a cache would stop.
        if node.inputs.iter().any(|edge| edge.is_written() && edge.from.is_none()) {
            return None;
        }
    }
    let own: HashSet<_> = pass.nodes.iter().copied().collect();
    for &position in &pass.nodes {
        let node = &graph.nodes[position];
        let others = node.inputs.iter().enumerate().filter(|&(input, edge)| {
            (position, input) != (entry, batch_input)
                && edge.from.is_none_or(|from| !own.contains(&from))
                && edge.tensor.shape.len() > 1
        });
        // The other inputs, such as masks, may change with the batch. The sketches answer for those.
        if ops::applies_weights(definitions.op(node.name)) && has_no_mask(node, &own) {
            let values = others.map(|(_, edge)| FixedState::default().hash_one(edge.identity()));
            pass.weights = values.fold(pass.weights, u64::wrapping_add);
        }
    }
    (!pass.nodes.is_empty()).then_some(pass)
}

/// Whether a product only applies weights to one input. Attention has more inputs, and a mask among them.
fn has_no_mask(node: &Node, own: &HashSet<usize>) -> bool {
    let from_the_pass = node.inputs.iter().filter(|it| it.from.is_some_and(|at| own.contains(&at)));
    from_the_pass.count() <= 1 && node.inputs.len() <= 3
}

fn is_fixed(node: &Node) -> bool {
    !node.needs_gradient() && !node.flags.intersects(OpFlags::IMPURE | OpFlags::OPAQUE)
}

impl Pass<'_> {
    fn add_results(&mut self, sketches: &[Sketch], bytes: u64) {
        self.result_bytes += bytes / sketches.len().max(1) as u64;
        for (all, more) in self.sketches.iter_mut().zip(sketches) {
            all.projection += more.projection;
            all.norm += more.norm;
        }
    }
}
