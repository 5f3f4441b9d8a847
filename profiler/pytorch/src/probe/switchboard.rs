//! Which of the probe's callbacks torch has.
//!
//! One that is not needed is removed, and not just disabled: autograd copies the whole list twice
//! for each node that it runs, and builds its own lists from that.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, MutexGuard};

use super::lock::lock;
use crate::sys::torch::{Boxing, Callback, CallbackHandle, Functions};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Capturing,
    /// Between the windows of a sampled recording.
    Paused,
    /// The same, in a backward pass.
    PausedInBackward,
    Off,
}

/// The process has one switchboard. The allocator's hook reads this, with no pointer to follow.
static MODE: AtomicU8 = AtomicU8::new(Mode::Capturing as u8);

/// Whether this is between the windows of a recording.
#[inline]
pub fn is_paused() -> bool {
    [Mode::Paused as u8, Mode::PausedInBackward as u8].contains(&MODE.load(Relaxed))
}

/// Each of the probe's callbacks, with the modes that need it.
pub type Callbacks = [(Callback, &'static [Mode]); 4];
/// Torch's handle to each of them that it has.
pub type Handles = [Option<CallbackHandle>; 4];

pub struct Switchboard {
    functions: &'static Functions,
    callbacks: Callbacks,
    handles: Mutex<Handles>,
}

impl Switchboard {
    /// It gives torch no callback until [`Self::follow_mode`].
    pub fn new(functions: &'static Functions, callbacks: Callbacks) -> Self {
        Self { functions, callbacks, handles: Mutex::default() }
    }

    /// See [`Callback::boxing`]. The first callback is the one for ops.
    pub fn boxing(&self) -> Option<Boxing> {
        self.callbacks[0].0.boxing()
    }

    pub fn is(&self, mode: Mode) -> bool {
        MODE.load(Relaxed) == mode as u8
    }

    pub fn switch(&self, mode: Mode) {
        MODE.store(mode as u8, SeqCst);
        self.follow_mode();
    }

    pub fn end_pause(&self) {
        self.switch_from(Mode::Paused, Mode::Capturing);
        self.switch_from(Mode::PausedInBackward, Mode::Capturing);
    }

    pub fn enter_backward(&self) {
        self.switch_from(Mode::Paused, Mode::PausedInBackward);
    }

    pub fn leave_backward(&self) {
        self.switch_from(Mode::PausedInBackward, Mode::Paused);
    }

    /// Keeps the callbacks as they are, until the result is dropped.
    pub fn lock(&self) -> MutexGuard<'_, Handles> {
        lock(&self.handles)
    }

    /// Gives torch the callbacks that the mode needs, and no others.
    pub fn follow_mode(&self) {
        let mut handles = self.lock();
        let mode = MODE.load(SeqCst);
        for (handle, (callback, modes)) in handles.iter_mut().zip(self.callbacks) {
            if modes.iter().any(|&each| each as u8 == mode) {
                handle.get_or_insert_with(|| self.functions.add(callback));
            } else if let Some(handle) = handle.take() {
                self.functions.remove(handle);
            }
        }
    }

    /// Switches only from the mode `from`, which another thread may have left.
    fn switch_from(&self, from: Mode, to: Mode) {
        if MODE.compare_exchange(from as u8, to as u8, SeqCst, SeqCst).is_ok() {
            self.follow_mode();
        }
    }
}
