//! Where a run's chunks come from.

mod attached;
mod contained;
mod debugger;
mod files;
mod forwarding;
mod glance;
mod growing;
mod job;
mod launched;
mod outside;
mod processes;
mod program;
mod redaction;
mod signals;
mod step_limit;
mod switches;
mod watched;
mod witness;

use std::process::ExitStatus;

use anyhow::Result;
use dltop_trace::format::{Batch, Chunk, ChunkHeader, ChunkKind, Packer, Piece};
use dltop_trace::{Record, StreamId};

pub use attached::Attached;
pub use debugger::Debugger;
pub use files::Files;
pub use glance::Glance;
pub use growing::Growing;
pub use launched::{Launched, Streams, become_dormant};
pub use processes::{Watchable, watchable};
pub use program::Program;
pub use redaction::Redaction;
pub use signals::{Caught, Signals, exit_like, was_stopped};
pub use switches::optimize;

/// A run, read piece by piece.
pub trait Source: Send {
    /// The pieces that are ready, which may be none. `None` once the run is over and all is read.
    fn poll(&mut self) -> Result<Option<Vec<Piece>>>;

    /// Stops watching early. The polls that follow return the remaining pieces, and then end.
    fn leave(&mut self);

    /// How much has been read, from 0 to 1, if the end is known.
    fn progress(&self) -> Option<f64> {
        None
    }

    /// How the command ended, if dltop started it and it has ended.
    fn status(&self) -> Option<ExitStatus> {
        None
    }
}

/// A chunk that holds one of dltop's own records.
pub fn session_chunk(record: impl Into<Record>) -> Result<Chunk> {
    let mut batch = Batch::default();
    batch.push(record.into());
    let header = ChunkHeader {
        kind: ChunkKind::Events,
        stream: StreamId::SESSION,
        segment: 0,
        events_before: 0,
        steps_begun: 0,
    };
    Ok(Packer::default().pack(header, &batch)?)
}
