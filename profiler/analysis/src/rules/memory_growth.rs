//! The rule `memory-growth`: memory that each step leaves behind.

use std::collections::BTreeMap;

use dltop_trace::{OpId, Phase, Sees, StackId};
use foldhash::{HashMap, HashSet};

use super::judge::Judge;
use super::tally::{self, Cause, Cost};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::{Fate, Graph, Node, Release, SiteKey};
use crate::{Advice, Finding, Rule, Site, text};

pub(super) const PAGE: Page = Page {
    name: "memory-growth",
    about: "Live memory climbs step by step.",
    fires: "Five steps or more have each left memory behind that is still in use, and it has not \
            levelled off. Usually a result that needs a gradient is kept, and with it all that its \
            graph saved.",
    quiet: "Warm-up, and a buffer of plain results that fills and then turns over. Under 32 KiB a \
            step of graph, or 128 KiB of plain results. Results that are read later, and a graph \
            that a later backward pass uses up.",
    saving: "The bytes that a step leaves behind. It ranks by all that has been left, as a share \
             of the peak.",
    before: "total += loss",
    after: "total += loss.detach()",
};

const LEAST_RISES: u64 = 5;
const LEAST_GRAPH_BYTES: u64 = 32 << 10;
const LEAST_PLAIN_BYTES: u64 = 128 << 10;
/// Results past this many are counted, and taken to stay.
const MOST_KEPT: usize = 1 << 16;

/// The growth in one step loop, since it last levelled off.
#[derive(Default)]
struct Growth {
    cause: Cause<()>,
    /// The steps since it began, and since it last rose.
    steps: u64,
    idle_steps: u64,
    grown_bytes: u64,
    graph_bytes: u64,
    /// How much of it has been put to use since.
    used_bytes: u64,
    /// The most that it has grown to before and then let go of on purpose.
    usual_bytes: u64,
    /// Whether an earlier climb ended with its memory being freed, as at the end of an epoch.
    was_freed_before: bool,
    /// The op that hands a graph from each step to the next.
    keeper: Option<SiteKey>,
    /// Where the largest result was detached, which is likely where it is kept.
    detached_at: Option<StackId>,
}

impl Growth {
    fn keeps_graphs(&self) -> bool {
        self.graph_bytes >= self.grown_bytes / 4
    }

    fn was_used(&self) -> bool {
        self.used_bytes >= self.grown_bytes / 4
    }
}

struct Kept {
    step_loop: usize,
    graph: u64,
    bytes: u64,
    needs_gradient: bool,
    is_used: bool,
}

#[derive(Default)]
pub(super) struct MemoryGrowth {
    by_loop: BTreeMap<usize, Growth>,
    kept: HashMap<OpId, Kept>,
    /// How much of that has been given back since the last step that was judged.
    released_bytes: u64,
}

impl Detector for MemoryGrowth {
    /// What outlives the next step too is not just held by a variable.
    fn can_judge(&self, graph: &Graph) -> bool {
        graph.precedes_a_step
    }

    fn glance(&mut self, graph: &Graph) {
        self.note_uses(graph);
        self.release(graph);
    }

