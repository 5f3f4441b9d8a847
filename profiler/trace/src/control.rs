//! The control socket of a watchable process: one line of JSON each way, and no events.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Process;
use crate::debug::{Answer, Command};

/// Names, as `FILE:LINE`, the loop whose passes are the steps of a program that dltop starts.
pub const STEP_VARIABLE: &str = "DLTOP_STEP";

/// Set to `sampled`, it lets a program that dltop starts record windows of steps only.
pub const CAPTURE_VARIABLE: &str = "DLTOP_CAPTURE";

const MAX_MESSAGE_BYTES: u64 = 4 << 20;

/// What a viewer asks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Request {
    /// Say who you are.
    Describe,
    /// Record for as long as this connection is open. So a viewer that dies stops watching.
    Watch,
    /// The same, but windows of steps will do.
    Sample,
    /// Say which optimisations are on.
    Optimize {
        /// Those to have on first, written as for `DLTOP_OPTIMIZE`.
        setting: Option<String>,
    },
    /// Record the statistics of tensors, for as long as this connection is open.
    WatchNan,
    /// Do as a debugger says.
    Debug {
        /// What it says.
        command: Command,
    },
}

/// What the process answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reply {
    /// The answer to [`Request::Describe`].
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
        /// What came of the command.
        answer: Answer,
    },
    /// The request failed, or is not known to this process.
    Refused {
        /// Why, for the user.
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

    /// Sends `request` and waits up to `patience` for the reply.
    pub fn ask(&mut self, request: &Request, patience: Duration) -> io::Result<Reply> {
        self.0.get_ref().set_read_timeout(Some(patience))?;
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
