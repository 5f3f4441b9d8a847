//! The rule `alloc-in-loop`: scratch memory that is taken anew on each pass.

mod advice;
mod buffers;
mod workspaces;

use std::collections::{BTreeMap, BTreeSet};

use dltop_trace::{OpFlags, Phase};
use foldhash::HashMap;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Line};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::{Graph, Node, SiteKey, Workspace};
use crate::nesting::{self, Entries, Level};
use crate::{Finding, Rule};
use advice::finding;
use buffers::use_of_buffer;
use workspaces::{is_per_matrix, loop_over_a_batch, workspace};

pub(super) const PAGE: Page = Page {
    name: "alloc-in-loop",
    about: "Scratch memory is taken anew on each pass of a loop.",
    fires: "A loop makes a buffer of one size, 4 KiB or more, on each pass, writes into it, and is \
            done with it before the next. Also on a kernel that takes a workspace for each matrix \
            of a batch, and on one that takes a workspace for each of eight or more slices that \
            a loop gives it one by one.",
    quiet: "The ordinary results of ops. A buffer that a later pass or step reads, that is handed \
            out, that records gradients, or that is only filled with random numbers.",
    saving: "The measured time of making the buffer, unless it would have to be cleared on each \
             pass anyway. Inside a kernel, an estimate of 60 ns for each block. It ranks by its \
             share of the bytes that a step takes, if that is greater.",
    before: "for weight in weights:\n    scratch = torch.zeros(8192, 256)\n    torch.mm(x, weight, out=scratch[: len(x)])",
    after: "scratch = torch.empty(8192, 256)\nfor weight in weights:\n    torch.mm(x, weight, out=scratch[: len(x)])",
};

const LEAST_BUFFER_BYTES: u64 = 4 << 10;
const MAX_KEEPERS: usize = 1 << 12;
/// About what the system's allocator takes to hand out a block and to take it back.
const BLOCK_NS: u64 = 60;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// The program makes a buffer.
    Buffer,
    /// A kernel takes a workspace for each matrix of its batch.
    PerMatrix,
    /// A kernel takes one on each pass of the program's loop.
    PerCall,
}

#[derive(Default)]
struct Detail {
    bytes: u64,
    the_loop: Option<Level>,
    /// Whether something reads what a buffer was filled with at first.
    needs_clearing: bool,
    /// The buffers that were scratch, and whether any was not.
    buffers: u64,
    is_sometimes_kept: bool,
    is_on_device: bool,
    /// The sites that make the buffers, each with the size of its latest.
    sizes: BTreeMap<SiteKey, u64>,
}

/// The last buffer that a site made.
#[derive(Default)]
struct Last {
    entries: Entries,
    bytes: u64,
    /// How many of the loops around it, from the outermost, have seen its size change.
    unsteady_loops: usize,
}

#[derive(Default)]
pub(super) struct AllocsInLoops {
    last: BTreeMap<SiteKey, Last>,
    /// The sites that have made a buffer which was no scratch, outside the steps that are judged.
    keepers: BTreeSet<SiteKey>,
    causes: BTreeMap<(Kind, Line), Cause<Detail>>,
}

impl Detector for AllocsInLoops {
    /// A variable holds its buffer until the next step binds it anew.
    fn can_judge(&self, graph: &Graph) -> bool {
        graph.precedes_a_step || !graph.stretch.is_step()
    }

    fn note_callers(&mut self, graph: &Graph, _: &Definitions) {
        let mut next = BTreeMap::new();
        for (position, node) in graph.nodes.iter().enumerate().rev() {
            let is_buffer = node.flags.contains(OpFlags::BLANK) && node.phase != Phase::Backward;
            // A site's last buffer may outlive its loop.
            if let Some(site) = node.site().filter(|_| is_buffer)
                && let Some(next) = next.insert(site, position)
                && self.keepers.len() < MAX_KEEPERS
                && use_of_buffer(graph, position, next).is_none()
            {
                self.keepers.insert(site);
            }
        }
    }

