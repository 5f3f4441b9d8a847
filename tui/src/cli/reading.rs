//! The arguments of the commands that read a run and write what they find.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::Recording;
use super::check::IgnoredTests;

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    pub recording: Recording,
    /// Include the findings under 3% of a step, every op and every activity
    #[arg(long)]
    pub all: bool,
    /// How to print it
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    #[command(flatten)]
    pub configuration: Configuration,
    #[command(flatten)]
    pub ignored: IgnoredTests,
    #[command(flatten)]
    pub input: Input,
}

#[derive(Args)]
pub struct Diff {
    /// The trace from before
    pub old: PathBuf,
    /// The trace from after
    pub new: PathBuf,
    /// List every op, module and line that changed, and not only the largest changes
    #[arg(long)]
    pub all: bool,
    /// How to print it
    #[arg(long, value_enum, default_value_t)]
    pub format: DiffFormat,
    #[command(flatten)]
    pub configuration: Configuration,
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    pub recording: Recording,
    /// What to write
    #[arg(long, value_enum)]
    pub format: ExportFormat,
    /// The file, or for parquet the folder. `-` is standard output
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    /// Keep user names and host names in paths
    #[arg(long)]
    pub keep_names: bool,
    /// For dot: the step to draw [default: the last]
    #[arg(long, value_name = "N")]
    pub at_step: Option<u64>,
    /// For dot: the rank to draw [default: the lowest]
    #[arg(long, value_name = "N")]
    pub rank: Option<u32>,
    #[command(flatten)]
    pub input: Input,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ExportFormat {
    /// JSON for Perfetto, with repeats marked and dataflow arrows
    Chrome,
    /// One step's graph, for Graphviz
    Dot,
    /// Tables of ops, allocations, kernels and findings, partitioned by rank
    Parquet,
    /// Folded stacks, for flame graphs. On a GPU they have the time of its kernels
    Folded,
    /// The same with the host's time, also on a GPU
    FoldedHost,
}

#[derive(Args)]
pub struct Configuration {
    /// Read this file, and not the nearest dltop.toml or pyproject.toml
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Read no configuration
    #[arg(long, conflicts_with = "config")]
    pub no_config: bool,
    /// How many initial steps the per-step figures leave out [default: 1]
    #[arg(long, value_name = "N")]
    pub warm_up_steps: Option<u64>,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Input {
    /// Traces, dltop's or another tool's, or folders of them. `-` is standard input
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// A command to run and record first. Its own output goes to standard error
    #[arg(value_name = "CMD", last = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Markdown,
    Html,
    Sarif,
    Junit,
    Github,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum DiffFormat {
    #[default]
    Text,
    Json,
    Markdown,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum DumpFormat {
    #[default]
    Text,
    Json,
}
