//! A command that dltop starts.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use dltop_trace::control::{CAPTURE_VARIABLE, STEP_VARIABLE};
use dltop_trace::debug::{BREAK_VARIABLE, WATCH_VARIABLE};
use dltop_trace::format::Piece;
use dltop_trace::spool::{self, Follower, SPOOL_VARIABLE, Spool};
use dltop_trace::{Home, Outcome, SessionBegin, SessionEnd};
use rustix::process::{self, Pid, Signal};

use super::{Source, session_chunk};
use crate::cli::{Capture, Debugging, Launch, Recording, Watch};

/// After the end, how many more polls may find something: processes left behind may write on.
const LAST_POLLS: u32 = 4096;

/// Where a program's standard streams go.
pub enum Streams {
    /// Where dltop's do.
    Inherited,
    /// Likewise, but its output goes to standard error, to leave the report alone.
    OutputToError,
    /// It reads nothing and writes to this file. Unlike a pipe, a file cannot make it wait, and
    /// cannot fail it if dltop is killed.
    Into(File),
}

/// A handle to a started program.
#[derive(Clone)]
pub struct Program {
    child: Arc<Mutex<Child>>,
    has_own_group: bool,
}

impl Program {
    /// How it ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child().try_wait().ok().flatten()
    }

    /// Those of its processes that a [`Debugger`](super::Debugger) can connect to just now.
    pub fn debuggable(&self) -> Vec<u32> {
        let root = self.child().id();
        Home::open().map(|home| super::debugger::debuggable(&home, root)).unwrap_or_default()
    }

    /// Sends it a signal, unless it has ended: its id may be another's by now.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child();
        if matches!(child.try_wait(), Ok(None)) {
            let kill = if self.has_own_group {
                process::kill_process_group
            } else {
                process::kill_process
            };
            let _ = kill(Pid::from_child(&child), signal);
        }
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Launched {
    program: Program,
    begin: Option<SessionBegin>,
    /// Letting go of the spool tells every process of the program to stop recording.
    watched: Option<(Spool, Follower)>,
    leaving: bool,
    last_polls: u32,
}

impl Launched {
    /// Starts `command`, which the trace will call `title`.
    pub fn start(
        command: &[OsString],
        title: &[OsString],
        recording: &Recording,
        streams: Streams,
    ) -> Result<Self> {
        let home = Home::open()?;
        let mut child = with_the_probe(command, recording, &home);
        let spool = Spool::create(&home).context("cannot make a spool")?;
        let capture = if recording.capture == Some(Capture::Sampled) { "sampled" } else { "all" };
        child.env(SPOOL_VARIABLE, spool.path()).env(CAPTURE_VARIABLE, capture);
        let Debugging { watch, breakpoints } = &recording.debugging;
        let breakpoints: Vec<_> = breakpoints.iter().map(ToString::to_string).collect();
        child.env(BREAK_VARIABLE, breakpoints.join("\n"));
        child.env(WATCH_VARIABLE, watch.map_or("", |Watch::Nan| "nan"));
        let has_own_group = matches!(streams, Streams::Into(_));
        match streams {
            Streams::Inherited => {}
            Streams::OutputToError => _ = child.stdout(io::stderr()),
            Streams::Into(file) => {
                child.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
                child.env("PYTHONUNBUFFERED", "1").process_group(0);
            }
        }
        let child =
            child.spawn().with_context(|| format!("cannot run {}", command[0].display()))?;
        let command = title.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let follower = Follower::new(spool.path());
        Ok(Self {
            program: Program { child: Arc::new(Mutex::new(child)), has_own_group },
            begin: Some(SessionBegin { command, attached: false }),
            watched: Some((spool, follower)),
            leaving: false,
            last_polls: 0,
        })
    }

    pub fn program(&self) -> Program {
        self.program.clone()
    }
}

/// Replaces this process with the command, which then has the probe and nobody watching.
pub fn become_dormant(Launch { command, recording }: &Launch) -> anyhow::Error {
    match Home::open() {
        Ok(home) => anyhow::Error::new(with_the_probe(command, recording, &home).exec())
            .context(format!("cannot run {}", command[0].display())),
        Err(error) => error.into(),
    }
}

fn with_the_probe(command: &[OsString], recording: &Recording, home: &Home) -> Command {
    spool::sweep(home);
    super::processes::sweep_sockets(home);
    let mut child = Command::new(&command[0]);
    child
        .args(&command[1..])
        .envs(recording.step.as_ref().map(|position| (STEP_VARIABLE, position)));
    crate::probe::offer_to(&mut child, home);
    child
}

impl Source for Launched {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        if let Some(begin) = self.begin.take() {
            return Ok(Some(vec![Piece::Chunk(session_chunk(begin)?)]));
        }
        let Some((_, follower)) = &mut self.watched else { return Ok(None) };
        // Asked before reading, so that all that an ended program wrote is there to be read.
        let status = self.program.status();
        let pieces = follower.poll().context("cannot read the spool")?;
        let ending = status.is_some() || self.leaving;
        self.last_polls += u32::from(ending);
        if !ending || !pieces.is_empty() && self.last_polls < LAST_POLLS {
            return Ok(Some(pieces));
        }
        self.watched = None;
        let (outcome, code) = match status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => (Outcome::Exited, code),
            Some((None, signal)) => (Outcome::Signalled, signal.unwrap_or(0)),
            None => (Outcome::Detached, 0),
        };
        Ok(Some(vec![Piece::Chunk(session_chunk(SessionEnd { outcome, code })?)]))
    }

    fn leave(&mut self) {
        self.leaving = true;
    }

    fn status(&self) -> Option<ExitStatus> {
        self.program.status()
    }
}
