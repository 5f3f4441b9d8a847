//! The signals that are sent to dltop while it stands in for a program.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;

pub struct Signals(SignalsInfo<WithOrigin>);

pub struct Caught {
    pub signal: Signal,
    /// The terminal sends its signals to the whole foreground group, the program too.
    pub from_terminal: bool,
}

impl Caught {
    /// Whether it asks dltop to end, and is not a message for the program.
    pub fn is_ending(&self) -> bool {
        ![Signal::USR1, Signal::USR2].contains(&self.signal)
    }
}

impl Signals {
    /// Call it after starting a program: one that inherits an ignored signal, as under `nohup`,
    /// must go on ignoring it.
    pub fn catch() -> Result<Self> {
        // A trace that outgrows `ulimit -f` is then a failed write, and not the end of dltop.
        signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot catch signals")?;
        let signals = SignalsInfo::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
        Ok(Self(signals.context("cannot catch signals")?))
    }

    pub fn pending(&mut self) -> impl Iterator<Item = Caught> {
        self.0.pending().filter_map(|origin| {
            let signal = Signal::from_named_raw(origin.signal)?;
            Some(Caught { signal, from_terminal: origin.process.is_none() })
        })
    }
}

/// Whether a program was asked to stop, which is how many a good run ends. Shells add 128.
pub fn was_stopped(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    signal.is_some_and(|signal| [SIGINT, SIGTERM, SIGHUP].contains(&signal))
}

/// Ends as the program did, so that a shell or a scheduler sees what it would have without dltop.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
        let _ = rustix::process::setrlimit(rustix::process::Resource::Core, no_core);
        let _ = signal_hook::low_level::raise(signal)
            .and(signal_hook::low_level::emulate_default_handler(signal));
        return ExitCode::from(128_u8.wrapping_add(signal as u8));
    }
    ExitCode::from(status.code().unwrap_or(1) as u8)
}
