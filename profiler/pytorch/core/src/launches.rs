//! Ties each kernel that CUPTI reports to what launched it, by the correlation id that both have.

use dltop_trace::{GenerationalMap, Kernel, OpId, Phase, Timestamp};

use crate::event::Event;
use crate::op::Name;
use crate::stack::Stack;

/// Far more than a device queues.
const MAX_LAUNCHES: usize = 1 << 16;

/// Code outside ops that launches kernels.
#[derive(Clone, Copy)]
pub struct Caller {
    /// What it is.
    pub name: &'static str,
    /// Where it was called.
    pub stack: Option<&'static Stack>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
}

/// What made a launch.
#[derive(Clone, Copy)]
pub enum LaunchedBy {
    /// An op that has no id until it ends.
    OpenOp,
    /// An op.
    Op(OpId),
    /// Other code of the program's.
    Code(Caller),
    /// The probe itself, or code whose ops are not recorded. Its kernels are left out.
    Unrecorded,
}

/// The latest launches, and the kernels that have run but are not yet written.
pub struct Launches {
    by_correlation: GenerationalMap<u32, (LaunchedBy, Timestamp)>,
    kernels: Vec<(u32, Name, Kernel)>,
}

impl Default for Launches {
    fn default() -> Self {
        Self { by_correlation: GenerationalMap::new(MAX_LAUNCHES), kernels: Vec::new() }
    }
}

impl Launches {
    /// A call that launches work begins.
    pub fn begin(&mut self, correlation: u32, by: LaunchedBy, time: Timestamp) {
        self.by_correlation.insert(correlation, (by, time));
    }

    /// That call returns. Only from now on does the work wait for the device, and not for the host.
    pub fn end(&mut self, correlation: u32, time: Timestamp) {
        if let Some((_, launched)) = self.by_correlation.get(correlation) {
            *launched = time;
        }
    }

    /// The op that made these launches has ended.
    pub fn claim(&mut self, correlations: impl Iterator<Item = u32>, by: LaunchedBy) {
        for correlation in correlations {
            if let Some((open, _)) = self.by_correlation.get(correlation) {
                *open = by;
            }
        }
    }

    /// A kernel has run. A graph's kernels all have the id of its replay.
    pub fn ran(&mut self, correlation: u32, name: Name, kernel: Kernel) {
        self.kernels.push((correlation, name, kernel));
    }

    /// Removes the kernels that can be written. Those of an open op must follow its record.
    pub fn take_ready(&mut self) -> Vec<Event<'static>> {
        let mut ready = Vec::new();
        let may_hold = self.kernels.len() < MAX_LAUNCHES;
        self.kernels.retain(|(correlation, name, kernel)| {
            let launch = self.by_correlation.get(*correlation).copied();
            let (op, caller) = match launch.map(|(by, _)| by) {
                Some(LaunchedBy::OpenOp) if may_hold => return true,
                Some(LaunchedBy::Unrecorded) => return false,
                Some(LaunchedBy::Op(op)) => (Some(op), None),
                Some(LaunchedBy::Code(caller)) => (None, Some(caller)),
                Some(LaunchedBy::OpenOp) | None => (None, None),
            };
            let launched = launch.map(|(_, time)| time);
            ready.push(Event::Kernel(name.clone(), caller, Kernel { op, launched, ..*kernel }));
            false
        });
        ready
    }
}
