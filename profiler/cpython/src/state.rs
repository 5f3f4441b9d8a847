//! Tells by a thread's system call what it waits for.

use dltop_trace::ThreadState;

use crate::Gil;

/// `call` is the start of the thread's file `syscall` in `/proc`.
pub fn state_in_call(call: &str, gil: Option<Gil>) -> Option<ThreadState> {
    let mut words = call.split_whitespace();
    let Ok(call) = words.next()?.parse() else { return Some(ThreadState::Running) };
    let first = usize::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok()?;
    Some(match call {
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => ThreadState::Sleeping,
        // Python 3.10 sleeps by waiting for no descriptor.
        libc::SYS_pselect6 if first == 0 => ThreadState::Sleeping,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select if first == 0 => ThreadState::Sleeping,
        libc::SYS_futex if gil.is_some_and(|gil| gil.has(first)) => ThreadState::WaitingForGil,
        _ => ThreadState::Blocked,
    })
}
