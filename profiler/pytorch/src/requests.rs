//! What the Python side asks for, in the order in which it asks.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use dltop_record::Recorder;
use dltop_trace::Sees;
use serde::Deserialize;

use crate::hooks::{self, Watched};
use crate::python::methods::Samples;
use crate::python::{KnownFrames, Python};
use crate::schema::{Schema, Schemas};
use crate::stacks::Folders;
use crate::torch::{Torch, calibrate};
use crate::{Failure, probe};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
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
        Request::Attach(home) => _ = probe::ATTACHED_FROM.set(home),
        Request::WatchMethods(samples) => checked().2 = Some(hooks::install(&samples)),
        Request::CheckFrames(known) => checked().0 = Some(Python::checked(&known)?),
        Request::BeginCalibration(samples) => calibrate::begin(&samples)?,
        Request::EndCalibration(()) => checked().1 = calibrate::end()?,
        Request::Start { framework, torch_folder, framework_folders, ops } => {
            let (Some(python), Some(torch), Some(watched)) = std::mem::take(&mut *checked()) else {
                return Err("the probe was not calibrated".to_owned());
            };
            let folders = Folders { torch: torch_folder, framework: framework_folders };
            probe::install(probe::Host::new(
                framework,
                python,
                torch,
                Schemas::new(ops),
                folders,
                watched,
            ))?;
        }
        Request::StandDown { framework, reason } => stand_down(framework, &reason),
        Request::Listen(()) => _ = probe::host().and_then(|_| probe::start()),
        Request::Forked(()) => probe::forked(),
        Request::Finish(()) => probe::finish(),
    }
    Ok(())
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
