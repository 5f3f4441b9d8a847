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

/// Counts the findings that are not of repeats as avoidable.
fn spread_waste(process: &mut ProcessSummary) {
    let paid = |finding: &Finding| {
        finding.activity_share * finding.paid_ns / (finding.paid_ns + finding.absorbed_ns).max(1.0)
    };
    // The share that every step wastes, and the one that may fall on a few, as recompiling does.
    let mut shares = BTreeMap::<Option<ActivityId>, [f64; 2]>::new();
    // A test's finding that has no activity is no share of the other tests.
    let is_spread = |it: &&Finding| {
        it.rule.claims_a_saving()
            && !it.rule.finds_repeats()
            && (it.activity.is_some() || it.tests.is_empty())
    };
    for finding in process.findings.iter().filter(is_spread) {
        shares.entry(finding.activity).or_default()[usize::from(finding.is_of_all_steps)] +=
            paid(finding);
        // What is left of its share of all steps lies in its other activities.
        let time_ns = |is_counted: &dyn Fn(ActivityId) -> bool| {
            let counted = process.activities.iter().filter(|it| it.is_judged && is_counted(it.id));
            counted.map(|it| it.measured.figures.duration_ns as f64).sum::<f64>()
        };
        let is_another = |id| Some(id) != finding.activity && finding.activities.contains(&id);
        if finding.activities.len() > 1 && finding.tests.is_empty() && finding.absorbed_ns == 0.0 {
            let own_ns = finding.activity_share * time_ns(&|id| Some(id) == finding.activity);
            let left_ns = (finding.share * time_ns(&|_| true) - own_ns).max(0.0);
            for &id in finding.activities.iter().filter(|&&id| is_another(id)) {
                shares.entry(Some(id)).or_default()[usize::from(finding.is_of_all_steps)] +=
                    left_ns / time_ns(&is_another).max(1.0);
            }
        }
    }
    let shares = |activity: Option<ActivityId>| {
        let share = |of, at: usize| shares.get(&of).map_or(0.0, |shares| shares[at]);
        [0, 1].map(|at| (share(None, at) + activity.map_or(0.0, |id| share(Some(id), at))).min(1.0))
    };
    let spread = |figures: &mut StepFigures, [even, uneven]: [f64; 2]| {
        let added_ns = (figures.duration_ns as f64 * (even + uneven).min(1.0)) as u64;
        figures.avoidable_ns = figures.avoidable_ns.saturating_add(added_ns);
        added_ns
    };
    if process.activities.is_empty() {
        spread(&mut process.measured, shares(None));
    }
    for activity in process.activities.iter_mut().filter(|activity| activity.is_judged) {
        let added_ns = spread(&mut activity.measured.figures, shares(Some(activity.id)));
        process.measured.avoidable_ns = process.measured.avoidable_ns.saturating_add(added_ns);
    }
    let means: BTreeMap<_, _> = process.activities.iter().map(|it| (it.id, it.step_ns)).collect();
    let timelines = process.activities.iter_mut().flat_map(|activity| &mut activity.timeline);
    for step in timelines.chain(&mut process.timeline).filter(|step| !step.is_skipped) {
        let [even, uneven] = shares(step.activity);
        // The uneven waste is what a step takes beyond the mean without it.
        let mean_ns = step.activity.and_then(|id| *means.get(&id)?);
        let uneven = match mean_ns.filter(|_| uneven > 0.0 && !step.is_warm_up) {
            Some(mean_ns) => {
                1.0 - mean_ns * (1.0 - uneven) / step.figures.duration_ns.max(1) as f64
            }
            None => 0.0,
        };
        spread(&mut step.figures, [even, uneven.max(0.0)]);
    }
}
