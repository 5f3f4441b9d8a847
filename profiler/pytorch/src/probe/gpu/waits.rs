//! Records each wait for a GPU: in `synchronize`, and inside the ops that block.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use dltop_pytorch_core::{Event, Now};
use dltop_trace::{DeviceWait, NameId, ThreadId, Timestamp};

use super::parts::MISSES_WAITS;
use crate::probe::process::{PROBE, Probe};
use crate::probe::thread;
use crate::sys::cuda::waits;
use crate::sys::os;

/// A call that need not wait has done so if it takes this long.
const MIN_WAIT_NS: u64 = 200_000;

thread_local! {
    static WAITED_NS: Cell<u64> = const { Cell::new(0) };
}

/// The threads that are waiting just now, for the sampler. With more than this, some go unmarked.
#[derive(Default)]
pub struct Waiting([AtomicI32; 16]);

impl Waiting {
    pub fn has(&self, os_thread: i32) -> bool {
        self.0.iter().any(|place| place.load(Relaxed) == os_thread)
    }

    /// Marks the calling thread until the result is dropped.
    pub fn enter(&self) -> Place<'_> {
        let own = os::thread_number();
        Place(self.0.iter().find(|place| place.compare_exchange(0, own, Relaxed, Relaxed).is_ok()))
    }
}

pub struct Place<'a>(Option<&'a AtomicI32>);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.inspect(|place| place.store(0, Relaxed));
    }
}

/// Starts to watch. It reads torch's libraries, so it comes only once a GPU is used.
pub fn watch(probe: &Probe) {
    static HAS_TRIED: AtomicBool = AtomicBool::new(false);
    if !HAS_TRIED.swap(true, Relaxed) {
        MISSES_WAITS.store(!waits::watch::<Wait>(&probe.host.libraries), Relaxed);
    }
}

/// How long the calling thread has waited so far.
pub fn waited_ns() -> u64 {
    WAITED_NS.get()
}

struct Wait {
    probe: &'static Probe,
    call: &'static str,
    always_waits: bool,
    start: Timestamp,
    place: Place<'static>,
}

impl waits::Observer for Wait {
    type Begun = Self;

    fn before(call: &'static str, always_waits: bool) -> Option<Self> {
        let probe = PROBE.get().filter(|probe| probe.recorder.is_recording())?;
        let place = probe.gpus.waiting.enter();
        Some(Self { probe, call, always_waits, start: probe.recorder.now(), place })
    }

    fn after(Self { probe, call, always_waits, start, place }: Self) {
        let duration_ns = probe.recorder.now().ns_since(start);
        drop(place);
        if probe.is_capturing() && (always_waits || duration_ns >= MIN_WAIT_NS) {
            WAITED_NS.set(WAITED_NS.get() + duration_ns);
            let name = NameId::default();
            thread::emit(probe, |Now { thread, .. }| {
                Event::DeviceWait(
                    call,
                    DeviceWait { name, thread, start, duration_ns, is_own: None },
                )
            });
        }
    }
}

/// The probe has held a thread up from `start` until `end`, to read tensors from a GPU.
pub fn own(thread: ThreadId, start: Timestamp, end: Timestamp) -> Event<'static> {
    let (name, duration_ns) = (NameId::default(), end.ns_since(start));
    Event::DeviceWait("dltop", DeviceWait { name, thread, start, duration_ns, is_own: Some(true) })
}
