//! What the process is recorded as: a program with spans, until it first uses the runtime.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_trace::{Capabilities, Process, Role, switches};

static HAS_RUNTIME_EVENTS: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn note_runtime() {
    if !HAS_RUNTIME_EVENTS.load(Relaxed) {
        HAS_RUNTIME_EVENTS.store(true, Relaxed);
    }
}

/// A dormant layer gets no event, but the runtime offers its switches as it runs its first op.
#[inline]
pub(crate) fn uses_runtime() -> bool {
    HAS_RUNTIME_EVENTS.load(Relaxed) || switches::offered().is_some()
}

pub(crate) fn revise(process: &mut Process) {
    if uses_runtime() || process.role == Role::Worker {
        note_runtime();
        process.framework = concat!("dltop-runtime ", env!("CARGO_PKG_VERSION")).to_owned();
        process.capabilities = Capabilities::IDENTITY
            | Capabilities::EVERY_WRITE
            | Capabilities::EVERY_READ
            | Capabilities::ALLOCATIONS
            | Capabilities::CACHE
            | Capabilities::TRAINING
            | Capabilities::KERNELS;
    }
}
