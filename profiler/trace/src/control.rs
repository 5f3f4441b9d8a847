//! The control socket of a watchable process: one line of JSON each way, and no events.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Process;
use crate::debug::{Answer, Command};

/// For a program that dltop starts, names the loop whose iterations are steps, as `FILE:LINE`.
pub const STEP_VARIABLE: &str = "DLTOP_STEP";

/// When set to `sampled`, a program that dltop starts records only windows of steps.
pub const CAPTURE_VARIABLE: &str = "DLTOP_CAPTURE";

/// Where torchrun, Open MPI, MPICH and Slurm put a process's rank. The first that is set counts.
pub const RANK_VARIABLES: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];

const MAX_MESSAGE_BYTES: u64 = 4 << 20;

/// A request from a viewer to a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Request {
    /// Describe the process.
    Describe,
    /// Record for as long as this connection is open, so that recording stops if the viewer dies.
    Watch,
    /// As [`Request::Watch`], but record only windows of steps.
    Sample,
    /// Name the steps of the recording that this connection will ask for next.
    NameStep {
        /// The loop or the function, as `FILE:LINE`.
        position: String,
    },
    /// Report which optimisations are on.
    Optimize {
        /// A setting to apply first, written as for `DLTOP_OPTIMIZE`.
        setting: Option<String>,
    },
    /// Record the statistics of tensors, for as long as this connection is open.
    WatchNan,
    /// Run a debugger command.
    Debug {
        /// The command.
        command: Command,
    },
}

/// A process's reply to a [`Request`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reply {
    /// The answer to [`Request::Describe`] and [`Request::NameStep`].
    Described {
        /// The process.
        process: Process,
    },
    /// The answer to [`Request::Watch`].
    Watching {
        /// The process.
        process: Process,
        /// The folder of the spool that it has made for this viewer.
        spool: PathBuf,
    },
    /// The answer to [`Request::Optimize`].
    Optimizing {
        /// The name of each optimisation, and whether it is on.
        switches: Vec<(String, bool)>,
    },
    /// The answer to [`Request::WatchNan`].
    WatchingNan,
    /// The answer to [`Request::Debug`].
    Debugging {
        /// The command's result.
        answer: Answer,
    },
    /// The request failed, or is not known to this process.
    Refused {
        /// The reason, worded for the user.
        reason: String,
    },
}

/// One end of a control connection.
#[derive(Debug)]
pub struct Channel(BufReader<UnixStream>);

impl Channel {
    /// Wraps a connected socket.
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    /// Sends one message.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    /// The next message, or `None` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut line = Vec::new();
        if (&mut self.0).take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        Ok(Some(serde_json::from_slice(&line)?))
    }

    /// Sends `request` and waits up to `timeout` for the reply.
    pub fn ask(&mut self, request: &Request, timeout: Duration) -> io::Result<Reply> {
        self.0.get_ref().set_read_timeout(Some(timeout))?;
        self.send(request)?;
        self.receive()?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// Whether the other end has closed. It does not wait.
    pub fn is_closed(&mut self) -> bool {
        if self.0.get_ref().set_nonblocking(true).is_err() {
            return true;
        }
        let closed = match self.0.fill_buf() {
            Ok(bytes) => bytes.is_empty(),
            Err(error) => error.kind() != io::ErrorKind::WouldBlock,
        };
        closed || self.0.get_ref().set_nonblocking(false).is_err()
    }
}
