//! Runs a patched program for a few steps, harmlessly, and compares its results and its times.
//!
//! A [`Run`] is carried out by [`supervise`], in a process of its own, since it changes that process's
//! namespaces. The program's harness writes a [`Log`], which [`Reference`] and [`Gain`] judge.

mod isolation;
mod log;
mod mirror;
mod supervisor;
mod timing;
mod values;

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

pub use log::Log;
pub use supervisor::supervise;
pub use timing::{Gain, MAX_ROUNDS, MIN_ROUNDS, Timed};
pub use values::{Comparison, Exempt, Reference, Verdict};

/// Python code for the object that a step loop tells of its passes.
pub const COUNTER: &str = "__import__(\"_dltop_trial\")";

const HARNESS: [(&str, &str); 3] = [
    ("sitecustomize.py", include_str!("../python/sitecustomize.py")),
    ("_dltop_trial/__init__.py", include_str!("../python/_dltop_trial/__init__.py")),
    ("_dltop_trial/values.py", include_str!("../python/_dltop_trial/values.py")),
];

/// One run of a command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    /// The program and its arguments.
    pub command: Vec<std::ffi::OsString>,
    /// An empty folder, and the only place where what it writes stays.
    pub folder: PathBuf,
    /// The files that it is to see in place of those on disk, each by its absolute path.
    pub files: Vec<(PathBuf, String)>,
    /// Whether it gets a private view of the file system. Otherwise it can write the user's files.
    pub is_isolated: bool,
    /// What its harness does.
    pub purpose: Purpose,
    /// What ends a step.
    pub counter: Counter,
    /// After how many steps it stops.
    pub steps: u64,
    /// It is ended after this time.
    pub max_seconds: f64,
    /// And if its processes together are resident in more than this.
    pub max_bytes: u64,
}

/// What a run is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    /// dltop's probe watches it.
    Recording,
    /// Its results are written down, which takes time.
    Values,
    /// Only its steps' times and its peak memory are.
    Times,
}

/// What ends a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Counter {
    /// A pass of the loop that calls [`COUNTER`].
    Loop,
    /// The same, from the first update on. An agent may act for many passes before it learns.
    TrainingLoop,
    /// An optimiser's step.
    Optimizer,
    /// A call of an outermost module.
    Model,
    /// The first, or with no optimiser many of the second.
    Either,
}

/// How a run ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// Why.
    pub end: End,
    /// How long it ran.
    pub seconds: f64,
    /// The most in which its processes together were seen to be resident.
    pub peak_bytes: u64,
}

/// Why a run ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// With this status, or 128 and a signal's number.
    Exited(i32),
    /// It reached its limit of time.
    TooLong,
    /// It reached its limit of memory.
    TooLarge,
    /// The user interrupted it.
    Interrupted,
    /// The system gives no private view of its files, for this reason. Nothing was run.
    NotIsolated(String),
    /// The command could not be started, for this reason.
    NotStarted(String),
}

fn write_harness(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder.join("_dltop_trial"))?;
    HARNESS.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))
}

/// The memory that programs could still be given.
pub fn available_bytes() -> Option<u64> {
    let figures = fs::read_to_string("/proc/meminfo").ok()?;
    let line = figures.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.trim().trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
}
