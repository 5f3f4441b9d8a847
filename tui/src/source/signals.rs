//! The signals that are sent to dltop.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

const TERMINATING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

pub struct Signals(SignalsInfo<WithOrigin>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caught {
    pub signal: c_int,
    /// Whether the kernel sent it, as it does for a terminal, rather than a process.
    pub from_kernel: bool,
}

impl Caught {
    /// Whether it asks dltop to end, and is not a message for the program.
    pub fn is_terminating(&self) -> bool {
        TERMINATING.contains(&self.signal)
    }
}

impl Signals {
    /// Catches the signals that would end dltop with its work unsaved. Call it after starting a
    /// program: one that inherits an ignored signal, as under `nohup`, must go on ignoring it.
    pub fn catch() -> Result<Self> {
        Self::catch_only(TERMINATING.into_iter().chain([SIGUSR1, SIGUSR2]))?
            .survive_file_size_limit()
    }

    pub fn catch_only(signals: impl Iterator<Item = c_int>) -> Result<Self> {
        SignalsInfo::new(signals).map(Self).context("cannot catch signals")
    }

    /// Catches these as well.
    pub fn also_catch(self, mut signals: impl Iterator<Item = c_int>) -> Result<Self> {
        signals.try_for_each(|signal| self.0.add_signal(signal)).context("cannot catch signals")?;
        self.survive_file_size_limit()
    }

    pub fn pending(&mut self) -> impl Iterator<Item = Caught> {
        let pending = self.0.pending();
        pending.map(|it| Caught { signal: it.signal, from_kernel: it.cause == Cause::Kernel })
    }

    /// A trace that outgrows `ulimit -f` is then a failed write, and not the end of dltop.
    fn survive_file_size_limit(self) -> Result<Self> {
        signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot catch signals")?;
        Ok(self)
    }
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, which the call only fills in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Whether a program ended because it was asked to stop, as many good runs do. A shell reports that
/// as 128 plus the signal.
pub fn was_stopped(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    signal.is_some_and(|signal| [SIGINT, SIGTERM, SIGHUP].contains(&signal))
}

/// Ends as the program did, so that a shell or a scheduler sees what it would have without dltop.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
        let _ = rustix::process::setrlimit(rustix::process::Resource::Core, no_core);
        // SAFETY: it restores the default action, and nothing here needs a handler any more.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
        let _ = signal_hook::low_level::raise(signal);
        return ExitCode::from(128_u8.wrapping_add(signal as u8));
    }
    ExitCode::from(status.code().unwrap_or(1) as u8)
}
