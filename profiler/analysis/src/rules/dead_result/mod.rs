//! The rule `dead-result`: work that nothing reads.

mod advice;
mod uses;

use std::collections::BTreeMap;

use dltop_trace::{Frame, NameId, OpFlags, OpId, Phase, Sees, StackId};
use foldhash::HashMap;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Line, part_of};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::needs::{self, MOST_READ, Need};
use crate::graph::{Edge, Fate, Graph, Node, SiteKey};
use crate::{Finding, Rule};
use advice::finding;
use uses::Uses;

pub(super) const PAGE: Page = Page {
    name: "dead-result",
    about: "Nothing reads a result, or most of one.",
    fires: "In most steps a result is freed unread, with all that was computed only for it. Also \
            on gradients that no optimiser or other op reads, and on a large product of \
            which a quarter or less is read.",
    quiet: "Results that are read outside the framework, as by `tolist`, NumPy, DLPack, \
            `data_ptr` or `torch.save`, and those still alive a step later. Ops that write to \
            lasting memory, and bare random draws. A loss that only feeds `backward`. Ops whose \
            size or error tells the program something, such as `unique`, `cholesky` and any \
            directly inside a `try` that could catch its error. A benchmark that reads nothing at \
            all. Steps that run compiled code, a C++ extension or forward-mode autograd.",
    saving: "The measured time of the ops, or of a product the part that is not read.",
    before: "last = head(hidden)[:, -1]",
    after: "last = head(hidden[:, -1])",
};

/// The judged steps in which a result must have been dead.
const MIN_STEPS: u64 = 2;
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

#[derive(Clone, Default)]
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
    /// The calls at the end's sites that are waste, and those that are not.
    dead_calls: u64,
    live_calls: u64,
    /// The call at which to give the advice, if other callers need the line as it is.
    caller: Option<Frame>,
}

#[derive(Default)]
pub(super) struct DeadResults {
    /// By the site at which the work ends.
    causes: BTreeMap<(Kind, SiteKey), Cause<Detail>>,
    uses: Uses,
    /// The steps that were judged, and those in which nearly nothing was read.
    steps: u64,
    benchmark_steps: u64,
    saw_unseen_reads: bool,
    /// The last op to add to each pile of gradients, and the pile's cause.
    piles: HashMap<OpId, (Kind, SiteKey)>,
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

    fn note_callers(&mut self, graph: &Graph, definitions: &Definitions) {
        self.uses.count(graph, &needs::of(graph, definitions), false);
    }

    fn review(&mut self, graph: &Graph, definitions: &Definitions) {
        self.follow_piles(graph);
        if has_unseen_kernels(graph) {
            self.saw_unseen_reads = true;
            return;
        }
        let needs = needs::of(graph, definitions);
        self.uses.count(graph, &needs, true);
        self.steps += 1;
        if is_benchmark(graph, &needs) {
            self.benchmark_steps += 1;
            return;
        }
        for (position, (node, need)) in graph.nodes.iter().zip(&needs).enumerate() {
            if node.outputs.len() == 2 && need.part > 0.0 {
                self.review_fused_attention(graph, position, definitions);
            }
            if need.part > MOST_READ || node.is_trivial() || node.flags.contains(OpFlags::BLANK) {
                continue;
            }
            let end = &graph.nodes[need.end];
            let (kind, stack) = classify(end, needs[need.end].part, definitions);
            let Some(stack) = stack else { continue };
            let site = SiteKey { stack, op: end.name };
            // The gradients of one pass are one cause, whichever op stores each.
            let op = if kind == Kind::Gradients { NameId::default() } else { site.op };
            let key = (kind, SiteKey { op, ..site });
            let Some(cause) = tally::entry(&mut self.causes, key) else { continue };
            let unread = 1.0 - need.part;
            let time = node.duration_ns.saturating_add(node.backward_ns);
            let cost = Cost::paid(part_of(time, unread), part_of(node.bytes(), unread));
            let includes_backward = node.backward_ns > 0;
            cause.charge(graph, node, Cost { includes_backward, ..cost });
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
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        if !judge.scale.sees.contains(Sees::EVERY_READ) {
            judge.unjudged.push((Rule::DeadResult, "not every read of a tensor can be seen"));
            return Vec::new();
        }
        judge.blind_spots.extend((self.benchmark_steps * 2 > self.steps).then_some(BENCHMARK));
        judge.blind_spots.extend(self.saw_unseen_reads.then_some(UNSEEN));
        if self.saw_unseen_reads && self.steps < MIN_STEPS {
            judge.unjudged.push((Rule::DeadResult, "its steps run code that reads tensors unseen"));
        }
        judge.require_steps(Rule::DeadResult, MIN_STEPS);
        let by_line = self.by_line(judge);
        let causes = by_line.iter().filter(|(_, cause)| !cause.detail.piles_are_read);
        causes.filter_map(|(&(kind, _), cause)| finding(kind, cause, judge)).collect()
    }
}

impl DeadResults {
    /// Gathers the causes by the line that is to change: their own, or else their caller's.
    fn by_line(&self, judge: &Judge<'_>) -> BTreeMap<(Kind, Line), Cause<Detail>> {
        let mut by_line = BTreeMap::<_, Cause<Detail>>::new();
        if self.causes.is_empty() {
            return by_line;
        }
        let definitions = judge.definitions;
        let expressions = self.uses.by_expression(definitions, judge.scale.sees);
        for (&(kind, end), cause) in &self.causes {
            let calls = self.uses.at(end);
            let start = cause.detail.start.map(|(site, ..)| site);
            let caller =
                [end].into_iter().chain(start).find_map(|it| expressions.caller_to_blame(it, kind));
            let line = Line::of(Some(caller.map_or(end.stack, |frame| frame.id)), definitions);
            let Some(line) = line.filter(|_| !calls.has_failed) else { continue };
            let first = || Cause { detail: cause.detail.clone(), ..Cause::default() };
            let merged = by_line.entry((kind, line)).or_insert_with(first);
            merged.absorb(cause);
            let (dead_calls, live_calls) = calls.split(kind);
            let detail = &mut merged.detail;
            detail.dead_calls += dead_calls;
            detail.live_calls += live_calls;
            detail.caller = detail.caller.or(caller);
            detail.piles_are_read |= cause.detail.piles_are_read;
            detail.draws_random_numbers |= cause.detail.draws_random_numbers;
        }
        by_line
    }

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
        if definitions.op(node.name) != "_native_multi_head_attention" {
            return;
        }
        let are_read = node.outlives() || graph.readers(position).any(|(_, edge)| edge.output == 1);
        // The weights go by a site of their own, since the op's first result is always read.
        let Some(stack) = node.stack else { return };
        let site = SiteKey { stack, op: NameId::default() };
        self.uses.count_one(site, are_read);
        if !are_read
            && let Some(cause) = tally::entry(&mut self.causes, (Kind::AttentionWeights, site))
        {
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
