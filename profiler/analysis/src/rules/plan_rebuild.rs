//! The rule `plan-rebuild`: an op that works out the same plan again and again.

use std::collections::BTreeMap;

use dltop_trace::{Phase, Plan, PlanOrigin};
use foldhash::HashSet;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Line};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::{Graph, Node};
use crate::{Advice, Finding, Rule, text};

pub(super) const PAGE: Page = Page {
    name: "plan-rebuild",
    about: "An op works out the same plan again and again.",
    fires: "One line asks, 32 times or more in a step, for a plan that the step has had before: \
            one for the same op, parameters, type, shape, strides, device and number of threads.",
    quiet: "Calls whose signatures differ. A line that plans only a few times a step. PyTorch, \
            whose plans are not seen.",
    saving: "The measured time of each needless build, backward ones included. With the plan \
             cache on, the time that the plan took when it was built.",
    before: "for row in 0..rows {\n    all.push(scores.narrow(0, row, 1)?.softmax()?);\n}",
    after: "let all = scores.softmax()?;",
};

const LEAST_REBUILDS: usize = 32;

#[derive(Default)]
struct Detail {
    /// Whether the plan cache was on, and had let go of the plan.
    was_evicted: bool,
}

#[derive(Default)]
pub(super) struct PlanRebuilds {
    causes: BTreeMap<Line, Cause<Detail>>,
}

impl Detector for PlanRebuilds {
    fn review(&mut self, graph: &Graph, definitions: &Definitions) {
        let (mut seen, mut by_line) = (HashSet::default(), BTreeMap::<_, Vec<_>>::new());
        for node in &graph.nodes {
            if let Some(plan) = node.plan.filter(|plan| !seen.insert(plan.signature))
                && let Some(line) = Line::of(node.stack, definitions)
            {
                by_line.entry(line).or_default().push((node, plan));
            }
        }
        for (line, rebuilds) in by_line {
            let called = rebuilds.iter().filter(|(node, _)| node.phase != Phase::Backward);
            if called.count() >= LEAST_REBUILDS
                && let Some(cause) = tally::entry(&mut self.causes, line)
            {
                for (node, plan) in rebuilds {
                    cause.detail.was_evicted |= plan.origin == PlanOrigin::Miss;
                    cause.charge(graph, node, cost(node, plan));
                }
            }
        }
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        self.causes.values().filter_map(|cause| finding(cause, judge)).collect()
    }
}

fn cost(node: &Node, plan: Plan) -> Cost {
    let cost = match plan.origin {
        PlanOrigin::Hit => Cost::absorbed(plan.build_ns, 0),
        _ => Cost::paid(plan.build_ns.min(node.duration_ns), 0),
    };
    Cost { includes_backward: node.phase == Phase::Backward, ..cost }
}

fn finding(cause: &Cause<Detail>, judge: &mut Judge<'_>) -> Option<Finding> {
    let finding = judge.finding(Rule::PlanRebuild, cause)?;
    let (suggestion, hint) = match cause.detail.was_evicted {
        _ if finding.is_absorbed() => {
            ("nothing, while the plan cache is on: it builds each plan once", "keep the plan")
        }
        true => (
            "the step has more signatures than the plan cache holds: raise `set_plan_capacity`, or pad to fewer shapes",
            "keep more plans",
        ),
        false => (
            "turn the plan cache on (`plans` in DLTOP_OPTIMIZE), or make one call for the whole batch if the calls do not build on each other",
            "keep the plan",
        ),
    };
    let (op, times) = (&finding.site().op, text::times(finding.redundant_ops));
    let steps = text::plural(cause.steps.count, "step");
    let advice = Advice {
        title: format!("`{op}` needs a plan that it has had before, {times} per step"),
        label: "has the signature of an earlier call".to_owned(),
        suggestion: suggestion.to_owned(),
        hint: hint.to_owned(),
        notes: vec![("evidence", format!("the runtime's own signatures, in {steps}"))],
        absorber: "the plan cache",
        ..Advice::default()
    };
    Some(Finding { advice, ..finding })
}