    fn review(&mut self, graph: &Graph, _: &Definitions) {
        self.glance(graph);
        let (step_loop, released) =
            (graph.stretch.step_loop, std::mem::take(&mut self.released_bytes));
        let Some(growth) = tally::entry(&mut self.by_loop, step_loop) else { return };
        let left = graph.nodes.iter().filter(|node| node.held_bytes > 0);
        let added = left.clone().fold(0, |sum, node| node.held_bytes.saturating_add(sum));
        growth.steps += u64::from(growth.steps > 0 || added > 0);
        growth.idle_steps = if added == 0 { growth.idle_steps + 1 } else { 0 };
        let has_stopped = growth.idle_steps * growth.cause.steps.count
            > 2 * growth.steps.saturating_sub(growth.idle_steps);
        if has_stopped || released > 0 && released >= added / 2 {
            let is_on_purpose = growth.was_used() || !growth.keeps_graphs();
            let usual_bytes = growth.usual_bytes.max(if is_on_purpose && !has_stopped {
                growth.grown_bytes
            } else {
                0
            });
            let was_freed_before =
                growth.was_freed_before || !has_stopped && growth.cause.steps.count >= LEAST_RISES;
            *growth = Growth { usual_bytes, was_freed_before, ..Growth::default() };
            return;
        }
        let carrier = (added > 0).then(|| keeper(graph)).flatten();
        for node in left.clone() {
            let bytes = node.held_bytes;
            growth.cause.charge(graph, node, Cost::paid(0, bytes));
            growth.grown_bytes = growth.grown_bytes.saturating_add(bytes);
            let is_used =
                node.fate.intersects(Fate::ESCAPED | Fate::READ_OUTSIDE) && !node.needs_gradient();
            if is_used {
                growth.used_bytes = growth.used_bytes.saturating_add(bytes);
            } else if node.needs_gradient()
                && (carrier.is_some()
                    || node.detached_at.is_none() && !node.fate.contains(Fate::DIFFERENTIATED))
            {
                growth.graph_bytes = growth.graph_bytes.saturating_add(bytes);
            }
            if self.kept.len() < MOST_KEPT {
                self.kept.insert(
                    node.id,
                    Kept {
                        step_loop,
                        graph: graph.number,
                        bytes,
                        needs_gradient: node.needs_gradient(),
                        is_used,
                    },
                );
            }
        }
        if added > 0 {
            let largest = left.max_by_key(|node| node.held_bytes);
            growth.keeper = carrier.and_then(|node| node.site());
            growth.detached_at = largest.and_then(|node| node.detached_at);
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        judge.require_steps(Rule::MemoryGrowth, LEAST_RISES);
        self.by_loop.values().filter_map(|growth| finding(growth, judge)).collect()
    }
}

impl MemoryGrowth {
    fn release(&mut self, graph: &Graph) {
        // A full buffer turns over, though the trace has not seen it fill.
        self.released_bytes = self.released_bytes.saturating_add(graph.released_from_before);
        for &Release { op, bytes, .. } in &graph.released {
            let Some(kept) = self.kept.get_mut(&op) else { continue };
            kept.bytes = kept.bytes.saturating_sub(bytes);
            self.released_bytes = self.released_bytes.saturating_add(bytes);
            if kept.bytes == 0 {
                self.kept.remove(&op);
            }
        }
    }

    /// Notes the kept results that a graph reads most of, or runs a backward pass through. A read
    /// by the very next step does not explain keeping them longer.
    fn note_uses(&mut self, graph: &Graph) {
        if self.kept.is_empty() {
            return;
        }
        let in_backward = |each: &&Release| {
            // After the last step everything is let go of, and an unwatched block's time is not exact.
            graph.precedes_a_step
                || graph.nodes.get(each.before).is_some_and(|node| node.phase == Phase::Backward)
        };
        let released: HashSet<_> =
            graph.released.iter().filter(in_backward).map(|each| each.op).collect();
        for node in &graph.nodes {
            // A graph that outlives its backward pass is retained for nothing.
            let counts =
                |(op, _): &(OpId, u64)| node.phase != Phase::Backward || released.contains(op);
            let reads = node.inputs.iter().filter(|edge| edge.from.is_none());
            let reads = reads.map(|edge| (edge.producer, edge.tensor.bytes));
            for (op, bytes) in reads.chain(node.forward.map(|op| (op, u64::MAX))).filter(counts) {
                self.note_use(op, bytes, graph.number);
            }
        }
        // Code outside the framework has no use for a graph.
        for &op in &graph.read_outside {
            if self.kept.get(&op).is_some_and(|kept| !kept.needs_gradient) {
                self.note_use(op, u64::MAX, graph.number);
            }
        }
    }

    fn note_use(&mut self, op: OpId, bytes: u64, graph: u64) {
        let explains =
            |kept: &&mut Kept| !kept.is_used && bytes >= kept.bytes / 2 && kept.graph + 1 < graph;
        let Some(kept) = self.kept.get_mut(&op).filter(explains) else { return };
        kept.is_used = true;
        if let Some(growth) = self.by_loop.get_mut(&kept.step_loop) {
            growth.used_bytes = growth.used_bytes.saturating_add(kept.bytes);
        }
    }
}

/// The last op that builds on kept memory, and whose graph the next step builds on in turn.
fn keeper(graph: &Graph) -> Option<&Node> {
    let mut builds_on_kept = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let inherits =
            node.inputs.iter().any(|edge| edge.from.is_some_and(|from| builds_on_kept[from]));
        builds_on_kept.push(
            node.phase == Phase::Forward
                && node.needs_gradient()
                && (inherits || node.held_bytes > 0),
        );
    }
    let mut nodes = graph.nodes.iter().zip(builds_on_kept).rev();
    nodes
        .find(|(node, builds)| *builds && node.fate.contains(Fate::CARRIES_A_GRAPH))
        .map(|(node, _)| node)
}