    fn review(&mut self, graph: &Graph, definitions: &Definitions) {
        let (mut buffers, mut calls) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (position, node) in graph.nodes.iter().enumerate() {
            let Some(site) = node.site().filter(|_| node.phase != Phase::Backward) else {
                continue;
            };
            let is_buffer = node.flags.contains(OpFlags::BLANK)
                && node.bytes() >= LEAST_BUFFER_BYTES
                && !definitions.is_inside_framework(node.stack);
            match workspace(node) {
                _ if is_buffer => {
                    // One hoisted buffer would serve all of a line's callers, so they count together.
                    let call = definitions
                        .own_location(node.stack)
                        .map(|at| (at.file, at.line, at.column));
                    buffers.entry(call).or_default().push(position);
                }
                Some(workspace) if is_per_matrix(node, workspace) => {
                    self.count_workspace(Kind::PerMatrix, graph, node, None, definitions);
                }
                Some(_) => calls.entry(site).or_default().push(position),
                _ => {}
            }
        }
        for positions in buffers.into_values() {
            self.review_buffers(graph, &positions, definitions);
        }
        for (site, positions) in calls {
            let levels = definitions.levels(site.stack);
            let Some(level) = loop_over_a_batch(graph, &positions, &levels) else { continue };
            let the_loop = levels.get(level).copied();
            for &position in &positions[1..] {
                self.count_workspace(
                    Kind::PerCall,
                    graph,
                    &graph.nodes[position],
                    the_loop,
                    definitions,
                );
            }
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        judge.require_steps(Rule::AllocInLoop, 1);
        let definitions = judge.definitions;
        let line = |site: &SiteKey| Line::of(Some(site.stack), definitions);
        let kept: BTreeSet<_> = self.keepers.iter().filter_map(line).collect();
        let causes = self.causes.iter().filter(|((kind, line), cause)| {
            *kind != Kind::Buffer || !kept.contains(line) && suits_all_callers(cause, definitions)
        });
        causes.filter_map(|(&(kind, _), cause)| finding(kind, cause, judge)).collect()
    }
}

/// Whether one buffer above the loop would do. Callers may ask for different sizes only if the loop
/// is in the function that makes the buffer, so that each call makes its own.
fn suits_all_callers(cause: &Cause<Detail>, definitions: &Definitions) -> bool {
    let Detail { sizes, the_loop, .. } = &cause.detail;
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
    ) -> Option<&mut Cause<Detail>> {
        let cause = tally::entry(&mut self.causes, (kind, Line::of(node.stack, definitions)?))?;
        cause.detail.is_on_device |= !node.is_on_host();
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
        (cause.detail.bytes, cause.detail.the_loop) = (bytes, the_loop);
        let (paid_ns, absorbed_ns) =
            (((count - pooled) * BLOCK_NS).min(node.duration_ns), pooled * BLOCK_NS);
        cause.charge(
            graph,
            node,
            Cost {
                ops: count,
                paid_ns,
                absorbed_ns,
                bytes: bytes.saturating_mul(count),
                includes_backward: false,
            },
        );
    }

    fn review_buffers(&mut self, graph: &Graph, positions: &[usize], definitions: &Definitions) {
        for (index, &position) in positions.iter().enumerate() {
            let node = &graph.nodes[position];
            let Some(site) = node.site() else { continue };
            let levels = definitions.levels(site.stack);
            let Some(last) = tally::entry(&mut self.last, site) else { return };
            // With the innermost frame alone, every loop in sight is taken to have gone round.
            let shared = nesting::innermost_shared(&last.entries, &node.entries)
                .or(levels.len().checked_sub(1).filter(|_| node.entries.is_empty()));
            let is_alike = last.bytes == node.bytes();
            if !is_alike && last.bytes > 0 {
                last.unsteady_loops = last.unsteady_loops.max(shared.map_or(0, |level| level + 1));
            }
            (last.entries, last.bytes) = (node.entries.clone(), node.bytes());
            let the_loop = levels.get(last.unsteady_loops).copied();

            let next = positions.get(index + 1).copied();
            let Some(cause) = self.cause(Kind::Buffer, node, definitions) else { return };
            cause.detail.the_loop = the_loop;
            if let Some(bytes) = tally::entry(&mut cause.detail.sizes, site) {
                *bytes = node.bytes();
            }
            match use_of_buffer(graph, position, next.unwrap_or(usize::MAX)) {
                Some(needs_clearing) if is_alike && shared.is_some() => {
                    let detail = &mut cause.detail;
                    (detail.bytes, detail.buffers) = (node.bytes(), detail.buffers + 1);
                    detail.needs_clearing |= needs_clearing;
                    let saved_ns = if needs_clearing {
                        BLOCK_NS.min(node.duration_ns)
                    } else {
                        node.duration_ns
                    };
                    cause.charge(graph, node, Cost::paid(saved_ns, node.bytes()));
                }
                // A program's last buffer may outlive its loop.
                None if next.is_some() || graph.stretch.is_step() => {
                    cause.detail.is_sometimes_kept = true;
                }
                _ => {}
            }
        }
    }
}
