//! Torch's lock on its list of global callbacks.
//!
//! A thread copies the list under this lock at its first op, in each backward pass, and after each
//! change. Unwatched, the list is empty and the copy allocates nothing. With the probe's callbacks
//! in it the copy allocates, and so can stop inside the lock for the length of a fork.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::pthread_mutex_t;

use crate::sys::Failure;
use crate::sys::library::{Library, slots};

/// `at::hasGlobalCallbacks`, which takes this lock and no other.
const HAS_CALLBACKS: &CStr = c"_ZN2at18hasGlobalCallbacksEv";

pub struct CallbackLock(AtomicPtr<pthread_mutex_t>);

/// Unlocks it when dropped.
pub struct CallbackGuard(*mut pthread_mutex_t);

thread_local! {
    /// The mutex that torch last locked on this thread, while [`spy`] was in place.
    static LOCKED: Cell<*mut pthread_mutex_t> = const { Cell::new(ptr::null_mut()) };
}

unsafe extern "C" fn spy(mutex: *mut pthread_mutex_t) -> c_int {
    LOCKED.set(mutex);
    // SAFETY: it passes torch's own call on.
    unsafe { libc::pthread_mutex_lock(mutex) }
}

impl CallbackLock {
    /// No symbol names the lock, so this watches which mutex torch locks to read the list.
    pub fn find(folder: &str) -> Result<Self, Failure> {
        let unknown = || "torch's lock on its callbacks was not found".to_owned();
        let torch = Library::loaded(folder, "libtorch_cpu.so")?;
        let [slot] = slots(&torch, HAS_CALLBACKS, [c"pthread_mutex_lock"]).ok_or_else(unknown)?;
        // SAFETY: the function is declared so in torch's header, and `spy` has the signature of
        // the function that it stands in for.
        unsafe {
            let has_callbacks: unsafe extern "C" fn() -> bool = torch.function(HAS_CALLBACKS)?;
            let former = slot.get();
            if slot.set(spy as *const () as usize) {
                has_callbacks();
                slot.set(former);
            }
        }
        let mutex = LOCKED.get();
        if mutex.is_null() { Err(unknown()) } else { Ok(Self(mutex.into())) }
    }

    pub fn lock(&self) -> CallbackGuard {
        let mutex = self.0.load(Ordering::Relaxed);
        // SAFETY: torch has locked this mutex itself, and it is part of a static object.
        unsafe { libc::pthread_mutex_lock(mutex) };
        CallbackGuard(mutex)
    }
}

impl Drop for CallbackGuard {
    fn drop(&mut self) {
        // SAFETY: this thread locked it. A `std::mutex` checks no owner, so a child can unlock it.
        unsafe { libc::pthread_mutex_unlock(self.0) };
    }
}
