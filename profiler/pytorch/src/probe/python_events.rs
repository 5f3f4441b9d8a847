//! The events that the probe's Python side emits, through `python/_dltop/events.py`.

use dltop_pytorch_core::{Event, Now, Sink};
use dltop_trace::{RangeKind, Timestamp};
use serde::Deserialize;

use super::process::PROBE;
use super::thread;

/// A new kind is a variant here, an arm below, and a function in `events.py`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PythonEvent {
    /// A named period of the calling thread, which ends now.
    Range { name: String, duration_ns: u64 },
    /// A sentence for the user on something that cannot be seen.
    BlindSpot(String),
    /// Python is about to exit.
    Exit(dltop_trace::ExitCause),
}

impl PythonEvent {
    /// It is dropped before the process's first op, and while nobody watches.
    pub fn emit(self) {
        let Some(probe) = PROBE.get() else { return };
        match self {
            Self::Range { name, duration_ns } if probe.is_capturing() => {
                let Now { thread, time } = probe.now();
                let duration_ns = probe.recorder.without_pauses(duration_ns).min(time.0);
                let (start, kind) = (Timestamp(time.0 - duration_ns), RangeKind::Named);
                let range = Event::Range { name: name.into(), thread, kind, start, duration_ns };
                thread::emit(probe, |_| range);
            }
            Self::Exit(cause) => super::heap::note_exit(cause),
            // Between windows only steps are recorded.
            Self::Range { .. } => {}
            // This does not wait for the open op, whose events are dropped if its window ends.
            Self::BlindSpot(sentence) => {
                probe.write_between_windows(|_, sink| sink.blind_spot(&sentence));
            }
        }
    }
}
