//! A job that was running already: one process, or a launcher's ranks.
//!
//! A process that has no probe is given one, which loads when its main thread next runs Python. A hung
//! one never does, so until then it is looked at from outside. Loaders' workers are only looked at.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use dltop_inject::{Family, Part, Relative};
use dltop_trace::format::Piece;
use dltop_trace::{Home, Outcome, SessionBegin, SessionEnd};

use super::outside::{Outside, STILL};
use super::watched::{Ending, Terms, Watched};
use super::{Source, processes, session_chunk};
use crate::cli::{Attach, Capture};

/// How long a process that cannot be looked at, or that moves, has to open its socket.
const PROBE_LOAD_TIMEOUT: Duration = Duration::from_secs(30);
const NOTICE_DELAY: Duration = Duration::from_secs(3);
/// Beside a watched process, a worker is pictured once it has been at one line of a batch this long.
const STUCK_WORKER: Duration = Duration::from_secs(3);
const SCAN_INTERVAL: Duration = Duration::from_secs(2);

/// A process that runs the model.
struct Member {
    pid: u32,
    watched: Option<Watched>,
    outside: Option<Outside>,
    /// Whether it has a probe, or has been told to load one.
    has_probe: bool,
    ending: Option<Ending>,
}

pub struct Attached {
    begin: Option<SessionBegin>,
    home: Home,
    terms: Terms,
    family: Family,
    last_scan: Instant,
    members: Vec<Member>,
    workers: Vec<Outside>,
    is_leaving: bool,
}

impl Attached {
    /// Attaches for `--steps` whole steps, or until [`Source::leave`].
    pub fn join(arguments: &Attach, default: Capture) -> Result<Self> {
        let (pid, home) = (arguments.pid, Home::open()?);
        let terms = Terms {
            wants_all: arguments.capture.unwrap_or(default) == Capture::All,
            watches_nan: arguments.debugging.watch.is_some(),
            step: arguments.step.clone(),
            steps: arguments.steps,
        };
        let mut family = Family::under(pid);
        let relatives = family.newcomers();
        let mut mains =
            Vec::from_iter(relatives.iter().filter(|it| it.part == Part::Rank).map(|it| it.pid));
        if mains.is_empty() {
            mains.push(pid);
        }
        let relative = |pid: u32| relatives.iter().find(|it| it.pid == pid).copied();
        let members = mains.into_iter().map(|it| Member::enter(it, relative(it), &home, &terms));
        let members = members.collect::<Result<Vec<_>>>()?;
        if members.iter().all(Member::is_stopped) {
            bail!("process {pid} cannot be watched: it is stopped; `dltop dump {pid}` shows where");
        }
        let mut attached = Self {
            begin: None,
            home,
            terms,
            family,
            last_scan: Instant::now(),
            members,
            workers: workers(relatives.into_iter().filter(|it| it.pid != pid)),
            is_leaving: false,
        };
        attached.await_probes()?;
        let own =
            attached.members.iter().find(|it| it.pid == pid).and_then(|it| it.watched.as_ref());
        let command = own.map_or_else(|| processes::command(pid), |it| it.command.clone());
        Ok(Self { begin: Some(SessionBegin { command, attached: true }), ..attached })
    }

    /// The processes that run the model.
    pub fn pids(&self) -> Vec<u32> {
        self.members.iter().map(|member| member.pid).collect()
    }

