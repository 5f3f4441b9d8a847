//! The commands that open the screens.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use dltop_analysis::Summary;
use dltop_trace::Home;
use dltop_trace::debug::Breakpoint;
use tempfile::NamedTempFile;

use super::relay::relay;
use super::{has_a_screen, headless};
use crate::cli::{Attach, Capture, Demo, Launch, Recording, Saving};
use crate::messages;
use crate::saving::Saved;
use crate::screen::{self, Exit, Palette, Setup, Subject};
use crate::session::Session;
use crate::source::{Files, Growing, Launched, Signals, Streams, Watchable, exit_like};

/// A demo trains until the user quits its screen. With no screen, it runs this many steps.
const STEPS_TO_REPORT: u64 = 20;

pub fn demo(demo: &Demo, palette: Palette) -> Result<ExitCode> {
    let steps = demo.steps.or((!has_a_screen()).then_some(STEPS_TO_REPORT));
    let mut title: Vec<OsString> = ["dltop", "demo", &demo.name, "--train"].map(Into::into).into();
    title.extend(steps.map(|steps| format!("--steps={steps}").into()));
    title.extend(demo.fixed.then(|| "--fixed".into()));
    title.extend(demo.device.map(|device| format!("--device={device}").into()));
    title.extend(demo.text.iter().flat_map(|text| ["--text".into(), text.into()]));
    title.extend(demo.processes.then(|| "--processes".into()));
    let mut command = title.clone();
    command[0] = env::current_exe().context("cannot find dltop's own file")?.into();

    let recording = Recording { debugging: demo.debugging.clone(), ..Recording::default() };
    let start = |streams| Launched::start(&command, &title, &recording, streams);
    if !has_a_screen() {
        let launched = start(Streams::Inherited)?;
        let program = launched.program();
        return headless::run(Session::new(launched, None), &program);
    }
    let log = log()?;
    let launched = start(Streams::Into(log.as_file().try_clone()?))?;
    let program = launched.program();
    let subject = Subject::Demo { output: log.reopen()?, program: program.clone() };
    let setup = Setup { subject, breakpoints: &demo.debugging.breakpoints, palette };
    let shown = Signals::catch()
        .and_then(|mut signals| screen::show(Session::new(launched, None), setup, &mut signals));
    program.signal(libc::SIGKILL);
    print_findings(&shown?.1)
}

pub fn run(launch: &Launch, saving: &Saving, palette: Palette) -> Result<ExitCode> {
    let command = &launch.command;
    let recording = launch.recording.with_default_capture(Capture::Sampled);
    let saved = Saved::asked_for(saving)?;
    let start = |streams| {
        let launched = Launched::start(command, command, &recording, streams)?;
        let program = launched.program();
        anyhow::Ok((Session::new(launched, saved).without_source(saving.no_source), program))
    };
    if !has_a_screen() {
        let (session, program) = start(Streams::Inherited)?;
        return headless::run(session, &program);
    }
    let log = log()?;
    let (session, program) = start(Streams::Into(log.as_file().try_clone()?))?;
    let mut signals = Signals::catch()?;
    let subject = Subject::Program { output: log.reopen()?, program: program.clone() };
    let setup = Setup { subject, breakpoints: &recording.debugging.breakpoints, palette };
    let shown = messages::buffered_during(|| screen::show(session, setup, &mut signals));
    match shown {
        Ok((Exit::Interrupt, _)) => program.signal(libc::SIGINT),
        Ok((Exit::HangUp, _)) => program.hang_up(),
        Err(ref failure) => crate::say(format_args!("{failure:#}")),
        Ok((Exit::Leave, _)) => {}
    }
    let status = relay(log.reopen()?, &program);
    drop(log);
    match shown {
        Ok((_, summary)) => _ = print_findings(&summary),
        Err(_) if status.success() => return Ok(crate::EXIT_BAD_INPUT.into()),
        Err(_) => {}
    }
    Ok(exit_like(status))
}

pub fn attach(arguments: &Attach, palette: Palette) -> Result<ExitCode> {
    if !has_a_screen() {
        return headless::attach(arguments, Capture::Sampled);
    }
    let (session, pids) = headless::join(arguments, Capture::Sampled)?;
    let subject = Subject::Processes(pids);
    let breakpoints = &arguments.debugging.breakpoints;
    let setup = Setup { subject, breakpoints, palette };
    let mut signals = Signals::catch()?;
    print_findings(&messages::buffered_during(|| screen::show(session, setup, &mut signals))?.1)
}

pub fn pick(processes: Vec<Watchable>, palette: Palette) -> Result<ExitCode> {
    match screen::pick(processes, palette, &mut Signals::catch()?)? {
        Some(pid) => attach(&Attach { pid, ..Attach::default() }, palette),
        None => Ok(ExitCode::SUCCESS),
    }
}

pub fn replay(files: &[PathBuf], breakpoints: &[Breakpoint], palette: Palette) -> Result<ExitCode> {
    if has_a_screen()
        && breakpoints.is_empty()
        && let Some(growing) = Growing::of(files)
    {
        let setup = Setup { subject: Subject::Folder, breakpoints, palette };
        let shown = screen::show(Session::new(growing, None), setup, &mut Signals::catch()?);
        return print_findings(&shown?.1);
    }
    let session = Session::new(Files::open(files)?, None);
    if !has_a_screen() {
        ensure!(
            breakpoints.is_empty(),
            "--break needs a screen to show what it finds: use a terminal"
        );
        return headless::replay(session);
    }
    let setup = Setup { subject: Subject::Trace, breakpoints, palette };
    screen::show(session, setup, &mut Signals::catch()?)?;
    Ok(ExitCode::SUCCESS)
}

/// A file for a program's output. If dltop is killed, it stays behind with the output in it.
fn log() -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    let log =
        builder.prefix("output-").suffix(".log").append(true).tempfile_in(Home::open()?.path());
    log.context("cannot make a file for the program's output")
}

/// Prints the findings, so that they stay in the terminal after the screen closes.
fn print_findings(summary: &Summary) -> Result<ExitCode> {
    super::reports::print_watched(summary, false)
}
