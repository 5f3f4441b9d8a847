//! The thread that analyses a run, and once that is over, replays it.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use dltop_analysis::profile::Granularity;
use dltop_analysis::{Options, Summary};
use dltop_explore::{Player, TraceStore};
use dltop_gate::{Settings, drop_suppressed};
use dltop_trace::StreamId;

use crate::configuration;
use crate::session::Session;

const REFRESH: Duration = Duration::from_millis(200);

/// A stream and the number of one of its intervals, or `None` for the end of the run.
type Goal = Option<(StreamId, usize)>;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// More is to come. How much has been read, from 0 to 1, is known of files.
    Reading(Option<f64>),
    /// All has been read, and is being analysed again up to some step.
    Seeking(f64),
    Over,
}

pub struct Update {
    pub state: State,
    pub summary: Option<Arc<Summary>>,
}

#[derive(Clone, Default)]
struct Mailbox(Arc<Mutex<Option<Update>>>);

/// The thread's end of the mailbox. It leaves out what the project suppresses, as reports do.
struct Outbox {
    mailbox: Mailbox,
    settings: Settings,
}

pub struct Reader {
    goals: Sender<Goal>,
    mailbox: Mailbox,
    thread: JoinHandle<Result<Arc<Summary>>>,
}

impl Reader {
    pub fn start(session: Session, store: Option<TraceStore>, settings: Settings) -> Self {
        let ((goals, wanted), mailbox) = (mpsc::channel(), Mailbox::default());
        let out = Outbox { mailbox: mailbox.clone(), settings };
        let thread = thread::spawn(move || {
            let (whole, outcome) = read(session.analysed(Some(out.options())), &wanted, &out);
            if let Some(store) = store {
                replay(store, &whole, &wanted, &out);
            }
            outcome.map(|()| whole)
        });
        Self { goals, mailbox, thread }
    }

    pub fn take_update(&self) -> Option<Update> {
        self.mailbox.take()
    }

    /// Whether the thread has died before the end of the run.
    pub fn has_panicked(&self, state: State) -> bool {
        self.thread.is_finished() && state != State::Over
    }

    /// Asks for the run as it stood at some step. The whole run must have been read.
    pub fn seek(&self, goal: Goal) {
        let _ = self.goals.send(goal);
    }

    /// Stops watching, and returns the final summary.
    pub fn close(self) -> Result<Arc<Summary>> {
        drop(self.goals);
        super::join(self.thread)
    }
}

impl Mailbox {
    fn take(&self) -> Option<Update> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Outbox {
    fn post(&self, state: State, mut summary: Option<Arc<Summary>>) {
        if let Some(summary) = &mut summary {
            drop_suppressed(summary, &self.settings, &configuration::project(&self.settings));
        }
        let mut held = self.mailbox.0.lock().unwrap_or_else(PoisonError::into_inner);
        let unread = held.take().and_then(|unread| unread.summary);
        *held = Some(Update { state, summary: summary.or(unread) });
    }

    fn options(&self) -> Options {
        let mut options = configuration::options(&self.settings);
        options.profile = Granularity::Full;
        options
    }
}

fn read(mut session: Session, goals: &Receiver<Goal>, out: &Outbox) -> (Arc<Summary>, Result<()>) {
    let (mut due, mut shown) = (Instant::now(), 0);
    let outcome = loop {
        if goals.try_recv() == Err(TryRecvError::Disconnected) {
            session.leave();
        }
        match session.advance() {
            Ok(true) => {}
            over => break over.map(drop),
        }
        let started = Instant::now();
        let (progress, has_more) = (session.progress(), shown != session.pieces());
        if started >= due && (has_more || progress.is_some()) {
            out.post(State::Reading(progress), has_more.then(|| session.summary().into()));
            // Summing up a large run must not crowd out reading it, or the program.
            due = Instant::now() + REFRESH.max(started.elapsed() * 20);
            shown = session.pieces();
        }
    };
    let mut summary = session.summary();
    summary.flaws.extend(outcome.as_ref().err().map(|failure| format!("{failure:#}")));
    let summary = Arc::new(summary);
    out.post(State::Over, Some(summary.clone()));
    (summary, outcome)
}

fn replay(store: TraceStore, whole: &Arc<Summary>, goals: &Receiver<Goal>, out: &Outbox) {
    let mut player = Player::new(store, out.options());
    let mut next = goals.recv().ok();
    while let Some(goal) = next.take() {
        let Some((stream, interval)) = goals.try_iter().last().unwrap_or(goal) else {
            out.post(State::Over, Some(whole.clone()));
            next = goals.recv().ok();
            continue;
        };
        player.seek(stream, interval);
        let mut due = Instant::now() + REFRESH;
        next = loop {
            let advanced = player.advance();
            if !matches!(advanced, Ok(true)) {
                let mut summary = player.summary();
                summary.flaws.extend(advanced.err().map(|error| format!("cannot replay: {error}")));
                out.post(State::Over, Some(summary.into()));
                break goals.recv().ok();
            }
            if Instant::now() >= due {
                out.post(State::Seeking(player.progress()), None);
                due += REFRESH;
            }
            match goals.try_recv() {
                Err(TryRecvError::Empty) => {}
                other => break other.ok(),
            }
        };
    }
}
