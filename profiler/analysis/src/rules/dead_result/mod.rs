//! The rule `dead-result`: work that nothing reads.

mod advice;

use std::collections::BTreeMap;

use dltop_trace::{NameId, OpFlags, OpId, Phase, Sees, StackId};
use foldhash::HashMap;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Line, part_of};
use super::{Detector, Page};
use crate::Finding;
use crate::definitions::Definitions;
use crate::graph::needs::{self, MOST_READ, Need};
use crate::graph::{Edge, Fate, Graph, Node, SiteKey};
use advice::finding;

pub(super) const PAGE: Page = Page {
    name: "dead-result",
    about: "Nothing reads a result, or most of one.",
    fires: "In most steps a result is freed unread, with all that was computed only for it. Also \
            on gradients that no optimiser or other op reads, and on a large product of \
            which a quarter or less is read.",
    quiet: "Results that are read outside the framework, as by `tolist`, NumPy, DLPack, \
            `data_ptr` or `torch.save`, and those still alive a step later. Ops that write to \
            lasting memory, and bare random draws. A loss that only feeds `backward`. A benchmark \
            that reads nothing at all. Steps that run compiled code or a C++ extension.",
    saving: "The measured time of the ops, or of a product the part that is not read.",
    before: "last = head(hidden)[:, -1]",
    after: "last = head(hidden[:, -1])",
};

const MOST_PILES: usize = 1 << 16;

const BENCHMARK: &str = "Nothing reads what most of a step computes, as in a benchmark, so no dead \
                         result is reported.";
const UNSEEN: &str = "Some steps run code that may read tensors unseen, so no dead result is looked \
                      for in them.";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// The gradients that this call computes are thrown away.
    Gradients,
    AttentionWeights,
    Unread,
    Sliced,
}

#[derive(Default)]
struct Detail {
    /// The line at which the work ends, or for gradients the `backward()` call.
    end: Option<(SiteKey, String)>,
    part_read: f64,
    draws_random_numbers: bool,
    /// The first op that could be given a slice, its module, and whether its call does more.
    start: Option<(SiteKey, Option<NameId>, bool)>,
    /// The last forward op that no needed gradient flows into.
    detachable: Option<StackId>,
    /// Whether gradients that it left to pile up have been read after all.
    piles_are_read: bool,
    /// The calls at the end's sites, dead or not, and the dead ones.
    calls: [u64; 2],
}

#[derive(Default)]
pub(super) struct DeadResults {
    causes: BTreeMap<(Kind, Line), Cause<Detail>>,
    /// The steps that were judged, and those in which nearly nothing was read.
    steps: u64,
    benchmark_steps: u64,
    saw_unseen_reads: bool,
    /// The last op to add to each pile of gradients, and the pile's cause.
    piles: HashMap<OpId, (Kind, Line)>,
}

impl Detector for DeadResults {
    /// A variable holds its result until the next step binds it anew.
    fn can_judge(&self, graph: &Graph) -> bool {
        graph.precedes_a_step && !graph.has_unseen_reads
    }

    fn glance(&mut self, graph: &Graph) {
        self.saw_unseen_reads |= graph.has_unseen_reads && graph.stretch.is_step();
        self.follow_piles(graph);
    }

    fn review(&mut self, graph: &Graph, definitions: &mut Definitions) {
        self.follow_piles(graph);
        if has_unseen_kernels(graph) {
            self.saw_unseen_reads = true;
            return;
        }
        let needs = needs::of(graph, definitions);
        self.steps += 1;
        if is_benchmark(graph, &needs) {
            self.benchmark_steps += 1;
            return;
        }
        let mut ends = HashMap::default();
        for (position, (node, need)) in graph.nodes.iter().zip(&needs).enumerate() {
            if node.outputs.len() == 2 && need.part > 0.0 {
                self.review_fused_attention(graph, position, definitions);
            }
            if need.part > MOST_READ || node.is_trivial() || node.flags.contains(OpFlags::BLANK) {
                continue;
            }
            let end = &graph.nodes[need.end];
            let (kind, stack) = classify(end, needs[need.end].part, definitions);
            let key = Line::of(stack, definitions).map(|line| (kind, line));
            let Some((key, stack)) = key.zip(stack) else { continue };
            let Some(cause) = tally::entry(&mut self.causes, key) else { continue };
            let unread = 1.0 - need.part;
            let time = node.duration_ns.saturating_add(node.backward_ns);
            let cost = Cost::paid(part_of(time, unread), part_of(node.bytes(), unread));
            let includes_backward = node.backward_ns > 0;
            cause.charge(graph, node, Cost { includes_backward, ..cost });
            let site = SiteKey { stack, op: end.name };
            cause.detail.end.get_or_insert_with(|| (site, describe(end)));
            if needs::piles_up(end) && need.end == position {
                self.piles.insert(end.id, key);
            }
            let mut readers = graph.readers(position).map(|(reader, _)| &graph.nodes[reader]);
            let earlier_op = readers.find(|reader| {
                node.forward.is_some() && reader.forward.is_some_and(|op| Some(op) != node.forward)
            });
            cause.detail.detachable =
                cause.detail.detachable.or(earlier_op.and_then(|reader| reader.stack));
            if kind == Kind::Sliced && cause.detail.start.is_none() {
                cause.detail.start = node
                    .site()
                    .map(|site| (site, node.scope, is_inside_a_call(graph, position, definitions)));
            }
            cause.detail.part_read = needs[need.end].part;
            cause.detail.draws_random_numbers |=
                node.flags.contains(OpFlags::IMPURE) && node.phase != Phase::Backward;
            if kind != Kind::Gradients {
                ends.insert(site, key);
            }
        }
        for (node, need) in graph.nodes.iter().zip(&needs).filter(|_| !ends.is_empty()) {
            let key = node.site().and_then(|site| ends.get(&site));
            if let Some(Cause { detail, .. }) = key.and_then(|key| self.causes.get_mut(key)) {
                detail.calls[0] += 1;
                detail.calls[1] += u64::from(need.part <= MOST_READ);
            }
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        if !judge.scale.sees.contains(Sees::EVERY_READ) {
            return Vec::new();
        }
        judge.blind_spots.extend((self.benchmark_steps * 2 > self.steps).then_some(BENCHMARK));
        judge.blind_spots.extend(self.saw_unseen_reads.then_some(UNSEEN));
        let causes = self.causes.iter().filter(|(_, cause)| !cause.detail.piles_are_read);
        causes.filter_map(|(&(kind, _), cause)| finding(kind, cause, judge)).collect()
    }
}

impl DeadResults {
    /// Gradients may be piled up on purpose, for an optimiser that steps less often than another.
    fn follow_piles(&mut self, graph: &Graph) {
        if self.piles.is_empty() {
            return;
        }
        for node in &graph.nodes {
            let adds = node.fate.contains(Fate::GRADIENT);
            for edge in &node.inputs {
                let Some(key) = self.piles.remove(&edge.producer) else { continue };
                self.piles.extend(adds.then_some((node.id, key)));
                if let Some(cause) = self.causes.get_mut(&key) {
                    cause.detail.piles_are_read |=
                        !adds && !edge.is_replaced() || node.fate.contains(Fate::READ_OUTSIDE);
                }
            }
        }
        // Those that are neither added to nor read have been dropped.
        if self.piles.len() > MOST_PILES {
            self.piles.clear();
        }
    }

