//! Replays a device's queue, to find when it ran dry and how far the host was ahead.
//!
//! Between two synchronisations, saving host time helps by as much as the queue later runs dry.
//! Saving device time helps by as much as the host is ahead at every later launch.

use dltop_trace::{KernelKind, KernelTiming, OpId, Phase, StackId};

use super::periods::Periods;

/// Work that starts this long after its launch has stood in a queue. A device with nothing to do takes less.
const QUEUED_NS: u64 = 30_000;
/// A wait this long was for work. So was such a delay, even where no work is known of.
pub(super) const BLOCKED_NS: u64 = 100_000;

/// Something that the host did to the queue.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// When the host did it.
    pub at: u64,
    /// When the device began and finished it. For a wait, both are its end.
    pub start: u64,
    pub end: u64,
    pub what: What,
}

#[derive(Clone, Copy)]
pub(super) enum What {
    Kernel(Work),
    Mark,
    Wait,
    RecorderWait,
}

#[derive(Clone, Copy)]
pub(super) struct Work {
    pub timing: KernelTiming,
    pub kind: KernelKind,
    pub device: u32,
    pub stream: u32,
    pub op: Option<OpId>,
    pub stack: Option<StackId>,
    pub phase: Phase,
}

impl Entry {
    pub fn work(&self) -> Option<&Work> {
        if let What::Kernel(work) = &self.what { Some(work) } else { None }
    }
}

/// The state of the queue between two entries.
#[derive(Clone, Copy, Default)]
pub(super) struct Queue {
    /// When all that was launched will have run.
    pub busy_until: u64,
    /// How much further on the host would be, had the recorder not waited for the device.
    credit_ns: u64,
    is_traced: bool,
}

/// What lies between an entry and the next synchronisation.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    /// The least by which the host is ahead.
    pub slack_ns: u64,
    /// When that synchronisation ends.
    pub until: u64,
    /// For how long the host works between the last synchronisation and that one.
    pub host_ns: u64,
}

#[derive(Default)]
pub(super) struct Replay {
    /// When there was no work.
    pub starved: Periods,
    /// When there was none only because of the recorder.
    pub disturbed: Periods,
    /// When work that events do not show was running, or was yet to be launched.
    pub unknown: Periods,
    /// One for each entry, and one for after the last.
    pub outlooks: Vec<Outlook>,
    /// The queue after its own entries.
    pub after: Queue,
}

impl Queue {
    /// Moves on to the start of an interval.
    pub fn skip_to(&mut self, time: u64) {
        self.run_dry(time, &mut Replay::default());
        self.busy_until = self.busy_until.max(time);
    }

    /// Replays `entries` up to the time `horizon`. The first `own` are those of the interval at hand.
    pub fn replay(mut self, entries: &[Entry], own: usize, horizon: u64) -> Replay {
        let mut replay = Replay { after: self, ..Replay::default() };
        let mut limits = Vec::with_capacity(entries.len());
        let mut synchronised = 0;
        for (position, entry) in entries.iter().enumerate() {
            let (slack_ns, synchronises) = self.advance(entry, &mut replay);
            limits.push((slack_ns, synchronises.then(|| entry.at.saturating_sub(synchronised))));
            if synchronises {
                synchronised = entry.end;
            }
            if position + 1 == own {
                replay.after = self;
            }
        }
        self.run_dry(horizon, &mut replay);
        let mut outlook = Outlook { slack_ns: u64::MAX, until: horizon, host_ns: u64::MAX };
        replay.outlooks.push(outlook);
        for (entry, (slack_ns, host_ns)) in entries.iter().zip(limits).rev() {
            outlook = match host_ns {
                Some(host_ns) => Outlook { slack_ns, until: entry.end, host_ns },
                None => Outlook { slack_ns: slack_ns.min(outlook.slack_ns), ..outlook },
            };
            replay.outlooks.push(outlook);
        }
        replay.outlooks.reverse();
        replay
    }

    /// Returns how far the host is ahead at an entry, and whether the entry synchronises.
    fn advance(&mut self, entry: &Entry, replay: &mut Replay) -> (u64, bool) {
        let &Entry { at, start, end, what } = entry;
        let delay_ns = start - at;
        let (is_timed, is_wait) = match what {
            What::RecorderWait => {
                self.credit_ns = self.credit_ns.saturating_add(delay_ns);
                return (self.credit_ns, false);
            }
            What::Kernel(work) => {
                self.is_traced = work.timing == KernelTiming::Traced;
                (work.timing != KernelTiming::TooShort, false)
            }
            What::Mark => (false, false),
            What::Wait => (false, true),
        };
        let is_queued =
            if is_wait { !self.is_traced && delay_ns >= BLOCKED_NS } else { delay_ns >= QUEUED_NS };
        let backlog_ns = self.busy_until.saturating_sub(at);
        if !self.is_traced && delay_ns >= BLOCKED_NS {
            replay.unknown.push(self.busy_until, at);
        } else {
            self.run_dry(if is_timed && !is_queued { start } else { at }, replay);
        }
        self.busy_until = self.busy_until.max(if is_timed || is_queued { end } else { at });
        let ahead_ns = if is_queued || is_wait { delay_ns } else { 0 };
        let slack_ns = ahead_ns.max(backlog_ns).saturating_add(self.credit_ns);
        // A wait for an event that is long past leaves the host ahead.
        let synchronises =
            is_wait && (delay_ns >= BLOCKED_NS || backlog_ns < delay_ns + BLOCKED_NS);
        if synchronises {
            self.credit_ns = 0;
        }
        (slack_ns, synchronises)
    }

    fn run_dry(&mut self, until: u64, replay: &mut Replay) {
        let disturbed_ns = until.saturating_sub(self.busy_until).min(self.credit_ns);
        self.credit_ns -= disturbed_ns;
        replay.disturbed.push(self.busy_until, self.busy_until + disturbed_ns);
        replay.starved.push(self.busy_until + disturbed_ns, until);
    }
}
