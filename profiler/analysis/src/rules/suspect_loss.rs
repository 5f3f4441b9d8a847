//! The rule `suspect-loss`: a loss that compares every pair by accident, or that is given probabilities.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_frameworks::losses;
use dltop_trace::{Phase, TensorFlags};
use serde::Serialize;

use super::learning::{SAVING, has_onset};
use super::tally::{self, Line};
use super::{Detector, FindingBuilder, Lifetime, Needs, Page, Rule, Spec};
use crate::finding::Details;
use crate::graph::{Graph, Node, Operand, SiteKey, UseFlags};
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Advice, Definitions, Finding, Place};

const RULE: Rule = Rule(&Spec { needs: Needs::OPS, ..Spec::of_training(PAGE, "loss") });

const PAGE: Page = Page {
    name: "suspect-loss",
    about: "A loss is given the wrong shape, or probabilities in place of logits.",
    needs: "One backward pass",
    fires: "A column `[n, 1]` meets a vector `[n]`, and the `[n, n]` distances or products go by sums alone into \
            a mean or a sum that is differentiated. Or a softmax or a sigmoid feeds a loss that applies its own.",
    quiet: "Pairs that are weighted, masked or passed through any other function, as in a ranking loss. \
            Pairs of one tensor with itself, and a row that is made a row on purpose, as `[1, n]`.",
    saving: SAVING,
    before: "loss = (model(x) - target).square().mean()",
    after: "loss = (model(x).squeeze(1) - target).square().mean()",
};

/// How many ops are followed from the pairs towards their total.
const MAX_OPS: usize = 16;

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "cause", rename_all = "kebab-case")]
enum Mistake {
    Broadcast {
        length: u64,
    },
    Probabilities {
        loss: Arc<str>,
        expects: &'static str,
        given: Arc<str>,
        given_site: Option<Place>,
    },
}

#[derive(Clone, Default)]
struct Cause {
    details: Option<Suspect>,
    sites: Vec<SiteKey>,
    steps: tally::IntervalCount,
}

#[derive(Clone, Default)]
pub(super) struct SuspectLosses {
    causes: BTreeMap<Line, Cause>,
    /// The step whose graph is closed next.
    step: Option<u64>,
}

impl Detector for SuspectLosses {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, _: &Context) {
        if let Event::StepEnded(step) = event {
            self.step = Some(step.index);
        }
    }

    fn interval_ended(&mut self, graph: &mut Graph, definitions: &Definitions) {
        let is_candidate = |node: &Node| node.phase == Phase::Forward;
        for (position, node) in
            graph.nodes.iter().enumerate().filter(|(_, node)| is_candidate(node))
        {
            let found = broadcast(graph, position, definitions)
                .or_else(|| probabilities(graph, node, definitions));
            if let Some((mistake, other)) = found
                && let Some(cause) = Line::of(node.stack, definitions)
                    .and_then(|it| tally::entry(&mut self.causes, it))
            {
                cause.steps.note(graph.number);
                if cause.details.is_none() {
                    cause.sites = [node, other].iter().filter_map(|it| it.site()).collect();
                    cause.details = Some(Suspect {
                        mistake,
                        first_step: self.step.filter(|_| graph.interval.is_step()),
                    });
                }
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let finding = |cause: &Cause| {
            let lines: Vec<_> =
                cause.sites.iter().map(|site| builder.callers(Some(site.stack))).collect();
            let lines: Vec<_> = lines.iter().map(Vec::as_slice).collect();
            builder.fault(
                RULE,
                (cause.steps.count, cause.details.clone()?),
                &lines,
                cause.sites.clone(),
            )
        };
        self.causes.values().filter_map(finding).collect()
    }
}

fn probabilities<'a>(
    graph: &'a Graph,
    node: &Node,
    definitions: &Definitions,
) -> Option<(Mistake, &'a Node)> {
    let input = node.inputs.first().filter(|it| it.flags.contains(TensorFlags::REQUIRES_GRAD))?;
    let before = &graph.nodes[input.from?];
    let [loss, given] = [node, before].map(|it| definitions.op(it.name));
    let expects = losses::expected_in_place_of(loss, given)
        .filter(|_| node.uses.contains(UseFlags::DIFFERENTIATED))?;
    let given_site = definitions.own_location(before.stack).map(|at| definitions.place(&at));
    Some((
        Mistake::Probabilities {
            loss: loss.trim_end_matches("_nd").into(),
            expects,
            given: given.into(),
            given_site,
        },
        before,
    ))
}

