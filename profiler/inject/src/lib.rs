//! Finds running PyTorch processes, reads their stacks, and makes one run a line of Python.
//!
//! An [`Observer`] only reads a process's memory, so it needs nothing of its interpreter.
//!
//! [`Target::inspect`] only reads `/proc`. [`Target::run`] then holds the main thread by ptrace for
//! about a millisecond, to queue the line with `Py_AddPendingCall`. No signal is sent, and the
//! thread continues unharmed if this process is killed meanwhile.
//!
//! A process in a container has files of its own, which are reached through its [`Root`].

mod container;
mod family;
mod observer;
mod permission;
mod process_group;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod processor;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod ptrace;
mod root;
mod socket;
mod target;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tracee;

use std::io;

pub use container::{furnish, is_in_a_container, require_loadable};
pub use family::{Family, Part, Relative};
pub use observer::{Observer, SeenThread};
pub use permission::obstacle;
pub use root::{Handle, Root};
pub use socket::connect;
pub use target::{Candidate, Target, candidates, command};

/// Why code cannot be injected into a process.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The process has not loaded both Python and torch.
    #[error("it is not Python with torch")]
    NotPyTorch,
    /// The system does not let this process trace it.
    #[error("ptrace is forbidden: {0}")]
    Forbidden(String),
    /// The process is in a state, or of a kind, in which injection is unsafe.
    #[error("{0}")]
    Unfit(&'static str),
    /// A call to the system failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Target {
    /// Queues `statement` for the process's main thread, which runs it when it next runs Python.
    /// The statement must not raise an exception.
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    pub fn run(&self, statement: &std::ffi::CStr) -> Result<(), Error> {
        let code = processor::find_code(self)?;
        tracee::with_signals_blocked(|| {
            let mut thread = self.stop()?;
            if !self.has_room_below(thread.stack_pointer()) {
                return Err(Error::Unfit(
                    "its main thread is on a small stack just now; try again",
                ));
            }
            let statement = statement.to_bytes_with_nul();
            Ok(thread.call(code, self.add_pending_call, self.run_string, statement)?)
        })
    }

    /// Stops the main thread. Retries for a while, as another dltop may be tracing it.
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    fn stop(&self) -> Result<tracee::Tracee, Error> {
        const TRIES: u32 = 50;
        let mut tries = 1..TRIES;
        loop {
            match tracee::Tracee::stop(self.pid, self.is_jupyter_kernel) {
                Ok(thread) => return Ok(thread),
                Err(error) => match error.raw_os_error() {
                    Some(libc::EPERM) if obstacle().is_none() && tries.next().is_some() => {
                        std::thread::sleep(std::time::Duration::from_millis(20));
                    }
                    Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                        return Err(Error::Forbidden(permission::reason(self.pid)));
                    }
                    _ => return Err(error.into()),
                },
            }
        }
    }

    /// Refuses: the calling convention of this platform is not known here.
    #[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
    pub fn run(&self, _: &std::ffi::CStr) -> Result<(), Error> {
        Err(Error::Unfit(permission::PLATFORM))
    }
}