    /// The fused kernel computes the attention weights as a second result.
    fn review_fused_attention(
        &mut self,
        graph: &Graph,
        position: usize,
        definitions: &Definitions,
    ) {
        let node = &graph.nodes[position];
        if definitions.op(node.name) != "_native_multi_head_attention"
            || node.outlives()
            || graph.readers(position).any(|(_, edge)| edge.output == 1)
        {
            return;
        }
        let key = Line::of(node.stack, definitions).map(|line| (Kind::AttentionWeights, line));
        if let Some(cause) = key.and_then(|key| tally::entry(&mut self.causes, key)) {
            let weights = &node.outputs[1].0;
            cause.charge(graph, node, Cost::paid(0, weights.bytes));
            cause.detail.end = node.site().map(|site| (site, weights.text.to_string()));
        }
    }
}

/// Whether memory was read that no op had filled: a kernel ran that no op shows.
fn has_unseen_kernels(graph: &Graph) -> bool {
    graph.nodes.iter().enumerate().any(|(position, node)| {
        // The program's own data is put into new memory unseen, and may then be converted.
        let is_filled_by = |(reader, edge): (usize, &Edge)| {
            edge.is_written()
                || graph.nodes[reader].flags.intersects(OpFlags::BLANK | OpFlags::ELEMENTWISE)
                    && graph.nodes[reader].inputs.len() == 1
        };
        node.flags.contains(OpFlags::BLANK | OpFlags::IMPURE)
            && node.phase == Phase::Forward
            && node.elements() > 1
            && !node.fate.intersects(Fate::USED_ELSEWHERE)
            && graph.readers(position).next().is_some_and(|first| !is_filled_by(first))
    })
}

fn is_benchmark(graph: &Graph, needs: &[Need]) -> bool {
    let dead_part = |of: &dyn Fn(&Node) -> bool| {
        let chosen = graph.nodes.iter().zip(needs).filter(|(node, _)| of(node));
        let (dead, all) = chosen
            .fold((0, 0), |(dead, all), (_, need)| (dead + u32::from(need.part == 0.0), all + 1));
        f64::from(dead) / f64::from(all.max(1))
    };
    let computes = |node: &Node| {
        node.phase == Phase::Forward && !node.flags.intersects(OpFlags::IMPURE | OpFlags::BLANK)
    };
    dead_part(&computes) >= 0.9 || dead_part(&|node| node.fate.contains(Fate::GRADIENT)) == 1.0
}

/// Whether a node's input comes from the same call into the framework, out of the caller's reach.
fn is_inside_a_call(graph: &Graph, position: usize, definitions: &Definitions) -> bool {
    let call = |node: &Node| definitions.own_frames(node.stack).next().map(|frame| frame.id);
    let node = &graph.nodes[position];
    let mut producers = node.inputs.iter().filter_map(|edge| edge.from);
    definitions.is_inside_framework(node.stack)
        && producers.any(|from| call(&graph.nodes[from]) == call(node))
}

/// What kind of waste ends at a node, and the stack to blame.
fn classify(end: &Node, part_read: f64, definitions: &Definitions) -> (Kind, Option<StackId>) {
    let in_attention = |stack| definitions.passes_through(stack, "multi_head_attention_forward");
    match end.phase {
        Phase::Backward => (Kind::Gradients, end.backward_call),
        _ if part_read > 0.0 => (Kind::Sliced, end.stack),
        _ if definitions.op(end.name) == "mean" && end.stack.is_some_and(in_attention) => {
            (Kind::AttentionWeights, end.stack)
        }
        _ => (Kind::Unread, end.stack),
    }
}

fn describe(node: &Node) -> String {
    node.outputs.first().map(|(tensor, _)| tensor.text.to_string()).unwrap_or_default()
}
