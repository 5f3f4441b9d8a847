//! The thread that talks to the watched processes, any of which may be slow to answer.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dltop_trace::Slot;
use dltop_trace::debug::{Breakpoint, Number, Paused, TensorReport, Until, Window};

use crate::source::{self, Debugger, Program};

const POLL: Duration = Duration::from_millis(100);
/// The poll interval for a while after a request, when a pause is likely to follow at once.
const EAGER_POLL: Duration = Duration::from_millis(10);
const EAGER_FOR: Duration = Duration::from_secs(1);

/// The processes that requests can reach.
pub enum Targets {
    Job(Program),
    Processes(Vec<u32>),
    Nothing,
}

pub enum Request {
    Break(Vec<Breakpoint>),
    Pause(u32),
    Run(u32, Until),
    Window(u32, Slot, Window),
    Save(u32, Box<TensorReport>, PathBuf),
    Optimize(u32, String),
}

pub enum Reply {
    /// Every process that is paused, by its id.
    Pauses(BTreeMap<u32, Paused>),
    Values(Slot, Window, Vec<Vec<Number>>),
    Notice(String),
}

/// Dropping it lets every process run on.
pub struct Control {
    requests: Sender<Request>,
    replies: Receiver<Reply>,
}

impl Control {
    pub fn start(targets: Targets) -> Self {
        let ((requests, received), (out, replies)) = (mpsc::channel(), mpsc::channel());
        let (breakpoints, debuggers, pauses, refused) = Default::default();
        thread::spawn(move || {
            Worker { targets, out, breakpoints, debuggers, pauses, refused }.run(&received);
        });
        Self { requests, replies }
    }

    pub fn send(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    pub fn next_reply(&self) -> Option<Reply> {
        self.replies.try_recv().ok()
    }
}

struct Worker {
    targets: Targets,
    out: Sender<Reply>,
    breakpoints: Vec<Breakpoint>,
    /// A process has one debugger, so none is connected before it is needed.
    debuggers: BTreeMap<u32, Debugger>,
    pauses: BTreeMap<u32, Paused>,
    /// The processes whose refusal the user has been told of.
    refused: Vec<u32>,
}

impl Worker {
    fn run(&mut self, requests: &Receiver<Request>) {
        let mut last_request = Instant::now();
        loop {
            match requests.recv_timeout(if last_request.elapsed() < EAGER_FOR {
                EAGER_POLL
            } else {
                POLL
            }) {
                Ok(request) => {
                    last_request = Instant::now();
                    self.execute(request)
                        .unwrap_or_else(|failure| self.say(format!("{failure:#}")));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            // Listing a job's processes reads all their ancestors, so it is done once at most.
            let pids = OnceCell::new();
            self.connect_to_new_processes(&pids);
            self.poll_pauses(&pids);
        }
    }

    fn execute(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Break(breakpoints) => {
                self.breakpoints = breakpoints;
                for debugger in self.debuggers.values_mut() {
                    let _ = debugger.set_breakpoints(&self.breakpoints);
                }
                // Connecting sends the breakpoints. A process that was started with some must learn
                // that they are gone.
                self.pids().into_iter().for_each(|pid| _ = self.debugger(pid));
            }
            Request::Pause(pid) => _ = self.debugger(pid)?.pause()?,
            Request::Run(pid, until) => _ = self.debugger(pid)?.run(until)?,
            Request::Window(pid, slot, window) => {
                // The program may have moved on, and the screen will then ask anew.
                let rows = self.debugger(pid)?.window(slot, window.clone()).unwrap_or_default();
                let _ = self.out.send(Reply::Values(slot, window, rows));
            }
            Request::Save(pid, tensor, path) => {
                self.debugger(pid)?.save(&tensor, &path)?;
                self.say(format!("saved {}", path.display()));
            }
            Request::Optimize(pid, setting) => _ = source::optimize(pid, Some(&setting))?,
        }
        Ok(())
    }

    fn pids(&self) -> Vec<u32> {
        match &self.targets {
            Targets::Job(program) => program.debuggable(),
            Targets::Processes(pids) => pids.clone(),
            Targets::Nothing => Vec::new(),
        }
    }

    fn connect_to_new_processes(&mut self, pids: &OnceCell<Vec<u32>>) {
        if self.breakpoints.is_empty() {
            return;
        }
        for &pid in pids.get_or_init(|| self.pids()) {
            // A worker of a job may end at any moment, which is not worth a notice.
            if let Err(failure) = self.debugger(pid)
                && matches!(self.targets, Targets::Processes(_))
                && !self.refused.contains(&pid)
            {
                self.refused.push(pid);
                self.say(format!("{failure:#}"));
            }
        }
    }

    fn debugger(&mut self, pid: u32) -> Result<&mut Debugger> {
        if !self.debuggers.contains_key(&pid) {
            let mut debugger = Debugger::connect(pid)?;
            debugger.set_breakpoints(&self.breakpoints)?;
            self.debuggers.insert(pid, debugger);
        }
        self.debuggers.get_mut(&pid).context("it has gone")
    }

    fn poll_pauses(&mut self, pids: &OnceCell<Vec<u32>>) {
        let pause =
            |debugger: &mut Debugger| Some((debugger.pid(), *debugger.status().ok()?.paused?));
        let pauses: BTreeMap<_, _> = self.debuggers.values_mut().filter_map(pause).collect();
        if !pauses.is_empty() || !self.pauses.is_empty() {
            for &pid in
                pids.get_or_init(|| self.pids()).iter().filter(|pid| !pauses.contains_key(pid))
            {
                // A process's own pause is off its clock already.
                if self.pauses.keys().chain(pauses.keys()).any(|&other| other != pid) {
                    let _ = self.debugger(pid).and_then(Debugger::excuse);
                }
            }
        }
        self.debuggers.retain(|_, debugger| debugger.is_connected());
        let numbers = |pauses: &BTreeMap<u32, Paused>| -> Vec<_> {
            pauses.iter().map(|(&pid, paused)| (pid, paused.number)).collect()
        };
        if numbers(&pauses) != numbers(&self.pauses) {
            self.pauses = pauses.clone();
            let _ = self.out.send(Reply::Pauses(pauses));
        }
    }

    fn say(&self, notice: String) {
        let _ = self.out.send(Reply::Notice(notice));
    }
}
