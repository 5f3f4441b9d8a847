//! What limits a process that uses a GPU.

use std::cmp::Reverse;

use dltop_trace::{ThreadState, TimeKind};

use super::{Bound, DeviceTime};
use crate::time::{Account, Entry};
use crate::{Place, ProcessSummary};

/// With no samples, the host is taken to be launching if this share of its time lies in ops. Calling
/// modules and reading arguments takes the rest.
const MIN_SHARE_IN_OPS: f64 = 0.25;

impl ProcessSummary {
    /// How its GPUs spent the measured steps of its main activity, if they had work in them.
    pub fn device_time(&self) -> Option<DeviceTime> {
        self.device.as_ref()?.time(self.main_activity().map(|activity| activity.id))
    }

    /// What those steps mostly wait for. Events cannot always tell.
    pub fn bound(&self) -> Option<Bound> {
        let time = self.device_time()?;
        let all = [Bound::Device, Bound::Communication, Bound::Input, Bound::Host];
        let bound = all.into_iter().max_by_key(|&bound| time.held_up_ns(bound))?;
        if time.unknown_ns() > time.held_up_ns(bound) {
            return None;
        }
        let is_launching = || match self.exposed_time() {
            Some(exposed) => {
                let launching_ns = exposed.time_ns(|it| it.kind == TimeKind::Ops || it.is_dispatch);
                launching_ns * 2.0 >= exposed.time_ns(|it| it.kind != TimeKind::Input)
            }
            None => {
                time.starved_in_launches_ns as f64
                    >= time.held_up_ns(bound) as f64 * MIN_SHARE_IN_OPS
            }
        };
        let runs_own_ops = time.starved_in_host_ops_ns > time.starved_in_launches_ns;
        Some(if bound == Bound::Host && !runs_own_ops && is_launching() {
            Bound::Launch
        } else {
            bound
        })
    }

    /// Its main activity's sampled time, less what its GPUs hide.
    pub fn exposed_time(&self) -> Option<Account> {
        let (time, path) = (self.device_time()?, &self.device.as_ref()?.path);
        let mut account = self.main_time()?.clone();
        let of_input = path.exposure_of_input(self.main_activity().map(|activity| activity.id));
        for entry in &mut account.entries {
            let exposure = match entry.kind {
                _ if entry.state == ThreadState::WaitingForGpu => Some(0.0),
                TimeKind::Input => of_input,
                _ => entry.stack.line().and_then(|line| path.exposure_at(line)),
            };
            entry.time_ns *= exposure.unwrap_or(if is_a_stall(entry) {
                1.0
            } else {
                time.share(time.starved_ns)
            });
        }
        // Several lines can each fill the same gap.
        let most_ns = account.wall_ns * time.share(time.starved_ns) + account.between_ns;
        let scale = (most_ns / account.time_ns(|it| !is_a_stall(it)).max(1.0)).min(1.0);
        account.entries.iter_mut().filter(|it| !is_a_stall(it)).for_each(|it| it.time_ns *= scale);
        account.entries.retain(|entry| entry.time_ns > 0.0);
        account.entries.sort_by(|a, b| b.time_ns.total_cmp(&a.time_ns));
        Some(account)
    }

    /// The lines that launch its main activity's kernels, each with their time. The longest is first.
    pub fn device_lines(&self) -> Vec<(&Place, u64)> {
        let activity = self.main_activity().map(|activity| activity.id);
        let all = self.device.iter().flat_map(|device| &device.path.kernels);
        let own = all.filter(|(key, (_, time_ns))| key.0 == activity && *time_ns > 0);
        let mut lines: Vec<_> = own.map(|(_, (place, time_ns))| (place, *time_ns)).collect();
        lines.sort_by_key(|&(_, time_ns)| Reverse(time_ns));
        lines
    }
}

/// Such time is rare and long, so it holds the device up though no window may have caught it.
fn is_a_stall(entry: &Entry) -> bool {
    matches!(entry.kind, TimeKind::Checkpoint | TimeKind::Compile)
}
