//! Shares a kernel's work between the calling thread and a `rayon` pool.
//!
//! The caller works too, and never waits for a helper that has not started. `rayon`'s own `join`
//! would put it to sleep, at 8 us or more for each op, and stall it on a busy machine.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{env, hint, mem, thread};

use rayon::{ThreadPool, ThreadPoolBuilder, Yield};

use crate::lock;

/// The minimum work that pays for handing it to another thread and for moving its data there. The
/// benchmarks' training steps are equally fast with 5 to 20 us, and slower with 40 or more.
const MIN_NS_PER_THREAD: usize = 20_000;

/// How long a helper stays awake for the next op.
const LINGER: Duration = Duration::from_micros(500);

static THREADS: LazyLock<AtomicUsize> = LazyLock::new(|| {
    let asked = env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.trim().parse().ok());
    AtomicUsize::new(asked.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get))
});

static HELPERS: Mutex<Option<Arc<ThreadPool>>> = Mutex::new(None);

thread_local! {
    static IS_SHARING: Cell<bool> = const { Cell::new(false) };
    static IS_LINGERING: Cell<bool> = const { Cell::new(false) };
}

/// How many threads a kernel may use: by default `RAYON_NUM_THREADS`, or else one for each core.
pub fn threads() -> usize {
    THREADS.load(Ordering::Relaxed)
}

/// Sets how many threads a kernel may use, the calling one included.
pub fn set_threads(count: NonZeroUsize) {
    let mut helpers = lock(&HELPERS);
    if THREADS.swap(count.get(), Ordering::Relaxed) != count.get() {
        *helpers = None;
    }
}

/// How many of `items` each thread should take, when one takes about `item_ns`. At least one.
#[inline]
pub(super) fn items_per_thread(items: usize, item_ns: usize) -> usize {
    let parts = items.saturating_mul(item_ns) / MIN_NS_PER_THREAD;
    if parts < 2 { items.max(1) } else { items.div_ceil(parts.min(threads())) }
}

/// Runs `work` on each of `parts`, on as many threads as there are parts.
#[inline]
pub(super) fn for_each<I: ExactSizeIterator + Send>(parts: I, work: impl Fn(I::Item) + Sync) {
    let helpers = parts.len().saturating_sub(1);
    if helpers == 0 || IS_SHARING.get() {
        return parts.for_each(work);
    }
    let parts = Mutex::new(parts);
    let next = || lock(&parts).next();
    run_with_helpers(helpers, &|| std::iter::from_fn(next).for_each(&work));
}

/// Lets helpers into a task until its caller has finished it.
struct Gate {
    task: *const (dyn Fn() + Sync),
    /// The helpers inside, and [`CLOSED`].
    state: AtomicUsize,
    panicked: AtomicBool,
}

const CLOSED: usize = 1 << (usize::BITS - 1);

// SAFETY: the task is `Sync`, and is only ever called through a shared reference.
unsafe impl Send for Gate {}
// SAFETY: as above.
unsafe impl Sync for Gate {}

/// Runs `task` here, and on up to `helpers` other threads if they come before it has returned.
fn run_with_helpers(helpers: usize, task: &(dyn Fn() + Sync)) {
    // SAFETY: only the lifetime changes. `Gate::help` says why the pointer is not used after it.
    let erased = unsafe { mem::transmute::<&(dyn Fn() + Sync), *const (dyn Fn() + Sync)>(task) };
    let gate = Arc::new(Gate { task: erased, state: 0.into(), panicked: false.into() });
    let closer = Closer(&gate);
    if let Some(pool) = pool() {
        for _ in 0..helpers.min(pool.current_num_threads()) {
            let gate = gate.clone();
            pool.spawn(move || gate.help());
        }
    }
    gate.run(task);
    drop(closer);
    assert!(!gate.panicked.load(Ordering::Relaxed), "a kernel panicked");
}

/// Closes a gate and waits for the helpers inside, even during a panic.
struct Closer<'a>(&'a Gate);

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_or(CLOSED, Ordering::Relaxed);
        let mut spins = 0_u32;
        while self.0.state.load(Ordering::Acquire) != CLOSED {
            spins = spins.saturating_add(1);
            if spins < 1 << 12 { hint::spin_loop() } else { thread::yield_now() }
        }
    }
}

impl Gate {
    fn help(&self) {
        let enter = |state| (state & CLOSED == 0).then_some(state + 1);
        if self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, enter).is_ok() {
            // SAFETY: this thread entered before the gate was closed, and `run_with_helpers`
            // neither returns nor unwinds until it has left, so the task is still borrowed there.
            self.run(unsafe { &*self.task });
            self.state.fetch_sub(1, Ordering::Release);
        }
        if !IS_LINGERING.replace(true) {
            linger();
            IS_LINGERING.set(false);
        }
    }

    fn run(&self, task: &dyn Fn()) {
        IS_SHARING.set(true);
        if panic::catch_unwind(AssertUnwindSafe(task)).is_err() {
            self.panicked.store(true, Ordering::Relaxed);
        }
        IS_SHARING.set(false);
    }
}

fn linger() {
    let mut last_work = Instant::now();
    while last_work.elapsed() < LINGER {
        match rayon::yield_now() {
            Some(Yield::Executed) => last_work = Instant::now(),
            _ => thread::yield_now(),
        }
    }
}

/// `None` if there are no helper threads. The caller then does all the work.
fn pool() -> Option<Arc<ThreadPool>> {
    let mut helpers = lock(&HELPERS);
    if helpers.is_none() && threads() > 1 {
        let builder = ThreadPoolBuilder::new().num_threads(threads() - 1);
        *helpers =
            builder.thread_name(|index| format!("kernel-{index}")).build().ok().map(Arc::new);
    }
    helpers.clone()
}
