//! Lines the ranks of a job up by step, to find the one that the others wait for.

use std::collections::BTreeMap;

use dltop_trace::{Role, TimeKind};

use crate::{DeviceSummary, ProcessSummary, StepFigures};

/// A rank whose own work takes this much longer than the median's holds the others up.
const STRAGGLING: f64 = 1.1;

/// The rank that takes longest over its own work.
///
/// Collectives make every rank's step equally long, as the faster ones wait inside them. So a
/// rank's own time is its step less the time in which its device did nothing but communicate, or
/// with no device, less the sampled time in collectives. A trace that has neither gives its time in
/// ops and in waiting for data.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SlowestRank {
    /// The rank.
    pub rank: u32,
    /// How many ranks were compared.
    pub ranks: u64,
    /// Its mean own time in a step.
    pub own_ns: u64,
    /// That of the median rank.
    pub median_own_ns: u64,
    /// The steps that all the ranks have captured. Sampled ranks may have none in common.
    pub steps: u64,
    /// Those of them in which it was the slowest.
    pub slowest_in_steps: u64,
    /// Whether communication was seen, on a device or in samples.
    pub sees_communication: bool,
    /// Whether own times are those of ops. With neither, they include the wait for other ranks.
    pub is_of_ops: bool,
}

impl SlowestRank {
    /// The share by which it takes longer than the median, if that is enough to be no chance.
    pub fn lag(&self) -> Option<f64> {
        let ratio = self.own_ns as f64 / self.median_own_ns as f64;
        (self.median_own_ns > 0 && ratio >= STRAGGLING).then_some(ratio - 1.0)
    }
}

impl ProcessSummary {
    /// Whether [`Self::own_ns`] means anything. On a GPU that takes a trace of every kernel.
    pub fn has_own_time(&self) -> bool {
        !self.uses_device || used_device(self).is_some()
    }

    /// Its mean own time in a measured step, as [`SlowestRank`] defines that.
    pub fn own_ns(&self) -> u64 {
        let time = used_device(self).map(|device| device.measured);
        let on_device = time.and_then(|time| Some(time.per_step(time.traced()?.own_ns) as u64));
        let of_ops = || own_on_host(&self.measured) / self.measured_steps.max(1);
        on_device.or(self.outside_collectives_ns()).unwrap_or_else(of_ops)
    }

    /// The mean time of a step of its main activity, less its sampled waits in collectives.
    fn outside_collectives_ns(&self) -> Option<u64> {
        let time = self.main_time().filter(|_| !self.communication.groups.is_empty())?;
        let own_ns = time.time_ns(|entry| entry.kind != TimeKind::Communication);
        used_device(self).is_none().then(|| time.per_step(own_ns) as u64)
    }
}

#[derive(Default)]
struct Rank {
    /// The own time of each measured step, by its index.
    times: BTreeMap<u64, u64>,
    /// The mean of all its steps, if it was sampled: ranks do not capture the same ones.
    sampled_ns: Option<u64>,
}

pub(crate) fn slowest(processes: &[ProcessSummary]) -> Option<SlowestRank> {
    let has_steps = processes.iter().any(|process| process.steps > 0);
    let mut compared = processes.iter().filter(|process| {
        process.role == Role::Main && process.rank.is_some() && (process.steps > 0 || !has_steps)
    });
    // A rank's ops alone would hide its Python, and count its waits.
    let is_unknown = |it: &ProcessSummary| {
        !it.has_own_time()
            || !it.communication.groups.is_empty()
                && used_device(it).map_or(it.main_time().is_none(), waits_on_the_host)
    };
    if compared.clone().any(is_unknown) {
        return None;
    }
    let by_samples = compared.clone().any(|it| it.outside_collectives_ns().is_some());
    let mut by_rank = BTreeMap::<u32, Rank>::new();
    for process in compared.clone() {
        let rank = by_rank.entry(process.rank?).or_default();
        rank.times.extend(own_times(process));
        let by_samples = process.outside_collectives_ns();
        rank.sampled_ns = by_samples.or(process.is_sampled.then(|| process.own_ns()));
        if by_samples.is_some() {
            rank.times.clear();
        }
    }
    let mut shared: Vec<u64> = by_rank.values().next()?.times.keys().copied().collect();
    shared.retain(|step| by_rank.values().all(|rank| rank.times.contains_key(step)));
    let mean = |(&number, rank): (&u32, &Rank)| {
        let sum: u128 = shared.iter().map(|step| u128::from(rank.times[step])).sum();
        let of_shared = sum.checked_div(shared.len() as u128).map(|mean| mean as u64);
        Some((rank.sampled_ns.or(of_shared)?, number))
    };
    let mut means: Vec<_> = by_rank.iter().map(mean).collect::<Option<_>>()?;
    means.sort_unstable_by_key(|&(own_ns, rank)| (own_ns, !rank));
    let &(own_ns, rank) = means.last().filter(|(own_ns, _)| *own_ns > 0 && means.len() > 1)?;
    let leads =
        |step: &&u64| by_rank.values().all(|other| other.times[step] <= by_rank[&rank].times[step]);
    let mut devices = processes.iter().filter_map(|process| process.device.as_ref());
    Some(SlowestRank {
        rank,
        ranks: means.len() as u64,
        own_ns,
        median_own_ns: means[(means.len() - 1) / 2].0,
        steps: shared.len() as u64,
        slowest_in_steps: shared.iter().filter(leads).count() as u64,
        sees_communication: by_samples
            || devices
                .any(|device| device.measured.traced().is_some_and(|it| it.communication_ns > 0)),
        is_of_ops: compared.all(|it| used_device(it).is_none() && it.measured.working_ops > 0),
    })
}

/// The index and the own time of each measured step that was captured.
fn own_times(process: &ProcessSummary) -> Vec<(u64, u64)> {
    match used_device(process) {
        _ if process.steps == 0 => vec![(0, process.own_ns())],
        Some(device) => {
            let latest = device.steps.iter().rev().take(device.measured.steps as usize);
            latest.filter_map(|(index, time)| Some((*index, time.traced()?.own_ns))).collect()
        }
        None => {
            let steps = process.measured_timeline().into_iter().filter(|step| !step.is_skipped);
            steps.map(|step| (step.index, own_on_host(&step.figures))).collect()
        }
    }
}

fn used_device(process: &ProcessSummary) -> Option<&DeviceSummary> {
    process
        .device
        .as_ref()
        .filter(|device| device.time(None).is_some_and(|it| it.traced().is_some()))
}

/// Collectives with no kernels, such as Gloo's, leave the device's time with the waits in it.
fn waits_on_the_host(device: &DeviceSummary) -> bool {
    device.measured.traced().is_some_and(|time| time.communication_ns == 0)
}

/// A trace that holds no ops has only the whole of a step to go by.
fn own_on_host(figures: &StepFigures) -> u64 {
    let StepFigures { forward_ns, backward_ns, optimizer_ns, input_ns, .. } = *figures;
    match figures.working_ops {
        0 => figures.duration_ns,
        _ => {
            [forward_ns, backward_ns, optimizer_ns].into_iter().fold(input_ns, u64::saturating_add)
        }
    }
}
