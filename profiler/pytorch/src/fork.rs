//! Keeps a forked child from inheriting a lock that another thread holds.
//!
//! `fork` holds the allocator's locks for milliseconds, so every thread that allocates under a lock
//! in that time stops there, and the child gets that lock held for good. The forking thread
//! therefore takes each of these first, in this order, which is also the order of all other threads:
//!
//! 1. The set-up lock, which covers the start of the probe and of its recorder.
//! 2. The recorder's writer, which covers the shared state, the caches that a child inherits, and
//!    the walk over the loader's list of libraries.
//! 3. The switchboard, and the table of imported files.
//! 4. Torch's lock on its list of callbacks.
//!
//! The probe's other locks belong to one `Probe`, which a child never touches.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_record::Writer;

use crate::sources::Imported;
use crate::switchboard::Handles;
use crate::torch::CallbackGuard;
use crate::{gpu, probe};

static IS_UNDER_WAY: AtomicBool = AtomicBool::new(false);

/// The fields are dropped, and so unlocked, in the reverse order of their locking.
struct Locks {
    _callbacks: Option<CallbackGuard>,
    _imported: Option<MutexGuard<'static, Imported>>,
    _switchboard: Option<MutexGuard<'static, Handles>>,
    _writer: Option<MutexGuard<'static, Writer>>,
    setup: MutexGuard<'static, probe::Setup>,
}

thread_local! {
    /// It has no destructor, as registering one would take the loader's lock.
    static HELD: Cell<Option<ManuallyDrop<Locks>>> = const { Cell::new(None) };
}

pub fn install_handlers() {
    // SAFETY: the handlers take no arguments, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_the_parent), Some(in_the_child)) };
}

/// Whether a thread is forking. Another that waited for the writer now would wait until after the
/// fork, with whatever locks of torch's it holds.
pub fn is_under_way() -> bool {
    IS_UNDER_WAY.load(Relaxed)
}

extern "C" fn before() {
    let setup = probe::lock_setup();
    IS_UNDER_WAY.store(true, Relaxed);
    let (host, probe) = (probe::host(), probe::started());
    HELD.set(Some(ManuallyDrop::new(Locks {
        setup,
        _writer: probe.and_then(|probe| probe.recorder.exclude_writers()),
        _switchboard: host.map(|host| host.switchboard.lock()),
        _imported: host.map(|host| host.sources.lock()),
        _callbacks: host.map(|host| host.callback_lock.lock()),
    })));
}

extern "C" fn in_the_parent() {
    IS_UNDER_WAY.store(false, Relaxed);
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_the_child() {
    IS_UNDER_WAY.store(false, Relaxed);
    if let Some(mut locks) = HELD.take().map(ManuallyDrop::into_inner) {
        locks.setup.forget_the_parent();
        gpu::forget_the_parent();
    }
}
