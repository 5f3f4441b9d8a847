//! The rule `unused-graph`: activations are saved for a backward pass that never comes.

mod memory;

use std::collections::BTreeMap;

use dltop_trace::{Capabilities, OpFlags, Phase, StackId, TensorFlags};
use foldhash::HashSet;
use serde::Serialize;

use super::callers::Callers;
use super::tally::{self, Cause, Cost};
use super::{Detector, FindingBuilder, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, Node, Operand, UseFlags};
use crate::{Activity, Advice, Finding, Remedy, Site, text};

const RULE: Rule = Rule(&Spec::new(PAGE));

const PAGE: Page = Page {
    name: "unused-graph",
    about: "Activations are saved for a backward pass that never comes.",
    needs: "Three steps",
    fires: "Ops record gradients, no backward pass runs through them, and their graph is freed by \
            the end of the next step. It holds 64 KiB or more that would be freed earlier.",
    quiet: "A graph that `backward` or `autograd.grad` reads. One that is still alive a step later, \
            which is `memory-growth` if it piles up. A line whose other calls in the same step are \
            differentiated, as when the best of several losses is taken.",
    saving: "Memory: how far the peak of those ops' results falls if each is freed after its last \
             reader, down to the peak of the run's other loops. The time of recording is small, and \
             is not counted.",
    before: "model.eval()\nfor x in validation:\n    scores = model(x)",
    after: "model.eval()\nwith torch.no_grad():\n    for x in validation:\n        scores = model(x)",
};

const MIN_BYTES: u64 = 64 << 10;
const MIN_GRAPHS: u64 = 2;
const MAX_STACKS: usize = 1 << 17;

#[derive(Clone, Default)]
struct State {
    graphs: u64,
    held_bytes: u64,
    /// Whether its first op was differentiated in a step in which it was also not.
    is_needed_by_chance: bool,
}

#[derive(Clone, Default)]
pub(super) struct UnusedGraphs {
    /// By the stack of a graph's first op.
    causes: BTreeMap<StackId, Cause<State>>,
    /// The stacks of the ops that a backward pass has ever run through.
    differentiated: HashSet<StackId>,
}

