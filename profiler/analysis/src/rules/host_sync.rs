//! The rule `host-sync`: many reads of single numbers, which could be one.

use std::collections::BTreeMap;

use dltop_trace::{OpFlags, Phase, StackId};
use foldhash::HashSet;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Line};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::{Graph, Node};
use crate::nesting::{self, Level};
use crate::{Advice, Finding, Remedy, Rule, text};

pub(super) const PAGE: Page = Page {
    name: "host-sync",
    about: "Many numbers are read from the device one by one.",
    fires: "A loop inside the step, or a run of lines, reads six numbers or more by `item`, `float` \
            or a test, and none needs an earlier one. On a GPU each read waits for all the \
            work queued before it.",
    quiet: "One read a step. A loop that a read can end, as a convergence test does. A number that \
            goes back into the next pass. The framework's own optimisers, data loading, and \
            tensors that stay on the host while the model is on a GPU.",
    saving: "The measured time of all reads but one. On a CPU that is next to nothing. On a GPU it \
             includes the wait for queued work, so it is an upper bound.",
    before: "squared = sum(g.norm().item() ** 2 for g in grads)",
    after: "squared = torch.stack([g.norm() for g in grads]).square().sum().item()",
};

const LEAST_READS: usize = 6;

#[derive(Default)]
struct Detail {
    the_loop: Option<Level>,
    is_on_host: bool,
}

/// Where the numbers that a loop reads come from.
#[derive(Default)]
struct Sources {
    /// Some pass builds on the tensors of an earlier one.
    earlier_pass: bool,
    /// Some pass takes a new tensor from the program, which may hold a number that it has read.
    program: bool,
    /// They sum up data, and are not counters or random draws.
    data: bool,
}

#[derive(Default)]
pub(super) struct HostSyncs {
    causes: BTreeMap<Line, Cause<Detail>>,
    has_a_device: bool,
}

impl Detector for HostSyncs {
    fn can_judge(&self, graph: &Graph) -> bool {
        graph.stretch.is_step()
    }

    fn review(&mut self, graph: &Graph, definitions: &Definitions) {
        let mut by_site = BTreeMap::<_, Vec<usize>>::new();
        for (position, node) in graph.nodes.iter().enumerate() {
            self.has_a_device |= !node.is_on_host();
            let is_own = || {
                node.phase == Phase::Forward
                    || node.phase == Phase::Optimizer
                        && !definitions.is_inside_framework(node.stack)
            };
            if let Some(site) =
                node.site().filter(|_| node.flags.contains(OpFlags::HOST_READ) && is_own())
            {
                by_site.entry(site).or_default().push(position);
            }
        }
        // The reads that a function makes a few to a line.
        let mut in_a_row = BTreeMap::<_, Vec<usize>>::new();
        for (site, reads) in by_site {
            let frame = definitions.own_frames(Some(site.stack)).next().copied();
            if reads.len() >= LEAST_READS {
                self.review_loop(graph, site.stack, &reads, definitions);
            } else if let Some(frame) =
                frame.filter(|_| !is_a_test(&graph.nodes[reads[0]], definitions))
            {
                in_a_row.entry((frame.caller, frame.location.function)).or_default().extend(reads);
            }
        }
        for mut reads in in_a_row.into_values().filter(|reads| reads.len() >= LEAST_READS) {
            reads.sort_unstable();
            if let Sources { data: true, program: false, earlier_pass: false } =
                sources(graph, &reads)
            {
                self.count(graph, &reads, None, definitions);
            }
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        let causes =
            self.causes.values().filter(|cause| !(self.has_a_device && cause.detail.is_on_host));
        causes.filter_map(|cause| finding(cause, judge)).collect()
    }
}

impl HostSyncs {
    fn review_loop(
        &mut self,
        graph: &Graph,
        stack: StackId,
        reads: &[usize],
        definitions: &Definitions,
    ) {
        let (first, last) = (&graph.nodes[reads[0]], &graph.nodes[reads[reads.len() - 1]]);
        let levels = definitions.levels(stack);
        let is_inner =
            |level: &&Level| !graph.stretch.step_loops.iter().any(|outer| outer.is(level));
        let outermost = nesting::innermost_shared(&first.entries, &last.entries).unwrap_or(0);
        let loops: Vec<_> = levels.iter().skip(outermost).filter(is_inner).collect();
        // With no loop in sight, a built-in such as `map` makes the reads.
        if loops.is_empty() && definitions.is_inside_framework(Some(stack))
            || loops.iter().any(|level| definitions.may_stop_early(level))
        {
            return;
        }
        let sources = sources(graph, reads);
        if sources.data
            && !sources.program
            && (!sources.earlier_pass || only_collects(first, definitions))
        {
            self.count(graph, reads, loops.first().map(|level| **level), definitions);
        }
    }

