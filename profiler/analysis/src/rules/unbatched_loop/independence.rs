//! Decides whether the passes of a loop are many, small and independent, and walk over one tensor.

use std::ops::Range;

use dltop_frameworks::ops;
use dltop_trace::{NameId, OpFlags, OpId, Phase, Scalar};
use foldhash::{HashMap, HashSet};

use crate::definitions::Definitions;
use crate::graph::{Graph, Node, SiteKey};

pub(super) const MIN_CALLS: usize = 8;
/// A loop with more different calls than a mask has bits is left alone.
type Mask = u128;
/// The items of a loop, at the least.
const MIN_ITEMS: usize = 4;

/// What a loop walks over.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Walk {
    /// Slices of one tensor.
    #[default]
    Slices,
    /// Whole numbers, such as classes, with which it picks from one tensor.
    Numbers,
}

/// The calls of one op at one place in the loop.
type Calls<'a> = Vec<&'a Node>;

/// What a loop over these nodes walks over, and its costliest call's count, if one call could do its work.
pub(super) fn walk(
    graph: &Graph,
    range: Range<usize>,
    depth: usize,
    may_stop_early: bool,
    definitions: &Definitions,
) -> Option<(Walk, usize)> {
    let nodes = &graph.nodes[range.clone()];
    let mut numbers = HashMap::<(SiteKey, Option<NameId>), usize>::default();
    let mut calls: Vec<Calls<'_>> = Vec::new();
    let mut bits = Vec::with_capacity(nodes.len());
    for node in nodes {
        if node.phase != Phase::Forward || node.flags.contains(OpFlags::OPAQUE) {
            return None;
        }
        let number = *numbers.entry((node.site()?, node.scope)).or_insert(calls.len());
        if number == calls.len() {
            calls.push(Vec::new());
        }
        calls[number].push(node);
        bits.push(Mask::checked_shl(1, number as u32)?);
    }
    let frequent = || calls.iter().filter(|calls| calls.len() >= MIN_CALLS);
    let reads_numbers = nodes.iter().any(|node| node.flags.contains(OpFlags::HOST_READ));
    let is_plain = frequent().map(Vec::len).sum::<usize>() * 10 >= nodes.len() * 9
        && frequent().all(|calls| has_fixed_sources(calls, &range))
        && !(reads_numbers && (may_stop_early || calls.iter().any(takes_numbers_back)));
    if !is_plain || is_a_recurrence(graph, &range, depth, &bits, definitions) {
        return None;
    }
    let walk =
        frequent().filter_map(|calls| walked_by(calls, &range)).min_by_key(|it| *it as u8)?;
    Some((walk, frequent().map(Vec::len).max()?))
}

/// The tensors from outside the loop that a call reads, and does not write.
fn sources<'a>(
    node: &'a Node,
    range: &'a Range<usize>,
) -> impl Iterator<Item = (usize, OpId, u64)> + 'a {
    let inputs = node.inputs.iter().enumerate();
    let outside = inputs.filter(|(_, edge)| {
        !edge.is_written() && edge.from.is_none_or(|from| !range.contains(&from))
    });
    outside.map(|(input, edge)| (input, edge.producer, edge.offset))
}

/// Whether every call reads the same tensors. A loop over a list, as of parameters or experts, does not.
fn has_fixed_sources(calls: &Calls<'_>, range: &Range<usize>) -> bool {
    // The first may read what the later ones accumulate in.
    let read = calls[1..].iter().flat_map(|node| sources(node, range));
    let tensors: HashSet<_> = read.map(|(_, producer, _)| producer).collect();
    calls.iter().any(|node| tensors.len() <= node.inputs.len())
}

/// Whether a number that the loop has read may come back as an argument, which no edge would show.
fn takes_numbers_back(calls: &Calls<'_>) -> bool {
    let scalars = 0..calls[0].scalars.len();
    let is_steady =
        |at: usize| calls.iter().all(|it| it.scalars.get(at) == calls[0].scalars.get(at));
    let inputs = 0..calls[0].inputs.len();
    let jumps = |input: usize| {
        let offsets = calls.iter().filter_map(|node| Some(node.inputs.get(input)?.offset as i64));
        !moves_evenly(offsets)
    };
    scalars.into_iter().any(|at| !is_steady(at) && counted(calls, at).is_none())
        || inputs.into_iter().any(jumps)
}

