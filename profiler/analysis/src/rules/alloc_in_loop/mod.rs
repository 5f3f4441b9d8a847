//! The rule `alloc-in-loop`: scratch memory that is allocated anew on each pass.

mod advice;
mod buffers;
mod workspaces;

use std::collections::{BTreeMap, BTreeSet};

use dltop_frameworks::Optimization;
use dltop_trace::{OpFlags, Phase};
use foldhash::HashMap;
use serde::Serialize;

use super::tally::{self, Cause, Cost, Line};
use super::{Detector, FindingBuilder, Page, Rule, Spec, Spent};
use crate::definitions::Definitions;
use crate::graph::{Graph, Node, SiteKey, Workspace};
use crate::nesting::{self, Entries, Level};
use crate::{Finding, Remedy};
use advice::Scratch;
use buffers::{ScratchUse, scratch_use};
use workspaces::{is_per_matrix, loop_over_a_batch, workspace};

const RULE: Rule =
    Rule(&Spec { spent: Spent::InCalls, absorber: Some(Optimization::Pool), ..Spec::new(PAGE) });

const PAGE: Page = Page {
    name: "alloc-in-loop",
    about: "Scratch memory is allocated anew on each pass of a loop.",
    needs: "Five passes",
    fires: "A loop allocates a buffer of one size, 4 KiB or more, on each pass, writes into it, and \
            frees it before the next. Also on a kernel that allocates a workspace for each matrix \
            of a batch, and on one that allocates a workspace for each of eight or more slices that \
            a loop gives it one by one.",
    quiet: "The ordinary results of ops. A buffer that a later pass or step reads, that is handed \
            out, that records gradients, or that is only filled with random numbers.",
    saving: "The measured time of allocating the buffer, unless it would have to be cleared on each \
             pass anyway. Inside a kernel, an estimate of 60 ns for each block. It ranks by its \
             share of the bytes that a step allocates, if that is greater.",
    before: "for weight in weights:\n    scratch = torch.zeros(8192, 256)\n    torch.mm(x, weight, out=scratch[: len(x)])",
    after: "scratch = torch.empty(8192, 256)\nfor weight in weights:\n    torch.mm(x, weight, out=scratch[: len(x)])",
};

const MIN_BUFFER_BYTES: u64 = 4 << 10;
const MIN_BUFFERS: u64 = 4;
const MAX_KEEPING_SITES: usize = 1 << 12;
/// About how long the system's allocator takes to allocate and free a block.
const BLOCK_NS: u64 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    /// The program allocates a buffer.
    Buffer,
    /// A kernel allocates a workspace for each matrix of its batch.
    PerMatrix,
    /// A kernel allocates one on each pass of the program's loop.
    PerCall,
}

#[derive(Clone, Default)]
struct State {
    bytes: u64,
    the_loop: Option<Level>,
    /// Whether something reads what a buffer was filled with at first.
    needs_refill: bool,
    /// How many buffers were scratch.
    buffers: u64,
    /// Whether any buffer outlived its pass.
    is_sometimes_kept: bool,
    is_on_device: bool,
    /// The sites that allocate the buffers, each with the size of its latest buffer.
    sizes: BTreeMap<SiteKey, u64>,
}

/// The last buffer that a site allocated.
#[derive(Clone, Default)]
struct LastBuffer {
    entries: Entries,
    bytes: u64,
    /// How many of the loops around it, from the outermost, have seen its size change.
    unsteady_loops: usize,
}

#[derive(Clone, Default)]
pub(super) struct AllocsInLoops {
    last: BTreeMap<SiteKey, LastBuffer>,
    /// The sites with a buffer that outlived its pass, outside the steps that are checked.
    keeping_sites: BTreeSet<SiteKey>,
    causes: BTreeMap<(Kind, Line), Cause<State>>,
}

impl Detector for AllocsInLoops {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    /// A variable holds its buffer until the next step rebinds it, so that step must be known.
    fn can_check(&self, graph: &Graph) -> bool {
        graph.precedes_a_step || !graph.interval.is_step()
    }