    fn count(
        &mut self,
        graph: &Graph,
        reads: &[usize],
        the_loop: Option<Level>,
        definitions: &Definitions,
    ) {
        let first = &graph.nodes[reads[0]];
        let line = Line::of(first.stack, definitions);
        let Some(cause) = line.and_then(|line| tally::entry(&mut self.causes, line)) else {
            return;
        };
        cause.detail = Detail { the_loop, is_on_host: first.is_on_host() };
        cause.charge(graph, first, Cost::paid(0, 0));
        for node in reads[1..].iter().map(|&position| &graph.nodes[position]) {
            cause.charge(graph, node, Cost::paid(node.duration_ns, 0));
        }
    }
}

fn sources(graph: &Graph, reads: &[usize]) -> Sources {
    let (mut sources, mut seen) = (Sources::default(), HashSet::default());
    let first = reads[0];
    for pair in reads.windows(2) {
        let mut pending = vec![pair[1]];
        while let Some(position) = pending.pop() {
            let node = &graph.nodes[position];
            sources.program |= node.flags.contains(OpFlags::BLANK | OpFlags::IMPURE);
            for edge in &node.inputs {
                // A view of a large tensor shows it by its offset.
                sources.data |= edge.tensor.elements > 1 || edge.offset > 0;
                match edge.from {
                    Some(from) if from > pair[0] => {
                        pending.extend(seen.insert(from).then_some(from));
                    }
                    Some(from) => sources.earlier_pass |= from > first,
                    None => sources.program |= edge.producer > graph.nodes[first].id,
                }
            }
        }
    }
    sources
}

/// Whether a read's line only adds the number to a sum or a list.
fn only_collects(read: &Node, definitions: &Definitions) -> bool {
    line_holds(read, &[" += ", ".append(", ".push("], definitions) && !is_a_test(read, definitions)
}

fn is_a_test(read: &Node, definitions: &Definitions) -> bool {
    line_holds(read, &["if ", "while ", "assert"], definitions)
}

fn line_holds(node: &Node, signs: &[&str], definitions: &Definitions) -> bool {
    let place = definitions.own_location(node.stack).map(|at| definitions.place(&at));
    place
        .as_ref()
        .and_then(|place| place.text())
        .is_some_and(|line| signs.iter().any(|sign| line.contains(sign)))
}

fn finding(cause: &Cause<Detail>, judge: &mut Judge<'_>) -> Option<Finding> {
    let finding = judge.finding(Rule::HostSync, cause)?;
    let the_loop = cause.detail.the_loop.map(|level| judge.definitions.loop_place(&level));
    let within = the_loop
        .as_ref()
        .map(|at| format!(" in the loop at {}", finding.near(at)))
        .unwrap_or_default();
    let cost = match cause.detail.is_on_host {
        true => {
            "on a CPU these reads cost little; the cost comes on a GPU, where each waits for the device"
        }
        false => "each read waits for the device, so that nothing more is queued meanwhile",
    };
    let advice = Advice {
        title: format!(
            "{} are read one by one in each step",
            text::counted(finding.redundant_ops, "number")
        ),
        label: "reads one number at a time".to_owned(),
        suggestion: format!(
            "keep the values as tensors{within}, then stack or sum them and read the result once"
        ),
        hint: "read them once".to_owned(),
        marks: the_loop
            .iter()
            .map(|at| (at.clone(), "no pass of this loop needs an earlier read".to_owned()))
            .collect(),
        notes: vec![
            ("note", cost.to_owned()),
            (
                "evidence",
                format!(
                    "the source and the dataflow, in {}",
                    text::plural(cause.steps.count, finding.period)
                ),
            ),
        ],
        ..Advice::default()
    };
    Some(Finding { remedy: Remedy::Rewrite(the_loop), advice, ..finding })
}
