//! The rule `unbatched-loop`: a loop makes many small, independent calls that one could do.

mod independence;

use std::collections::BTreeMap;
use std::ops::Range;

use dltop_frameworks::ops;
use dltop_trace::{NameId, OpFlags, Owner, Phase, StackId};
use foldhash::HashMap;
use serde::Serialize;

use super::tally::{self, Cause, Cost};
use super::{Detector, FindingBuilder, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::device::Spent;
use crate::finding::Details;
use crate::graph::{Graph, Node};
use crate::nesting::Level;
use crate::{Advice, Finding, Remedy, text};
use independence::{MIN_CALLS, Walk};

const RULE: Rule = Rule(&Spec { spent: Spent::InCalls, ..Spec::new(PAGE) });

const PAGE: Page = Page {
    name: "unbatched-loop",
    about: "A loop makes many small, independent calls that one could do.",
    needs: "Eight passes",
    fires: "A loop inside the step walks evenly over the items, pairs or classes of one tensor, with \
            the same small ops eight times or more. No pass reads another's result, but to add it \
            to a total or to put it in its place.",
    quiet: "Recurrences. A loop over different tensors, such as an optimiser's over parameters or a \
            mixture's over experts. One that reads a number and then may end, or uses it. One with a \
            backward pass inside. Chunks so large that the calls cost little beside the work.",
    saving: "The measured time of the calls, forward and backward, and their part of the time between \
             ops, less one pass and what the arithmetic itself needs.",
    before: "rows = [F.cosine_similarity(x, centres) for x in batch]",
    after: "rows = F.cosine_similarity(batch[:, None], centres[None], dim=2)",
};

/// What one call on the whole batch gets through in a nanosecond: bytes, and multiplications.
const BYTES_PER_NS: u64 = 10;
const PRODUCTS_PER_NS: u64 = 30;
/// A GPU is about this many times as fast.
const DEVICE_FACTOR: u64 = 50;
/// A loop's calls are small if their work would take no more than this each.
const MAX_WORK_NS: u64 = 8_000;
/// More time than this between two ops is not the cost of a call.
const MAX_GAP_NS: u64 = 8_000;

#[derive(Clone, Default)]
struct State {
    the_loop: Option<Level>,
    walk: Walk,
    calls: usize,
    draws_random_numbers: bool,
}

#[derive(Clone, Default)]
pub(super) struct UnbatchedLoops {
    /// By the loop's caller, file and line.
    causes: BTreeMap<(Option<StackId>, NameId, u32), Cause<State>>,
}

impl Detector for UnbatchedLoops {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        self.check_loops(graph, 0..graph.nodes.len(), 0, definitions);
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let finding = |cause: &Cause<State>| {
            let State { the_loop, walk, calls, draws_random_numbers } = cause.state;
            let details = Unbatched { walk, calls, draws_random_numbers };
            Some(Finding {
                remedy: Remedy::Batch,
                the_loop: builder.loop_place(the_loop),
                ..builder.finding(RULE, cause, details)?
            })
        };
        self.causes.values().filter_map(finding).collect()
    }
}

impl UnbatchedLoops {
    /// Checks each run of a loop at this depth, and the loops inside those that must stay.
    fn check_loops(
        &mut self,
        graph: &Graph,
        range: Range<usize>,
        depth: usize,
        definitions: &Definitions,
    ) {
        let mut start = range.start;
        while start < range.end {
            let entry = entry_of(&graph.nodes[start], depth, definitions);
            // A backward op has no loops of its own, and lies inside whichever goes on after it.
            let mut end = start + 1;
            for (position, node) in graph.nodes[..range.end].iter().enumerate().skip(end) {
                if entry_of(node, depth, definitions) == entry {
                    end = position + 1;
                } else if node.phase != Phase::Backward {
                    break;
                }
            }
            let is_long = entry.is_some() && end - start >= MIN_CALLS;
            if is_long && !self.check_loop(graph, start..end, depth, definitions) {
                self.check_loops(graph, start..end, depth + 1, definitions);
            }
            start = end;
        }
    }

