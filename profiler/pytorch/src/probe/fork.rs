//! Keeps a forked child from inheriting a lock that another thread holds.
//!
//! `fork` holds the allocator's locks for milliseconds, so every thread that allocates under a lock
//! in that time stops there, and the child gets that lock held for good. The forking thread
//! therefore takes each of these first, in this order, which is also the order of all other threads:
//!
//! 1. The set-up lock, which covers the start of the probe and of its recorder.
//! 2. The list of extensions, which covers the walk over the loader's list of libraries.
//! 3. The recorder's writer, which covers the shared state.
//! 4. The switchboard, the cache of source files, the notebook's cells, and the callers of settings.
//! 5. Torch's lock on its list of callbacks.
//!
//! The probe's other locks belong to one `Probe`, which a child never touches. A new lock that a
//! child would use goes here.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_record::Writer;

use super::host::HOST;
use super::lifecycle::Setup;
use super::process::PROBE;
use super::{cells, extensions, gpu, settings, sources, switchboard};
use crate::sys::os;
use crate::sys::torch::CallbackGuard;

static IS_FORKING: AtomicBool = AtomicBool::new(false);

/// The fields are dropped, and so unlocked, in the reverse order of their locking.
struct Locks {
    _callbacks: Option<CallbackGuard>,
    _setters: MutexGuard<'static, settings::Setters>,
    _cells: MutexGuard<'static, cells::Cells>,
    _sources: Option<MutexGuard<'static, sources::Cache>>,
    _switchboard: Option<MutexGuard<'static, switchboard::Handles>>,
    _writer: Option<MutexGuard<'static, Writer>>,
    _extensions: Option<MutexGuard<'static, extensions::Checked>>,
    setup: MutexGuard<'static, Setup>,
}

thread_local! {
    /// It has no destructor, as registering one would take the loader's lock.
    static HELD: Cell<Option<ManuallyDrop<Locks>>> = const { Cell::new(None) };
}

pub fn install_handlers() {
    os::on_fork(before, in_the_parent, in_the_child);
}

/// Whether a thread is forking. Another that waited for the writer now would wait until after the
/// fork, with whatever locks of torch's it holds.
pub fn is_in_progress() -> bool {
    IS_FORKING.load(Relaxed)
}

extern "C" fn before() {
    let setup = Setup::lock();
    IS_FORKING.store(true, Relaxed);
    let host = HOST.get();
    HELD.set(Some(ManuallyDrop::new(Locks {
        setup,
        _extensions: host.map(|host| host.extensions.lock()),
        _writer: PROBE.get().and_then(|probe| probe.recorder.exclude_writers()),
        _switchboard: host.map(|host| host.switchboard.lock()),
        _sources: host.map(|host| host.sources.lock()),
        _cells: cells::lock(),
        _setters: settings::lock(),
        _callbacks: host.map(|host| host.callback_lock.lock()),
    })));
}

extern "C" fn in_the_parent() {
    IS_FORKING.store(false, Relaxed);
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_the_child() {
    IS_FORKING.store(false, Relaxed);
    if let Some(mut locks) = HELD.take().map(ManuallyDrop::into_inner) {
        locks.setup.forget_the_parent();
        gpu::forget_the_parent();
    }
}