fn finding(growth: &Growth, judge: &Judge<'_>) -> Option<Finding> {
    let (rises, grown) = (growth.cause.steps.count, growth.grown_bytes);
    let keeps_graphs = growth.keeps_graphs();
    let least = if keeps_graphs { LEAST_GRAPH_BYTES } else { LEAST_PLAIN_BYTES };
    // More cannot be in use than ever was at once: some frees must have been missed.
    let exceeds_the_peak =
        judge.scale.sees.contains(Sees::ALLOCATIONS) && grown > judge.scale.peak_bytes;
    if rises < LEAST_RISES
        || exceeds_the_peak
        || grown / rises < least
        || growth.was_used()
        || grown <= growth.usual_bytes.saturating_mul(2)
    {
        return None;
    }
    let mut finding = judge.finding_beside(Rule::MemoryGrowth, &growth.cause)?;
    finding.redundant_bytes = grown as f64 / growth.steps.max(1) as f64;
    finding.memory_share = grown as f64 / judge.basis.peak_bytes.max(grown) as f64;
    let definitions = judge.definitions;
    let keeper = growth.keeper.filter(|_| keeps_graphs);
    let keeper = keeper.and_then(|site| {
        Some((definitions.place(&definitions.own_location(Some(site.stack))?), site.op))
    });
    let no_gradients = if judge.is_runtime() { "`no_grad`" } else { "`torch.no_grad()`" };
    let (suggestion, hint) = match &keeper {
        Some((at, _)) => (
            format!("detach what {} carries into the next step, unless gradients are to flow back across steps; if no backward pass is to run through it, compute it under {no_gradients}", finding.near(at)),
            format!("detach at {}", finding.near(at)),
        ),
        None if keeps_graphs => (
            format!("something keeps a result that needs a gradient, and so its whole graph: keep its `detach()` or `item()`, or compute it under {no_gradients}"),
            "detach what is kept".to_owned(),
        ),
        None => (
            "unless the end of the run needs them all, keep fewer of these results; if only a slice is wanted, keep its `clone()`, for a view keeps the whole".to_owned(),
            "keep less".to_owned(),
        ),
    };
    let per_step = text::bytes(finding.redundant_bytes);
    let (until, label) = match growth.was_freed_before {
        true => (", until it is all freed at once", "takes memory that is kept for many steps"),
        false => ("", "takes memory that is never given back"),
    };
    let mut advice = Advice {
        title: format!("each step leaves {per_step} more in use{until}"),
        label: label.to_owned(),
        suggestion,
        hint,
        notes: vec![
            (
                "evidence",
                format!(
                    "{} have left {}, which nothing has read since",
                    text::plural(rises, "step"),
                    text::bytes(grown as f64)
                ),
            ),
            (
                "assumes",
                "it would not have levelled off, nor been read, later than this run shows"
                    .to_owned(),
            ),
        ],
        ..Advice::default()
    };
    if let Some((place, op)) = keeper {
        if !finding.sites.iter().any(|site| site.place.same_line(&place)) {
            finding.sites.push(Site::of_cause(place.clone(), definitions.op(op)));
        }
        advice.marks.push((place, "keeps every step's graph".to_owned()));
    }
    if let Some(at) = definitions.own_location(growth.detached_at).filter(|_| !keeps_graphs) {
        let place = definitions.place(&at);
        if !finding.sites.iter().any(|site| site.place.same_line(&place)) {
            finding.sites.push(Site::of_cause(place.clone(), "detach"));
            advice
                .marks
                .push((place, "detaches it, which frees its graph but not the result".to_owned()));
        }
    }
    Some(Finding { advice, ..finding })
}
