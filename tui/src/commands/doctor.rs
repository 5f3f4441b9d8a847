//! `dltop doctor`: checks what dltop can watch on this machine, and explains what it cannot.

use std::ffi::{OsStr, OsString};
use std::io::{Read, Seek};
use std::process::ExitCode;

use anyhow::Result;
use dltop_analysis::{Summary, text};
use dltop_runtime::{Device, Tensor, on_device};
use dltop_trace::{Capabilities, Home};

use super::{headless, print};
use crate::cli::Recording;
use crate::session::Session;
use crate::source::{Launched, Streams};

const LINE_PREFIX: &str = "dltop-doctor ";

/// Prints one fact per line after [`LINE_PREFIX`], and runs some ops for the probe to record.
const TRIAL_SCRIPT: &str = "\
import platform, sys
print('dltop-doctor', platform.python_implementation(), platform.python_version(), 'at', sys.executable, flush=True)
import torch
print('dltop-doctor', torch.__version__, flush=True)
torch.nn.Linear(8, 8)(torch.ones(2, 8)).sum().backward()
print('dltop-doctor', torch.cuda.get_device_name() if torch.cuda.is_available() else 'none', flush=True)
if torch.cuda.is_available():
    values = torch.ones(64, device='cuda')
    for _ in range(4):
        values.cos().sum().item()
    print('dltop-doctor', 'done', flush=True)
";

const GPU_CAVEAT: &str = "the GPU paths have not run on hardware, only on stand-ins for it; \
                        `scripts/gpu-check` tries them on yours";

/// The subject of a check, and its result.
type Check = (&'static str, Result<String, String>);

pub fn run(python: Option<&OsStr>) -> Result<ExitCode> {
    let home = Home::open().map(|home| home.path().display().to_string());
    let mut checks: Vec<Check> = vec![("folder", home.map_err(|error| error.to_string()))];
    if checks[0].1.is_ok() {
        match (trial(python.unwrap_or("python3".as_ref())), python) {
            (Ok((summary, output)), _) => checks.extend(diagnose(&summary, &output)),
            (Err(failure), None) => checks.push(("python", Err(format!("{failure:#}")))),
            (Err(failure), Some(_)) => return Err(failure),
        }
    }
    checks.push(("cuda", runtime_on_gpu()));
    checks.push((
        "attach",
        match dltop_inject::obstacle() {
            None => {
                Ok("ptrace is allowed, so a job that was started without dltop can be joined"
                    .into())
            }
            Some(obstacle) => Err(format!(
                "{obstacle}; start the job with `dltop run --dormant -- CMD`, to attach to it later"
            )),
        },
    ));
    let line = |(subject, outcome): &Check| {
        let (mark, detail) = outcome.as_ref().map_or_else(|why| ("no", why), |what| ("ok", what));
        format!("{mark}  {subject:<8}{}\n", text::harmless(detail))
    };
    print(&format!("{}\nNote: {GPU_CAVEAT}.\n", checks.iter().map(line).collect::<String>()))?;
    Ok(ExitCode::SUCCESS)
}

/// Runs [`TRIAL_SCRIPT`] under the probe. Returns the run's summary and the interpreter's output.
fn trial(python: &OsStr) -> Result<(Summary, String)> {
    let command = [python, "-c".as_ref(), TRIAL_SCRIPT.as_ref()].map(OsString::from);
    let mut log = tempfile::tempfile()?;
    let launched = Launched::start(
        &command,
        &command,
        &Recording::default(),
        Streams::Into(log.try_clone()?),
    )?;
    let program = launched.program();
    let mut session = Session::new(launched, None);
    headless::follow(&mut session, &program).1?;
    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    Ok((session.summary(), String::from_utf8_lossy(&output).into_owned()))
}

fn diagnose(summary: &Summary, output: &str) -> Vec<Check> {
    let mut facts = output.lines().filter_map(|line| line.strip_prefix(LINE_PREFIX));
    let last_error_line = || {
        output
            .lines()
            .rfind(|line| !line.starts_with(LINE_PREFIX))
            .unwrap_or("it said nothing")
            .to_owned()
    };
    let Some(python) = facts.next() else {
        return vec![("python", Err(format!("it does not run Python: {}", last_error_line())))];
    };
    let mut checks: Vec<Check> = vec![("python", Ok(python.to_owned()))];
    let Some(torch) = facts.next() else {
        let advice = "name the job's own interpreter, as in `dltop doctor .venv/bin/python`";
        checks.push(("torch", Err(format!("{}; {advice}", last_error_line()))));
        return checks;
    };
    checks.push(("torch", Ok(torch.to_owned())));
    let Some(process) = summary.lead().filter(|_| summary.totals.ops > 0) else {
        let probe_message = output.lines().find_map(|line| line.strip_prefix("dltop: "));
        let why = probe_message
            .unwrap_or("it was not loaded: this interpreter ignores PYTHONPATH or sitecustomize");
        checks.push(("probe", Err(why.to_owned())));
        return checks;
    };
    checks.push((
        "probe",
        Ok(format!("passed its self-test, and saw {}", text::plural(summary.totals.ops, "op"))),
    ));
    let parts = [
        (
            "memory",
            "Torch's allocator",
            "allocations are seen",
            process.capabilities.contains(Capabilities::ALLOCATIONS),
        ),
        (
            "reads",
            "Reads from",
            "reads from outside torch are seen",
            process.capabilities.contains(Capabilities::EVERY_READ),
        ),
        ("files", "Files", "loads are seen", true),
        ("modules", "Modules", "they are named by their attributes", true),
    ];
    for (subject, word, works, is_seen) in parts {
        let spot = summary.blind_spots.iter().find(|sentence| sentence.contains(word));
        checks.push((
            subject,
            match spot {
                None if is_seen => Ok(works.to_owned()),
                spot => Err(spot.map(ToString::to_string).unwrap_or_default()),
            },
        ));
    }
    checks.push(("gpu", gpu(summary, facts.next(), facts.next().is_some(), last_error_line)));
    checks
}

/// The result of the trial on a GPU. `found` is the device name that torch reported.
fn gpu(
    summary: &Summary,
    found: Option<&str>,
    ended: bool,
    last_error_line: impl Fn() -> String,
) -> Result<String, String> {
    let spots = summary.blind_spots.iter().map(ToString::to_string);
    let failures: Vec<_> = spots.filter(|it| it.contains("stood down")).collect();
    match found.unwrap_or("none") {
        "none" => Err("torch finds none".to_owned()),
        name if !ended => Err(format!("{name}: {}", last_error_line())),
        name if failures.is_empty() => Ok(format!(
            "{name}: ops are timed there, its memory is counted and its tensors are read"
        )),
        name => Err(format!("{name}. {}", failures.join(" "))),
    }
}

/// Checks that dltop's runtime computes on a GPU, both with its own kernel and with cuBLAS.
fn runtime_on_gpu() -> Result<String, String> {
    let trial = || {
        let name = Device::Cuda.open()?;
        let square = on_device(Device::Cuda, || Tensor::full(&[3, 3], 2.0))?;
        square.matmul(&square)?.sum()?.item().map(|total| (name, total))
    };
    match trial() {
        Ok((name, 108.0)) => Ok(format!("the runtime computes on {name}")),
        Ok((name, total)) => Err(format!("{name} gave {total} for a sum that is 108")),
        Err(error) => Err(format!("the runtime is on the CPU only: {}", error.problem())),
    }
}
