//! A program that dltop has started, and to which it forwards signals.

use std::ffi::{OsString, c_int};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use dltop_trace::Home;
use libc::pid_t;

use super::forwarding::{Forwarding, forwarded};
use super::signals::{Caught, Signals, is_ignored};
use super::witness::{Witness, own_group};

/// A handle to a started program.
#[derive(Clone)]
pub struct Program(Arc<Mutex<Running>>);

struct Running {
    child: Child,
    words: Vec<OsString>,
    has_own_group: bool,
    signals: Signals,
    forwarding: Forwarding,
    witness: Option<Witness>,
    /// The program's group when the witness was started.
    witnessed_group: Option<pid_t>,
}

impl Program {
    /// Starts `command`, whose words are `words`.
    pub fn start(mut command: Command, words: &[OsString], has_own_group: bool) -> Result<Self> {
        if has_own_group {
            command.process_group(0);
        }
        // An ignored signal is caught only afterwards, so that the program inherits it as ignored.
        let (ignored, others): (Vec<_>, Vec<_>) = forwarded().partition(|&it| is_ignored(it));
        let signals = Signals::catch_only(others.into_iter())?;
        // Start the witness first. With a pid next to dltop's, it soon hears from a sender that
        // signals pids in order.
        let witnessed_group = (!has_own_group).then(own_group);
        let witness = witnessed_group.and_then(|group| Witness::start(words, group));
        let child =
            command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
        let mut running = Running {
            child,
            words: words.to_vec(),
            has_own_group,
            signals: signals.also_catch(ignored.into_iter())?,
            forwarding: Forwarding::default(),
            witness,
            witnessed_group,
        };
        // The program may have missed what was sent before now.
        running.take_witnessed();
        Ok(Self(Arc::new(Mutex::new(running))))
    }

    pub fn pid(&self) -> u32 {
        self.lock().child.id()
    }

    /// How the program ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        let mut running = self.lock();
        let status = running.child.try_wait().ok().flatten()?;
        running.witness = None;
        Some(status)
    }

    /// The program's processes that a [`Debugger`](super::Debugger) can connect to now.
    pub fn debuggable(&self) -> Vec<u32> {
        Home::open().map(|home| super::debugger::debuggable(&home, self.pid())).unwrap_or_default()
    }

    /// Sends the program a signal of dltop's own.
    pub fn signal(&self, signal: c_int) {
        self.lock().send(Caught { signal, from_kernel: false });
    }

    /// Passes on the signals that were sent to dltop alone. Call it several times a second.
    pub fn forward_signals(&self) {
        self.lock().forward(|_| true);
    }

    /// As [`Program::forward_signals`], after another program has had the terminal. A Ctrl-C typed
    /// there was meant for that program, so it is dropped.
    pub fn forward_signals_except_keyboard(&self) {
        self.lock().forward(|caught| !caught.from_kernel || caught.signal == libc::SIGHUP);
    }

    /// Tells the program that the terminal was closed.
    pub fn hang_up(&self) {
        self.lock().forwarding.hang_up(Instant::now());
    }

    fn lock(&self) -> MutexGuard<'_, Running> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Running {
    fn forward(&mut self, is_wanted: impl Fn(&Caught) -> bool) {
        let witnessed = self.take_witnessed();
        // With no witness, only a terminal's signal is known to have reached the whole group.
        let shares_terminal = self.witness.is_none() && !self.has_own_group;
        let needs_forwarding =
            |caught: &Caught| is_wanted(caught) && !(shares_terminal && caught.from_kernel);
        let caught: Vec<_> = self.signals.pending().filter(needs_forwarding).collect();
        for caught in self.forwarding.advance(&caught, witnessed, Instant::now()) {
            self.send(caught);
        }
    }

    /// The signals that the witness has been sent since this was last asked.
    fn take_witnessed(&mut self) -> u64 {
        let Some(group) = self.group() else { return 0 };
        let signals = self.witness.as_mut().and_then(Witness::signals).unwrap_or(0);
        let is_in_place = self.witnessed_group.replace(group) == Some(group);
        if is_in_place
            && (signals == 0 || self.witness.as_mut().is_some_and(|it| it.forget(signals)))
        {
            return signals;
        }
        // The program has changed its group, or the witness has died or does not answer.
        let old = std::mem::replace(&mut self.witness, Witness::start(&self.words, group));
        signals | old.and_then(|mut witness| witness.signals()).unwrap_or(0)
    }

    fn send(&mut self, Caught { signal, from_kernel }: Caught) {
        let Some(group) = self.group() else { return };
        // A terminal would have signalled the whole group that the program has made for itself.
        let is_for_group = (self.has_own_group || from_kernel) && group != own_group();
        let target = if is_for_group { -group } else { self.child.id() as i32 };
        // SAFETY: `kill` accepts any numbers. The child is not yet reaped, so the ids are still its
        // own.
        unsafe { libc::kill(target, signal) };
        if is_for_group {
            let others = self.take_witnessed() & !(1 << (signal - 1));
            let due = self.forwarding.advance(&[], others, Instant::now());
            due.into_iter().for_each(|caught| self.send(caught));
        }
    }

    /// The program's process group, unless it has ended: its id may be another's by now.
    fn group(&mut self) -> Option<pid_t> {
        if !matches!(self.child.try_wait(), Ok(None)) {
            return None;
        }
        // SAFETY: `getpgid` accepts any number, and changes nothing.
        Some(unsafe { libc::getpgid(self.child.id() as pid_t) }).filter(|group| *group >= 0)
    }
}
