//! One round of samples, and what it keeps for the next.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use dltop_pytorch_core::samples::Sighting;
use dltop_trace::{Sample, SampleFlags, ThreadState, TimeKind, Timestamp};
use foldhash::HashMap;

use super::stacks::Stacks;
use crate::probe::collector;
use crate::probe::lock::lock;
use crate::probe::process::Probe;
use crate::sys::python::{Look, PythonThread, Threads};
use crate::sys::{MemoryBlocks, scheduler};

/// How often a thread is looked at again, if it changed its frames during the look.
const TRIES: usize = 4;
/// Listing takes system calls for each thread, so it is done once in this time for each.
const LISTING_INTERVAL_NS: u64 = 4_000_000;
/// The samples of a thread that has not run are joined up to this length.
const MAX_JOINED_NS: u64 = 1_000_000_000;
/// A round that comes this late says nothing of the time before: the process may have been stopped.
pub const MAX_INTERVAL_NS: u64 = 500_000_000;

#[derive(Default)]
struct Followed {
    look: Look,
    /// Its processor time at the last look.
    processor_ns: u64,
    /// If it was waiting then, that sample, with the time since that is yet to be written.
    waiting: Option<Sample>,
    /// Its last sample, if it was compiling then.
    compiling: Option<Sample>,
    round: u64,
    /// Its last sample.
    latest: Option<Sample>,
    /// Its processor time as the sampler last took stock, and whether it has moved since.
    stock: Option<(u64, bool)>,
}

/// A thread's last sample, and what it has done since the sampler last took stock.
pub struct Lately {
    pub sample: Sample,
    pub processor_ns: u64,
    pub has_moved: bool,
}

pub struct Rounds {
    probe: &'static Probe,
    threads: &'static Threads,
    memory: MemoryBlocks,
    stacks: Stacks,
    listed: Vec<PythonThread>,
    followed: HashMap<PythonThread, Followed>,
    samples: Vec<Sample>,
    round: u64,
    last: Timestamp,
    last_listed: Timestamp,
}

impl Rounds {
    pub fn new(probe: &'static Probe, threads: &'static Threads) -> Self {
        let (memory, stacks, listed, followed, samples) = Default::default();
        let last = probe.recorder.now();
        Self {
            probe,
            threads,
            memory,
            stacks,
            listed,
            followed,
            samples,
            round: 0,
            last,
            last_listed: last,
        }
    }

    /// Samples every thread, and returns the time.
    pub fn sample(&mut self) -> Timestamp {
        let now = self.probe.recorder.now();
        let start = mem::replace(&mut self.last, now);
        // The clock stands still while a debugger has the program paused.
        if now <= start {
            return now;
        }
        self.round += 1;
        let (mut listed, mut followed) =
            (mem::take(&mut self.listed), mem::take(&mut self.followed));
        if now.ns_since(self.last_listed) >= LISTING_INTERVAL_NS * listed.len() as u64 {
            self.last_listed = now;
            self.threads.list(&mut listed);
        }
        for &thread in &listed {
            let followed = followed.entry(thread).or_default();
            followed.round = self.round;
            self.follow(thread, followed, start, now.ns_since(start));
        }
        for (_, ended) in followed.extract_if(|_, each| each.round != self.round) {
            self.samples.extend(ended.waiting);
        }
        (self.listed, self.followed) = (listed, followed);
        self.samples.retain(|sample| sample.duration_ns > 0);
        if !self.samples.is_empty() {
            self.probe.recorder.write(|writer| self.samples.iter().for_each(|&it| writer.emit(it)));
            self.samples.clear();
        }
        now
    }

    /// What each thread has done since the last call, the oldest thread first.
    pub fn take_stock(&mut self) -> Vec<Lately> {
        let lately = |thread| {
            let followed = self.followed.get_mut(thread)?;
            let before = followed.stock.replace((followed.processor_ns, false));
            let (before_ns, has_moved) = before.unwrap_or((followed.processor_ns, true));
            let processor_ns = followed.processor_ns.saturating_sub(before_ns);
            Some(Lately { sample: followed.latest?, processor_ns, has_moved })
        };
        self.listed.iter().rev().filter_map(lately).collect()
    }