    /// Waits until each process has answered, or stands still.
    fn await_probes(&mut self) -> Result<()> {
        let (started, mut has_notified) = (Instant::now(), false);
        loop {
            let mut awaited = None;
            for member in &mut self.members {
                if has_notified && processes::require_process(member.pid).is_err() {
                    bail!("process {} ended before its main thread loaded the probe", member.pid);
                }
                member.connect(&self.home, &self.terms)?;
                let still = member.outside.as_mut().and_then(Outside::look);
                if member.watched.is_none() && still.is_none_or(|it| it < STILL) {
                    awaited = Some(member.pid);
                }
            }
            self.workers.iter_mut().for_each(|worker| _ = worker.look());
            let Some(pid) = awaited else { return Ok(()) };
            if started.elapsed() > PROBE_LOAD_TIMEOUT {
                bail!(
                    "process {pid} has not loaded the probe: its main thread is asleep or in native code. It will once that runs Python; attach again then"
                );
            }
            if started.elapsed() > NOTICE_DELAY && !std::mem::replace(&mut has_notified, true) {
                crate::say(format_args!(
                    "waiting for the main thread of process {pid} to run Python"
                ));
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn follow_workers(&mut self, pieces: &mut Vec<Piece>) -> Result<()> {
        if self.last_scan.elapsed() >= SCAN_INTERVAL {
            self.last_scan = Instant::now();
            self.workers.extend(workers(self.family.newcomers()));
        }
        let is_any_watched = self.members.iter().any(|member| member.watched.is_some());
        let patience = if is_any_watched { STUCK_WORKER } else { STILL };
        for mut worker in std::mem::take(&mut self.workers) {
            let is_alive = worker.look().is_some();
            match is_alive {
                true => worker.follow(if worker.is_fetching() { patience } else { Duration::MAX }),
                false => worker.end(),
            }
            pieces.extend(worker.drain()?);
            self.workers.extend(is_alive.then_some(worker));
        }
        Ok(())
    }
}

fn workers(relatives: impl IntoIterator<Item = Relative>) -> Vec<Outside> {
    let workers = relatives.into_iter().filter(|it| it.part == Part::Worker);
    workers.filter_map(|worker| Outside::open(worker).ok()).collect()
}

impl Member {
    fn enter(pid: u32, relative: Option<Relative>, home: &Home, terms: &Terms) -> Result<Self> {
        let outside = relative.and_then(|relative| Outside::open(relative).ok());
        let mut member = Self { pid, watched: None, outside, has_probe: false, ending: None };
        member.connect(home, terms)?;
        Ok(member)
    }

    fn is_stopped(&self) -> bool {
        self.outside.as_ref().is_some_and(Outside::is_stopped)
    }

    /// A stopped process can neither answer nor load a probe, until it goes on.
    fn connect(&mut self, home: &Home, terms: &Terms) -> Result<()> {
        if self.watched.is_some() || self.is_stopped() {
            return Ok(());
        }
        match processes::connect(self.pid, home)? {
            Some(channel) => self.watched = Some(Watched::start(self.pid, channel, terms)?),
            None if !self.has_probe => processes::inject_probe(self.pid, home)?,
            None => {}
        }
        self.has_probe = true;
        Ok(())
    }

    fn poll(
        &mut self,
        is_leaving: bool,
        home: &Home,
        terms: &Terms,
        pieces: &mut Vec<Piece>,
    ) -> Result<()> {
        if let Some(mut outside) = self.outside.take() {
            let is_alive = outside.look().is_some();
            if is_alive && !is_leaving && !outside.is_stopped() {
                self.connect(home, terms)?;
            }
            // A process that has gone from the middle of a stall was killed, and so has no end.
            match self.watched {
                Some(_) => outside.end(),
                None if is_alive => outside.follow(STILL),
                None => {}
            }
            pieces.extend(outside.drain()?);
            if self.watched.is_none() {
                self.ending =
                    if is_alive { is_leaving.then_some(Ending::Left) } else { Some(Ending::Gone) };
                self.outside = Some(outside);
            }
        }
        if let Some(watched) = &mut self.watched {
            self.ending = watched.poll(is_leaving, pieces)?;
            self.watched.take_if(|_| self.ending.is_some());
        }
        Ok(())
    }
}

impl Source for Attached {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        if let Some(begin) = self.begin.take() {
            return Ok(Some(vec![Piece::Chunk(session_chunk(begin)?)]));
        }
        let has_ended = |members: &[Member]| members.iter().all(|member| member.ending.is_some());
        if has_ended(&self.members) {
            return Ok(None);
        }
        let mut pieces = Vec::new();
        self.follow_workers(&mut pieces)?;
        for member in self.members.iter_mut().filter(|member| member.ending.is_none()) {
            member.poll(self.is_leaving, &self.home, &self.terms, &mut pieces)?;
        }
        if has_ended(&self.members) {
            let is_gone = self.members.iter().all(|member| member.ending == Some(Ending::Gone));
            let outcome = if is_gone { Outcome::Gone } else { Outcome::Detached };
            pieces.push(Piece::Chunk(session_chunk(SessionEnd { outcome, code: 0 })?));
        }
        Ok(Some(pieces))
    }

    fn leave(&mut self) {
        self.is_leaving = true;
    }
}
