//! A command that dltop starts.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use dltop_trace::control::{CAPTURE_VARIABLE, STEP_VARIABLE};
use dltop_trace::debug::{BREAK_VARIABLE, WATCH_VARIABLE};
use dltop_trace::format::Piece;
use dltop_trace::spool::{self, Follower, SPOOL_VARIABLE, Spool};
use dltop_trace::{Flaw, Home, Outcome, Record, SessionBegin, SessionEnd};

use super::job::Job;
use super::{Program, Source, session_chunk};
use crate::cli::{Capture, Debugging, Launch, Recording, Watch};

/// Limits the polls after the command ends, since processes that outlive it may keep writing.
const MAX_FINAL_POLLS: u32 = 4096;

/// Where a program's standard streams go.
pub enum Streams {
    /// The program shares dltop's streams.
    Inherited,
    /// As `Inherited`, but standard output goes to standard error, so as not to mix with the
    /// report.
    OutputToError,
    /// The program has no input, and writes to this file. Unlike a pipe, a file cannot block it,
    /// and does not break if dltop is killed.
    Into(File),
}

pub struct Launched {
    program: Program,
    job: Job,
    begin: Option<SessionBegin>,
    /// Dropping the spool tells every process of the program to stop recording.
    watched: Option<(Spool, Follower)>,
    leaving: bool,
    final_polls: u32,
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
        let mut child = command_with_probe(command, recording, &home);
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
                child.env("PYTHONUNBUFFERED", "1");
            }
        }
        let mut job = Job::before_start(spool.path());
        let program = Program::start(child, command, has_own_group)?;
        job.started(program.pid());
        let command = title.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let follower = Follower::new(spool.path());
        Ok(Self {
            program,
            job,
            begin: Some(SessionBegin { command, attached: false }),
            watched: Some((spool, follower)),
            leaving: false,
            final_polls: 0,
        })
    }

    pub fn program(&self) -> Program {
        self.program.clone()
    }
}

/// Replaces this process with the command, which then has the probe and nobody watching.
pub fn become_dormant(Launch { command, recording }: &Launch) -> anyhow::Error {
    match Home::open() {
        Ok(home) => anyhow::Error::new(command_with_probe(command, recording, &home).exec())
            .context(format!("cannot run {}", command[0].display())),
        Err(error) => error.into(),
    }
}

fn command_with_probe(command: &[OsString], recording: &Recording, home: &Home) -> Command {
    spool::sweep(home);
    super::processes::sweep_sockets(home);
    let mut child = Command::new(&command[0]);
    child
        .args(&command[1..])
        .envs(recording.step.as_ref().map(|position| (STEP_VARIABLE, position)));
    crate::probe::add_to_python_path(&mut child, home);
    child
}

impl Source for Launched {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        if let Some(begin) = self.begin.take() {
            return Ok(Some(vec![Piece::Chunk(session_chunk(begin)?)]));
        }
        let Some((_, follower)) = &mut self.watched else { return Ok(None) };
        // Get the status before reading, so that the read sees all that an ended program wrote.
        let status = self.program.status();
        self.job.follow();
        // A command that has failed gets no verdict, so nothing is to be learnt by waiting.
        let has_ended = status.is_some_and(|status| !status.success() || self.job.is_finished());
        let pieces = follower.poll().context("cannot read the spool")?;
        let ending = has_ended || self.leaving;
        self.final_polls += u32::from(ending);
        if !ending || !pieces.is_empty() && self.final_polls < MAX_FINAL_POLLS {
            return Ok(Some(pieces));
        }
        self.watched = None;
        let (outcome, code) = match status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => (Outcome::Exited, code),
            Some((None, signal)) => (Outcome::Signalled, signal.unwrap_or(0)),
            None => (Outcome::Detached, 0),
        };
        let flaws = self.job.flaws().into_iter().map(|text| Flaw { text, lost_events: 0 }.into());
        let records = flaws.chain([Record::from(SessionEnd { outcome, code })]);
        let last = records.map(|record| session_chunk(record).map(Piece::Chunk));
        pieces.into_iter().map(Ok).chain(last).collect::<Result<_>>().map(Some)
    }

    fn leave(&mut self) {
        self.leaving = true;
    }

    fn status(&self) -> Option<ExitStatus> {
        self.program.status()
    }
}