    pub fn is_compiling(&self) -> bool {
        self.followed.values().any(|thread| thread.compiling.is_some())
    }

    fn follow(
        &mut self,
        thread: PythonThread,
        followed: &mut Followed,
        start: Timestamp,
        duration_ns: u64,
    ) -> Option<()> {
        let before_ns = scheduler::processor_ns(thread.os_thread)?;
        if let Some(waiting) = &mut followed.waiting
            && followed.processor_ns == before_ns
            && duration_ns < MAX_INTERVAL_NS
        {
            waiting.duration_ns += duration_ns;
            if waiting.duration_ns >= MAX_JOINED_NS {
                let rest = Sample { start: waiting.end(), duration_ns: 0, ..*waiting };
                self.samples.push(mem::replace(waiting, rest));
            }
            return Some(());
        }
        self.samples.extend(followed.waiting.take());

        let Self { probe, threads, memory, stacks, .. } = self;
        let (located, collection, after_ns) = (0..TRIES).find_map(|_| {
            threads.look(memory, thread, &mut followed.look)?;
            let (collection, after_ns) =
                (collector::current(), scheduler::processor_ns(thread.os_thread)?);
            Some((stacks.locate(probe, threads, &followed.look.positions)?, collection, after_ns))
        })?;
        let waits_for_gpu = probe.gpus.waiting.has(thread.os_thread);
        // A thread whose clock has moved is running, which saves asking the kernel.
        let state = match after_ns > before_ns {
            true => ThreadState::Running,
            false => {
                scheduler::state(thread.os_thread, threads.gil()).unwrap_or(ThreadState::Unknown)
            }
        };
        let sighting = Sighting {
            purpose: located.purpose,
            state,
            holds_gil: followed.look.holds_gil && !probe.sampler.checking.has(thread.os_thread),
            is_at_an_op: lock(&probe.sampler.op_calls).contains(&located.call),
            has_open_collective: state == ThreadState::Blocked && probe.collectives.is_any_open(),
            collection: collection.map(|(by, is_forced)| (by == thread.os_thread, is_forced)),
        };
        let (kind, mut flags) = sighting.classify();
        flags.set(SampleFlags::CAPTURED, probe.is_capturing());
        let mut sample = Sample {
            thread: lock(&probe.sampler.threads).get(&thread.os_thread).map(|(id, _)| *id),
            os_thread: thread.os_thread as u32,
            stack: Some(located.stack?),
            kind,
            state,
            flags,
            start,
            duration_ns,
        };
        // Samples of the compiler lie far apart, and its end is known exactly.
        let until = Timestamp(probe.sampler.compiled_until.load(Relaxed));
        let earlier = mem::replace(
            &mut followed.compiling,
            Some(sample).filter(|_| kind == TimeKind::Compile),
        );
        if let Some(earlier) = earlier.filter(|_| start < until && until < sample.end()) {
            self.samples.push(Sample { start, duration_ns: until.ns_since(start), ..earlier });
            (sample.start, sample.duration_ns) = (until, sample.end().ns_since(until));
        }
        let has_moved = followed.latest.replace(sample).is_none_or(|it| it.stack != sample.stack);
        followed.stock.get_or_insert((before_ns, false)).1 |= has_moved;
        followed.processor_ns = before_ns;
        // Stalls are judged by `latest`, which keeps the state that the kernel gave.
        if waits_for_gpu && matches!(kind, TimeKind::Ops | TimeKind::Python | TimeKind::Other) {
            (sample.kind, sample.state) = (TimeKind::Other, ThreadState::WaitingForGpu);
        }
        followed.waiting = matches!(state, ThreadState::Sleeping | ThreadState::Blocked)
            .then(|| Sample { start: sample.end(), duration_ns: 0, ..sample });
        if duration_ns >= MAX_INTERVAL_NS {
            let flags = SampleFlags::empty();
            let (kind, state) = (TimeKind::Other, ThreadState::Unknown);
            sample = Sample { stack: None, kind, state, flags, ..sample };
        }
        self.samples.push(sample);
        Some(())
    }
}
