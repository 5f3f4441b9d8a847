//! What the screens call processes and activities.

use dltop_analysis::{Activity, ActivityKind, ProcessSummary};
use dltop_trace::Role;

/// A name that tells a process from the others: `rank 1`, `worker 4211`.
pub fn process(process: &ProcessSummary) -> String {
    match (process.role, process.rank) {
        (Role::Main, Some(rank)) => format!("rank {rank}"),
        (Role::Main, None) => format!("pid {}", process.pid),
        _ => format!("worker {}", process.pid),
    }
}

/// `training`, `requests`.
pub fn kind(activity: &Activity) -> String {
    match activity.is_requests && activity.test.is_none() {
        true => "requests".to_owned(),
        false => activity.kind.to_string(),
    }
}

/// Its test, or its loop with the user's line that leads there.
pub fn place(activity: &Activity) -> String {
    match (&activity.test, &activity.site, &activity.user_site) {
        (Some(test), ..) => test.to_string(),
        (_, Some(site), Some(own)) if !site.same_line(own) => format!("{site} from {own}"),
        (_, site, own) => {
            site.as_ref().or(own.as_ref()).map(ToString::to_string).unwrap_or_default()
        }
    }
}

/// One word for it: `training`, `test_decoder`.
pub fn brief(activity: &Activity) -> String {
    activity.test.as_deref().map_or_else(|| kind(activity), |name| test(name).to_owned())
}

/// A name that tells it from the others: `inference at train.py:40`, `test_decoder`.
pub fn activity(activity: &Activity) -> String {
    match activity.site.as_ref().filter(|_| activity.test.is_none()) {
        Some(site) => format!("{} at {site}", kind(activity)),
        None => brief(activity),
    }
}

/// What a table of costs covers: `over the whole run`, `in training`.
pub fn extent(only: Option<&Activity>) -> String {
    only.map_or("over the whole run".to_owned(), |it| format!("in {}", brief(it)))
}

/// `a step`, `an inference step`.
pub fn a_step(kind: Option<ActivityKind>) -> String {
    match kind {
        Some(ActivityKind::Inference) => "an inference step".to_owned(),
        Some(kind) => format!("a {kind} step"),
        None => "a step".to_owned(),
    }
}

/// A test's name without its file.
pub fn test(name: &str) -> &str {
    name.split_once("::").map_or(name, |(_, rest)| rest)
}