    /// Returns whether one call could do this run of a loop.
    fn check_loop(
        &mut self,
        graph: &Graph,
        range: Range<usize>,
        depth: usize,
        definitions: &Definitions,
    ) -> bool {
        // What runs once at the start makes the tensor that the loop walks over.
        let mut calls = HashMap::<_, u32>::default();
        graph.nodes[range.clone()]
            .iter()
            .for_each(|it| *calls.entry((it.site(), it.scope)).or_default() += 1);
        let repeats = |&at: &usize| calls[&(graph.nodes[at].site(), graph.nodes[at].scope)] > 1;
        let Some(start) = range.clone().find(repeats) else { return false };
        let range = start..range.end;
        let nodes = &graph.nodes[range.clone()];
        let Some(level) = nodes[0].stack.and_then(|it| definitions.levels(it).get(depth).copied())
        else {
            return false;
        };
        let is_it = |other: &Level| (other.file, other.found) == (level.file, level.found);
        if level.owner == Owner::Framework || graph.interval.step_loops.iter().any(is_it) {
            return false;
        }
        let work = |node: &Node| work_ns(node, definitions);
        if nodes.iter().map(work).fold(0, u64::saturating_add) > MAX_WORK_NS * nodes.len() as u64 {
            return false;
        }
        let key = (level.caller, level.file, level.found.line);
        let may_stop_early = definitions.may_stop_early(&level);
        let Some((walk, calls)) =
            independence::walk(graph, range, depth, may_stop_early, definitions)
        else {
            return false;
        };
        let Some(cause) = tally::entry(&mut self.causes, key) else { return true };
        let draws =
            |node: &Node| node.flags & (OpFlags::IMPURE | OpFlags::BLANK) == OpFlags::IMPURE;
        cause.state = State {
            the_loop: Some(level),
            walk,
            calls: calls.max(cause.state.calls),
            draws_random_numbers: cause.state.draws_random_numbers || nodes.iter().any(draws),
        };
        let gap_ns = gap_ns(graph);
        for node in nodes {
            let passes = 1 + u64::from(node.backward_ns > 0);
            let ops = 1 + u64::from(node.backward_ops);
            let spent_ns = node.duration_ns.saturating_add(node.backward_ns) + ops * gap_ns;
            let left_ns = spent_ns / calls as u64 + work(node) * (2 * passes - 1);
            let cost = Cost::paid(spent_ns.saturating_sub(left_ns), 0);
            cause.charge(graph, node, Cost { includes_backward: passes > 1, ..cost });
        }
        true
    }
}

/// Tells the run of a loop that a node is in from the next. The runtime's stacks of one frame show only
/// which loop it is.
fn entry_of(node: &Node, depth: usize, definitions: &Definitions) -> Option<(Option<NameId>, u64)> {
    if !node.entries.is_empty() || node.phase == Phase::Backward {
        return Some((None, *node.entries.get(depth)?));
    }
    let level = *definitions.levels(node.stack?).get(depth)?;
    Some((Some(level.file), level.found.number.into()))
}

/// A step's mean time between two ops: Python's, and autograd's own.
fn gap_ns(graph: &Graph) -> u64 {
    let figures = &graph.interval.figures;
    let in_ops = figures.forward_ns + figures.backward_ns + figures.optimizer_ns + figures.input_ns;
    (figures.duration_ns.saturating_sub(in_ops) / figures.working_ops.max(1)).min(MAX_GAP_NS)
}

/// About what a call's work would take as part of a large one. It goes by sizes, so that no clock
/// decides whether there is a finding.
fn work_ns(node: &Node, definitions: &Definitions) -> u64 {
    let largest = node.inputs.iter().map(|edge| &edge.tensor).max_by_key(|it| it.elements);
    let name = definitions.op(node.name);
    let ns = match largest {
        _ if ops::selects_by_index(name) || name == "embedding" => node.bytes() / BYTES_PER_NS,
        // The weights are read once for the whole batch, and each result sums over one of their rows.
        Some(largest) if ops::applies_weights(name) => {
            let row = largest.elements / largest.shape.first().map_or(1, |&rows| rows.max(1));
            node.elements().saturating_mul(row) / PRODUCTS_PER_NS
        }
        _ => node.bytes().saturating_add(largest.map_or(0, |it| it.bytes)) / BYTES_PER_NS,
    };
    if node.is_on_host() { ns } else { ns / DEVICE_FACTOR }
}

#[derive(Clone, Debug, Serialize)]
struct Unbatched {
    walk: Walk,
    /// The calls of one op in one run of the loop.
    calls: usize,
    draws_random_numbers: bool,
}

impl Details for Unbatched {
    fn advice(&self, finding: &Finding) -> Advice {
        let the_loop = finding.loop_name();
        let (items, suggestion) = match self.walk {
            Walk::Slices => (
                "slices of one tensor",
                format!(
                    "replace {the_loop} with one call of each op on the whole tensor: give the items \
                     an axis of their own and broadcast, with a mask for any that differ"
                ),
            ),
            Walk::Numbers => (
                "numbers with which it picks from one tensor",
                format!(
                    "replace {the_loop} with one call of each op: compare with an `arange` of all the \
                     numbers, or use `one_hot`, `index_add` or `bincount`"
                ),
            ),
        };
        let calls = text::plural(self.calls as u64, "small call");
        Advice::new(format!("a loop makes {calls} of an op, where one could do"), calls)
            .help("batch the loop", suggestion)
            .mark(finding.the_loop(), "no pass needs another")
            .note("evidence", format!("it walks over {items}, and no pass reads another's result"))
            .note_if(
                self.draws_random_numbers,
                "changes",
                "one call would draw other random numbers",
            )
    }
}
