//! The rule `dead-result`: work that nothing reads.

mod advice;
mod finding;
mod gradients;
mod uses;

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_frameworks::{layers, ops};
use dltop_trace::{Capabilities, Frame, NameId, OpFlags, OpId, Phase, StackId};
use foldhash::HashMap;
use serde::Serialize;

use super::tally::{self, Cause, Cost, IntervalCount, Line, fraction_of};
use super::{Category, Detector, FindingBuilder, Page, Rule, Spec};
use crate::Finding;
use crate::definitions::Definitions;
use crate::graph::needs::{self, MAX_SLICE, Need};
use crate::graph::{Graph, Node, Operand, SiteKey, UseFlags};
use finding::finding;
use uses::Uses;

const RULE: Rule = Rule(&Spec { category: Category::DeadResults, ..Spec::new(PAGE) });

const PAGE: Page = Page {
    name: "dead-result",
    about: "Nothing reads a result, a gradient, or most of a product.",
    needs: "Four steps",
    fires: "In most steps a result is freed unread, with all that was computed only for it. Also \
            on gradients that no optimiser or other op reads, and on a large product of \
            which a quarter or less is read.",
    quiet: "Results that are read outside the framework, as by `tolist`, NumPy, DLPack, \
            `data_ptr` or `torch.save`, and those still alive a step later. Ops that write to \
            lasting memory, and bare random draws. A loss that only feeds `backward`. Ops whose \
            size or error tells the program something, such as `unique`, `cholesky` and any \
            directly inside a `try` that could catch its error. A benchmark that reads nothing at \
            all. Steps that run compiled code, a C++ extension or forward-mode autograd.",
    saving: "The measured time of the ops. For a product, the fraction that is not read.",
    before: "last = head(hidden)[:, -1]",
    after: "last = head(hidden[:, -1])",
};

/// The checked steps in which a result must have been dead.
const MIN_STEPS: u64 = 2;
const MAX_ACCUMULATING: usize = 1 << 16;

const BENCHMARK: &str = "Nothing reads what most of a step computes, as in a benchmark, so no dead \
                         result is reported.";
const UNSEEN: &str = "Some steps run code that may read tensors unseen, so no dead result is looked \
                      for in them.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    /// The gradients that this call computes are thrown away.
    Gradients,
    /// Attention returns its weights, and nothing reads them.
    AttentionWeights,
    /// Nothing reads a result.
    Unread,
    /// Only a small slice of a result is read.
    Sliced,
}

/// The last op of a chain whose result is unused. For gradients, the call that starts their pass.
#[derive(Clone)]
struct ChainEnd {
    site: SiteKey,
    /// The type of its result.
    tensor: Arc<str>,
}

/// The first op of a chain that could be given a slice.
#[derive(Clone, Copy)]
struct SliceStart {
    site: SiteKey,
    scope: Option<NameId>,
    /// Whether the same call into the framework computes its input.
    is_inside_a_call: bool,
}

#[derive(Clone, Default)]
struct State {
    end: Option<ChainEnd>,
    fraction_read: f64,
    draws_random_numbers: bool,
    start: Option<SliceStart>,
    /// The last forward op that no needed gradient flows into.
    detachable: Option<StackId>,
    /// Whether the gradients that it accumulated were read in a later step after all.
    is_read_later: bool,
    /// The calls at the chain's end that are waste.
    dead_calls: u64,
    /// The calls there whose results are needed.
    live_calls: u64,
    /// For gradients, the checked steps that ran their pass.
    steps_with_the_call: Option<u64>,
    /// The call at which to give the advice, if other callers need the line as it is.
    caller: Option<Frame>,
}

#[derive(Clone, Default)]
pub(super) struct DeadResults {
    /// By the site at which the work ends.
    causes: BTreeMap<(Kind, SiteKey), Cause<State>>,
    uses: Uses,
    checked_steps: u64,
    /// The checked steps in which each call has started a backward pass.
    backward_calls: BTreeMap<StackId, IntervalCount>,
    /// The checked steps in which nearly nothing was read.
    benchmark_steps: u64,
    saw_unseen_reads: bool,
    /// The last op to add to each unread gradient, with that gradient's cause.
    accumulating: HashMap<OpId, (Kind, SiteKey)>,
}

impl Detector for DeadResults {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    /// A variable holds its result until the next step rebinds it, so that step must be known.
    fn can_check(&self, graph: &Graph) -> bool {
        graph.precedes_a_step && !graph.has_unseen_reads
    }

    fn observe(&mut self, graph: &Graph) {
        self.saw_unseen_reads |= graph.has_unseen_reads && graph.interval.is_step();
        self.follow_accumulated(graph);
    }

