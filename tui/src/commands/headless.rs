//! The commands that record with no screen.

use std::io::{self, Write};
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::Result;
use dltop_analysis::text;
use dltop_report::Style;

use super::reports;
use crate::cli::{Attach, Capture, Launch, Saving};
use crate::saving::Saved;
use crate::session::Session;
use crate::source::{Attached, Launched, Program, Signals, Streams, exit_like};
use crate::{configuration, say};

/// When an attach with no screen sees whether the job has hung.
const FIRST_LOOK: Duration = Duration::from_millis(200);
const LOOK_INTERVAL: Duration = Duration::from_millis(400);
const NOTICE_DELAY: Duration = Duration::from_secs(5);

pub fn record(Launch { command, recording }: &Launch, saving: &Saving) -> Result<ExitCode> {
    let saved = Saved::asked_for(saving)?;
    let launched = Launched::start(command, command, recording, Streams::Inherited)?;
    let program = launched.program();
    let session = Session::new(launched, saved).without_source(saving.no_source).analysed(None);
    run_to_exit(session, &program, |session| {
        if !session.has_seen_a_process() {
            say(dltop_report::phrases::NO_OPS);
        }
        Ok(())
    })
}

/// Runs a command to its end, and prints the report after its output.
pub fn run(session: Session, program: &Program) -> Result<ExitCode> {
    let print = |session: &Session| reports::print_watched(&session.summary(), true).map(drop);
    run_to_exit(with_project_options(session), program, print)
}

/// Reads traces to their end, and prints the report.
pub fn replay(session: Session) -> Result<ExitCode> {
    let mut session = with_project_options(session);
    while session.advance()? {}
    reports::print_watched(&session.summary(), true)
}

fn with_project_options(session: Session) -> Session {
    session.analysed(Some(configuration::options(&configuration::nearest().0)))
}

/// Follows the program to its end and exits as it did. A failure of dltop's own decides the exit
/// status only if the program succeeded.
fn run_to_exit(
    mut session: Session,
    program: &Program,
    conclude: impl FnOnce(&Session) -> Result<()>,
) -> Result<ExitCode> {
    let (status, watched) = follow(&mut session, program);
    let concluded = watched.and_then(|()| conclude(&session));
    drop(session);
    match concluded {
        Err(failure) if status.success() => return Err(failure),
        Err(failure) => say(format_args!("{failure:#}")),
        Ok(()) => {}
    }
    Ok(exit_like(status))
}

/// Starts a session on a job that is already running. Also returns the processes that run its model.
pub fn join(arguments: &Attach, capture: Capture) -> Result<(Session, Vec<u32>)> {
    let saved = Saved::asked_for(&arguments.saving)?;
    let attached = Attached::join(arguments, capture)?;
    let pids = attached.pids();
    Ok((Session::new(attached, saved).without_source(arguments.saving.no_source), pids))
}

/// Watches until the job ends or has its steps, or until it hangs.
pub fn attach(arguments: &Attach, capture: Capture) -> Result<ExitCode> {
    let mut session = with_project_options(join(arguments, capture)?.0);
    let mut signals = Signals::catch()?;
    let (started, mut next_look) = (Instant::now(), Instant::now() + FIRST_LOOK);
    let (mut has_shown, mut has_notified) = (false, false);
    while session.advance()? {
        let now = Instant::now();
        if now >= next_look {
            let summary = session.summary();
            next_look = now + LOOK_INTERVAL.max(now.elapsed() * 20);
            if summary.standstill.as_ref().is_some_and(|it| it.is_hang) {
                session.leave();
            } else if summary.steps() == 0 {
                let is_still = summary.standstill.is_some() || summary.has_only_stalls();
                if is_still && !mem::replace(&mut has_shown, true) {
                    let picture = dltop_report::ranks::dump(&summary.picture(), Style::default());
                    let _ = writeln!(io::stderr(), "dltop: the job stands still: {picture}\n");
                }
                if started.elapsed() > NOTICE_DELAY && !mem::replace(&mut has_notified, true) {
                    say("no step has ended yet; Ctrl-C stops waiting");
                }
            }
        }
        if signals.pending().any(|caught| caught.is_terminating()) {
            session.leave();
        }
    }
    let summary = session.summary();
    let steps = text::plural(summary.steps(), "step");
    match &arguments.saving.output {
        Some(path) if arguments.saving.max_size.is_some() => {
            say(format_args!("recorded {steps}, and saved the newest to {}", path.display()));
        }
        Some(path) => say(format_args!("saved {steps} to {}", path.display())),
        None => _ = reports::print_watched(&summary, true)?,
    }
    if arguments.saving.output.is_some()
        && let Some(hang) = summary.standstill.as_ref().filter(|it| it.is_hang)
    {
        say(format_args!("the job has hung: {}", hang.headline()));
    }
    if let Some(wanted) = arguments.steps.filter(|&wanted| summary.steps() < wanted) {
        say(format_args!("the recording ended after {steps} of the {wanted} asked for"));
    }
    Ok(ExitCode::SUCCESS)
}

/// Watches a program to its end, forwarding signals to it. Waits for the end even if watching
/// fails.
pub fn follow(session: &mut Session, program: &Program) -> (ExitStatus, Result<()>) {
    let mut still_watching = Ok(true);
    loop {
        program.forward_signals();
        match (&still_watching, program.status()) {
            (Ok(true), _) => still_watching = session.advance(),
            (_, Some(status)) => return (status, still_watching.map(drop)),
            (_, None) => thread::sleep(Duration::from_millis(25)),
        }
    }
}
