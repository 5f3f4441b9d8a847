//! Which processes of a run are ranks that train copies of one model.

use dltop_trace::{CollectiveKind, Role};

use super::ProcessView;
use crate::resolve::Event;

/// What a rank's collectives say of how its job divides the work.
#[derive(Clone, Default)]
pub(crate) struct Exchanges {
    /// A hash of where its ranks met.
    job: Option<u32>,
    has_updated: bool,
    /// Whether it sends tensors to single ranks, as stages of a pipeline and experts do.
    divides_the_model: bool,
    /// What it has given to collectives since its first update.
    pub bytes: u64,
}

impl Exchanges {
    #[inline]
    pub fn observe(&mut self, event: &Event) {
        match event {
            Event::Group(group) if group.members.len() > 1 => self.job = Some(group.job),
            Event::Update(_) => self.has_updated = true,
            Event::Collective(it) => {
                self.divides_the_model |=
                    it.call.kind.is_between_two() || it.call.kind == CollectiveKind::AllToAll;
                self.bytes = self.bytes.saturating_add(if self.has_updated { it.bytes } else { 0 });
            }
            _ => {}
        }
    }
}

/// The positions of the ranks of each job that trains, the lowest rank first.
pub(super) fn jobs(processes: &[ProcessView<'_, Exchanges>]) -> Vec<Vec<usize>> {
    let trains = |it: &ProcessView<'_, Exchanges>| {
        it.summary.role != Role::Worker && it.shared.job.is_some() && it.shared.has_updated
    };
    let mut ranks: Vec<_> = (0..processes.len()).filter(|&it| trains(&processes[it])).collect();
    ranks.sort_by_key(|&it| (processes[it].shared.job, processes[it].began_unix_ns));
    let mut jobs: Vec<Vec<usize>> = Vec::new();
    for position in ranks {
        let own = &processes[position];
        // Two jobs in turn may meet at one place, and then each rank comes again.
        let is_its_peer = |&it: &usize| {
            processes[it].shared.job == own.shared.job
                && processes[it].summary.rank != own.summary.rank
        };
        match jobs.last_mut().filter(|job| job.iter().all(is_its_peer)) {
            Some(job) => job.push(position),
            None => jobs.push(vec![position]),
        }
    }
    jobs.retain(|job| {
        job.len() > 1 && job.iter().all(|&it| !processes[it].shared.divides_the_model)
    });
    jobs.iter_mut().for_each(|job| job.sort_by_key(|&it| processes[it].summary.rank));
    jobs
}
