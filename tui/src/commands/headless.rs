//! The commands that open no screen.

use std::ffi::OsString;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use dltop_analysis::{Summary, text};
use dltop_report::{Budget, Measure, json, judge};

use super::{print, style};
use crate::cli::{Attach, Check, Format, Input, Report};
use crate::say;
use crate::session::Session;
use crate::source::{Attached, Files, Launched, Program, Saved, Signals, Streams, exit_like};

pub fn record(command: &[OsString], output: &Path) -> Result<ExitCode> {
    let saved = Saved::create(output)?;
    let launched = Launched::start(command, command, Streams::Inherited)?;
    let program = launched.program();
    let mut session = Session::new(launched, Some(saved)).unanalysed();
    let (status, watched) = follow(&mut session, &program)?;
    if !session.heard_a_process() {
        say(dltop_report::text::NO_OPS);
    }
    drop(session);
    match watched {
        Err(failure) if status.success() => return Err(failure),
        Err(failure) => say(format_args!("{failure:#}")),
        Ok(()) => {}
    }
    Ok(exit_like(status))
}

pub fn attach(arguments: &Attach) -> Result<ExitCode> {
    let saved = arguments.output.as_deref().map(Saved::create).transpose()?;
    let mut signals = Signals::catch()?;
    let mut session = Session::new(Attached::join(arguments.pid, arguments.steps)?, saved);
    while session.advance()? {
        if signals.pending().any(|caught| caught.is_ending()) {
            session.leave();
        }
    }
    let summary = session.summary();
    let steps = text::plural(summary.steps(), "step");
    match &arguments.output {
        Some(path) => say(format_args!("saved {steps} to {}", path.display())),
        None => print(&dltop_report::text::report(&summary, false, style()))?,
    }
    if let Some(wanted) = arguments.steps.filter(|&wanted| summary.steps() < wanted) {
        say(format_args!("the recording ended after {steps} of the {wanted} asked for"));
    }
    Ok(ExitCode::SUCCESS)
}

pub fn report(arguments: &Report) -> Result<ExitCode> {
    let summary = summarise(&arguments.input)?;
    print(&match arguments.format {
        Format::Text => dltop_report::text::report(&summary, arguments.all, style()),
        Format::Json => format!("{:#}\n", json::report(&summary, arguments.all)),
    })?;
    Ok(ExitCode::SUCCESS)
}

pub fn check(arguments: &Check) -> Result<ExitCode> {
    let limits = [
        (Measure::RedundantOps, arguments.max_redundant_ops),
        (Measure::RedundantRatio, arguments.max_redundant_ratio),
    ];
    let budgets: Vec<_> = limits
        .into_iter()
        .filter_map(|(measure, limit)| Some(Budget { measure, limit: limit? }))
        .collect();
    let summary = summarise(&arguments.input)?;
    let verdict = judge(&summary, if budgets.is_empty() { Budget::DEFAULTS } else { &budgets });
    print(&match arguments.format {
        Format::Text => dltop_report::text::check(&summary, &verdict, style()),
        Format::Json => format!("{:#}\n", json::check(&summary, &verdict)),
    })?;
    Ok(verdict.status().into())
}

fn summarise(input: &Input) -> Result<Summary> {
    if input.command.is_empty() {
        let mut session = Session::new(Files::open(&input.files)?, None);
        while session.advance()? {}
        return Ok(session.summary());
    }
    let launched = Launched::start(&input.command, &input.command, Streams::OutputToError)?;
    let program = launched.program();
    let mut session = Session::new(launched, None);
    follow(&mut session, &program)?.1.map(|()| session.summary())
}

/// Watches a program to its end, passing signals on to it. If the watching fails, it still waits.
fn follow(session: &mut Session, program: &Program) -> Result<(ExitStatus, Result<()>)> {
    let mut signals = Signals::catch()?;
    let mut watching = Ok(true);
    loop {
        for caught in signals.pending().filter(|caught| !caught.from_terminal) {
            program.signal(caught.signal);
        }
        match (&watching, program.status()) {
            (Ok(true), _) => watching = session.advance(),
            (_, Some(status)) => return Ok((status, watching.map(drop))),
            (_, None) => thread::sleep(Duration::from_millis(25)),
        }
    }
}
