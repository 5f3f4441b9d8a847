//! How far the reading has come, shared between the readers and whoever waits for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::error::Cause;

#[derive(Debug, Default)]
struct State {
    total: AtomicU64,
    read: AtomicU64,
    /// Bytes that have been read, but whose events have not been emitted yet.
    pending: AtomicU64,
    is_cancelled: AtomicBool,
}

/// A handle on the progress of all the jobs of a [`Plan`](crate::Plan).
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<State>);

impl Progress {
    /// The bytes processed so far, and the total size of the files. A pipe has no size.
    pub fn bytes(&self) -> (u64, Option<u64>) {
        // Emitting the events takes about a third of the time.
        let done = self.0.read.load(Relaxed).saturating_sub(self.0.pending.load(Relaxed) / 3);
        let total = self.0.total.load(Relaxed);
        (done, (total > 0 && total >= done).then_some(total))
    }

    /// Makes the jobs end soon, with an error.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }

    pub(crate) fn check(&self) -> Result<(), Cause> {
        if self.0.is_cancelled.load(Relaxed) { Err(Cause::Cancelled) } else { Ok(()) }
    }

    pub(crate) fn expect(&self, bytes: u64) {
        self.0.total.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn read(&self, bytes: u64, is_pending: bool) {
        self.0.read.fetch_add(bytes, Relaxed);
        self.0.pending.fetch_add(if is_pending { bytes } else { 0 }, Relaxed);
    }

    pub(crate) fn release(&self, bytes: u64) {
        let _ = self
            .0
            .pending
            .fetch_update(Relaxed, Relaxed, |pending| Some(pending.saturating_sub(bytes)));
    }
}
