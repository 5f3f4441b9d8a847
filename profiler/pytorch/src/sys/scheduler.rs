//! What the kernel says of the process's threads.

use std::fs::File;
use std::io::Read;

use dltop_cpython::{Gil, state_in_call};
use dltop_trace::ThreadState;

/// The processor time of one of the process's threads, or with 0 of the calling one.
pub fn processor_ns(thread: i32) -> Option<u64> {
    // The kernel's encoding of a thread's clock, which `pthread_getcpuclockid` also returns.
    let clock = !thread << 3 | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it fills the struct in, or refuses the clock.
    let result = unsafe { libc::clock_gettime(clock, &mut time) };
    (result == 0).then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Tells by a thread's system call what it waits for.
pub fn state(thread: i32, gil: Gil) -> Option<ThreadState> {
    let mut text = [0; 64];
    let mut file = File::open(format!("/proc/self/task/{thread}/syscall")).ok()?;
    let length = file.read(&mut text).ok()?;
    state_in_call(str::from_utf8(&text[..length]).ok()?, Some(gil))
}
