//! Has each run carried out by another dltop process, which isolates and supervises it.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use dltop_analysis::{Options, Summary, text};
use dltop_trial::{Counter, End, Log, Outcome, Purpose, Run};
use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

use crate::cli::Fix;
use crate::commands::reading::Traces;

/// The first argument that makes dltop a supervisor. The second is the file that describes its run.
pub const SUPERVISOR: &str = "--supervise-trial";

/// A trial may take this many times the time and the memory of the recording, and this much more.
const TIME_FACTOR: f64 = 4.0;
const EXTRA_SECONDS: f64 = 60.0;
const MEMORY_FACTOR: u64 = 2;
const EXTRA_BYTES: u64 = 1 << 30;

pub fn supervise(description: &Path) -> Result<ExitCode> {
    let run: Run = serde_json::from_slice(&fs::read(description)?)?;
    let outcome = dltop_trial::supervise(&run).context("cannot prepare a trial")?;
    serde_json::to_writer(io::stdout(), &outcome)?;
    Ok(ExitCode::SUCCESS)
}

pub struct Runner {
    scratch: TempDir,
    /// What all runs have in common.
    pub usual: Run,
    step: Option<String>,
    pub runs: usize,
    is_interrupted: Arc<AtomicBool>,
    progress: ProgressBar,
}

impl Runner {
    pub fn new(arguments: &Fix) -> Result<Self> {
        // The scratch folder must be removed, so a signal only ends the run under way.
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        let usual = Run {
            command: arguments.command.clone(),
            folder: PathBuf::new(),
            files: Vec::new(),
            is_isolated: true,
            purpose: Purpose::Times,
            counter: Counter::Either,
            steps: arguments.steps,
            max_seconds: arguments.timeout as f64,
            max_bytes: dltop_trial::available_bytes().map_or(u64::MAX, |bytes| bytes / 10 * 9),
        };
        let progress = if io::stderr().is_terminal() {
            ProgressBar::no_length()
        } else {
            ProgressBar::hidden()
        };
        progress.set_style(ProgressStyle::with_template("run {pos}: {wide_msg}")?);
        let scratch = tempfile::Builder::new().prefix("dltop-fix-").tempdir()?;
        Ok(Self { scratch, usual, step: arguments.step.clone(), runs: 0, is_interrupted, progress })
    }

    /// Why runs cannot be isolated, if they cannot. They are then run without that.
    pub fn obstacle(&mut self) -> Result<Option<String>> {
        let command = vec![env::current_exe()?.into(), "--version".into()];
        let End::NotIsolated(reason) = self.carry_out(Run { command, ..self.usual.clone() })?.0.end
        else {
            return Ok(None);
        };
        self.usual.is_isolated = false;
        Ok(Some(reason))
    }

    /// Records the command, and sets the later runs' limits by what it took.
    pub fn record(&mut self) -> Result<Summary> {
        let trace = self.folder().join("run.dltrace");
        let mut command: Vec<OsString> =
            vec![env::current_exe()?.into(), "record".into(), "-o".into(), trace.clone().into()];
        command.extend(self.step.iter().flat_map(|step| ["--step".into(), step.into()]));
        command.push("--".into());
        command.extend(self.usual.command.iter().cloned());
        let (outcome, log) = self
            .run(Run { command, purpose: Purpose::Recording, ..self.usual.clone() }, "recording")?;
        if let Some(failure) = failure(&outcome, &log).filter(|_| outcome.end != End::TooLong) {
            bail!("the command {failure}");
        }
        let summary = Traces::open(&[trace])?.summarise(Options::default())?;
        ensure!(summary.totals.ops > 0, "the command ran no op in {:.0} s", outcome.seconds);
        self.usual.max_seconds = outcome.seconds * TIME_FACTOR + EXTRA_SECONDS;
        self.usual.max_bytes =
            self.usual.max_bytes.min(outcome.peak_bytes * MEMORY_FACTOR + EXTRA_BYTES);
        Ok(summary)
    }

    pub fn run(&mut self, run: Run, what: &str) -> Result<(Outcome, Log)> {
        self.runs += 1;
        self.progress.set_position(self.runs as u64);
        self.progress.set_message(what.to_owned());
        let (outcome, folder) = self.carry_out(run)?;
        self.progress.finish_and_clear();
        self.progress.reset();
        match &outcome.end {
            End::NotStarted(reason) => {
                bail!("cannot start {}: {reason}", self.usual.command[0].display())
            }
            End::NotIsolated(reason) => bail!("cannot isolate a trial: {reason}"),
            _ => Ok((outcome, Log::read(&folder)?)),
        }
    }

    fn folder(&self) -> PathBuf {
        self.scratch.path().join("run")
    }

    fn carry_out(&self, run: Run) -> Result<(Outcome, PathBuf)> {
        let (folder, description) = (self.folder(), self.scratch.path().join("run.json"));
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        fs::write(&description, serde_json::to_vec(&Run { folder: folder.clone(), ..run })?)?;
        let mut supervisor = Command::new(env::current_exe()?);
        let mut child = supervisor
            .arg(SUPERVISOR)
            .arg(description)
            .stdout(std::process::Stdio::piped())
            .spawn()?;
        while child.try_wait()?.is_none() {
            if self.is_interrupted.load(Relaxed) {
                rustix::process::kill_process(
                    rustix::process::Pid::from_child(&child),
                    rustix::process::Signal::TERM,
                )?;
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        let answer = child.wait_with_output()?.stdout;
        ensure!(!self.is_interrupted.load(Relaxed), "interrupted, and no file was changed");
        Ok((serde_json::from_slice(&answer).context("a trial's supervisor failed")?, folder))
    }
}

/// How a run has failed, if it has, as a predicate.
pub fn failure(outcome: &Outcome, log: &Log) -> Option<String> {
    let error = text::harmless(log.last_error());
    Some(match &outcome.end {
        End::Exited(0) => return None,
        End::Exited(_) if error.contains("Read-only file system") => format!(
            "fails with `{error}`: a trial may write only under this folder, your home and the temporary folders"
        ),
        End::Exited(status) => format!("fails with status {status}: {error}"),
        End::TooLarge => format!("was ended as it took {}", text::bytes(outcome.peak_bytes as f64)),
        _ => format!("was ended after {:.0} s", outcome.seconds),
    })
}
