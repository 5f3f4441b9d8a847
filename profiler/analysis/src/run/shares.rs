//! Relates each finding to the steps of its activity, once the rules have had their last word.

use std::collections::BTreeMap;

use dltop_trace::ActivityId;

use crate::{Finding, ProcessSummary, StepFigures};

pub(super) fn settle(process: &mut ProcessSummary) {
    relate_to_activities(process);
    spread_waste(process);
}

fn relate_to_activities(process: &mut ProcessSummary) {
    let by_id: BTreeMap<_, _> = process.activities.iter().map(|it| (it.id, it)).collect();
    let in_steps_ns: f64 = by_id.values().map(|activity| activity.total_ns as f64).sum();
    for finding in &mut process.findings {
        if !finding.is_of_all_steps {
            finding.activity_share = finding.share;
        }
        if finding.activities.is_empty() {
            finding.activities.extend(finding.activity);
        }
        let Some(activity) =
            finding.activity.and_then(|id| by_id.get(&id)).filter(|_| by_id.len() > 1)
        else {
            continue;
        };
        finding.activity_kind = Some(activity.kind);
        if finding.is_of_all_steps {
            continue;
        }
        let figures = &activity.measured.figures;
        let step_ns =
            activity.measured.per_step(figures.duration_ns.saturating_add(figures.absorbed_ns));
        finding.activity_share =
            ((finding.paid_ns + finding.absorbed_ns) / step_ns.max(1.0)).min(1.0);
        // Windows favour a short activity, so its captured steps are no fair part of all.
        if process.is_sampled && activity.test.is_none() {
            finding.share =
                finding.activity_share * activity.total_ns as f64 / in_steps_ns.max(1.0);
        }
    }
}

/// Counts the findings that are not of repeats as avoidable, evenly over the steps.
fn spread_waste(process: &mut ProcessSummary) {
    let paid = |finding: &Finding| {
        finding.activity_share * finding.paid_ns / (finding.paid_ns + finding.absorbed_ns).max(1.0)
    };
    let mut shares = BTreeMap::<Option<ActivityId>, f64>::new();
    // A test's finding that has no activity is no share of the other tests.
    let is_spread = |it: &&Finding| {
        it.rule.claims_a_saving()
            && !it.rule.finds_repeats()
            && (it.activity.is_some() || it.tests.is_empty())
    };
    for finding in process.findings.iter().filter(is_spread) {
        *shares.entry(finding.activity).or_default() += paid(finding);
    }
    let spread = |figures: &mut StepFigures, activity: Option<ActivityId>| {
        let share = |of| shares.get(&of).copied().unwrap_or(0.0);
        let share = (share(None) + activity.map_or(0.0, |id| share(Some(id)))).min(1.0);
        let added_ns = (figures.duration_ns as f64 * share) as u64;
        figures.avoidable_ns = figures.avoidable_ns.saturating_add(added_ns);
        added_ns
    };
    if process.activities.is_empty() {
        spread(&mut process.measured, None);
    }
    for activity in process.activities.iter_mut().filter(|activity| activity.is_judged) {
        let added_ns = spread(&mut activity.measured.figures, Some(activity.id));
        process.measured.avoidable_ns = process.measured.avoidable_ns.saturating_add(added_ns);
    }
    let timelines = process.activities.iter_mut().flat_map(|activity| &mut activity.timeline);
    for step in timelines.chain(&mut process.timeline).filter(|step| !step.is_skipped) {
        spread(&mut step.figures, step.activity);
    }
}