    fn note_callers(&mut self, graph: &Graph, _: &Definitions) {
        let mut next = BTreeMap::new();
        for (position, node) in graph.nodes.iter().enumerate().rev() {
            let is_buffer = node.flags.contains(OpFlags::BLANK) && node.phase != Phase::Backward;
            // A site's last buffer may outlive its loop.
            if is_buffer
                && let Some(site) = node.site()
                && let Some(next) = next.insert(site, position)
                && self.keeping_sites.len() < MAX_KEEPING_SITES
                && scratch_use(graph, position, next).is_none()
            {
                self.keeping_sites.insert(site);
            }
        }
    }

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        let mut buffers = BTreeMap::<_, Vec<_>>::new();
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for (position, node) in graph.nodes.iter().enumerate() {
            let Some(site) = node.site() else { continue };
            if node.phase == Phase::Backward {
                continue;
            }
            let is_buffer = node.flags.contains(OpFlags::BLANK)
                && node.bytes() >= MIN_BUFFER_BYTES
                && !definitions.is_inside_framework(node.stack);
            if is_buffer {
                // One hoisted buffer would serve all of a line's callers, so they count together.
                let at = definitions.own_location(node.stack);
                buffers
                    .entry(at.map(|at| (at.file, at.line, at.column)))
                    .or_default()
                    .push(position);
            } else if let Some(workspace) = workspace(node) {
                if is_per_matrix(node, workspace) {
                    self.count_workspace(Kind::PerMatrix, graph, node, None, definitions);
                } else {
                    calls.entry(site).or_default().push(position);
                }
            }
        }
        for positions in buffers.into_values() {
            self.check_buffers(graph, &positions, definitions);
        }
        for (site, positions) in calls {
            let levels = definitions.levels(site.stack);
            let Some(level) = loop_over_a_batch(graph, &positions, &levels) else { continue };
            let the_loop = levels.get(level).copied();
            for node in positions[1..].iter().map(|&position| &graph.nodes[position]) {
                self.count_workspace(Kind::PerCall, graph, node, the_loop, definitions);
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_steps(RULE, 1);
        let definitions = builder.definitions;
        let line = |site: &SiteKey| Line::of(Some(site.stack), definitions);
        let kept: BTreeSet<_> = self.keeping_sites.iter().filter_map(line).collect();
        let causes = self.causes.iter().filter(|((kind, line), cause)| {
            *kind != Kind::Buffer || !kept.contains(line) && suits_all_callers(cause, definitions)
        });
        causes.filter_map(|(&(kind, _), cause)| finding(kind, cause, builder)).collect()
    }
}

fn finding(kind: Kind, cause: &Cause<State>, builder: &mut FindingBuilder<'_>) -> Option<Finding> {
    let State { bytes, the_loop, needs_refill, buffers, is_sometimes_kept, .. } = cause.state;
    let framework = builder.framework();
    // If the framework pools the memory, only the time of filling a buffer is left to save.
    let is_pooled = cause.state.is_on_device && framework.always_pools_device_memory();
    let is_waste = match kind {
        Kind::Buffer => !is_sometimes_kept && buffers >= MIN_BUFFERS && the_loop.is_some(),
        Kind::PerMatrix | Kind::PerCall => !is_pooled,
    };
    if !is_waste {
        return None;
    }
    let mut finding = builder.finding(RULE, cause, Scratch { kind, bytes })?;
    finding.the_loop = builder.loop_place(the_loop);
    match kind {
        Kind::Buffer => {
            finding.remedy = Remedy::HoistBuffer { needs_refill };
            finding.kept_bytes = bytes as f64;
        }
        Kind::PerMatrix if framework.has_optimizations() => {
            finding.remedy = Remedy::Enable { optimization: Optimization::Pool };
        }
        Kind::PerMatrix => {}
        Kind::PerCall => finding.remedy = Remedy::Batch,
    }
    // Only waste that the user can remove ranks by its bytes.
    let is_removable = kind == Kind::Buffer && !needs_refill && !is_pooled
        || framework.has_optimizations() && !finding.is_absorbed();
    let basis = &builder.basis;
    if is_removable && basis.allocated_bytes > 0 {
        let per_step = basis.allocated_bytes as f64 / basis.steps(cause.activity) as f64;
        finding.memory_share = (finding.redundant_bytes / per_step).min(1.0);
    }
    Some(finding)
}

/// Whether one buffer above the loop would do. Callers may ask for different sizes only if the loop
/// is in the function that allocates the buffer, so that each call gets its own.
fn suits_all_callers(cause: &Cause<State>, definitions: &Definitions) -> bool {
    let State { sizes, the_loop, .. } = &cause.state;
    let mut by_expression = HashMap::default();
    sizes.iter().all(|(site, &bytes)| {
        let Some(own) = definitions.own_frames(Some(site.stack)).next() else { return true };
        let holds_the_loop = |level: Level| {
            level.file == own.location.file
                && (level.found.line..=level.found.last_line).contains(&own.location.line)
        };
        the_loop.is_some_and(holds_the_loop)
            || *by_expression.entry(own.location).or_insert(bytes) == bytes
    })
}

impl AllocsInLoops {
    fn cause(
        &mut self,
        kind: Kind,
        node: &Node,
        definitions: &Definitions,
    ) -> Option<&mut Cause<State>> {
        let cause = tally::entry(&mut self.causes, (kind, Line::of(node.stack, definitions)?))?;
        cause.state.is_on_device |= !node.is_on_host();
        Some(cause)
    }

