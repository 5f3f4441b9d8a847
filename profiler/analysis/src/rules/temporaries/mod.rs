//! The rule `temporaries`: elementwise chains whose large intermediates are read once.

mod forms;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dltop_frameworks::{FusedOp, Optimization, ops};
use dltop_trace::{Location, NameId, OpFlags, Phase};
use foldhash::HashSet;
use serde::Serialize;

use super::tally::{self, Cause, Cost, Line, fraction_of};
use super::{Detector, FindingBuilder, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, Node, Operand, SiteKey, UseFlags};
use crate::{Advice, Finding, Remedy, text};
use forms::works_in_place;

const RULE: Rule = Rule(&Spec { absorber: Some(Optimization::Fusion), ..Spec::new(PAGE) });

const PAGE: Page = Page {
    name: "temporaries",
    about: "A chain of elementwise ops makes large results that are read once.",
    needs: "Three steps",
    fires: "An elementwise op's result, of 32 KiB or more, is read by one other elementwise op and \
            then freed, and a chain has 256 KiB of such results. An in-place or a fused form \
            would do without them.",
    quiet: "Values that autograd saved or that checkpointing recomputes. Small tensors. Results \
            that are read twice or kept. An op that could not work in place in every call. The \
            framework's own code, such as its optimisers.",
    saving: "An estimate: three quarters of the measured time of an op that a fused form replaces, \
             and a quarter of that of an op which can work in place.",
    before: "mean.copy_(0.9 * mean + 0.1 * weight)",
    after: "mean.lerp_(weight, 0.1)",
};

const MIN_BYTES: u64 = 32 << 10;
const MIN_CHAIN_BYTES: u64 = 256 << 10;
/// The fraction of an op's time that fusing it saves.
const FUSING_SAVES: f64 = 0.75;
/// The fraction that working in place saves.
const IN_PLACE_SAVES: f64 = 0.25;
const MAX_SITES: usize = 1 << 17;
/// About how fast a result is written out and read back. Fusion saves that time.
const BYTES_PER_NS: u64 = 8;

/// The positions of an op whose result is read once, and of the op that reads it.
struct Temporary {
    position: usize,
    reader: usize,
}

/// An op as it stands in the source. Advice changes it for all its callers.
type Expression = (Location, NameId);

#[derive(Clone, Default)]
struct State {
    fused: BTreeSet<FusedOp>,
    /// The ops that are to work in place.
    in_place: HashSet<Expression>,
    max_bytes: u64,
}

#[derive(Clone, Default)]
pub(super) struct Temporaries {
    causes: BTreeMap<Line, Cause<State>>,
    /// Checkpointing runs these without gradients first, which hides what autograd saves.
    recomputed: HashSet<Line>,
    /// The elementwise ops with at least one call that could not overwrite an input.
    needs_new_memory: HashSet<Expression>,
    /// The sites of those calls, which need no second look.
    unfit_sites: HashSet<SiteKey>,
}

impl Detector for Temporaries {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    /// Only the next step shows which results are state that it reads.
    fn can_check(&self, graph: &Graph) -> bool {
        graph.precedes_a_step || !graph.interval.is_step()
    }

    fn note_callers(&mut self, graph: &Graph, definitions: &Definitions) {
        let ran_backward =
            graph.nodes.iter().any(|node| node.uses.contains(UseFlags::DIFFERENTIATED));
        for node in graph.nodes.iter().filter(|node| node.phase != Phase::Backward) {
            if node.flags.contains(OpFlags::ELEMENTWISE)
                && let Some(site) = node.site()
                && self.unfit_sites.len() < MAX_SITES
                && !self.unfit_sites.contains(&site)
                && !can_work_in_place(graph, node, ran_backward, definitions)
            {
                self.unfit_sites.insert(site);
                self.needs_new_memory.extend(expression(node, definitions));
            }
        }
    }

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        self.note_callers(graph, definitions);
        let recomputed = graph.nodes.iter().filter(|node| node.flags.contains(OpFlags::DELIBERATE));
        self.recomputed.extend(recomputed.filter_map(|node| Line::of(node.stack, definitions)));

