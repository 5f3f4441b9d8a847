//! The records that bear on a whole run, and not on one process alone.

use dltop_trace::{End, Flaw, Process, Record, SessionBegin, SessionEnd};

/// What a record says about the run.
#[derive(Clone, Copy, Debug)]
pub enum RunEvent<'a> {
    /// dltop starts to watch.
    SessionBegan(&'a SessionBegin),
    /// dltop stops watching.
    SessionEnded(SessionEnd),
    /// Part of a file could not be read, or part of a job could not be watched.
    Flaw(&'a Flaw),
    /// A sentence on something that the source of events cannot see.
    BlindSpot(&'a str),
    /// A segment of a process's stream begins. Its resolver must get the record too.
    Process(&'a Process),
    /// A process's stream ends. Its resolver must get the record too.
    ProcessEnded(&'a End),
}

impl<'a> RunEvent<'a> {
    /// Returns `None` for a record that only its process's [`Resolver`](super::Resolver) reads.
    #[inline]
    pub fn of(record: &'a Record) -> Option<Self> {
        Some(match record {
            Record::SessionBegin(begin) => Self::SessionBegan(begin),
            Record::SessionEnd(end) => Self::SessionEnded(*end),
            Record::Flaw(flaw) => Self::Flaw(flaw),
            Record::BlindSpot(spot) => Self::BlindSpot(&spot.text),
            Record::Process(process) => Self::Process(process),
            Record::End(end) => Self::ProcessEnded(end),
            _ => return None,
        })
    }
}