    fn count_workspace(
        &mut self,
        kind: Kind,
        graph: &Graph,
        node: &Node,
        the_loop: Option<Level>,
        definitions: &Definitions,
    ) {
        let Some((cause, workspace)) = self.cause(kind, node, definitions).zip(workspace(node))
        else {
            return;
        };
        let Workspace { bytes, count, pooled } = workspace;
        cause.state.bytes = bytes;
        cause.state.the_loop = the_loop;
        let cost = Cost {
            ops: count,
            paid_ns: ((count - pooled) * BLOCK_NS).min(node.duration_ns),
            absorbed_ns: pooled * BLOCK_NS,
            bytes: bytes.saturating_mul(count),
            includes_backward: false,
        };
        cause.charge(graph, node, cost);
    }

    fn check_buffers(&mut self, graph: &Graph, positions: &[usize], definitions: &Definitions) {
        for (index, &position) in positions.iter().enumerate() {
            let node = &graph.nodes[position];
            let Some(site) = node.site() else { continue };
            let levels = definitions.levels(site.stack);
            let Some(last) = tally::entry(&mut self.last, site) else { return };
            let shared = if node.entries.is_empty() {
                // The stack has only its innermost frame: assume that its innermost loop went round.
                levels.len().checked_sub(1)
            } else {
                nesting::innermost_shared(&last.entries, &node.entries)
            };
            let has_same_size = last.bytes == node.bytes();
            if !has_same_size && last.bytes > 0 {
                last.unsteady_loops = last.unsteady_loops.max(shared.map_or(0, |level| level + 1));
            }
            last.entries = node.entries.clone();
            last.bytes = node.bytes();
            let the_loop = levels.get(last.unsteady_loops).copied();

            let next = positions.get(index + 1).copied();
            let Some(cause) = self.cause(Kind::Buffer, node, definitions) else { return };
            cause.state.the_loop = the_loop;
            if let Some(bytes) = tally::entry(&mut cause.state.sizes, site) {
                *bytes = node.bytes();
            }
            match scratch_use(graph, position, next.unwrap_or(usize::MAX)) {
                Some(ScratchUse { needs_refill }) if has_same_size && shared.is_some() => {
                    let state = &mut cause.state;
                    state.bytes = node.bytes();
                    state.buffers += 1;
                    state.needs_refill |= needs_refill;
                    let saved_ns = if needs_refill {
                        BLOCK_NS.min(node.duration_ns)
                    } else {
                        node.duration_ns
                    };
                    cause.charge(graph, node, Cost::paid(saved_ns, node.bytes()));
                }
                // A program's last buffer may outlive its loop.
                None if next.is_some() || graph.interval.is_step() => {
                    cause.state.is_sometimes_kept = true;
                }
                _ => {}
            }
        }
    }
}
