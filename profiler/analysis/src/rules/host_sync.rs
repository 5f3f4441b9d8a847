//! The rule `host-sync`: many reads of single numbers, which could be one.

use std::collections::BTreeMap;

use dltop_trace::{OpFlags, Phase};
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
    fires: "A loop inside the step reads a number on each pass, by `item`, `float` or a test, six \
            times or more, and no pass needs an earlier read. On a GPU each read waits for all the \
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

    fn review(&mut self, graph: &Graph, definitions: &mut Definitions) {
        let mut by_site = BTreeMap::<_, Vec<usize>>::new();
        for (position, node) in graph.nodes.iter().enumerate() {
            self.has_a_device |= !is_on_host(node);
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
        for (site, reads) in by_site.into_iter().filter(|(_, reads)| reads.len() >= LEAST_READS) {
            let (first, last) = (&graph.nodes[reads[0]], &graph.nodes[reads[reads.len() - 1]]);
            let levels = definitions.levels(site.stack);
            let is_inner =
                |level: &&Level| !graph.stretch.step_loops.iter().any(|outer| outer.is(level));
            let outermost = nesting::innermost_shared(&first.entries, &last.entries).unwrap_or(0);
            let loops: Vec<_> = levels.iter().skip(outermost).filter(is_inner).collect();
            let Some(line) = Line::of(first.stack, definitions) else { continue };
            if loops.is_empty() || loops.iter().any(|level| definitions.may_stop_early(level)) {
                continue;
            }
            let sources = sources(graph, &reads);
            if !sources.data
                || sources.program
                || sources.earlier_pass && !only_collects(first, definitions)
            {
                continue;
            }
            let Some(cause) = tally::entry(&mut self.causes, line) else { continue };
            cause.detail = Detail { the_loop: Some(*loops[0]), is_on_host: is_on_host(first) };
            for node in reads[1..].iter().map(|&position| &graph.nodes[position]) {
                cause.charge(graph, node, Cost::paid(node.duration_ns, 0));
            }
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        let causes =
            self.causes.values().filter(|cause| !(self.has_a_device && cause.detail.is_on_host));
        causes.filter_map(|cause| finding(cause, judge)).collect()
    }
}

fn is_on_host(node: &Node) -> bool {
    node.inputs.iter().all(|edge| edge.tensor.is_on_host)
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
                        pending.extend(seen.insert(from).then_some(from))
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
    let place = definitions.own_location(read.stack).map(|at| definitions.place(&at));
    let line = place.as_ref().and_then(|place| place.text()).unwrap_or_default();
    [" += ", ".append(", ".push("].iter().any(|sign| line.contains(sign)) && !line.contains("if ")
}

fn finding(cause: &Cause<Detail>, judge: &mut Judge<'_>) -> Option<Finding> {
    let finding = judge.finding(Rule::HostSync, cause)?;
    let the_loop = judge.definitions.loop_place(&cause.detail.the_loop?);
    let cost = match cause.detail.is_on_host {
        true => {
            "on a CPU these reads cost little; the cost comes on a GPU, where each waits for the device"
        }
        false => "each read waits for the device, so that nothing more is queued meanwhile",
    };
    let advice = Advice {
        title: format!(
            "{} are read one by one in each step",
            text::counted(finding.redundant_ops + 1.0, "number")
        ),
        label: "reads one number on each pass".to_owned(),
        suggestion: format!(
            "keep the values as tensors in the loop at {}, then stack or sum them and read the result once",
            finding.near(&the_loop)
        ),
        hint: "read them once".to_owned(),
        marks: vec![(the_loop.clone(), "no pass of this loop needs an earlier read".to_owned())],
        notes: vec![
            ("note", cost.to_owned()),
            (
                "evidence",
                format!(
                    "the loop's source and its dataflow, in {}",
                    text::plural(cause.steps.count, "step")
                ),
            ),
        ],
        ..Advice::default()
    };
    Some(Finding { remedy: Remedy::Rewrite(Some(the_loop)), advice, ..finding })
}
