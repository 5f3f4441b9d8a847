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
    ranks.sort_by_key(|&it| (processes[it].shared.job, processes[it].summary.rank));
    let jobs = ranks.chunk_by(|&a, &b| processes[a].shared.job == processes[b].shared.job);
    // Two jobs in turn may meet at one place.
    let has_each_rank_once = |job: &[usize]| {
        job.windows(2).all(|it| processes[it[0]].summary.rank != processes[it[1]].summary.rank)
    };
    let is_whole = |job: &[usize]| job.iter().all(|&it| !processes[it].shared.divides_the_model);
    jobs.filter(|job| job.len() > 1 && has_each_rank_once(job) && is_whole(job))
        .map(<[_]>::to_vec)
        .collect()
}