fn walked_by(calls: &Calls<'_>, range: &Range<usize>) -> Option<Walk> {
    let offsets = |input: usize| {
        let of = move |node| sources(node, range).find(|it| it.0 == input).map(|it| it.2 as i64);
        calls.iter().copied().filter_map(of)
    };
    let mut inputs = sources(calls[1], range).map(|(input, ..)| input).peekable();
    inputs.peek()?;
    if inputs.any(|input| items(offsets(input)).is_some_and(|items| items >= MIN_ITEMS)) {
        return Some(Walk::Slices);
    }
    let is_counter = |at| counted(calls, at).is_some_and(|items| items >= MIN_ITEMS);
    (0..calls[0].scalars.len()).any(is_counter).then_some(Walk::Numbers)
}

/// How many values a scalar argument takes, if it counts evenly.
fn counted(calls: &Calls<'_>, at: usize) -> Option<usize> {
    let whole = |node: &&Node| match node.scalars.get(at) {
        Some(&(_, Scalar::Int(number))) => Some(number),
        _ => None,
    };
    items(calls.iter().map(whole).collect::<Option<Vec<_>>>()?.into_iter())
}

/// How many different values there are, if they come in one direction and nested counters can give them.
fn items(values: impl Iterator<Item = i64> + Clone) -> Option<usize> {
    let mut distinct: Vec<_> = values.clone().collect();
    distinct.sort_unstable();
    distinct.dedup();
    moves_evenly(values).then_some(distinct.len())
}

/// Whether most moves from one value to the next are alike, as a counter's are between its restarts.
fn moves_evenly(values: impl Iterator<Item = i64> + Clone) -> bool {
    let mut moves = HashMap::<i64, usize>::default();
    for (from, to) in values.clone().zip(values.skip(1)).filter(|(from, to)| from != to) {
        *moves.entry(to.wrapping_sub(from)).or_default() += 1;
    }
    moves.values().max().is_none_or(|&commonest| commonest * 2 >= moves.values().sum())
}

/// Whether a pass reads what an earlier one made, other than to gather the results.
fn is_a_recurrence(
    graph: &Graph,
    range: &Range<usize>,
    depth: usize,
    bits: &[Mask],
    definitions: &Definitions,
) -> bool {
    let inside = |from: Option<usize>| Some(from.filter(|it| range.contains(it))? - range.start);
    let mut ancestors: Vec<Mask> = Vec::with_capacity(bits.len());
    let mut is_carried = Vec::with_capacity(bits.len());
    for (node, &bit) in graph.nodes[range.clone()].iter().zip(bits) {
        let mut carried_inputs = 0;
        let mut all = 0;
        for (edge, from) in node.inputs.iter().filter_map(|edge| Some((edge, inside(edge.from)?))) {
            all |= ancestors[from] | bits[from];
            // The total of an inner loop is a plain result once that loop has ended.
            let loops = &graph.nodes[range.start + from].entries;
            let has_ended = loops.len() > depth + 1 && !node.entries.starts_with(loops);
            if is_carried[from] && !has_ended || (ancestors[from] | bits[from]) & bit != 0 {
                carried_inputs += 1;
                let name = definitions.op(node.name);
                let is_own_slice =
                    edge.is_written() && edge.offset != written_offset(graph, edge.from);
                if !is_own_slice && !edge.is_replaced() && !ops::gathers(name, &node.scalars) {
                    return true;
                }
            }
        }
        // A total is carried, and the term that joins it is not.
        if carried_inputs > 1 && !node.writes() {
            return true;
        }
        ancestors.push(all);
        is_carried.push(carried_inputs > 0);
    }
    false
}

/// Where in its memory a node wrote.
fn written_offset(graph: &Graph, position: Option<usize>) -> u64 {
    let written = position.and_then(|at| graph.nodes[at].inputs.iter().find(|it| it.is_written()));
    written.map_or(0, |edge| edge.offset)
}
