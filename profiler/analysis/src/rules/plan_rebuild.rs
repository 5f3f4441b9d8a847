//! The rule `plan-rebuild`: an op that builds the same plan again and again.

use std::collections::BTreeMap;

use dltop_frameworks::Optimization;
use dltop_trace::{Phase, Plan, PlanOrigin};
use foldhash::HashSet;
use serde::Serialize;

use super::tally::{self, Cause, Cost, Line};
use super::{Detector, FindingBuilder, Page, Rule, Spec, Spent};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, Node};
use crate::{Advice, Finding, Remedy, text};

const RULE: Rule =
    Rule(&Spec { spent: Spent::InCalls, absorber: Some(Optimization::Plans), ..Spec::new(PAGE) });

const PAGE: Page = Page {
    name: "plan-rebuild",
    about: "An op on the runtime builds the same plan again and again.",
    needs: "One step",
    fires: "One line asks, 32 times or more in a step, for a plan that the step has had before: \
            one for the same op, parameters, type, shape, strides, device and number of threads.",
    quiet: "Calls whose signatures differ. A line that plans only a few times a step. PyTorch, \
            whose plans are not seen.",
    saving: "The measured time of each needless build, backward ones included. With the plan \
             cache on, the time that the plan took when it was built.",
    before: "for row in 0..rows {\n    all.push(scores.narrow(0, row, 1)?.softmax()?);\n}",
    after: "let all = scores.softmax()?;",
};

const MIN_REBUILDS: usize = 32;

#[derive(Clone, Debug, Default, Serialize)]
struct Rebuilds {
    /// Whether the plan cache was on, and had evicted the plan.
    was_evicted: bool,
}

#[derive(Clone, Default)]
pub(super) struct PlanRebuilds {
    causes: BTreeMap<Line, Cause<Rebuilds>>,
}

impl Detector for PlanRebuilds {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        let mut seen = HashSet::default();
        let mut by_line = BTreeMap::<_, Vec<_>>::new();
        for node in &graph.nodes {
            if let Some(plan) = node.plan
                && !seen.insert(plan.signature)
                && let Some(line) = Line::of(node.stack, definitions)
            {
                by_line.entry(line).or_default().push((node, plan));
            }
        }
        for (line, rebuilds) in by_line {
            let called = rebuilds.iter().filter(|(node, _)| node.phase != Phase::Backward);
            if called.count() >= MIN_REBUILDS
                && let Some(cause) = tally::entry(&mut self.causes, line)
            {
                for (node, plan) in rebuilds {
                    cause.state.was_evicted |= plan.origin == PlanOrigin::Miss;
                    cause.charge(graph, node, cost(node, plan));
                }
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        self.causes.values().filter_map(|cause| finding(cause, builder)).collect()
    }
}

fn cost(node: &Node, plan: Plan) -> Cost {
    let cost = match plan.origin {
        PlanOrigin::Hit => Cost::absorbed(plan.build_ns, 0),
        _ => Cost::paid(plan.build_ns.min(node.duration_ns), 0),
    };
    Cost { includes_backward: node.phase == Phase::Backward, ..cost }
}

fn finding(cause: &Cause<Rebuilds>, builder: &mut FindingBuilder<'_>) -> Option<Finding> {
    let mut finding = builder.finding(RULE, cause, cause.state.clone())?;
    if finding.is_absorbed() || !cause.state.was_evicted {
        finding.remedy = Remedy::Enable { optimization: Optimization::Plans };
    }
    Some(finding)
}

impl Details for Rebuilds {
    fn advice(&self, finding: &Finding) -> Advice {
        let times = text::times(finding.redundant_ops);
        let title =
            format!("`{}` needs a plan that it has had before, {times} per step", finding.op());
        let steps = text::plural(finding.evidence.steps, "step");
        let advice = Advice::new(title, "has the signature of an earlier call")
            .note("evidence", format!("the runtime's own signatures, in {steps}"));
        if finding.is_absorbed() {
            let suggestion = "nothing, while the plan cache is on: it builds each plan once";
            advice.help("keep the plan", suggestion)
        } else if self.was_evicted {
            let suggestion = format!(
                "the step has more signatures than the plan cache holds: raise `{}`, or pad to \
                 fewer shapes",
                finding.framework().idioms().plan_capacity
            );
            advice.help("keep more plans", suggestion)
        } else {
            let suggestion = format!(
                "turn the plan cache on ({}), or make one call for the whole batch if the calls \
                 do not build on each other",
                Optimization::Plans.switch()
            );
            advice.help("keep the plan", suggestion)
        }
    }
}
