//! The recorder inside a process that dltop watches.
//!
//! A source of events starts one [`Recorder`], which lies dormant behind a control socket until
//! somebody watches. It then writes records through a [`Writer`], which only ever appends to
//! memory; a thread of its own compresses them into the spool.
//!
//! ```no_run
//! use dltop_record::{Config, Recorder};
//! use dltop_trace::{Metric, Capabilities};
//!
//! let recorder = Recorder::start(Config::new("my framework 1.0", Capabilities::empty()));
//! recorder.finish_at_exit();
//! // The closure runs only while somebody watches.
//! recorder.write(|writer| {
//!     let name = writer.name("loss");
//!     writer.emit(Metric { name, value: 0.25, time: recorder.now() });
//! });
//! ```

mod clock;
mod config;
mod debug;
mod dictionary;
mod nvml;
mod recorder;
mod server;
mod session;
mod source;
mod spooler;
mod stream;
mod threads;
mod writer;

pub use config::{Config, Limits};
pub use debug::{AtZero, ElementType, Examination, OpTraits, Readings, Stop, first_element};
pub use nvml::GpuReader;
pub use recorder::{Recorder, is_writing};
pub use source::{read_source, start_of};
pub use threads::{spawn, thread_id};
pub use writer::Writer;

/// Locks whatever a panic elsewhere left behind: the recorder must not add a panic of its own.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Tells the program's user about a failure of ours. A closed standard error must not panic.
pub fn warn(message: impl std::fmt::Display) {
    let line = format!("dltop: {message}\n");
    // SAFETY: the call reads just that line. It bypasses `io::stderr`, whose lock a forked child
    // could inherit held.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}