fn broadcast<'a>(
    graph: &'a Graph,
    position: usize,
    definitions: &Definitions,
) -> Option<(Mistake, &'a Node)> {
    let node = &graph.nodes[position];
    let [first, second] = &node.inputs[..] else { return None };
    let length = pairs(first, second)
        .or_else(|| pairs(second, first))
        .filter(|_| first.producer != second.producer)?;
    // Each entry is an op on all the pairs, and whether a distance or a product has been taken by then.
    let (mut pending, mut left) = (vec![(position, false)], MAX_OPS);
    while let Some((at, was_joined)) = pending.pop() {
        left = left.checked_sub(1)?;
        let (next, name) = (&graph.nodes[at], definitions.op(graph.nodes[at].name));
        // A second tensor of all pairs is a weight or a mask, which only a loss over pairs has.
        let full = next
            .inputs
            .iter()
            .filter(|it| *it.tensor.shape == [length, length] && !it.tensor.strides.contains(&0));
        let is_weighted = full.clone().zip(full.skip(1)).any(|(a, b)| a.producer != b.producer);
        let joins = losses::is_distance(name)
            || losses::is_magnitude(name)
            || name == "mul" && next.inputs.len() == 2;
        let is_total = next.elements() == 1 && (joins || losses::is_total(name));
        if is_weighted || !(joins || is_total || losses::is_linear(name)) {
            continue;
        }
        if is_total && (was_joined || joins) && next.uses.contains(UseFlags::DIFFERENTIATED) {
            return Some((Mistake::Broadcast { length }, node));
        }
        let readers = graph
            .readers(at)
            .map(|(it, _)| it)
            .filter(|&it| !is_total && graph.nodes[it].phase == Phase::Forward);
        pending.extend(readers.map(|it| (it, was_joined || joins)));
    }
    None
}

/// The length of a column and a vector that broadcast into all their pairs. Torch's own losses expand them first.
fn pairs(column: &Operand, vector: &Operand) -> Option<u64> {
    let (column, vector) = (&column.tensor, &vector.tensor);
    let length = match (&column.shape[..], &vector.shape[..]) {
        (&[rows, 1], &[length]) if rows == length => length,
        (&[rows, columns], other) if rows == columns && other == [rows, columns] => {
            let repeats = |strides: &[i64], axis: usize| {
                strides.get(axis) == Some(&0) && strides.get(1 - axis) != Some(&0)
            };
            (repeats(&column.strides, 1) && repeats(&vector.strides, 0)).then_some(rows)?
        }
        _ => return None,
    };
    (length > 1).then_some(length)
}

#[derive(Clone, Debug, Serialize)]
struct Suspect {
    #[serde(flatten)]
    mistake: Mistake,
    first_step: Option<u64>,
}

has_onset!(Suspect);

impl Details for Suspect {
    fn advice(&self, finding: &Finding) -> Advice {
        let advice = match &self.mistake {
            Mistake::Broadcast { length: n } => Advice::new(
                format!("the loss compares every pair of a column [{n}, 1] and a vector [{n}]"),
                format!("broadcasts to [{n}, {n}]"),
            )
            .help("give both the same shape", "give both the same shape, as by `squeeze(1)` on the column: each row now meets every other row's value"),
            Mistake::Probabilities { loss, expects, given, given_site } => {
                let change = if *expects == "logits" { "leave out" } else { "use `log_softmax` in place of" };
                let site = given_site.as_ref().filter(|it| !it.same_line(&finding.site().place));
                Advice::new(format!("`{loss}` is given the result of `{given}`, and expects {expects}"), format!("expects {expects}"))
                    .mark(site, "makes probabilities")
                    .help(format!("pass {expects}"), format!("{change} that `{given}` in training, so that the loss gets {expects}"))
            }
        };
        let since =
            self.first_step.map(|step| format!(", from step {step} on")).unwrap_or_default();
        advice
            .note("evidence", format!("it was differentiated in {}{since}", finding.periods_seen()))
    }
}
