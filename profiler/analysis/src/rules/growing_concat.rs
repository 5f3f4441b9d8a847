//! The rule `growing-concat`: a concatenation that copies its own ever longer result.

use std::collections::BTreeMap;

use dltop_trace::{Capabilities, NameId, OpFlags, OpId, Phase};
use foldhash::HashMap;
use serde::Serialize;

use super::tally::{self, Cause, Cost, Line, fraction_of};
use super::{Detector, FindingBuilder, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, Node, UseFlags};
use crate::nesting::{self, Entries, Level};
use crate::{Advice, Finding, Remedy, text};

const RULE: Rule =
    Rule(&Spec { needs_of_imports: Some(Capabilities::IDENTITY), ..Spec::new(PAGE) });

const PAGE: Page = Page {
    name: "growing-concat",
    about: "A concatenation copies its own ever longer result.",
    needs: "Seven passes",
    fires: "A `cat` is given the whole of its own last result, six times in a row or more, and \
            the result has passed 64 KiB. The copying then grows with the square of the passes.",
    quiet: "A window that drops its oldest part. Layers that each add to their input, as in a \
            DenseNet. A result that needs a gradient and is read as it grows.",
    saving: "The part of the op's measured time that goes to copying the old result. If the result \
             is read as it grows, 40% of that, and nothing while it is under 1 MiB. The saving \
             grows with the length of the run.",
    before: "for batch in loader:\n    scores = torch.cat([scores, model(batch)])",
    after: "parts = [model(batch) for batch in loader]\nscores = torch.cat(parts)",
};

const MIN_LINKS: u64 = 6;
const MIN_BYTES: u64 = 64 << 10;

/// The fraction of the copying time that one buffer saves. Writing slices costs more ops, and the
/// readers lose the CPU cache that the copy had warmed.
const BUFFER_SAVES: f64 = 0.4;
/// Below this size, a buffer saves nothing.
const MIN_BUFFER_BYTES: u64 = 1 << 20;

/// A result that the next concatenation may extend.
#[derive(Clone)]
struct Link {
    line: Line,
    scope: Option<NameId>,
    entries: Entries,
    elements: u64,
    /// How many concatenations have led to it.
    length: u64,
    /// Whether anything else has read it.
    is_read: bool,
    graph: u64,
}

#[derive(Clone, Default)]
struct State {
    max_length: u64,
    max_bytes: u64,
    the_loop: Option<Level>,
    is_a_window: bool,
    is_read_as_it_grows: bool,
    needs_gradient: bool,
}

impl State {
    fn is_waste(&self) -> bool {
        // Writing into one buffer would spoil what autograd has saved of it.
        let has_no_remedy = self.is_read_as_it_grows && self.needs_gradient;
        self.max_length >= MIN_LINKS
            && self.max_bytes >= MIN_BYTES
            && !self.is_a_window
            && !has_no_remedy
    }
}

#[derive(Clone, Default)]
pub(super) struct GrowingConcats {
    links: HashMap<OpId, Link>,
    causes: BTreeMap<Line, Cause<State>>,
}

impl Detector for GrowingConcats {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        let is_concat =
            |node: &Node| node.flags.contains(OpFlags::CONCAT) && node.phase != Phase::Backward;
        for (position, node) in graph.nodes.iter().enumerate().filter(|(_, node)| is_concat(node)) {
            let Some(line) = Line::of(node.stack, definitions) else { continue };
            let length = self.extend(graph, node, line, definitions);
            let is_read = node.uses.intersects(UseFlags::ESCAPED | UseFlags::READ_OUTSIDE)
                || graph
                    .readers(position)
                    .any(|(reader, _)| graph.nodes[reader].stack != node.stack);
            let link = Link {
                line,
                scope: node.scope,
                entries: node.entries.clone(),
                elements: node.elements(),
                length,
                is_read,
                graph: graph.number,
            };
            self.links.insert(node.id, link);
        }
        self.links.retain(|_, link| link.graph + 2 > graph.number);
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let growing: Vec<_> =
            self.causes.iter().filter(|(_, cause)| cause.state.is_waste()).collect();
        // Keys and values, or scores and labels, grow on neighbouring lines and are mended together.
        let together = growing.chunk_by(|(a, first), (b, second)| {
            a.adjoins(**b) && first.state.the_loop == second.state.the_loop
        });
        let merge = |causes: &[(&Line, &Cause<State>)]| {
            let mut merged = causes[0].1.clone();
            for (_, cause) in &causes[1..] {
                merged.sites.extend(cause.sites.clone());
                merged.state.is_read_as_it_grows |= cause.state.is_read_as_it_grows;
            }
            merged
        };
        together.filter_map(|causes| finding(&merge(causes), builder)).collect()
    }
}

