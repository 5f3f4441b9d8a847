//! The ranks of a job: their collectives, who waits for whom, and where each stands when none moves.
//!
//! | File | Job |
//! |---|---|
//! | `tracker` | Follows one process's collectives and stalls |
//! | `waits` | Works out which call a stalled rank waits in, and for whom |
//! | `patience` | Says how long a process may stand still before that is a hang |
//! | `standstill` | Joins those into one picture of the job |
//! | `words` | Words that picture |
//! | `arrivals`, `slowest` | Find the rank that holds the others up: by its collectives, or by its own work |
//!
//! No time of one process is compared with a time of another, so their clocks need not agree.

pub(crate) mod arrivals;
mod patience;
mod slowest;
mod standstill;
mod tracker;
mod waits;
mod words;

use std::collections::BTreeMap;

use dltop_trace::Role;

pub use slowest::SlowestRank;
pub(crate) use slowest::slowest;
pub(crate) use standstill::Run;
pub use standstill::{Cause, Party, Standstill, State};
pub(crate) use tracker::Tracker;
pub use tracker::{CallTotal, Communication, GroupSummary, Thread};
pub use waits::Call;
pub use words::list;

use crate::ProcessSummary;

/// The main processes of each start of each job, by their ranks. A launcher may start its ranks anew.
/// Where some have a process group, the others are only launchers that inherited a rank's variable.
pub(crate) fn attempts<'a>(
    processes: impl Iterator<Item = &'a ProcessSummary> + Clone,
) -> Vec<BTreeMap<u32, &'a ProcessSummary>> {
    let has_groups = |it: &ProcessSummary| !it.communication.groups.is_empty();
    let needs_groups = processes.clone().any(has_groups);
    let mut mains = Vec::from_iter(processes.filter(|it| {
        it.role == Role::Main && (has_groups(it) || !needs_groups || it.has_only_stalls())
    }));
    // The processes of one rank follow each other, and seldom on machines whose clocks differ by that much.
    mains.sort_by_key(|it| it.communication.began_unix_ns);
    let mut attempts: Vec<(Option<u32>, BTreeMap<_, _>)> = Vec::new();
    for (rank, process) in mains.into_iter().filter_map(|it| Some((it.rank?, it))) {
        let own = process.communication.job;
        let has_room = |(job, ranks): &&mut (Option<u32>, BTreeMap<_, _>)| {
            job.zip(own).is_none_or(|(job, own)| job == own) && !ranks.contains_key(&rank)
        };
        match attempts.iter_mut().find(has_room) {
            Some((job, ranks)) => {
                *job = job.or(own);
                ranks.insert(rank, process);
            }
            None => attempts.push((own, BTreeMap::from([(rank, process)]))),
        }
    }
    attempts.into_iter().map(|(_, ranks)| ranks).collect()
}
