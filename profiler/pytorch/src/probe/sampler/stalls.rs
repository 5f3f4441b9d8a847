//! Takes pictures of a process that makes no progress. Whether that is a hang is for the analysis to say.

use std::mem;
use std::os::unix::process::parent_id;
use std::sync::atomic::Ordering::Relaxed;

use dltop_trace::{Resumed, Sample, Stall, StalledThread, Timestamp};

use super::rounds::{Lately, MAX_INTERVAL_NS, Rounds};
use crate::probe::lock::lock;
use crate::probe::process::Probe;

const SECOND_NS: u64 = 1_000_000_000;
/// The first picture is taken after this long, and shows what the threads did in the last second.
const FIRST_NS: u64 = 2 * SECOND_NS;
/// The next come after this fraction of the time so far, within these limits.
const LATER: (u64, [u64; 2]) = (16, [SECOND_NS / 2, 30 * SECOND_NS]);
/// A viewer that joins gets a picture after this long, whatever the process does.
const GREETING_NS: u64 = SECOND_NS * 6 / 10;

pub struct Stalls {
    probe: &'static Probe,
    /// The last progress, and the last round.
    since: Timestamp,
    last_round: Timestamp,
    /// When the threads' doings were last summed up.
    last_stock: Timestamp,
    last_picture: Option<Timestamp>,
    greeting: Option<Timestamp>,
}

impl Stalls {
    pub fn new(probe: &'static Probe) -> Self {
        let now = probe.recorder.now();
        let mut stalls = Self {
            probe,
            since: now,
            last_round: now,
            last_stock: now,
            last_picture: None,
            greeting: None,
        };
        if probe.recorder.viewers_joined() > 0 {
            stalls.greet(now);
        }
        stalls
    }

    pub fn greet(&mut self, now: Timestamp) {
        self.greeting = Some(Timestamp(now.0 + GREETING_NS));
    }

    /// Comes after each round.
    pub fn follow(&mut self, rounds: &mut Rounds, now: Timestamp) {
        let interval_ns = now.ns_since(mem::replace(&mut self.last_round, now));
        if self.probe.sampler.has_progressed.swap(false, Relaxed) {
            self.since = now;
            if self.last_picture.take().is_some() {
                self.probe.recorder.write(|writer| writer.emit(Resumed { time: now }));
            }
        } else if interval_ns >= 4 * MAX_INTERVAL_NS {
            // The process was stopped, as by Ctrl-Z or a native debugger.
            self.since.0 += interval_ns;
        }
        let quiet_ns = now.ns_since(self.since);
        let (fraction, [shortest_ns, longest_ns]) = LATER;
        let is_due = match self.last_picture {
            Some(last) => {
                now.ns_since(last) >= (quiet_ns / fraction).clamp(shortest_ns, longest_ns)
            }
            None => quiet_ns >= FIRST_NS,
        };
        if self.greeting.take_if(|due| *due <= now).is_some() || is_due {
            self.take_picture(rounds, now);
        } else if self.last_picture.is_none() && now.ns_since(self.last_stock) >= SECOND_NS {
            // A picture needs some time behind it.
            if quiet_ns + SECOND_NS / 2 < FIRST_NS && self.greeting.is_none() {
                self.last_stock = now;
                rounds.take_stock();
            }
        }
    }

    fn take_picture(&mut self, rounds: &mut Rounds, now: Timestamp) {
        let probe = self.probe;
        let elapsed_ns = now.ns_since(mem::replace(&mut self.last_stock, now));
        let with_op = |lately: Lately| {
            let number = lately.sample.os_thread as i32;
            let open_op = lock(&probe.sampler.threads).get(&number).map(|(_, op)| op.clone());
            (lately, open_op.and_then(|op| op.get()))
        };
        let threads = Vec::from_iter(rounds.take_stock().into_iter().map(with_op));
        let calls = probe.collectives.latest();
        probe.recorder.write(|writer| {
            for (Lately { sample, processor_ns, has_moved }, op) in threads {
                let Sample { thread, os_thread, stack, kind, state, .. } = sample;
                let op = op.map(|op| writer.name(&op));
                let is_busy = StalledThread::is_work(processor_ns, elapsed_ns);
                writer.emit(StalledThread {
                    thread,
                    os_thread,
                    stack,
                    op,
                    kind,
                    state,
                    is_busy,
                    has_moved,
                });
            }
            calls.into_iter().for_each(|call| writer.emit(call));
            writer.emit(Stall { since: self.since, time: now, parent: parent_id() });
        });
        self.last_picture = Some(now);
    }
}
