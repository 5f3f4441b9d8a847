//! Follows Python's garbage collector. The GIL lets only one thread collect at a time.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::Relaxed};

use dltop_pytorch_core::Event;
use dltop_trace::{Collection, Timestamp};

use super::process::PROBE;
use super::{heap, thread};
use crate::sys::os;

/// Shorter collections are many, and show only in samples.
const MIN_RECORDED_NS: u64 = 1_000_000;

/// The kernel's number for the thread that is collecting, or 0.
static THREAD: AtomicI32 = AtomicI32::new(0);
static IS_FORCED: AtomicBool = AtomicBool::new(false);
static START_NS: AtomicU64 = AtomicU64::new(0);

/// The thread that is collecting, and whether the program asked for that.
pub fn current() -> Option<(i32, bool)> {
    Some((THREAD.load(Relaxed), IS_FORCED.load(Relaxed))).filter(|(thread, _)| *thread != 0)
}

pub fn set_forced(is_forced: bool) {
    IS_FORCED.store(is_forced, Relaxed);
}

pub fn starts() {
    heap::set_collecting(true);
    if let Some(probe) = PROBE.get().filter(|probe| probe.recorder.is_recording()) {
        START_NS.store(probe.recorder.now().0, Relaxed);
        THREAD.store(os::thread_number(), Relaxed);
    }
}

pub fn ended(freed: u64) {
    heap::set_collecting(false);
    let was_seen_to_start = THREAD.swap(0, Relaxed) != 0;
    let Some(probe) = PROBE.get().filter(|_| was_seen_to_start) else { return };
    let (start, is_forced) = (Timestamp(START_NS.load(Relaxed)), IS_FORCED.load(Relaxed));
    let duration_ns = probe.recorder.now().ns_since(start);
    if is_forced || duration_ns >= MIN_RECORDED_NS {
        let collection = Collection { is_forced, freed, start, duration_ns };
        thread::emit(probe, |_| Event::Collection(collection));
    }
}
