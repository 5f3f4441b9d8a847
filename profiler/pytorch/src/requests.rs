//! What the Python side asks for, in the order in which it asks.

use std::sync::{Mutex, PoisonError};

use dltop_record::{Config, Recorder};
use dltop_trace::Sees;
use serde::Deserialize;

use crate::python::{KnownFrames, Python};
use crate::schema::{Schema, Schemas};
use crate::stacks::Folders;
use crate::torch::{Torch, calibrate};
use crate::{Failure, probe};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    CheckFrames(KnownFrames),
    BeginCalibration(calibrate::Samples),
    EndCalibration(()),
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
    Finish(()),
}

/// What has passed its checks so far.
static CHECKED: Mutex<(Option<Python>, Option<Torch>)> = Mutex::new((None, None));

pub fn serve(request: &[u8]) -> Result<(), Failure> {
    let checked = || CHECKED.lock().unwrap_or_else(PoisonError::into_inner);
    match serde_json::from_slice(request).map_err(|error| error.to_string())? {
        Request::CheckFrames(known) => checked().0 = Some(Python::checked(&known)?),
        Request::BeginCalibration(samples) => calibrate::begin(&samples)?,
        Request::EndCalibration(()) => checked().1 = calibrate::end()?,
        Request::Start { framework, torch_folder, framework_folders, ops } => {
            let (Some(python), Some(torch)) = std::mem::take(&mut *checked()) else {
                return Err("the probe was not calibrated".to_owned());
            };
            let folders = Folders { torch: torch_folder, framework: framework_folders };
            probe::install(probe::Host::new(framework, python, torch, Schemas::new(ops), folders))?;
        }
        Request::StandDown { framework, reason } => stand_down(framework, &reason),
        Request::Finish(()) => probe::finish(),
    }
    Ok(())
}

/// Says why nothing is recorded, to the user and in the trace, so that no check passes on it.
fn stand_down(framework: String, reason: &str) {
    let reason = format!("{framework} cannot be watched: {reason}");
    let recorder = Recorder::start(Config::new(framework, Sees::empty()));
    recorder.give_up(&reason);
    recorder.finish();
}
