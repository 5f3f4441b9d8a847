//! What a source of events tells the recorder.

use std::env;
use std::path::PathBuf;

use dltop_trace::control::{CAPTURE_VARIABLE, RANK_VARIABLES};
use dltop_trace::spool::SPOOL_VARIABLE;
use dltop_trace::{Capabilities, Home, Process, Role};

/// How a [`Recorder`](crate::Recorder) starts.
#[non_exhaustive]
pub struct Config {
    /// What runs the ops, with its version.
    pub framework: String,
    /// What this source of events can see.
    pub capabilities: Capabilities,
    /// Updates `framework` and `capabilities` whenever the process is described, for a source of events that
    /// learns them late. See [`Writer::revise_process`](crate::Writer::revise_process).
    pub revise: fn(&mut Process),
    /// The process's part in its job.
    pub role: Role,
    /// The spool to record into from the start. By default, the one that dltop's environment names.
    pub spool: Option<PathBuf>,
    /// Whether that spool's reader accepts sampled windows of steps. By default, as dltop's environment says.
    pub may_sample: bool,
    /// Where the control socket goes. By default, the user's own folder.
    pub home: Option<Home>,
    /// Bounds on memory and disk.
    pub limits: Limits,
    /// Called with `true` after recording starts and `false` after it stops, on any thread and
    /// with no lock of the writer's held.
    pub on_switch: Option<Box<dyn Fn(bool) + Send + Sync>>,
    /// Called in the same way when [`Recorder::is_debugging`](crate::Recorder::is_debugging) changes.
    /// A debugger is told that its breakpoints are armed only once this has returned.
    pub on_debug: Option<Box<dyn Fn(bool) + Send + Sync>>,
    /// Called about ten times a second while somebody watches, on the recorder's own thread and with
    /// no lock held. What it writes goes to the spool next.
    pub on_flush: Option<Box<dyn Fn() + Send + Sync>>,
}

impl Config {
    /// The usual configuration for a source of events.
    pub fn new(framework: impl Into<String>, capabilities: Capabilities) -> Self {
        Self {
            framework: framework.into(),
            capabilities,
            revise: |_| {},
            role: Role::Main,
            spool: env::var_os(SPOOL_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from),
            may_sample: env::var_os(CAPTURE_VARIABLE).is_some_and(|capture| capture == "sampled"),
            home: None,
            limits: Limits::default(),
            on_switch: None,
            on_debug: None,
            on_flush: None,
        }
    }
}

/// Bounds on what recording may use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Encoded events per chunk.
    pub chunk_bytes: usize,
    /// Encoded events per segment, before compression.
    pub segment_bytes: usize,
    /// Different tensor types per segment. Writer and reader forget them with the next, so shapes
    /// that never repeat take no more memory than this.
    pub segment_layouts: usize,
    /// Encoded events that may wait for the disk. Past that, new ones are dropped and counted.
    pub queued_bytes: usize,
    /// The size of one process's spool. Past that, its oldest segments are removed.
    pub spool_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            chunk_bytes: 512 << 10,
            segment_bytes: 64 << 20,
            segment_layouts: 1 << 15,
            queued_bytes: 64 << 20,
            spool_bytes: 512 << 20,
        }
    }
}

/// The rank that a launcher gave this process.
pub(crate) fn rank() -> Option<u32> {
    RANK_VARIABLES.into_iter().find_map(|name| env::var(name).ok()?.parse().ok())
}