        let ran_backward =
            graph.nodes.iter().any(|node| node.uses.contains(UseFlags::DIFFERENTIATED));
        // A chain is keyed by the position of its last op.
        let mut ends = BTreeMap::new();
        let mut chains = BTreeMap::<usize, Vec<Temporary>>::new();
        for position in (0..graph.nodes.len()).rev() {
            let Some(reader) = sole_reader(graph, position, ran_backward, definitions) else {
                continue;
            };
            let end = ends.get(&reader).copied().unwrap_or(reader);
            ends.insert(position, end);
            chains.entry(end).or_default().push(Temporary { position, reader });
        }
        for (end, chain) in chains {
            let bytes = chain
                .iter()
                .fold(0, |sum, each| graph.nodes[each.position].bytes().saturating_add(sum));
            if bytes >= MIN_CHAIN_BYTES
                && let Some(line) = Line::of(graph.nodes[end].stack, definitions)
                && let Some(cause) = tally::entry(&mut self.causes, line)
            {
                count(cause, graph, &chain, &self.needs_new_memory, definitions);
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_steps(RULE, 1);
        // A call that cannot work in place may have come after the others were counted.
        let causes = self.causes.iter().filter(|(line, cause)| {
            !self.recomputed.contains(line)
                && cause.state.in_place.is_disjoint(&self.needs_new_memory)
        });
        causes.filter_map(|(_, cause)| finding(cause, builder)).collect()
    }
}

fn expression(node: &Node, definitions: &Definitions) -> Option<Expression> {
    Some((definitions.own_location(node.stack)?, node.name))
}

/// Whether this call of an op could write its result into an input that nothing else reads.
fn can_work_in_place(
    graph: &Graph,
    node: &Node,
    ran_backward: bool,
    definitions: &Definitions,
) -> bool {
    let is_spare = |edge: &Operand| {
        let Some(from) = edge.from else { return false };
        let producer = &graph.nodes[from];
        graph.readers(from).len() == 1
            && !producer.uses.intersects(UseFlags::USED_ELSEWHERE)
            && (edge.tensor.elements, edge.tensor.bytes) == (node.elements(), node.bytes())
            && works_in_place(node, definitions.op(node.name), from)
    };
    (ran_backward || !node.needs_gradient() || !graph.precedes_a_step)
        && node.inputs.iter().any(is_spare)
}

/// The elementwise op that alone reads the whole of a large elementwise result.
fn sole_reader(
    graph: &Graph,
    position: usize,
    ran_backward: bool,
    definitions: &Definitions,
) -> Option<usize> {
    let is_link = |node: &Node| {
        node.flags.contains(OpFlags::ELEMENTWISE)
            && !node.flags.intersects(OpFlags::CACHE_HIT | OpFlags::OPAQUE)
            && node.phase != Phase::Backward
            && !definitions.is_inside_framework(node.stack)
    };
    let node = &graph.nodes[position];
    let mut readers = graph.readers(position);
    if node.bytes() < MIN_BYTES || readers.len() != 1 || node.writes() || node.outlives() {
        return None;
    }
    let (position, edge) = readers.next()?;
    let reader = &graph.nodes[position];
    // Only a backward pass that ran shows that autograd saved nothing of it.
    let may_be_saved = reader.needs_gradient() && !ran_backward;
    let is_whole = edge.tensor.elements == node.elements()
        && (reader.elements(), reader.bytes()) == (node.elements(), node.bytes());
    (is_whole && !edge.is_written() && is_link(node) && is_link(reader) && !may_be_saved)
        .then_some(position)
}

fn count(
    cause: &mut Cause<State>,
    graph: &Graph,
    chain: &[Temporary],
    needs_new_memory: &HashSet<Expression>,
    definitions: &Definitions,
) {
    let whole = forms::for_whole_chain(graph, chain, definitions);
    // A reader can be fused with one of its inputs, and can write into one.
    let mut fused_readers = HashSet::default();
    let mut in_place_readers = HashSet::default();
    for &Temporary { position, reader: reader_position } in chain {
        let node = &graph.nodes[position];
        let reader = &graph.nodes[reader_position];
        let reader_expression = expression(reader, definitions);
        let cost = if node.flags.contains(OpFlags::FUSED) {
            Cost::absorbed(node.bytes() / BYTES_PER_NS, node.bytes())
        } else if let Some(fused) =
            whole.or_else(|| forms::for_pair(graph, node, reader, definitions))
            && (whole.is_some()
                || fused == FusedOp::WeightedMean
                || !fused_readers.contains(&position) && fused_readers.insert(reader_position))
        {
            cause.state.fused.insert(fused);
            let is_compute_bound = ops::is_compute_bound(definitions.op(node.name));
            let saving = if is_compute_bound { IN_PLACE_SAVES } else { FUSING_SAVES };
            Cost::paid(fraction_of(node.duration_ns, saving), node.bytes())
        } else if works_in_place(reader, definitions.op(reader.name), position)
            && reader_expression.is_none_or(|it| !needs_new_memory.contains(&it))
            && in_place_readers.insert(reader_position)
        {
            cause.state.in_place.extend(reader_expression);
            Cost::paid(fraction_of(reader.duration_ns, IN_PLACE_SAVES), node.bytes())
        } else {
            continue;
        };
        cause.charge(graph, node, cost);
        cause.state.max_bytes = cause.state.max_bytes.max(node.bytes());
    }
}

fn finding(cause: &Cause<State>, builder: &mut FindingBuilder<'_>) -> Option<Finding> {
    let State { fused, in_place, max_bytes } = &cause.state;
    let remedy = if builder.framework().has_optimizations() {
        Remedy::Enable { optimization: Optimization::Fusion }
    } else {
        let names: BTreeSet<_> =
            in_place.iter().map(|&(_, op)| builder.definitions.op(op)).collect();
        Remedy::Fuse {
            fused: fused.iter().copied().collect(),
            in_place: names.into_iter().map(Arc::from).collect(),
        }
    };
    Some(Finding { remedy, ..builder.finding(RULE, cause, Chain { max_bytes: *max_bytes })? })
}

#[derive(Debug, Serialize)]
struct Chain {
    /// The size of the largest temporary.
    max_bytes: u64,
}

impl Details for Chain {
    fn advice(&self, finding: &Finding) -> Advice {
        let count = finding.redundant_ops.ceil();
        let results = text::counted(count, "large result");
        let verb = if count == 1.0 { "is" } else { "are" };
        let advice = Advice::new(
            format!("elementwise ops make {results} per {} that {verb} read once", finding.period),
            format!("makes up to {} for the next op alone", text::bytes(self.max_bytes as f64)),
        );
        let advice = match &finding.remedy {
            Remedy::Fuse { fused, in_place } => {
                let in_place: Vec<_> = in_place.iter().map(|op| ops::in_place(op)).collect();
                let mut phrases: Vec<_> = fused.iter().map(|op| op.phrase()).collect();
                if !in_place.is_empty() {
                    phrases.push(format!("`{}` on each new result", in_place.join("`, `")));
                }
                let first = fused.first().map(|op| op.code()).or(in_place.first().map(|op| &**op));
                let hint = first.map_or("fuse the chain".to_owned(), |code| format!("use {code}"));
                advice.help(hint, format!("use {}", phrases.join("; and ")))
            }
            _ if finding.is_absorbed() => advice.help(
                "fuse the chain",
                "nothing, while fusion is on: it runs the chain as one pass",
            ),
            _ => advice.help(
                "fuse the chain",
                format!(
                    "turn fusion on ({}), which runs the chain as one pass, or work in place",
                    Optimization::Fusion.switch()
                ),
            ),
        };
        let evidence = format!(
            "each had one reader and was then freed, in {}; the time is an estimate",
            finding.periods_seen()
        );
        advice
            .note("evidence", evidence)
            .note("assumes", "these ops will not need gradients that they did not need in this run")
    }
}
