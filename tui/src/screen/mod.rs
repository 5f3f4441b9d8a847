//! The terminal screens.

mod ansi;
mod app;
mod chart;
mod editor;
mod findings;
mod frame;
mod ops;
mod output;
mod overview;
mod picker;
mod theme;

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossterm::event::{self, Event, KeyEventKind};
use dltop_analysis::Summary;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;

use crate::session::Session;
use crate::source::{Program, Signals};
use app::{Action, App};
pub use picker::pick;

const REFRESH: Duration = Duration::from_millis(200);
const KEY_PATIENCE: Duration = Duration::from_millis(50);

/// What is being watched.
pub enum Subject {
    /// A demo, which ends with the screen.
    Demo {
        output: File,
    },
    /// A command that dltop started.
    Program {
        output: File,
        program: Program,
    },
    /// A process that dltop attached to.
    Process,
    Trace,
}

/// What is to become of the watched program when the screen closes.
#[derive(Clone, Copy)]
pub enum Exit {
    Leave,
    Stop(Signal),
}

/// The analysis at one moment.
struct Update {
    summary: Summary,
    is_last: bool,
}

/// Shows a session until the user quits. The analysis has its own thread, so keys never wait for it.
pub fn show(session: Session, subject: Subject, signals: &mut Signals) -> Result<(Exit, Summary)> {
    let leaving = AtomicBool::new(false);
    let (sender, updates) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        let analysis = scope.spawn(|| analyse(session, sender, &leaving));
        let exit = interact(App::new(subject), &updates, signals);
        leaving.store(true, Relaxed);
        drop(updates);
        let summary = analysis.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok((exit?, summary?))
    })
}

fn analyse(
    mut session: Session,
    updates: SyncSender<Update>,
    leaving: &AtomicBool,
) -> Result<Summary> {
    let mut next_update = Instant::now();
    let outcome = loop {
        if leaving.load(Relaxed) {
            session.leave();
        }
        match session.advance() {
            Ok(true) => {}
            over => break over,
        }
        let started = Instant::now();
        if started >= next_update {
            let _ = updates.try_send(Update { summary: session.summary(), is_last: false });
            // Summing up a large run must not crowd out reading it.
            next_update = Instant::now() + REFRESH.max(started.elapsed() * 10);
        }
    };
    let mut summary = session.summary();
    summary.flaws.extend(outcome.as_ref().err().map(|failure| format!("{failure:#}")));
    let _ = updates.send(Update { summary: summary.clone(), is_last: true });
    outcome.map(|_| summary)
}

fn interact(mut app: App, updates: &mpsc::Receiver<Update>, signals: &mut Signals) -> Result<Exit> {
    let mut terminal = Terminal(Some(ratatui::try_init().context("cannot use the terminal")?));
    let mut changed = true;
    loop {
        for caught in signals.pending() {
            match &app.program {
                _ if caught.is_ending() => return Ok(Exit::Stop(caught.signal)),
                Some(program) => program.signal(caught.signal),
                None => {}
            }
        }
        changed |= updates.try_iter().map(|update| app.update(update)).count() > 0;
        changed |= app.output.as_mut().is_some_and(output::Output::read_more);
        if let Some(terminal) = terminal.0.as_mut().filter(|_| changed) {
            terminal.draw(|frame| frame::draw(frame, &mut app)).context("cannot draw")?;
        }
        // Crossterm would spin for ever on a terminal that has gone, so it is never left to wait.
        if has_hung_up(if changed { Duration::ZERO } else { KEY_PATIENCE }) {
            return Ok(Exit::Stop(Signal::HUP));
        }
        changed = event::poll(Duration::ZERO).context("cannot read the keyboard")?;
        if changed
            && let Event::Key(key) = event::read().context("cannot read the keyboard")?
            && key.kind != KeyEventKind::Release
        {
            match app.press(key) {
                Some(Action::Quit(exit)) => return Ok(exit),
                Some(Action::Edit(place)) => {
                    drop(terminal);
                    app.notice = editor::open(&place).err().map(|failure| format!("{failure:#}"));
                    terminal = Terminal(Some(ratatui::try_init()?));
                }
                Some(Action::Optimize(pid)) => {
                    let outcome = crate::source::toggle_optimizations(pid);
                    app.notice = Some(outcome.unwrap_or_else(|failure| format!("{failure:#}")));
                }
                None => {}
            }
        }
    }
}

/// Waits up to `patience` for a key, and says whether the terminal has gone.
fn has_hung_up(patience: Duration) -> bool {
    let terminal = std::io::stdout();
    let mut watched = [PollFd::new(&terminal, PollFlags::IN)];
    let _ = rustix::event::poll(&mut watched, patience.try_into().ok().as_ref());
    watched[0].revents().intersects(PollFlags::HUP | PollFlags::ERR)
}

/// Gives the terminal back however the screen ends.
struct Terminal(Option<ratatui::DefaultTerminal>);

impl Drop for Terminal {
    fn drop(&mut self) {
        // Ratatui's own clean-up prints if the terminal is gone, and printing then panics.
        if let Some(mut terminal) = self.0.take() {
            let _ = terminal.show_cursor();
            std::mem::forget(terminal);
        }
        let _ = ratatui::try_restore();
    }
}
