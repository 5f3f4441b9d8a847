//! The arguments of `fix`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueHint, value_parser};

use super::DumpFormat;

#[derive(Args)]
pub struct Fix {
    /// Write the accepted patches here, as one diff for `patch -p1`
    #[arg(short, long, value_name = "FILE", default_value = "dltop.patch")]
    pub output: PathBuf,
    /// Edit the files too
    #[arg(long)]
    pub apply: bool,
    /// Go on even where trials could write your files
    #[arg(long)]
    pub yes: bool,
    /// How to print the outcome
    #[arg(long, value_enum, default_value_t)]
    pub format: DumpFormat,
    /// The steps of the recording, and at most of each trial
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u64).range(3..=10_000))]
    pub steps: u64,
    /// End the recording after this many seconds, if it has not reached those steps
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u64).range(1..))]
    pub timeout: u64,
    /// Treat each pass of the Python loop at this line as a step
    #[arg(long, value_name = "FILE:LINE")]
    pub step: Option<String>,
    /// The command to run
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}