    fn note_callers(&mut self, graph: &Graph, definitions: &Definitions) {
        self.uses.count(graph, graph.needs(definitions), false);
    }

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        self.follow_accumulated(graph);
        if has_unseen_kernels(graph) {
            self.saw_unseen_reads = true;
            return;
        }
        let needs = graph.needs(definitions);
        self.uses.count(graph, needs, true);
        self.checked_steps += 1;
        if is_benchmark(graph, needs) {
            self.benchmark_steps += 1;
            return;
        }
        for stack in graph.nodes.iter().filter_map(|node| node.backward_call) {
            if let Some(steps) = tally::entry(&mut self.backward_calls, stack) {
                steps.note(graph.number);
            }
        }
        for (position, (node, need)) in graph.nodes.iter().zip(needs).enumerate() {
            if node.outputs.len() == 2 && need.fraction > 0.0 {
                self.check_fused_attention(graph, position, definitions);
            }
            if node.outputs.len() > 1 && need.fraction > 0.0 {
                self.check_gradients(graph, position, definitions);
            }
            if need.fraction > MAX_SLICE || node.is_trivial() || node.flags.contains(OpFlags::BLANK)
            {
                continue;
            }
            let end = &graph.nodes[need.end];
            let (kind, stack) = classify(end, needs[need.end].fraction, definitions);
            let Some(stack) = stack else { continue };
            let site = SiteKey { stack, op: end.name };
            // The gradients of one pass are one cause, whichever op stores each.
            let op = if kind == Kind::Gradients { NameId::default() } else { site.op };
            let key = (kind, SiteKey { op, ..site });
            let Some(cause) = tally::entry(&mut self.causes, key) else { continue };
            let unread = 1.0 - need.fraction;
            let time = node.duration_ns.saturating_add(node.backward_ns);
            let cost = Cost::paid(fraction_of(time, unread), fraction_of(node.bytes(), unread));
            let includes_backward = node.backward_ns > 0;
            cause.charge(graph, node, Cost { includes_backward, ..cost });
            cause.state.end.get_or_insert_with(|| ChainEnd { site, tensor: result_type(end) });
            if needs::only_accumulates(end) && need.end == position {
                self.accumulating.insert(end.id, key);
            }
            let mut readers = graph.readers(position).map(|(reader, _)| &graph.nodes[reader]);
            let earlier_op = readers.find(|reader| {
                node.forward.is_some() && reader.forward.is_some_and(|op| Some(op) != node.forward)
            });
            cause.state.detachable =
                cause.state.detachable.or(earlier_op.and_then(|reader| reader.stack));
            if kind == Kind::Sliced && cause.state.start.is_none() {
                let is_inside_a_call = is_inside_a_call(graph, position, definitions);
                cause.state.start = node.site().map(|site| SliceStart {
                    site,
                    scope: node.scope,
                    is_inside_a_call,
                });
            }
            cause.state.fraction_read = needs[need.end].fraction;
            cause.state.draws_random_numbers |=
                node.flags.contains(OpFlags::IMPURE) && node.phase != Phase::Backward;
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.scale.capabilities.contains(Capabilities::EVERY_READ) {
            builder.unchecked.push((RULE, "not every read of a tensor can be seen"));
            return Vec::new();
        }
        if self.benchmark_steps * 2 > self.checked_steps {
            builder.blind_spots.push(BENCHMARK);
        }
        if self.saw_unseen_reads {
            builder.blind_spots.push(UNSEEN);
        }
        if self.saw_unseen_reads && self.checked_steps < MIN_STEPS {
            builder.unchecked.push((RULE, "its steps run code that reads tensors unseen"));
        }
        builder.require_steps(RULE, MIN_STEPS);
        let by_line = self.by_line(builder);
        let causes = by_line.iter().filter(|(_, cause)| !cause.state.is_read_later);
        causes.filter_map(|(&(kind, _), cause)| finding(kind, cause, builder)).collect()
    }
}

impl DeadResults {
    /// Gathers the causes by the line that is to change: their own, or else their caller's.
    fn by_line(&self, builder: &FindingBuilder<'_>) -> BTreeMap<(Kind, Line), Cause<State>> {
        let mut by_line = BTreeMap::<_, Cause<State>>::new();
        if self.causes.is_empty() {
            return by_line;
        }
        let definitions = builder.definitions;
        let expressions = self.uses.by_expression(definitions, builder.scale.capabilities);
        for (&(kind, end), cause) in &self.causes {
            let calls = self.uses.at(end);
            if calls.has_failed {
                continue;
            }
            let start = cause.state.start.map(|start| start.site);
            let caller =
                [end].into_iter().chain(start).find_map(|it| expressions.caller_to_blame(it, kind));
            let line = Line::of(Some(caller.map_or(end.stack, |frame| frame.id)), definitions);
            let Some(line) = line else { continue };
            let first = || Cause { state: cause.state.clone(), ..Cause::default() };
            let merged = by_line.entry((kind, line)).or_insert_with(first);
            merged.absorb(cause);
            let state = &mut merged.state;
            state.dead_calls += calls.dead(kind);
            state.live_calls += calls.live(kind);
            if kind == Kind::Gradients {
                let steps = self.backward_calls.get(&end.stack).map(|steps| steps.count);
                state.steps_with_the_call = state.steps_with_the_call.max(steps);
            }
            state.caller = state.caller.or(caller);
            state.is_read_later |= cause.state.is_read_later;
            state.draws_random_numbers |= cause.state.draws_random_numbers;
        }
        by_line
    }

