//! Which of the probe's callbacks torch has.
//!
//! One that is not needed is removed, and not just disabled: autograd copies the whole list twice
//! for each node that it runs, and builds its own lists from that.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Mutex, MutexGuard};

use crate::torch::symbols::Functions;
use crate::{callbacks, probe};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Capturing,
    /// Between the windows of a sampled recording.
    Idle,
    /// The same, in a backward pass that the counting of steps can do without.
    Aside,
    Off,
}

/// Torch's handle to each of the probe's callbacks that it has.
#[derive(Default)]
pub struct Handles([Option<u64>; 4]);

#[derive(Default)]
pub struct Switchboard {
    mode: AtomicU8,
    handles: Mutex<Handles>,
    pub can_skip_backward: AtomicBool,
}

impl Switchboard {
    pub fn is(&self, mode: Mode) -> bool {
        self.mode.load(Relaxed) == mode as u8
    }

    pub fn switch(&self, functions: &Functions, mode: Mode) {
        self.mode.store(mode as u8, SeqCst);
        self.follow_mode(functions);
    }

    /// Switches only from the mode `from`, which another thread may have left.
    pub fn switch_from(&self, functions: &Functions, from: Mode, to: Mode) {
        if self.mode.compare_exchange(from as u8, to as u8, SeqCst, SeqCst).is_ok() {
            self.follow_mode(functions);
        }
    }

    /// Keeps the callbacks as they are, until the result is dropped.
    pub fn lock(&self) -> MutexGuard<'_, Handles> {
        probe::lock(&self.handles)
    }

    pub fn follow_mode(&self, functions: &Functions) {
        let mut handles = self.lock();
        let mode = usize::from(self.mode.load(SeqCst));
        for (handle, (callback, when)) in handles.0.iter_mut().zip(callbacks::all()) {
            if when.get(mode) == Some(&true) {
                handle.get_or_insert_with(|| functions.add(callback));
            } else if let Some(handle) = handle.take() {
                functions.remove(handle);
            }
        }
    }
}
