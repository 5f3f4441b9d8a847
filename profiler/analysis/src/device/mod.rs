//! What a GPU did, and what that makes of the host's time.
//!
//! `tracker` takes the events, and `timeline` holds them until a step's kernels are known. `queue`
//! replays those, and `path` finds what lies on the critical path. `charge` applies that to findings.

mod charge;
mod gpus;
mod path;
mod periods;
mod queue;
mod time;
mod timeline;
mod tracker;
mod verdict;

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{ActivityId, KernelKind};
use foldhash::HashMap;

pub(crate) use charge::{Spent, charge};
pub use gpus::Gpu;
pub use time::{Bound, DeviceTime, TracedTime};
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
    /// The plain sum of those that were timed, though they may overlap.
    pub duration_ns: u64,
    /// Those that were too short to time.
    pub too_short: u64,
    /// Those that are tied to no op and no line.
    pub unplaced: u64,
}

impl KernelTotal {
    fn new(name: Arc<str>, kind: KernelKind) -> Self {
        Self { name, kind, calls: 0, duration_ns: 0, too_short: 0, unplaced: 0 }
    }

    /// Whether it runs code, and is no copy or fill.
    pub fn is_kernel(&self) -> bool {
        matches!(self.kind, KernelKind::Compute | KernelKind::Communication)
    }
}

/// All the waits for a device in one kind of call.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WaitTotal {
    /// The call: `cudaStreamSynchronize`.
    pub name: Arc<str>,
    /// How often it waited.
    pub calls: u64,
    /// How long in all.
    pub duration_ns: u64,
}

/// What one process had its devices do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// Its kernels, copies and fills over the whole run, the greatest time first.
    pub kernels: Vec<KernelTotal>,
    /// Its waits over the whole run, the greatest time first.
    pub waits: Vec<WaitTotal>,
    /// The sum of those of its [measured steps](crate::ProcessSummary::measured_steps) whose kernels are known.
    pub measured: DeviceTime,
    /// Its latest steps, the oldest first, each with its [index](crate::Step::index).
    pub steps: Vec<(u64, DeviceTime)>,
    /// What the driver and the allocator say of each device.
    pub gpus: Vec<Gpu>,
    by_activity: BTreeMap<ActivityId, DeviceTime>,
    path: Arc<charge::CriticalPath>,
}

impl DeviceSummary {
    /// The measured steps of an activity, or with `None` of all, if they launched any kernel.
    pub fn time(&self, activity: Option<ActivityId>) -> Option<DeviceTime> {
        let time = activity.map_or(Some(&self.measured), |id| self.by_activity.get(&id));
        time.copied().filter(|time| time.kernels > 0 && time.duration_ns > 0)
    }

    /// Its times in one activity. The kernels and waits stay those of the whole run.
    pub(crate) fn of_activity(&self, activity: &crate::Activity) -> Self {
        let is_its_own = |(index, _): &&(u64, DeviceTime)| {
            activity.timeline.binary_search_by_key(index, |step| step.index).is_ok()
        };
        let steps = self.steps.iter().filter(is_its_own).copied().collect();
        Self { measured: self.time(Some(activity.id)).unwrap_or_default(), steps, ..self.clone() }
    }
}

/// Adds up the kernels of one name, and puts the greatest time first.
pub(crate) fn merge_kernels<'a>(all: impl Iterator<Item = &'a KernelTotal>) -> Vec<KernelTotal> {
    let mut merged = HashMap::default();
    for each in all {
        let none = || KernelTotal::new(each.name.clone(), each.kind);
        let total = merged.entry((&each.name, each.kind)).or_insert_with(none);
        total.calls += each.calls;
        total.too_short += each.too_short;
        total.unplaced += each.unplaced;
        total.duration_ns = total.duration_ns.saturating_add(each.duration_ns);
    }
    let mut merged: Vec<_> = merged.into_values().collect();
    merged.sort_by_cached_key(|each| (!each.duration_ns, each.name.clone(), u8::from(each.kind)));
    merged
}

/// The same for waits.
pub(crate) fn merge_waits<'a>(all: impl Iterator<Item = &'a WaitTotal>) -> Vec<WaitTotal> {
    let as_kernel = |&WaitTotal { ref name, calls, duration_ns }| KernelTotal {
        calls,
        duration_ns,
        ..KernelTotal::new(name.clone(), KernelKind::Unknown)
    };
    let as_wait =
        |KernelTotal { name, calls, duration_ns, .. }| WaitTotal { name, calls, duration_ns };
    merge_kernels(all.map(as_kernel).collect::<Vec<_>>().iter()).into_iter().map(as_wait).collect()
}
