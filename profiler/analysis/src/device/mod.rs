//! What a GPU did: its kernels, how busy it was in each step, and who waited for it.

mod cover;
mod tracker;

use std::sync::Arc;

use dltop_trace::KernelKind;
use foldhash::HashMap;

pub(crate) use tracker::Tracker;

/// All the calls of one kernel, copy or fill.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTotal {
    /// Its name.
    pub name: Arc<str>,
    /// What it does.
    pub kind: KernelKind,
    /// Its calls.
    pub calls: u64,
    /// Their plain sum, though they may overlap.
    pub duration_ns: u64,
}

impl KernelTotal {
    /// Whether it runs code, and is no copy or fill.
    pub fn is_kernel(&self) -> bool {
        matches!(self.kind, KernelKind::Compute | KernelKind::Communication)
    }
}

/// All the waits for a device in one kind of call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WaitTotal {
    /// The call: `cudaStreamSynchronize`.
    pub name: Arc<str>,
    /// How often it waited.
    pub calls: u64,
    /// How long in all.
    pub duration_ns: u64,
}

/// How a device spent a step, or several together. Overlaps count once.
///
/// On the device, a step lasts until the last kernel that it launched has ended, and the next one
/// begins no sooner. Of a process's several devices, the busiest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceTime {
    /// The time on the clock.
    pub duration_ns: u64,
    /// The time in which anything ran.
    pub busy_ns: u64,
    /// The part of the busy time in which it communicated.
    pub communication_ns: u64,
    /// The part of the communication time in which nothing else ran.
    pub exposed_communication_ns: u64,
    /// How often the host waited for it.
    pub waits: u64,
    /// How long the host waited.
    pub wait_ns: u64,
}

impl DeviceTime {
    /// The time in which nothing ran.
    pub fn idle_ns(&self) -> u64 {
        self.duration_ns.saturating_sub(self.busy_ns)
    }

    /// The time less the exposed communication, which may be spent waiting for other ranks.
    pub fn own_ns(&self) -> u64 {
        self.duration_ns.saturating_sub(self.exposed_communication_ns)
    }

    fn add(&mut self, other: &Self) {
        for (own, more) in [
            (&mut self.duration_ns, other.duration_ns),
            (&mut self.busy_ns, other.busy_ns),
            (&mut self.communication_ns, other.communication_ns),
            (&mut self.exposed_communication_ns, other.exposed_communication_ns),
            (&mut self.waits, other.waits),
            (&mut self.wait_ns, other.wait_ns),
        ] {
            *own = own.saturating_add(more);
        }
    }
}

/// What one process had its devices do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// Its kernels, copies and fills over the whole run, the greatest time first.
    pub kernels: Vec<KernelTotal>,
    /// Its waits over the whole run, the greatest time first.
    pub waits: Vec<WaitTotal>,
    /// The sum of its [measured steps](crate::ProcessSummary::measured_steps).
    pub measured: DeviceTime,
    /// Its latest steps, the oldest first, each with its [index](crate::Step::index).
    pub steps: Vec<(u64, DeviceTime)>,
}

impl DeviceSummary {
    /// Its times in an activity's latest steps. The kernels and waits stay those of the whole run.
    pub(crate) fn of_activity(&self, activity: &crate::Activity) -> Self {
        let is_its_own = |(index, _): &&(u64, DeviceTime)| {
            activity.timeline.binary_search_by_key(index, |step| step.index).is_ok()
        };
        let steps: Vec<_> = self.steps.iter().filter(is_its_own).copied().collect();
        let mut measured = DeviceTime::default();
        let latest = steps.iter().rev().take(activity.measured.steps as usize);
        latest.for_each(|(_, time)| measured.add(time));
        Self { kernels: self.kernels.clone(), waits: self.waits.clone(), measured, steps }
    }
}

/// Adds up the kernels of one name, and puts the greatest time first.
pub(crate) fn merge_kernels<'a>(all: impl Iterator<Item = &'a KernelTotal>) -> Vec<KernelTotal> {
    let mut merged = HashMap::default();
    for each in all {
        let none = || KernelTotal { calls: 0, duration_ns: 0, ..each.clone() };
        let total = merged.entry((&each.name, each.kind)).or_insert_with(none);
        total.calls += each.calls;
        total.duration_ns = total.duration_ns.saturating_add(each.duration_ns);
    }
    let mut merged: Vec<_> = merged.into_values().collect();
    merged.sort_by_cached_key(|each| (!each.duration_ns, each.name.clone(), u8::from(each.kind)));
    merged
}

/// The same for waits.
pub(crate) fn merge_waits<'a>(all: impl Iterator<Item = &'a WaitTotal>) -> Vec<WaitTotal> {
    let as_kernel = |&WaitTotal { ref name, calls, duration_ns }| KernelTotal {
        name: name.clone(),
        kind: KernelKind::Unknown,
        calls,
        duration_ns,
    };
    let as_wait =
        |KernelTotal { name, calls, duration_ns, .. }| WaitTotal { name, calls, duration_ns };
    merge_kernels(all.map(as_kernel).collect::<Vec<_>>().iter()).into_iter().map(as_wait).collect()
}
