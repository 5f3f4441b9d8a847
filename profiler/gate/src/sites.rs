//! What each site costs in the measured steps of one activity.

use std::collections::HashMap;

use dltop_analysis::profile::SiteCost;
use dltop_analysis::{Activity, ProcessSummary};

/// The sites that ran in an activity's measured steps. Their calls are those of the process's profile.
/// With several activities, the analysis must have kept its full profile.
pub fn measured_sites(process: &ProcessSummary, activity: Option<&Activity>) -> Vec<SiteCost> {
    let all = process.profile.sites.iter().filter(|site| site.measured.calls > 0);
    let alone = activity.filter(|_| process.activities.len() > 1);
    let Some((activity, alone)) = alone.and_then(|it| Some((it, process.of_activity(it.id)?)))
    else {
        return all.cloned().collect();
    };
    let key = |site: &SiteCost| (site.call, site.op.clone(), site.scope.clone(), site.phase);
    let mut measured = HashMap::<_, Vec<_>>::new();
    all.for_each(|site| measured.entry(key(site)).or_default().push(site));
    let mut own = HashMap::<_, Vec<_>>::new();
    alone.profile.sites.iter().for_each(|site| own.entry(key(site)).or_default().push(site));

    let mut sites = Vec::new();
    for (key, own) in own {
        let whole = measured.remove(&key).unwrap_or_default();
        let own_calls: u64 = own.iter().map(|site| site.cost.calls).sum();
        // An activity's costs include its warm-up, and the process's measured ones do not.
        let is_shared = whole.iter().map(|site| site.measured.calls).sum::<u64>() > own_calls;
        match is_shared || !activity.is_judged {
            true => sites.extend(own.into_iter().map(|site| without_warm_up(site, activity))),
            false => sites.extend(whole.into_iter().cloned()),
        }
    }
    sites
}

/// Takes a warm-up step to cost what any other does.
fn without_warm_up(site: &SiteCost, activity: &Activity) -> SiteCost {
    let mut site = site.clone();
    site.measured = site.cost.clone();
    let cost = &mut site.measured;
    for total in [
        &mut cost.calls,
        &mut cost.total_ns,
        &mut cost.result_bytes,
        &mut cost.allocations,
        &mut cost.allocated_bytes,
    ] {
        let scaled = u128::from(*total) * u128::from(activity.measured.steps);
        *total = (scaled / u128::from(activity.captured_steps.max(1))) as u64;
    }
    site
}
