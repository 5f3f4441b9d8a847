//! The time of records. It stands still while a debugger has the program paused, so that no figure
//! needs correcting for a pause.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use dltop_trace::Timestamp;

use crate::lock;

const STOPPED: u64 = 1 << 63;
const MAX_PAUSES: usize = 1024;

pub(crate) struct Clock {
    /// The start, in both forms.
    origin: Instant,
    origin_ns: u64,
    /// The time spent in pauses or, with [`STOPPED`], the time shown. One word is read in one load.
    setting: AtomicU64,
    /// The start and end of each pause, the latest first.
    pauses: Mutex<VecDeque<(u64, Option<u64>)>>,
}

impl Clock {
    pub fn start() -> Self {
        let (origin, origin_ns) = (Instant::now(), monotonic_ns());
        Self { origin, origin_ns, setting: AtomicU64::new(0), pauses: Mutex::default() }
    }

    #[inline]
    pub fn now(&self) -> Timestamp {
        self.at(self.elapsed_ns())
    }

    pub fn of_instant(&self, instant: Instant) -> Timestamp {
        self.at(instant.saturating_duration_since(self.origin).as_nanos() as u64)
    }

    pub fn stop(&self) {
        let (mut pauses, now) = (lock(&self.pauses), self.elapsed_ns());
        self.setting.store(self.at(now).0 | STOPPED, Relaxed);
        pauses.truncate(MAX_PAUSES);
        pauses.push_front((now, None));
    }

    pub fn restart(&self) {
        let (mut pauses, now) = (lock(&self.pauses), self.elapsed_ns());
        self.setting.store(now.saturating_sub(self.at(now).0), Relaxed);
        if let Some((_, end)) = pauses.front_mut() {
            *end = Some(now);
        }
    }

    /// Subtracts the pauses from a duration that another clock has measured, and that ends now.
    #[inline]
    pub fn without_pauses(&self, duration_ns: u64) -> u64 {
        if self.setting.load(Relaxed) == 0 {
            return duration_ns;
        }
        let now = self.elapsed_ns();
        let began = now.saturating_sub(duration_ns);
        let overlap =
            |&(start, end): &(u64, Option<u64>)| end.unwrap_or(now).checked_sub(began.max(start));
        duration_ns.saturating_sub(lock(&self.pauses).iter().map_while(overlap).sum())
    }

    #[inline]
    fn at(&self, elapsed_ns: u64) -> Timestamp {
        let setting = self.setting.load(Relaxed);
        Timestamp(match setting & STOPPED {
            0 => elapsed_ns.saturating_sub(setting),
            _ => setting & !STOPPED,
        })
    }

    /// The time since the start, pauses included.
    #[inline]
    fn elapsed_ns(&self) -> u64 {
        monotonic_ns().saturating_sub(self.origin_ns)
    }
}

/// `Instant`'s clock. Its checked arithmetic would cost a third as much again as the reading.
#[inline]
fn monotonic_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