impl GrowingConcats {
    /// Counts a concatenation if it extends one of its own results. Returns the chain's length.
    fn extend(&mut self, graph: &Graph, node: &Node, line: Line, definitions: &Definitions) -> u64 {
        let own = node.inputs.iter().find_map(|edge| {
            let link = self.links.get(&edge.producer)?;
            (link.line == line && link.scope == node.scope).then_some((edge, link))
        });
        let Some((edge, link)) = own else { return 0 };
        let Some(cause) = tally::entry(&mut self.causes, line) else { return 0 };
        let state = &mut cause.state;
        if edge.tensor.elements < link.elements || node.elements() <= link.elements {
            state.is_a_window = true;
            return 0;
        }
        let levels = node.stack.map(|stack| definitions.levels(stack)).unwrap_or_default();
        let level =
            nesting::innermost_shared(&link.entries, &node.entries).or(levels.len().checked_sub(1));
        state.the_loop = level.and_then(|level| levels.get(level)).copied();
        state.max_length = state.max_length.max(link.length + 1);
        state.max_bytes = state.max_bytes.max(node.bytes());
        state.is_read_as_it_grows |= link.is_read;
        state.needs_gradient |= node.needs_gradient();
        let gain = match link.is_read {
            true if node.bytes() < MIN_BUFFER_BYTES => 0.0,
            true => BUFFER_SAVES,
            false => 1.0,
        };
        let saved = link.elements as f64 / node.elements() as f64 * gain;
        cause.charge(
            graph,
            node,
            Cost::paid(fraction_of(node.duration_ns, saved), edge.tensor.bytes),
        );
        link.length + 1
    }
}

fn finding(cause: &Cause<State>, builder: &mut FindingBuilder<'_>) -> Option<Finding> {
    let State { max_length, max_bytes, the_loop, is_read_as_it_grows, .. } = cause.state;
    let details = Growth { concatenations: max_length, max_bytes, is_read_as_it_grows };
    Some(Finding {
        remedy: if is_read_as_it_grows { Remedy::Preallocate } else { Remedy::JoinOnce },
        the_loop: builder.loop_place(the_loop),
        ..builder.finding(RULE, cause, details)?
    })
}

#[derive(Clone, Debug, Serialize)]
struct Growth {
    /// How many in a row were given the whole of the last result.
    concatenations: u64,
    max_bytes: u64,
    is_read_as_it_grows: bool,
}

impl Details for Growth {
    fn advice(&self, finding: &Finding) -> Advice {
        let op = finding.op();
        let the_loop = finding.loop_name();
        let advice = Advice::new(
            format!("`{op}` copies all that it has joined so far, on every pass"),
            format!("its result has grown to {}", text::bytes(self.max_bytes as f64)),
        );
        let advice = if self.is_read_as_it_grows {
            let suggestion = format!(
                "allocate the whole buffer before {the_loop}, write each part into its slice, and \
                 read a view of what is filled; that needs a bound on the length"
            );
            advice.help("fill one buffer", suggestion)
        } else {
            let suggestion =
                format!("append the parts to a list, and `{op}` them once, after {the_loop}");
            advice.help("join the parts once", suggestion)
        };
        let times = self.concatenations;
        let evidence = format!("it copied the whole of its own last result {times} times in a row");
        advice
            .mark(finding.the_loop(), "each pass copies more than the last")
            .note("evidence", evidence)
    }
}
