//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use dltop_examples::DEMOS;

/// A terminal profiler for deep-learning runs that says which work need not have been done.
///
/// With no arguments, it lists the processes that can be attached to.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Traces to replay
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start an example training process and watch it live
    Demo(Demo),
    /// Run a command and watch it live
    Run {
        /// Also save the trace here
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        launch: Launch,
    },
    /// Watch a process that is running already, and leave it running
    Attach(Attach),
    /// Run a command with no screen and save its trace, passing on stdio, signals and its status
    Record {
        /// Where to save the trace
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        #[command(flatten)]
        launch: Launch,
    },
    /// Show saved traces on the screens
    Replay {
        /// Traces, or folders of them
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
    },
    /// Print the profile and the findings
    Report(Report),
    /// Fail when a run does more redundant work than its budget allows
    ///
    /// Exits with 0 within every threshold, 1 past one, 2 on wrong usage or unreadable input, and 3
    /// when the evidence allows no verdict. With no threshold, --max-redundant-ratio is 0.05.
    Check(Check),
}

#[derive(Args)]
pub struct Demo {
    /// Which example
    #[arg(default_value = DEMOS[0].name, value_parser = demo_names())]
    pub name: String,
    /// Be only the training process, with no screen
    #[arg(long)]
    pub train: bool,
    /// Stop after this many steps
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Run the mended form, which wastes nothing
    #[arg(long)]
    pub fixed: bool,
}

#[derive(Args)]
pub struct Launch {
    /// The command to run
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Attach {
    /// The process to watch
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: u32,
    /// Also save the trace here
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// With no screen, record this many steps and leave. Prints the report unless -o is given
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
}

#[derive(Args)]
pub struct Report {
    /// Include the findings under 1% of a step, and every op
    #[arg(long)]
    pub all: bool,
    /// How to print it
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    #[command(flatten)]
    pub input: Input,
}

#[derive(Args)]
pub struct Check {
    /// The most redundant ops per step that pass
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true)]
    pub max_redundant_ops: Option<f64>,
    /// The greatest share of ops, from 0 to 1, that may be redundant
    #[arg(long, value_name = "R", value_parser = ratio, allow_negative_numbers = true)]
    pub max_redundant_ratio: Option<f64>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    #[command(flatten)]
    pub input: Input,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Input {
    /// Traces, or folders of them
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// A command to run and record first. Its own output goes to standard error
    #[arg(value_name = "CMD", last = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

fn demo_names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        DEMOS.iter().map(|demo| PossibleValue::new(demo.name).help(demo.about)),
    )
}

fn count(word: &str) -> Result<f64, &'static str> {
    let number = word.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("it must be a number, 0 or more")
}

fn ratio(word: &str) -> Result<f64, &'static str> {
    count(word).ok().filter(|ratio| *ratio <= 1.0).ok_or("it must be a number from 0 to 1")
}
