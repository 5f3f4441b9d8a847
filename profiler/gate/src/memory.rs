//! What the budgets on memory measure.

use std::collections::BTreeMap;

use dltop_analysis::profile::Cost;
use dltop_analysis::{Activity, Place, StepLoop};
use dltop_trace::Capabilities;

use crate::evidence::checked_processes;
use crate::reading::line;
use crate::scope::Scope;
use crate::{Blame, Measure, Review, measured_sites};

/// The worst figure of a run for each measure of memory.
pub(crate) fn worst_figures(review: &Review<'_>) -> BTreeMap<Measure, f64> {
    let seeing = checked_processes(review.summary)
        .filter(|process| process.capabilities.contains(Capabilities::ALLOCATIONS));
    let scopes: Vec<_> =
        seeing.flat_map(Scope::all_of).filter(|it| !review.is_exempt(it)).collect();
    let worst = |&measure: &Measure| {
        Some((measure, scopes.iter().map(|scope| figure(scope, measure)).reduce(f64::max)?))
    };
    Measure::LIMITED.iter().filter(|measure| !measure.is_of_findings()).filter_map(worst).collect()
}

/// The figure of a scope's worst activity.
pub(crate) fn figure(scope: &Scope<'_>, measure: Measure) -> f64 {
    let process = scope.process;
    match worst_activity(scope, measure) {
        Some(activity) => of_activity(activity, measure),
        None if scope.is_whole => {
            of_steps(&process.measured_of(None), process.measured_peak_bytes, measure)
        }
        None => 0.0,
    }
}

/// The parts of that figure, `by_line` or all at the activity's own line.
pub(crate) fn blame(scope: &Scope<'_>, measure: Measure, by_line: bool) -> Vec<Blame> {
    let process = scope.process;
    let activity = worst_activity(scope, measure);
    let mut costs = BTreeMap::new();
    for site in if by_line { measured_sites(process, activity) } else { Vec::new() } {
        if let Some(place) = process.profile.place(&site) {
            let (first, cost) = costs.entry(line(place)).or_insert((place, Cost::default()));
            if place.column < first.column {
                *first = place;
            }
            cost.add(&site.measured);
        }
    }
    if costs.is_empty() {
        let place = activity.and_then(|it| it.user_site.clone().or(it.site.clone()));
        return Vec::from_iter(place.map(|place| Blame { place, value: figure(scope, measure) }));
    }
    let steps = activity.map_or_else(|| process.measured_of(None), |activity| activity.measured);
    let blame = |(place, cost): (&Place, Cost)| Blame {
        place: place.clone(),
        value: match measure {
            Measure::Allocations => steps.per_step(cost.allocations),
            Measure::AllocatedBytes => steps.per_step(cost.allocated_bytes),
            _ => cost.high_water_bytes as f64,
        },
    };
    costs.into_values().map(blame).collect()
}

fn worst_activity<'a>(scope: &Scope<'a>, measure: Measure) -> Option<&'a Activity> {
    let activities = scope.activities.iter().rev().copied();
    activities.max_by(|a, b| of_activity(a, measure).total_cmp(&of_activity(b, measure)))
}

fn of_activity(activity: &Activity, measure: Measure) -> f64 {
    of_steps(&activity.measured, activity.peak_bytes, measure)
}

fn of_steps(steps: &StepLoop, peak_bytes: u64, measure: Measure) -> f64 {
    match measure {
        Measure::Allocations => steps.per_step(steps.figures.allocations),
        Measure::AllocatedBytes => steps.per_step(steps.figures.allocated_bytes),
        _ => peak_bytes as f64,
    }
}
