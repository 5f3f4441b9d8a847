//! What the Python side asks for, in the order in which it asks.

use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::{env, fs, ptr};

use dltop_record::Recorder;
use dltop_trace::{Sees, spool};
use serde::Deserialize;

use crate::hooks::{self, Watched};
use crate::python::methods::Samples;
use crate::python::{KnownFrames, Python};
use crate::schema::{Schema, Schemas};
use crate::sources::Sources;
use crate::stacks::Folders;
use crate::torch::{Torch, calibrate};
use crate::{Failure, probe};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// The program is about to import torch.
    Announce(()),
    /// The program is under way, and its socket is to go in this folder.
    Attach(PathBuf),
    CheckFrames(KnownFrames),
    BeginCalibration(calibrate::Samples),
    EndCalibration(()),
    WatchMethods(Samples),
    Start {
        framework: String,
        torch_folder: String,
        framework_folders: Vec<String>,
        ops: Vec<Schema>,
        started: Option<f64>,
    },
    StandDown {
        framework: String,
        reason: String,
    },
    /// Opens the socket without waiting for an op.
    Listen(()),
    Forked(()),
    Finish(()),
}

/// What has passed its checks so far.
static CHECKED: Mutex<(Option<Python>, Option<Torch>, Option<Watched>)> =
    Mutex::new((None, None, None));

pub fn serve(request: &[u8]) -> Result<(), Failure> {
    let checked = || CHECKED.lock().unwrap_or_else(PoisonError::into_inner);
    match serde_json::from_slice(request).map_err(|error| error.to_string())? {
        Request::Announce(()) => _ = announce(),
        Request::Attach(home) => _ = probe::ATTACHED_FROM.set(home),
        Request::WatchMethods(samples) => checked().2 = Some(hooks::install(&samples)),
        Request::CheckFrames(known) => checked().0 = Some(Python::checked(&known)?),
        Request::BeginCalibration(samples) => calibrate::begin(&samples)?,
        Request::EndCalibration(()) => checked().1 = calibrate::end()?,
        Request::Start { framework, torch_folder, framework_folders, ops, started } => {
            let (Some(python), Some(torch), Some(watched)) = std::mem::take(&mut *checked()) else {
                return Err("the probe was not calibrated".to_owned());
            };
            let folders = Folders { torch: torch_folder, framework: framework_folders };
            let (schemas, sources) = (Schemas::new(ops), Sources::new(started));
            probe::install(probe::Host::new(
                framework, python, torch, schemas, folders, watched, sources,
            )?)?;
        }
        Request::StandDown { framework, reason } => stand_down(framework, &reason),
        Request::Listen(()) => _ = probe::host().and_then(|_| probe::start()),
        Request::Forked(()) => probe::forked(),
        Request::Finish(()) => probe::finish(),
    }
    Ok(())
}

/// Shows dltop that this process is watched, by mapping a file of the spool. A mapping is seen from
/// outside, passes to forked children and ends at an `exec`, just as the probe does.
fn announce() -> Option<()> {
    let folder = PathBuf::from(env::var_os(spool::SPOOL_VARIABLE)?);
    let file = fs::File::open(spool::lock_file(&folder)).ok()?;
    // SAFETY: it adds a mapping that nothing reads or writes, at an address of the kernel's choice.
    unsafe {
        libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
    };
    Some(())
}

/// Says why nothing is recorded, to the user and in the trace, so that no check passes on it.
fn stand_down(framework: String, reason: &str) {
    let reason = format!("{framework} cannot be watched: {reason}");
    let recorder = Recorder::start(probe::config(framework, Sees::empty()));
    recorder.give_up(&reason);
    // A dltop that is attaching learns the reason from the socket.
    if probe::ATTACHED_FROM.get().is_some() {
        recorder.finish_at_exit();
    } else {
        recorder.finish();
    }
}
