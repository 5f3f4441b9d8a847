//! The few services of the process that the standard library does not offer.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// `CLOCK_REALTIME_COARSE`, which only Linux names.
const COARSE_CLOCK: libc::clockid_t = 5;

/// Has the C library call these around each `fork`.
pub fn on_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: the handlers are safe functions, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Maps a file for the life of the process, so that it shows in the process's list of mappings.
pub fn map_for_good(file: &File) {
    // SAFETY: it adds a mapping that nothing reads or writes, at an address of the kernel's choice.
    unsafe {
        libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
    };
}

/// The size of a page, which on aarch64 differs between systems.
pub fn page_bytes() -> usize {
    // SAFETY: it only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The kernel's number for the calling thread.
pub fn thread_number() -> i32 {
    // SAFETY: the call takes no argument, and changes nothing.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}

/// Whether the process may still have the thread with that number.
pub fn has_thread(number: i32) -> bool {
    // SAFETY: signal 0 is only a check, and is never sent.
    let result = unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), number, 0) };
    result == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
}

pub fn is_read_only(descriptor: c_int) -> bool {
    // SAFETY: it takes any number, and changes nothing.
    let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFL) };
    flags & libc::O_ACCMODE == libc::O_RDONLY
}

/// The time that the kernel would give a file now, in nanoseconds since 1970.
pub fn file_clock_ns() -> i128 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it fills the struct in.
    unsafe { libc::clock_gettime(COARSE_CLOCK, &mut now) };
    i128::from(now.tv_sec) * 1_000_000_000 + i128::from(now.tv_nsec)
}

/// A value that is never freed, in a slot that a fork's handler can empty without a lock.
pub struct Leaked<T>(AtomicPtr<T>);

impl<T: Sync> Leaked<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> Option<&T> {
        // SAFETY: the pointer is null, or comes from a box that was leaked.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    pub fn set(&self, value: T) {
        self.0.store(Box::into_raw(Box::new(value)), Ordering::Release);
    }

    pub fn clear(&self) {
        self.0.store(ptr::null_mut(), Ordering::Release);
    }
}
