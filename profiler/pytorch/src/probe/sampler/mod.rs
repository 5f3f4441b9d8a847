//! Samples the stacks of Python's threads, from a thread of its own that never takes the GIL.

mod rounds;
mod stacks;
mod stalls;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, mem, thread};

use dltop_pytorch_core::CallPath;
use dltop_pytorch_core::samples::{Pace, Span};
use dltop_trace::{ThreadId, Timestamp};
use foldhash::{HashMap, HashSet};

use super::lock::lock;
use super::process::{PROBE, Probe};
use crate::sys::python::Threads;
use crate::sys::torch::OpenName;
use crate::sys::{os, scheduler};
use rounds::Rounds;
pub use stacks::define_frame;

/// Past this many, the threads that have ended are forgotten.
const MAX_NAMED_THREADS: usize = 8192;

/// What the program's threads tell the sampler. No other lock is taken under these.
#[derive(Default)]
pub struct Sampler {
    is_running: AtomicBool,
    own_thread: Mutex<Option<thread::Thread>>,
    activities: AtomicUsize,
    /// When the latest compilation ended.
    compiled_until: AtomicU64,
    /// The trace's number for each thread that has entered the probe, by the kernel's, and its open op.
    threads: Mutex<HashMap<i32, (ThreadId, Arc<OpenName>)>>,
    /// Whether the program has made progress since the last round.
    has_progressed: AtomicBool,
    /// The calls that have run an op, each as its code object and its place.
    op_calls: Mutex<HashSet<(usize, Span)>>,
    /// The threads in the probe's slow checks of an op, which may hold the GIL as no op does.
    pub checking: super::gpu::waits::Waiting,
}

impl Sampler {
    /// Notes the calling thread's number.
    pub fn name_thread(&self, thread: ThreadId, open_op: Arc<OpenName>) {
        let mut threads = lock(&self.threads);
        if threads.len() >= MAX_NAMED_THREADS {
            threads.retain(|&each, _| os::has_thread(each));
        }
        threads.insert(os::thread_number(), (thread, open_op));
    }

    /// Notes that an op, a module's call, or a backward pass begins, or a collective begins or ends.
    #[inline]
    pub fn note_progress(&self) {
        self.has_progressed.store(true, Relaxed);
    }

    /// Notes that an op starts at `path`. Between windows only this tells ops from other native calls.
    #[inline]
    pub fn note_op(&self, path: &CallPath) {
        if let Some(node) = path.nodes.last()
            && !node.has_run_an_op.load(Relaxed)
        {
            let place = &node.stack.place;
            let span =
                Span { line: place.line, column: place.column, end_column: place.end_column };
            lock(&self.op_calls).insert((node.position.code, span));
            node.has_run_an_op.store(true, Relaxed);
        }
    }

    pub fn note_activities(&self, activities: usize) {
        // A short activity could otherwise be over before the next sample.
        if self.activities.swap(activities, Relaxed) < activities {
            self.wake();
        }
    }

    pub fn note_compiled(&self, time: Timestamp) {
        self.compiled_until.store(time.0, Relaxed);
        self.wake();
    }

    fn wake(&self) {
        lock(&self.own_thread).iter().for_each(thread::Thread::unpark);
    }

    pub fn has_steps(&self) -> bool {
        self.activities.load(Relaxed) > 0
    }
}

pub fn is_possible() -> bool {
    Threads::get().is_some() && env::var_os("DLTOP_SAMPLER").is_none_or(|value| value != "0")
}

/// Starts the sampler's thread, if somebody watches and it is not running. It ends with the recording.
pub fn start() {
    let Some((probe, threads)) = PROBE.get().zip(Threads::get()) else { return };
    if probe.is_sampling_stacks
        && probe.recorder.is_recording()
        && !probe.sampler.is_running.swap(true, Relaxed)
    {
        let sample = move || {
            probe.guarded(|| run(probe, threads));
            probe.sampler.is_running.store(false, Relaxed);
        };
        if dltop_record::spawn("dltop-sampler", sample).is_err() {
            probe.sampler.is_running.store(false, Relaxed);
        }
    }
}

fn run(probe: &'static Probe, threads: &'static Threads) {
    *lock(&probe.sampler.own_thread) = Some(thread::current());
    let mut rounds = Rounds::new(probe, threads);
    let new_pace = || Pace::new(probe.recorder.now(), probe.role.is_worker());
    let (mut pace, mut spent_ns, mut compiled_until) = (new_pace(), 0, 0);
    let mut viewers = probe.recorder.viewers_joined();
    let mut stalls = stalls::Stalls::new(probe);
    while probe.recorder.is_recording() {
        // A viewer that joins has none of the earlier samples.
        if mem::replace(&mut viewers, probe.recorder.viewers_joined()) != viewers {
            pace = new_pace();
            stalls.greet(probe.recorder.now());
        }
        let time = rounds.sample();
        stalls.follow(&mut rounds, time);
        let latest = probe.sampler.compiled_until.load(Relaxed);
        if rounds.is_compiling() {
            pace.hold_back();
        } else if mem::replace(&mut compiled_until, latest) != latest {
            pace.begin_again(time);
        }
        let before_ns = mem::replace(&mut spent_ns, scheduler::processor_ns(0).unwrap_or(0));
        let activities = probe.sampler.activities.load(Relaxed);
        let wait_ns = pace.next_ns(time, spent_ns.saturating_sub(before_ns), activities);
        thread::park_timeout(Duration::from_nanos(wait_ns));
    }
}
