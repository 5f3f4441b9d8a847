//! Saved traces, dltop's own or another tool's.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use dltop_import::{Error, Plan, Progress};
use dltop_trace::format::Piece;

use super::Source;

/// How many pieces the reading thread may queue.
const READ_AHEAD: usize = 16;
const POLL_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Files {
    /// Reading begins with the first poll.
    plan: Option<Plan>,
    pieces: Option<Receiver<Result<Piece, Error>>>,
    progress: Progress,
}

impl Files {
    /// Checks every file before any is read, so that a mistake shows at once.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let plan = Plan::new(paths)?;
        Ok(Self { progress: plan.progress.clone(), plan: Some(plan), pieces: None })
    }
}

impl Source for Files {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        if let Some(Plan { jobs, progress, .. }) = self.plan.take() {
            let (sender, pieces) = mpsc::sync_channel(READ_AHEAD);
            self.pieces = Some(pieces);
            // Nothing waits for this thread, as it may be stuck on a pipe.
            thread::spawn(move || {
                let mut send = |piece| _ = sender.send(Ok(piece)).map_err(|_| progress.cancel());
                let read = jobs.into_iter().try_for_each(|job| job.pieces(&progress, &mut send));
                if let Err(failure) = read {
                    let _ = sender.send(Err(failure));
                }
            });
        }
        match self.pieces.as_ref().map(|pieces| pieces.recv_timeout(POLL_TIMEOUT)) {
            Some(Ok(piece)) => Ok(Some(vec![piece?])),
            Some(Err(RecvTimeoutError::Timeout)) => Ok(Some(Vec::new())),
            Some(Err(RecvTimeoutError::Disconnected)) | None => Ok(None),
        }
    }

    fn progress(&self) -> Option<f64> {
        let (done, all) = self.progress.bytes();
        Some((done as f64 / all?.max(1) as f64).min(1.0))
    }

    fn leave(&mut self) {
        self.progress.cancel();
        self.plan = None;
        self.pieces = None;
    }
}
