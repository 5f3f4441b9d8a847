//! What each command does.

mod doctor;
mod dump;
mod export;
mod export_files;
mod fix;
mod graph;
mod headless;
mod manual;
mod reading;
mod relay;
mod reports;
mod watch;

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::CommandFactory;
use dltop_analysis::text;
use dltop_examples::{DEMOS, Options};
use dltop_report::Style;
use dltop_runtime::{Device, set_default_device};

pub use fix::{SUPERVISOR, supervise};

use crate::cli::{Attach, Capture, Cli, Command, Demo};
use crate::screen::Palette;
use crate::source;

pub fn run(cli: Cli) -> Result<ExitCode> {
    if let Some(command) = &cli.command {
        reject_breakpoints_without_screen(command)?;
    }
    let palette = Palette::new(cli.ascii);
    match cli.command {
        None if cli.files.is_empty() => list(palette),
        None => {
            reject_mistyped_command(&cli).and_then(|()| watch::replay(&cli.files, &[], palette))
        }
        Some(Command::Demo(demo)) if demo.text.is_some() && demo.name != "transformer" => {
            bail!("--text is for the demo `transformer`")
        }
        Some(Command::Demo(demo)) if demo.processes && demo.name != "warm-up" => {
            bail!("--processes is for the demo `warm-up`")
        }
        Some(Command::Demo(demo)) if demo.train => train(&demo),
        Some(Command::Demo(mut demo)) => {
            if demo.name == "nan" {
                demo.debugging.watch = Some(crate::cli::Watch::Nan);
            }
            // Report a missing device now, before a screen can hide the message.
            choose_device(&demo).and_then(|()| watch::demo(&demo, palette))
        }
        Some(Command::Run { dormant: true, launch, .. }) => Err(source::become_dormant(&launch)),
        Some(Command::Run { saving, launch, .. }) => watch::run(&launch, &saving, palette),
        Some(Command::Attach(attach)) if attach.steps.is_some() => {
            headless::attach(&attach, Capture::All)
        }
        Some(Command::Attach(attach)) => watch::attach(&attach, palette),
        Some(Command::Dump { pid, format }) => dump::run(pid, format),
        Some(Command::Optimize { pid, list }) => {
            print(&(source::optimize(pid, list.as_deref())? + "\n")).map(|()| ExitCode::SUCCESS)
        }
        Some(Command::Record { saving, launch }) => headless::record(&launch, &saving),
        Some(Command::Replay { files, breakpoints }) => {
            watch::replay(&files, &breakpoints, palette)
        }
        Some(Command::Report(report)) => reports::report(&report),
        Some(Command::Check(check)) => reports::check(&check),
        Some(Command::Fix(fix)) => fix::run(&fix),
        Some(Command::Diff(diff)) => reports::diff(&diff),
        Some(Command::Export(export)) => export::run(&export),
        Some(Command::Doctor { python }) => doctor::run(python.as_deref()),
        Some(Command::Explain { rule }) => explain(rule.as_deref()),
        Some(Command::Completions { shell }) => manual::completions(shell),
        Some(Command::Man) => manual::man(),
    }
}

fn reject_breakpoints_without_screen(command: &Command) -> Result<()> {
    let (debugging, instead) = match command {
        Command::Demo(demo) if demo.train => (&demo.debugging, "leave out --train"),
        Command::Attach(it) if it.steps.is_some() => (&it.debugging, "leave out --steps"),
        Command::Record { launch, .. } => (&launch.recording.debugging, "use `dltop run -o FILE`"),
        Command::Report(report) => (&report.recording.debugging, "use `dltop run`"),
        Command::Export(export) => (&export.recording.debugging, "use `dltop run`"),
        Command::Check(check) => (&check.recording.debugging, "use `dltop run`"),
        _ if has_a_screen() => return Ok(()),
        Command::Demo(Demo { debugging, .. }) | Command::Attach(Attach { debugging, .. }) => {
            (debugging, "use a terminal")
        }
        Command::Run { launch, .. } => (&launch.recording.debugging, "use a terminal"),
        _ => return Ok(()),
    };
    ensure!(
        debugging.breakpoints.is_empty(),
        "--break needs a screen to resume from: {instead}. `--watch nan` finds a NaN without one"
    );
    Ok(())
}

fn reject_mistyped_command(cli: &Cli) -> Result<()> {
    let word = cli.files[0].to_string_lossy();
    if is_bare_word(&cli.files[0]) {
        let command = Cli::command();
        let names: Vec<_> = command.get_subcommands().map(|each| each.get_name()).collect();
        bail!("{word}: no such file, and no such command ({})", names.join(", "));
    }
    Ok(())
}

/// Whether an argument names no file and does not look like a path, so may be meant as a command.
fn is_bare_word(argument: &Path) -> bool {
    argument.as_os_str() != "-"
        && !argument.exists()
        && !argument.to_string_lossy().contains(['.', '/'])
}

fn list(palette: Palette) -> Result<ExitCode> {
    let processes = source::watchable()?;
    if !processes.is_empty() && io::stdin().is_terminal() && has_a_screen() {
        return watch::pick(processes, palette);
    }
    let mut lines = vec![format!("{:>8}  {:<22}  command", "pid", "framework")];
    for process in processes {
        let line =
            format!("{:>8}  {:<22}  {}", process.pid, process.framework, process.command.join(" "));
        lines.push(text::harmless(&line));
    }
    if lines.len() == 1 {
        print(
            "No process can be attached to. Try `dltop demo`, or `dltop run -- python train.py`.\n",
        )?;
    } else {
        print(&format!("{}\n\nWatch one with `dltop attach PID`.\n", lines.join("\n")))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn explain(rule: Option<&str>) -> Result<ExitCode> {
    let rule = rule.map(dltop_gate::rule_named).transpose().map_err(|why| anyhow!(why))?;
    print(&rule.map_or_else(dltop_report::explain::list, |rule| {
        dltop_report::explain::page(rule, style())
    }))?;
    Ok(ExitCode::SUCCESS)
}

fn train(arguments: &Demo) -> Result<ExitCode> {
    let demo = DEMOS.iter().find(|demo| demo.name == arguments.name).context("no such demo")?;
    dltop_layer::Builder::new().source(demo.file, demo.source).init();
    choose_device(arguments)?;
    let mut options = Options::default();
    options.steps = arguments.steps;
    options.fixed = arguments.fixed;
    options.text = arguments.text.clone();
    options.processes = arguments.processes;
    match (demo.train)(&options) {
        Err(failure) if !failure.downcast_ref().is_some_and(is_closed_pipe) => {
            Err(anyhow!(failure))
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn choose_device(demo: &Demo) -> Result<()> {
    let device = demo.device.unwrap_or_else(Device::current);
    set_default_device(device)
        .map_err(|error| anyhow!("cannot train on {device}: {}", error.problem()))
}

/// Writes to standard output. A reader that closes the pipe early, as `head` does, is not an error.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if !is_closed_pipe(&error) => Err(error).context("cannot write the output"),
        _ => Ok(()),
    }
}

fn is_closed_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

/// Whether standard output can show the screens. If not, commands print the report instead.
fn has_a_screen() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
}

/// The style that suits standard output.
fn style() -> Style {
    let mut style = Style::default();
    if io::stdout().is_terminal() {
        style.colour = crate::wants_colour();
        style.width = crossterm::terminal::size().map_or(style.width, |size| size.0.max(60).into());
    }
    style
}