impl Detector for UnusedGraphs {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn note_callers(&mut self, graph: &Graph, _: &Definitions) {
        if self.differentiated.len() < MAX_STACKS {
            self.differentiated.extend(differentiated_stacks(graph));
        }
    }

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        self.note_callers(graph, definitions);
        let mut in_this_step: Option<HashSet<_>> = None;
        for nodes in unused_graphs(graph) {
            let held_bytes = memory::held_bytes(graph, &nodes);
            let Some(first) = graph.nodes[nodes[0]].stack.filter(|_| held_bytes >= MIN_BYTES)
            else {
                continue;
            };
            let Some(cause) = tally::entry(&mut self.causes, first) else { continue };
            let used = in_this_step.get_or_insert_with(|| differentiated_stacks(graph).collect());
            cause.state.is_needed_by_chance |= used.contains(&first);
            cause.state.graphs += 1;
            cause.state.held_bytes = cause.state.held_bytes.max(held_bytes);
            for node in nodes.into_iter().map(|position| &graph.nodes[position]) {
                cause.charge(graph, node, Cost::paid(0, node.bytes()));
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder
            .scale
            .capabilities
            .contains(Capabilities::ALLOCATIONS | Capabilities::EVERY_READ)
        {
            builder.unchecked.push((RULE, "the trace does not show when each tensor is freed"));
            return Vec::new();
        }
        // The run's peak falls no further than to that of a loop with no such graph. Its first step
        // may still hold one of the loop before.
        let is_clean =
            |it: &&Activity| self.causes.values().all(|cause| cause.activity != Some(it.id));
        let usual_peak = |activity: &Activity| {
            let captured = activity.timeline.iter().filter(|step| !step.is_skipped);
            let mut peaks: Vec<_> = captured.map(|step| step.peak_bytes).collect();
            peaks.sort_unstable();
            peaks.get(peaks.len() / 2).copied().unwrap_or(0)
        };
        let floor = builder.activities.iter().filter(is_clean).map(usual_peak).max().unwrap_or(0);
        let finding = |(first, cause): (&StackId, &Cause<State>)| {
            let State { graphs, held_bytes, is_needed_by_chance } = cause.state;
            if graphs < MIN_GRAPHS || is_needed_by_chance {
                return None;
            }
            let also_trains = self.differentiated.contains(first);
            let details = Unused { held_bytes, graphs, also_trains };
            let finding = builder.finding_without_claim(RULE, cause, details)?;
            let own = builder.activities.iter().filter(|it| finding.activities.contains(&it.id));
            let room = own.map(|it| it.peak_bytes.saturating_sub(floor)).max().unwrap_or(u64::MAX);
            let saved = held_bytes.min(room) as f64;
            let mut finding = builder.move_to_calls(finding, cause);
            self.spare_the_training(&mut finding, *first, builder);
            Some(Finding {
                remedy: Remedy::NoGrad { is_conditional: also_trains },
                memory_share: (saved / builder.scale.peak_bytes.max(1) as f64).min(1.0),
                redundant_bytes: saved,
                ..finding
            })
        };
        self.causes.iter().filter_map(finding).collect()
    }
}

impl UnusedGraphs {
    /// If training runs the same lines, moves a finding out to the call that only it makes.
    fn spare_the_training(
        &self,
        finding: &mut Finding,
        first: StackId,
        builder: &FindingBuilder<'_>,
    ) {
        let definitions = builder.definitions;
        let line = definitions.own_location(Some(first));
        let same_line =
            self.differentiated.iter().filter(|&&it| definitions.own_location(Some(it)) == line);
        let callers = Callers::new(same_line.copied(), definitions, builder.scale.capabilities);
        let Some(caller) = callers.parting_frame(first, definitions) else { return };
        let stack = definitions.own_places(caller.id);
        if stack.len() < finding.stack.len() {
            finding.sites =
                vec![Site { place: definitions.place(&caller.location), ..finding.site().clone() }];
            finding.user_sites = definitions.user_places([caller.id].into_iter());
            finding.user_site = finding.user_sites.first().cloned();
            finding.stack = stack;
        }
    }
}

fn differentiated_stacks(graph: &Graph) -> impl Iterator<Item = StackId> {
    let differentiated = |node: &&Node| node.uses.contains(UseFlags::DIFFERENTIATED);
    graph.nodes.iter().filter(differentiated).filter_map(|node| node.stack)
}

/// The connected parts of a step's autograd graph that were freed with no backward pass, each in order.
fn unused_graphs(graph: &Graph) -> Vec<Vec<usize>> {
    let carries = |edge: &Operand| edge.flags.contains(TensorFlags::REQUIRES_GRAD);
    let records = |node: &Node| node.phase == Phase::Forward && node.needs_gradient();
    let mut is_unused = vec![false; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev().filter(|(_, it)| records(it)) {
        // The backward pass of some ops, such as `add`, runs no op. Their readers show it.
        let feeds_a_used_op = graph.readers(position).any(|(at, edge)| {
            let reader = &graph.nodes[at];
            carries(edge) && (records(reader) && !is_unused[at] || reader.phase == Phase::Backward)
        });
        is_unused[position] = !feeds_a_used_op
            && node.inputs.iter().any(carries)
            && !node.uses.intersects(UseFlags::DIFFERENTIATED | UseFlags::CARRIES_A_GRAPH)
            && !node.flags.contains(OpFlags::OPAQUE);
    }
    let mut parts = Vec::new();
    for start in 0..graph.nodes.len() {
        let (mut part, mut next) = (Vec::new(), Vec::from_iter(is_unused[start].then_some(start)));
        while let Some(position) = next.pop() {
            if std::mem::take(&mut is_unused[position]) {
                part.push(position);
                let sources = graph.nodes[position].inputs.iter();
                let sources = sources.filter_map(|edge| Some((edge.from?, edge)));
                let joined = sources.chain(graph.readers(position));
                next.extend(joined.filter(|(_, edge)| carries(edge)).map(|(at, _)| at));
            }
        }
        // While what it has saved is alive, its backward pass may yet come.
        let is_alive = |&position: &usize| {
            graph.nodes[position].held_bytes > 0
                && graph
                    .readers(position)
                    .any(|(at, edge)| carries(edge) && records(&graph.nodes[at]))
        };
        let alive: u64 =
            part.iter().filter(|it| is_alive(it)).map(|&it| graph.nodes[it].bytes()).sum();
        let all: u64 = part.iter().map(|&position| graph.nodes[position].bytes()).sum();
        // A variable or a list may keep the detached scores, which are little beside the rest.
        if alive * 10 < all {
            part.sort_unstable();
            parts.push(part);
        }
    }
    parts
}

#[derive(Clone, Debug, Serialize)]
struct Unused {
    held_bytes: u64,
    graphs: u64,
    /// Whether the same calls are differentiated in other steps.
    also_trains: bool,
}

impl Details for Unused {
    fn advice(&self, finding: &Finding) -> Advice {
        let idioms = finding.framework().idioms();
        let suggestion = match self.also_trains {
            true => format!(
                "run it under `{}` in the steps that do not train, as other steps need its graph",
                idioms.no_grad
            ),
            false => format!("run it under `{}`; `eval()` leaves gradients on", idioms.no_grad),
        };
        let evidence = format!(
            "{} were freed, and no backward pass had read them",
            text::plural(self.graphs, "graph")
        );
        Advice::new(
            "activations are saved for a backward pass that never comes",
            format!("its graph holds {}", text::bytes(self.held_bytes as f64)),
        )
        .help("turn gradients off", suggestion)
        .note("evidence", evidence)
    }
}
