//! The time of records. It stands still while a debugger has the program paused, so that no figure
//! needs correcting for a pause.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dltop_trace::Timestamp;

use crate::lock;

const STOPPED: u64 = 1 << 63;
const MAX_PAUSES: usize = 1024;

pub(crate) struct Clock {
    origin: Instant,
    /// The time spent in pauses or, with [`STOPPED`], the time shown. One word is read in one load.
    setting: AtomicU64,
    /// The start and end of each pause, the latest first.
    pauses: Mutex<VecDeque<(Instant, Option<Instant>)>>,
}

impl Clock {
    pub fn start() -> Self {
        Self { origin: Instant::now(), setting: AtomicU64::new(0), pauses: Mutex::default() }
    }

    #[inline]
    pub fn at(&self, instant: Instant) -> Timestamp {
        let (elapsed, setting) = (self.elapsed_ns(instant), self.setting.load(Relaxed));
        Timestamp(match setting & STOPPED {
            0 => elapsed.saturating_sub(setting),
            _ => setting & !STOPPED,
        })
    }

    pub fn stop(&self) {
        let (mut pauses, now) = (lock(&self.pauses), Instant::now());
        self.setting.store(self.at(now).0 | STOPPED, Relaxed);
        pauses.truncate(MAX_PAUSES);
        pauses.push_front((now, None));
    }

    pub fn restart(&self) {
        let (mut pauses, now) = (lock(&self.pauses), Instant::now());
        self.setting.store(self.elapsed_ns(now).saturating_sub(self.at(now).0), Relaxed);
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
        let now = Instant::now();
        let began = now.checked_sub(Duration::from_nanos(duration_ns)).unwrap_or(self.origin);
        let overlap = |&(start, end): &(Instant, Option<Instant>)| {
            end.unwrap_or(now).checked_duration_since(began.max(start))
        };
        let paused: Duration = lock(&self.pauses).iter().map_while(overlap).sum();
        duration_ns.saturating_sub(paused.as_nanos() as u64)
    }

    #[inline]
    fn elapsed_ns(&self, instant: Instant) -> u64 {
        instant.saturating_duration_since(self.origin).as_nanos() as u64
    }
}
