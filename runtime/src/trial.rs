//! Counts the steps of a trial of `dltop fix`, and writes down their times or results.
//!
//! It does nothing outside a trial. The lines are those that `profiler/trial/src/log.rs` reads.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};
use std::time::Instant;
use std::{env, process};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{DType, Device, Tensor, lock};

#[derive(Deserialize)]
struct Settings {
    folder: PathBuf,
    purpose: String,
    steps: u64,
}

struct Trial {
    settings: Settings,
    started: Instant,
    step: u64,
}

static TRIAL: LazyLock<Option<Mutex<Trial>>> = LazyLock::new(|| {
    if env::var_os(dltop_trace::events::WORKER_VARIABLE).is_some() {
        return None;
    }
    let settings = serde_json::from_str(&env::var("DLTOP_TRIAL").ok()?).ok()?;
    Some(Mutex::new(Trial { settings, started: Instant::now(), step: 0 }))
});

pub(crate) fn step_ended() {
    let Some(mut trial) = TRIAL.as_ref().map(lock) else { return };
    // A failure is the program's to report, at its own next read.
    let _ = Device::current().synchronize();
    let ended_ns = trial.started.elapsed().as_nanos() as u64;
    trial.write(json!({"ended_ns": ended_ns, "peak_bytes": peak_bytes()}));
    if trial.step == 0 {
        trial.write(json!({"is_an_old_build": trial.is_an_old_build().unwrap_or(false)}));
    }
    if trial.step >= trial.settings.steps {
        process::exit(0);
    }
    trial.step += 1;
    trial.write(json!({"began_ns": trial.started.elapsed().as_nanos() as u64}));
}

/// The program reads this tensor.
#[inline]
pub(crate) fn read(tensor: &Tensor) {
    note("read", || "a value that the program reads".to_owned(), tensor);
}

/// An optimiser is about to update its parameter at `position`.
pub(crate) fn updating(position: usize, parameter: &Tensor) {
    note("state", || format!("weight {position} of the optimiser"), parameter);
}

#[inline]
fn note(kind: &str, name: impl FnOnce() -> String, tensor: &Tensor) {
    if let Some(trial) = &*TRIAL
        && lock(trial).settings.purpose == "values"
        && let Ok(bytes) = tensor.host_bytes()
    {
        let (sums, norm, epsilon) = match tensor.dtype() {
            DType::F32 => sketch(&bytes),
            DType::I64 | DType::Bool => Default::default(),
        };
        lock(trial).write(json!({
            "kind": kind, "name": name(), "shape": tensor.shape(), "checksum": crc32fast::hash(&bytes),
            "sums": sums, "norm": norm, "epsilon": epsilon,
        }));
    }
}

/// Sums under fixed signs, which stay near if only rounding differs, the norm, and the type's epsilon.
fn sketch(bytes: &[u8]) -> ([f64; 3], f64, f64) {
    let (mut sums, mut squares) = ([0.0; 3], 0.0);
    for (index, &element) in (0_u64..).zip(bytes.as_chunks().0) {
        let value = f64::from(f32::from_ne_bytes(element));
        let value = if value.is_finite() { value } else { 1e6 };
        let signs = index.wrapping_mul(index ^ 0x9e37_79b9).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for (bit, sum) in (61..).zip(&mut sums) {
            *sum += if signs >> bit & 1 == 0 { value } else { -value };
        }
        squares += value * value;
    }
    (sums, f64::sqrt(squares), f32::EPSILON.into())
}

fn peak_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(peak.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

impl Trial {
    /// A program that was built before its trial began cannot have the patch.
    fn is_an_old_build(&self) -> io::Result<bool> {
        let began = fs::metadata(self.settings.folder.join("python"))?.modified()?;
        Ok(fs::metadata(env::current_exe()?)?.modified()? < began)
    }

    /// A line that is lost shows as a difference, or as a missing step.
    fn write(&self, mut line: Value) {
        line["step"] = self.step.into();
        let log =
            File::options().create(true).append(true).open(self.settings.folder.join("0.jsonl"));
        let _ = log.and_then(|mut log| log.write_all(format!("{line}\n").as_bytes()));
    }
}
