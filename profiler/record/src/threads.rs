//! The program's threads, and the recorder's own.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, ptr, thread};

use dltop_trace::ThreadId;

/// The number of the calling thread in traces.
pub fn thread_id() -> ThreadId {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    thread_local!(static ID: ThreadId = ThreadId(NEXT.fetch_add(1, Ordering::Relaxed)));
    ID.with(|id| *id)
}

/// Starts a thread that takes none of the program's signals. Its own SIGPIPE and SIGXFSZ then
/// arrive as errors, and cannot end the program.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all` before it is read, and `before` is only written.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(body);
    // SAFETY: the call above, whose arguments were valid, initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned.map(drop)
}
