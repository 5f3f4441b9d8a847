//! The command line.

mod check;
mod examples;
mod fix;
mod reading;
mod watching;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use dltop_trace::debug::Breakpoint;

pub use self::check::Check;
pub use self::fix::Fix;
pub use self::reading::*;
pub use self::watching::*;

/// A terminal profiler for deep-learning runs that says which work need not have been done.
///
/// With no arguments, it lists the processes that can be attached to, to pick one.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Traces to replay
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Draw the screens with ASCII characters only
    #[arg(long, global = true)]
    pub ascii: bool,
}

impl Cli {
    pub fn read() -> Self {
        let mut words: Vec<_> = std::env::args_os().collect();
        // After a flag, clap would parse a subcommand's name as a file name.
        if words.len() > 2 && words[1] == "--ascii" {
            words.swap(1, 2);
        }
        Self::from_arg_matches(&Self::command_with_examples().get_matches_from(words))
            .unwrap_or_else(|error| error.exit())
    }

    /// The commands and their arguments, with examples.
    pub fn command_with_examples() -> clap::Command {
        let command =
            examples::add_examples(Self::command()).mut_subcommands(examples::add_examples);
        // These commands have no screen. They parse `--break` only to say what to use instead.
        ["record", "report", "check", "export"].into_iter().fold(command, |command, name| {
            command.mut_subcommand(name, |it| it.mut_arg("breakpoints", |flag| flag.hide(true)))
        })
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Start an example training process and watch it live
    Demo(Demo),
    /// Run a command and watch it live
    Run {
        #[command(flatten)]
        saving: Saving,
        /// Do not watch yet: exec the command, which can then be attached to without privileges
        #[arg(long, conflicts_with_all = ["output", "no_source", "capture", "watch", "breakpoints"])]
        dormant: bool,
        #[command(flatten)]
        launch: Launch,
    },
    /// Watch a process that is running already, or all ranks of a launcher, and leave it running
    Attach(Attach),
    /// Print what each thread of a job is doing just now, even if it has hung
    Dump {
        /// A launcher, or any rank or worker of the job
        #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
        pid: u32,
        /// How to print it
        #[arg(long, value_enum, default_value_t)]
        format: DumpFormat,
    },
    /// Show or switch the optimisations of a running program on dltop's runtime
    Optimize {
        /// The program's process id
        pid: u32,
        /// The optimisations to turn on: all, none, or some of cache,pool,plans,fusion,warm-up
        list: Option<String>,
    },
    /// Run a command with no screen and save its trace, passing on stdio, signals and its status
    #[command(mut_arg("output", |output| output.required(true)))]
    Record {
        #[command(flatten)]
        saving: Saving,
        #[command(flatten)]
        launch: Launch,
    },
    /// Show saved traces on the screens
    Replay {
        /// Traces, or folders of them
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        /// Search for this: nan, inf, op:NAME, FILE:LINE, module:PATH, step:N, redundant or alloc>SIZE
        #[arg(long = "break", value_name = "SPEC")]
        breakpoints: Vec<Breakpoint>,
    },
    /// Print the profile and the findings
    Report(Report),
    /// Fail when a run wastes more than its budgets allow
    ///
    /// Exits with 0 within every threshold, 1 past one, 2 on wrong usage or unreadable input, and 3
    /// when the evidence allows no verdict. With no threshold and no baseline, it applies
    /// --max-redundant-ratio 0.1 and --max-redundant-bytes-ratio 0.02.
    Check(Box<Check>),
    /// Write a patch for each finding, check that it keeps the results, and measure its gain
    ///
    /// The command runs a dozen times or more, for a few steps each, where it cannot change your
    /// files. Only --apply edits them. It exits with 0 whether or not there is a patch.
    Fix(Fix),
    /// Show what changed between two traces
    Diff(Diff),
    /// Write a trace for Perfetto, a flame graph or a database
    Export(Export),
    /// Say what a rule finds, when it stays quiet and how to fix it; with no rule, list them
    Explain {
        /// The rule
        rule: Option<String>,
    },
    /// Check what dltop can watch with a Python interpreter, and explain what it cannot
    Doctor {
        /// The interpreter [default: python3]
        python: Option<OsString>,
    },
    /// Print the script that completes dltop's commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man,
}