    /// Gradients may be accumulated on purpose, for an optimiser that steps less often than another.
    fn follow_accumulated(&mut self, graph: &Graph) {
        if self.accumulating.is_empty() {
            return;
        }
        for node in &graph.nodes {
            let adds = node.uses.contains(UseFlags::GRADIENT);
            for edge in &node.inputs {
                let Some(key) = self.accumulating.remove(&edge.producer) else { continue };
                if adds {
                    self.accumulating.insert(node.id, key);
                }
                if let Some(cause) = self.causes.get_mut(&key) {
                    cause.state.is_read_later |=
                        !adds && !edge.is_replaced() || node.uses.contains(UseFlags::READ_OUTSIDE);
                }
            }
        }
        // A gradient that was freed unread leaves its entry behind.
        if self.accumulating.len() > MAX_ACCUMULATING {
            self.accumulating.clear();
        }
    }

    fn check_gradients(&mut self, graph: &Graph, position: usize, definitions: &Definitions) {
        let node = &graph.nodes[position];
        let dead = gradients::dead_part(graph, position, graph.needs(definitions), definitions);
        let Some((dead, stack)) = dead.zip(node.backward_call) else { return };
        let key = (Kind::Gradients, SiteKey { stack, op: NameId::default() });
        let Some(cause) = tally::entry(&mut self.causes, key) else { return };
        let cost = Cost::paid(fraction_of(node.duration_ns, dead.fraction), dead.bytes);
        cause.charge(graph, node, cost);
        let site = SiteKey { stack, op: node.name };
        cause.state.end.get_or_insert_with(|| ChainEnd { site, tensor: result_type(node) });
    }

    /// The fused kernel computes the attention weights as a second result.
    fn check_fused_attention(&mut self, graph: &Graph, position: usize, definitions: &Definitions) {
        let node = &graph.nodes[position];
        if !ops::returns_attention_weights(definitions.op(node.name)) {
            return;
        }
        let are_read = node.outlives() || graph.readers(position).any(|(_, edge)| edge.output == 1);
        // The weights get a site of their own, since the op's first result is always read.
        let Some(stack) = node.stack else { return };
        let site = SiteKey { stack, op: NameId::default() };
        self.uses.count_one(site, are_read);
        if !are_read
            && let Some(cause) = tally::entry(&mut self.causes, (Kind::AttentionWeights, site))
        {
            let weights = &node.outputs[1].0;
            cause.charge(graph, node, Cost::paid(0, weights.bytes));
            cause.state.end =
                node.site().map(|site| ChainEnd { site, tensor: weights.text.clone() });
        }
    }
}

/// Whether memory was read that no op had filled: a kernel ran that no op shows.
fn has_unseen_kernels(graph: &Graph) -> bool {
    graph.nodes.iter().enumerate().any(|(position, node)| {
        // The program's own data is put into new memory unseen, and may then be converted.
        let is_filled_by = |(reader, edge): (usize, &Operand)| {
            edge.is_written()
                || graph.nodes[reader].flags.intersects(OpFlags::BLANK | OpFlags::ELEMENTWISE)
                    && graph.nodes[reader].inputs.len() == 1
        };
        node.flags.contains(OpFlags::BLANK | OpFlags::IMPURE)
            && node.phase == Phase::Forward
            && node.elements() > 1
            && !node.uses.intersects(UseFlags::USED_ELSEWHERE)
            && graph.readers(position).next().is_some_and(|first| !is_filled_by(first))
    })
}

/// Whether nothing reads nine tenths of the forward ops, or any of the gradients.
fn is_benchmark(graph: &Graph, needs: &[Need]) -> bool {
    let dead_fraction = |is_counted: &dyn Fn(&Node) -> bool| {
        let counted = graph.nodes.iter().zip(needs).filter(|(node, _)| is_counted(node));
        let dead = counted.clone().filter(|(_, need)| need.fraction == 0.0);
        dead.count() as f64 / counted.count().max(1) as f64
    };
    let computes = |node: &Node| {
        node.phase == Phase::Forward && !node.flags.intersects(OpFlags::IMPURE | OpFlags::BLANK)
    };
    dead_fraction(&computes) >= 0.9
        || dead_fraction(&|node| node.uses.contains(UseFlags::GRADIENT)) == 1.0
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
fn classify(end: &Node, fraction_read: f64, definitions: &Definitions) -> (Kind, Option<StackId>) {
    let in_attention = |stack| definitions.passes_through(stack, layers::ATTENTION_FUNCTION);
    match end.phase {
        Phase::Backward => (Kind::Gradients, end.backward_call),
        _ if fraction_read > 0.0 => (Kind::Sliced, end.stack),
        _ if ops::averages_attention_weights(definitions.op(end.name))
            && end.stack.is_some_and(in_attention) =>
        {
            (Kind::AttentionWeights, end.stack)
        }
        _ => (Kind::Unread, end.stack),
    }
}

fn result_type(node: &Node) -> Arc<str> {
    node.outputs.first().map(|(tensor, _)| tensor.text.clone()).unwrap_or_default()
}
