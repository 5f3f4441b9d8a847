//! The rule `growing-concat`: a concatenation that copies its own ever longer result.

use std::collections::BTreeMap;

use dltop_trace::{NameId, OpFlags, OpId, Phase};
use foldhash::HashMap;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Line, part_of};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::{Fate, Graph, Node};
use crate::nesting::{self, Entries, Level};
use crate::{Advice, Finding, Remedy, Rule, text};

pub(super) const PAGE: Page = Page {
    name: "growing-concat",
    about: "A concatenation copies its own ever longer result.",
    fires: "A `cat` is given the whole of its own last result, six times in a row or more, and \
            that has passed 64 KiB. The copying then grows with the square of the passes.",
    quiet: "A window that drops its oldest part. Layers that each add to their input, as in a \
            DenseNet. A result that needs a gradient and is read as it grows.",
    saving: "The part of the op's measured time that goes to copying the old result, or 40% of \
             that if it is read as it grows, and then nothing under 1 MiB. It grows with the \
             length of the run.",
    before: "for batch in loader:\n    scores = torch.cat([scores, model(batch)])",
    after: "parts = [model(batch) for batch in loader]\nscores = torch.cat(parts)",
};

const LEAST_LINKS: u64 = 6;
const LEAST_BYTES: u64 = 64 << 10;

/// Slices of one buffer cost more ops, and its readers lose the cache that the copy had warmed.
const BUFFER_SAVES: f64 = 0.4;
/// Below this size, that costs as much as the copy.
const LEAST_BUFFER_BYTES: u64 = 1 << 20;

/// A result that the next concatenation may take up.
struct Link {
    line: Line,
    scope: Option<NameId>,
    entries: Entries,
    elements: u64,
    /// The concatenations that have led to it.
    length: u64,
    /// Whether anything else has read it.
    is_read: bool,
    graph: u64,
}

#[derive(Clone, Default)]
struct Detail {
    longest: u64,
    largest_bytes: u64,
    the_loop: Option<Level>,
    is_a_window: bool,
    is_read_as_it_grows: bool,
    needs_gradient: bool,
}

impl Detail {
    fn is_waste(&self) -> bool {
        // Writing into one buffer would spoil what autograd has saved of it.
        let has_no_remedy = self.is_read_as_it_grows && self.needs_gradient;
        self.longest >= LEAST_LINKS
            && self.largest_bytes >= LEAST_BYTES
            && !self.is_a_window
            && !has_no_remedy
    }
}

#[derive(Default)]
pub(super) struct GrowingConcats {
    links: HashMap<OpId, Link>,
    causes: BTreeMap<Line, Cause<Detail>>,
}

impl Detector for GrowingConcats {
    fn review(&mut self, graph: &Graph, definitions: &Definitions) {
        let is_concat =
            |node: &Node| node.flags.contains(OpFlags::CONCAT) && node.phase != Phase::Backward;
        for (position, node) in graph.nodes.iter().enumerate().filter(|(_, node)| is_concat(node)) {
            let Some(line) = Line::of(node.stack, definitions) else { continue };
            let length = self.extend(graph, node, line, definitions);
            let is_read = node.fate.intersects(Fate::ESCAPED | Fate::READ_OUTSIDE)
                || graph
                    .readers(position)
                    .any(|(reader, _)| graph.nodes[reader].stack != node.stack);
            let (scope, entries, elements) = (node.scope, node.entries.clone(), node.elements());
            self.links.insert(
                node.id,
                Link { line, scope, entries, elements, length, is_read, graph: graph.number },
            );
        }
        self.links.retain(|_, link| link.graph + 2 > graph.number);
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        let growing: Vec<_> =
            self.causes.iter().filter(|(_, cause)| cause.detail.is_waste()).collect();
        // Keys and values, or scores and labels, grow on neighbouring lines and are mended together.
        let together = growing.chunk_by(|(a, first), (b, second)| {
            a.adjoins(**b) && first.detail.the_loop == second.detail.the_loop
        });
        let merge = |causes: &[(&Line, &Cause<Detail>)]| {
            let mut merged = causes[0].1.clone();
            for (_, cause) in &causes[1..] {
                merged.sites.extend(cause.sites.clone());
                merged.detail.is_read_as_it_grows |= cause.detail.is_read_as_it_grows;
            }
            merged
        };
        together.filter_map(|causes| finding(&merge(causes), judge)).collect()
    }
}

impl GrowingConcats {
    /// Counts a concatenation if it takes up one of its own results, and gives its chain's length.
    fn extend(&mut self, graph: &Graph, node: &Node, line: Line, definitions: &Definitions) -> u64 {
        let own = node.inputs.iter().find_map(|edge| {
            let link = self.links.get(&edge.producer)?;
            (link.line == line && link.scope == node.scope).then_some((edge, link))
        });
        let Some((edge, link)) = own else { return 0 };
        let Some(cause) = tally::entry(&mut self.causes, line) else { return 0 };
        let detail = &mut cause.detail;
        if edge.tensor.elements < link.elements || node.elements() <= link.elements {
            detail.is_a_window = true;
            return 0;
        }
        let levels = node.stack.map(|stack| definitions.levels(stack)).unwrap_or_default();
        let level =
            nesting::innermost_shared(&link.entries, &node.entries).or(levels.len().checked_sub(1));
        detail.the_loop = level.and_then(|level| levels.get(level)).copied();
        detail.longest = detail.longest.max(link.length + 1);
        detail.largest_bytes = detail.largest_bytes.max(node.bytes());
        detail.is_read_as_it_grows |= link.is_read;
        detail.needs_gradient |= node.needs_gradient();
        let gain = match link.is_read {
            true if node.bytes() < LEAST_BUFFER_BYTES => 0.0,
            true => BUFFER_SAVES,
            false => 1.0,
        };
        let saved = link.elements as f64 / node.elements() as f64 * gain;
        cause.charge(graph, node, Cost::paid(part_of(node.duration_ns, saved), edge.tensor.bytes));
        link.length + 1
    }
}

fn finding(cause: &Cause<Detail>, judge: &mut Judge<'_>) -> Option<Finding> {
    let detail = &cause.detail;
    let finding = judge.finding(Rule::GrowingConcat, cause)?;
    let the_loop = detail.the_loop.map(|level| judge.definitions.loop_place(&level));
    let loop_name = the_loop
        .as_ref()
        .map_or("the loop".to_owned(), |at| format!("the loop at {}", finding.near(at)));
    let (op, largest) = (&finding.site().op, text::bytes(detail.largest_bytes as f64));
    let (suggestion, hint) = match detail.is_read_as_it_grows {
        true => (
            format!(
                "make the whole buffer before {loop_name}, write each part into its slice, and read a view of what is filled; that needs a bound on the length"
            ),
            "fill one buffer",
        ),
        false => (
            format!("append the parts to a list, and `{op}` them once, after {loop_name}"),
            "join the parts once",
        ),
    };
    let advice = Advice {
        title: format!("`{op}` copies all that it has joined so far, on every pass"),
        label: format!("its result has grown to {largest}"),
        suggestion,
        hint: hint.to_owned(),
        marks: the_loop
            .iter()
            .map(|at| (at.clone(), "each pass copies more than the last".to_owned()))
            .collect(),
        notes: vec![(
            "evidence",
            format!(
                "it took up the whole of its own last result {} times in a row",
                detail.longest
            ),
        )],
        ..Advice::default()
    };
    Some(Finding { remedy: Remedy::Rewrite(the_loop), advice, ..finding })
}
