//! The rule `memory-growth`: memory that each step leaves behind.

mod cycles;

use std::collections::BTreeMap;

use dltop_frameworks::{Idioms, ops};
use dltop_trace::{ActivityId, Capabilities, OpId, Phase, StackId};
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use cycles::Cycles;

use super::tally::{self, Cause, Cost};
use super::{Detector, FindingBuilder, Needs, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, Node, Release, SiteKey, UseFlags};
use crate::{Advice, Finding, Place, Remedy, Site, text};

pub(super) const RULE: Rule = Rule(&Spec {
    // The steps that a trace lacks may show the memory being freed.
    needs: Needs::OPS.union(Needs::START_OF_RUN),
    needs_of_imports: Some(Capabilities::ALLOCATIONS),
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "memory-growth",
    about: "Live memory climbs step by step.",
    needs: "Seven steps",
    fires: "Five steps or more have each left memory behind that is still in use, and it has not \
            levelled off. Usually a result that needs a gradient is kept, and with it all that its \
            graph saved. Results that pile up until Python's collector frees them are held by a \
            reference cycle. A process, or a loader's worker, that grows steadily by 64 MiB or more \
            apart from its tensors grows outside torch.",
    quiet: "Warm-up, and a buffer of plain results that fills and then turns over. Under 32 KiB a \
            step of graph, or 128 KiB of plain results. Results that are read later, under 64 MiB that NumPy holds, and a graph \
            that a later backward pass frees. Resident memory that rises only because `malloc` \
            keeps what was freed, a file is paged in, or a buffer that was allocated whole is filled.",
    saving: "The bytes that a step leaves behind. It ranks by the total growth, as a share of \
             the peak.",
    before: "total += loss",
    after: "total += loss.detach()",
};

pub(super) const MIN_RISES: u64 = 5;
const MIN_GRAPH_BYTES: u64 = 32 << 10;
const MIN_PLAIN_BYTES: u64 = 128 << 10;
const MIN_ESCAPED_BYTES: u64 = 64 << 20;
/// Results past this many are counted, and assumed to stay alive.
const MAX_KEPT: usize = 1 << 16;

/// The growth in one step loop, since it last levelled off.
#[derive(Clone, Default)]
struct Growth {
    cause: Cause<()>,
    /// The steps since it began.
    steps: u64,
    /// The steps since it last rose.
    idle_steps: u64,
    grown_bytes: u64,
    /// How much of the growth autograd graphs hold.
    graph_bytes: u64,
    /// How much of the growth has been read since.
    used_bytes: u64,
    /// How much of that was only handed to code outside the framework, whose reads are not seen.
    escaped_bytes: u64,
    /// The maximum of the earlier growth that the program kept on purpose and then freed.
    usual_bytes: u64,
    /// Whether an earlier climb ended with its memory being freed, as at the end of an epoch.
    was_freed_before: bool,
    /// The op that carries an autograd graph from each step to the next.
    carrier: Option<SiteKey>,
    /// Where the largest result was detached, which is likely where it is kept.
    detached_at: Option<StackId>,
}

impl Growth {
    fn keeps_graphs(&self) -> bool {
        self.graph_bytes >= self.grown_bytes / 4
    }

    /// Such growth is held to the same bar as that outside torch.
    fn is_large_and_escaped(&self) -> bool {
        self.escaped_bytes >= MIN_ESCAPED_BYTES
            && self.used_bytes - self.escaped_bytes < self.grown_bytes / 4
    }

    fn was_used(&self) -> bool {
        self.used_bytes >= self.grown_bytes / 4
    }
}

/// A result that has outlived its step and the next.
#[derive(Clone)]
struct Kept {
    activity: Option<ActivityId>,
    site: Option<SiteKey>,
    graph: u64,
    bytes: u64,
    needs_gradient: bool,
    is_used: bool,
}

#[derive(Clone, Default)]
pub(super) struct MemoryGrowth {
    by_loop: BTreeMap<Option<ActivityId>, Growth>,
    kept: HashMap<OpId, Kept>,
    /// How much of `kept` has been freed since the last step that was checked.
    released_bytes: u64,
    cycles: BTreeMap<Option<ActivityId>, Cycles>,
}

impl Detector for MemoryGrowth {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    /// A variable holds its result until the next step rebinds it, so that step must be known.
    fn can_check(&self, graph: &Graph) -> bool {
        graph.precedes_a_step
    }

    fn observe(&mut self, graph: &Graph) {
        self.note_uses(graph);
        self.release(graph);
    }

    fn check(&mut self, graph: &Graph, _: &Definitions) {
        self.observe(graph);
        let activity = graph.interval.activity;
        let released = std::mem::take(&mut self.released_bytes);
        let Some(growth) = tally::entry(&mut self.by_loop, activity) else { return };
        let left = graph.nodes.iter().filter(|node| node.held_bytes > 0);
        let added = left.clone().fold(0, |sum, node| node.held_bytes.saturating_add(sum));
        growth.steps += u64::from(growth.steps > 0 || added > 0);
        growth.idle_steps = if added == 0 { growth.idle_steps + 1 } else { 0 };
        // It has been idle for over twice the mean distance between its rises.
        let has_stopped = growth.idle_steps * growth.cause.steps.count
            > 2 * growth.steps.saturating_sub(growth.idle_steps);
        if has_stopped || released > 0 && released >= added / 2 {
            let is_on_purpose = growth.was_used() || !growth.keeps_graphs();
            let mut usual_bytes = growth.usual_bytes;
            let mut was_freed_before = growth.was_freed_before;
            if !has_stopped {
                usual_bytes = usual_bytes.max(if is_on_purpose { growth.grown_bytes } else { 0 });
                was_freed_before |= growth.cause.steps.count >= MIN_RISES;
            }
            *growth = Growth { usual_bytes, was_freed_before, ..Growth::default() };
            return;
        }
        if added == 0 {
            return;
        }
        let carrier = graph_carrier(graph);
        for node in left.clone() {
            let bytes = node.held_bytes;
            growth.cause.charge(graph, node, Cost::paid(0, bytes));
            growth.grown_bytes = growth.grown_bytes.saturating_add(bytes);
            let is_used = node.uses.intersects(UseFlags::ESCAPED | UseFlags::READ_OUTSIDE)
                && !node.needs_gradient();
            if is_used {
                growth.used_bytes = growth.used_bytes.saturating_add(bytes);
                growth.escaped_bytes = growth.escaped_bytes.saturating_add(bytes);
            } else if node.needs_gradient()
                && (carrier.is_some()
                    || node.detached_at.is_none() && !node.uses.contains(UseFlags::DIFFERENTIATED))
            {
                growth.graph_bytes = growth.graph_bytes.saturating_add(bytes);
            }
            if self.kept.len() < MAX_KEPT {
                let needs_gradient = node.needs_gradient();
                let kept = Kept {
                    activity,
                    site: node.site(),
                    graph: graph.number,
                    bytes,
                    needs_gradient,
                    is_used,
                };
                self.kept.insert(node.id, kept);
            }
        }
        let largest = left.max_by_key(|node| node.held_bytes);
        growth.carrier = carrier.and_then(|node| node.site());
        growth.detached_at = largest.and_then(|node| node.detached_at);
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_steps(RULE, MIN_RISES);
        let mut found: Vec<_> = self.cycles.values().filter_map(|it| it.finding(builder)).collect();
        let mut leaks: Vec<_> =
            self.by_loop.values().filter_map(|it| finding(it, builder)).collect();
        leaks.sort_by(|a, b| b.memory_share.total_cmp(&a.memory_share));
        found.append(&mut leaks);
        // One line may leak in several loops, and what waits for the next collection looks like a leak.
        let mut causes: Vec<Finding> = Vec::new();
        for finding in found {
            match causes.iter_mut().find(|cause| cause.is_like(&finding)) {
                Some(cause) => {
                    cause.activities.extend(finding.activities);
                    cause.activities.sort_unstable();
                    cause.activities.dedup();
                }
                None => causes.push(finding),
            }
        }
        causes
    }
}

impl MemoryGrowth {
    fn release(&mut self, graph: &Graph) {
        // A full buffer frees old results, even if the trace did not see it fill.
        self.released_bytes = self.released_bytes.saturating_add(graph.released_from_before);
        for &Release { op, bytes, is_collected, .. } in &graph.released {
            let Some(kept) = self.kept.get_mut(&op) else { continue };
            if is_collected
                && !kept.is_used
                && let Some(cycles) = tally::entry(&mut self.cycles, kept.activity)
            {
                cycles.add(graph, kept, bytes);
            }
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
            // After the last step everything is freed, so only frees in a backward pass count there.
            // Elsewhere all count, as the time of an unwatched block's free is not exact.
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
        let Some(kept) = self.kept.get_mut(&op) else { return };
        if kept.is_used || bytes < kept.bytes / 2 || graph <= kept.graph + 1 {
            return;
        }
        kept.is_used = true;
        if let Some(growth) = self.by_loop.get_mut(&kept.activity) {
            growth.used_bytes = growth.used_bytes.saturating_add(kept.bytes);
        }
    }
}

/// The last op that builds on kept memory, and whose graph the next step builds on in turn.
fn graph_carrier(graph: &Graph) -> Option<&Node> {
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
        .find(|(node, builds)| *builds && node.uses.contains(UseFlags::CARRIES_A_GRAPH))
        .map(|(node, _)| node)
}

fn finding(growth: &Growth, builder: &FindingBuilder<'_>) -> Option<Finding> {
    let Growth { grown_bytes, was_freed_before, .. } = *growth;
    let rises = growth.cause.steps.count;
    let keeps_graphs = growth.keeps_graphs();
    let min_bytes = if keeps_graphs { MIN_GRAPH_BYTES } else { MIN_PLAIN_BYTES };
    // More cannot be in use than the peak: some frees must have been missed.
    let exceeds_the_peak = builder.scale.capabilities.contains(Capabilities::ALLOCATIONS)
        && grown_bytes > builder.scale.peak_bytes;
    if rises < MIN_RISES
        || exceeds_the_peak
        || grown_bytes / rises < min_bytes
        || growth.was_used() && !growth.is_large_and_escaped()
        || grown_bytes <= growth.usual_bytes.saturating_mul(2)
    {
        return None;
    }
    // Besides the lines that allocate the memory, one line may be what keeps it alive.
    let detached_at = if keeps_graphs { None } else { builder.place(growth.detached_at) };
    let (remedy, keeper) = if keeps_graphs {
        let site = growth.carrier.and_then(|carrier| builder.place(carrier.stack));
        let op = growth.carrier.map(|carrier| builder.definitions.op(carrier.op));
        (Remedy::Detach { site: site.clone() }, site.zip(op))
    } else {
        (Remedy::Manual, detached_at.clone().zip(Some(ops::DETACH)))
    };
    let has_escaped = growth.was_used();
    let details =
        Leak { held_by: "program", has_escaped, grown_bytes, was_freed_before, detached_at };
    let mut finding = builder.finding_without_claim(RULE, &growth.cause, details)?;
    if let Some((place, op)) = keeper
        && !finding.has_site_at(&place)
    {
        finding.sites.push(Site::of_cause(place, op));
    }
    Some(Finding {
        remedy,
        redundant_bytes: grown_bytes as f64 / growth.steps.max(1) as f64,
        memory_share: grown_bytes as f64 / builder.basis.peak_bytes.max(grown_bytes) as f64,
        ..finding
    })
}

#[derive(Debug, Serialize)]
struct Leak {
    held_by: &'static str,
    /// The total growth.
    grown_bytes: u64,
    was_freed_before: bool,
    /// Whether NumPy or other code outside the framework holds it.
    has_escaped: bool,
    detached_at: Option<Place>,
}

impl Details for Leak {
    fn advice(&self, finding: &Finding) -> Advice {
        let title =
            format!("each step leaves {} more in use", text::bytes(finding.redundant_bytes));
        let advice = if self.was_freed_before {
            let title = title + ", until it is all freed at once";
            Advice::new(title, "allocates memory that is kept for many steps")
        } else {
            Advice::new(title, "allocates memory that is never freed")
        };
        let Idioms { no_grad, detach, item, clone, .. } = finding.framework().idioms();
        let cycle = match finding.capabilities.contains(Capabilities::HOLDINGS) {
            true => "; if the program keeps none, a reference cycle holds them for the collector",
            false => "",
        };
        let advice = match &finding.remedy {
            Remedy::Detach { site: Some(carrier) } => {
                let at = finding.near(carrier);
                let suggestion = format!(
                    "detach what {at} carries into the next step, unless gradients are to flow \
                     back across steps; if no backward pass is to run through it, compute it \
                     under `{no_grad}`"
                );
                advice
                    .help(format!("detach at {at}"), suggestion)
                    .mark(carrier, "keeps every step's graph")
            }
            Remedy::Detach { site: None } => advice.help(
                "detach what is kept",
                format!(
                    "something keeps a result that needs a gradient, and so its whole graph: keep \
                     its `{detach}` or `{item}`, or compute it under `{no_grad}`"
                ),
            ),
            _ => advice.help(
                "keep less",
                format!(
                    "unless the end of the run needs them all, keep fewer of these results; if \
                     only a slice is wanted, keep its `{clone}`, for a view keeps the whole{cycle}"
                ),
            ),
        };
        // A line that allocates the memory has its own label.
        let allocates = |at: &Place| finding.spans.iter().any(|span| span.place.same_line(at));
        let detached_at = self.detached_at.as_ref().filter(|at| !allocates(at));
        let reads =
            if finding.is_imported() && !finding.capabilities.contains(Capabilities::IDENTITY) {
                "; the trace does not show whether that is read later"
            } else if self.has_escaped {
                ", which NumPy or other code holds; whether that reads it later is not seen"
            } else {
                ", which nothing has read since"
            };
        let steps = text::plural(finding.evidence.steps, "step");
        let size = text::bytes(self.grown_bytes as f64);
        advice
            .mark(detached_at, "detaches it, which frees its graph but not the result")
            .note("evidence", format!("{steps} have left {size}{reads}"))
            .note(
                "assumes",
                "it would not have levelled off, nor been read, later than this run shows",
            )
    }
}
