//! The ends of steps, and the numbers that a program reports.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::cache::CACHE;
use crate::{cuda, events, memory, trial};

static STEPS_DONE: AtomicU64 = AtomicU64::new(0);
static PROGRAM_MARKS_STEPS: AtomicBool = AtomicBool::new(false);

/// Ends a step. A loop with one optimiser needs no call of this: the optimiser's step ends it.
///
/// Call it in an inference loop, or where a step has several optimisers. From the first call on,
/// optimisers end no steps.
#[track_caller]
pub fn end_step() {
    PROGRAM_MARKS_STEPS.store(true, Relaxed);
    finish(true);
}

/// Reports a number, such as the loss, for dltop to chart.
pub fn metric(name: &str, value: impl Into<f64>) {
    events::metric(name, value.into());
}

/// That of the step under way.
pub(crate) fn index() -> u64 {
    STEPS_DONE.load(Relaxed)
}

#[track_caller]
pub(crate) fn optimizer_stepped() {
    if !PROGRAM_MARKS_STEPS.load(Relaxed) {
        finish(false);
    }
}

#[track_caller]
fn finish(explicit: bool) {
    let index = STEPS_DONE.fetch_add(1, Relaxed);
    let cache_bytes = CACHE.held_bytes() as u64;
    CACHE.age();
    memory::end_step();
    cuda::end_step();
    events::step(index, explicit, cache_bytes);
    trial::step_ended();
}
