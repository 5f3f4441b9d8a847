//! A process that was running already.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use dltop_trace::control::{Channel, Reply, Request};
use dltop_trace::format::Piece;
use dltop_trace::spool::{Follower, Spool};
use dltop_trace::{Outcome, SessionBegin, SessionEnd};

use super::step_limit::StepLimit;
use super::{Source, processes, session_chunk};
use crate::cli::{Attach, Capture};

const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Attached {
    begin: Option<SessionBegin>,
    /// Closing the channel tells the process that nobody watches any more.
    watched: Option<(Channel, Spool, Follower)>,
    limit: Option<StepLimit>,
    leaving: bool,
}

impl Attached {
    /// Attaches to a process, for `--steps` whole steps or until [`Source::leave`]. Breakpoints are
    /// left for a debugger to set.
    pub fn join(arguments: &Attach, default: Capture) -> Result<Self> {
        let (pid, steps) = (arguments.pid, arguments.steps);
        let capture = arguments.capture.unwrap_or(default);
        let mut channel = processes::connect(pid)?;
        if arguments.debugging.watch.is_some()
            && let Reply::Refused { reason } = (channel.ask(&Request::WatchNan, REPLY_TIMEOUT))
                .with_context(|| format!("process {pid} does not answer"))?
        {
            bail!("process {pid} cannot be watched for NaNs: {reason}");
        }
        if let Some(position) = arguments.step.clone()
            && let Reply::Refused { reason } = (channel
                .ask(&Request::NameStep { position }, REPLY_TIMEOUT))
            .with_context(|| format!("process {pid} does not answer"))?
        {
            bail!("the steps of process {pid} cannot be named: {reason}");
        }
        let request = if capture == Capture::All { Request::Watch } else { Request::Sample };
        let reply = channel.ask(&request, REPLY_TIMEOUT);
        let reply = reply.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => anyhow!("process {pid} does not answer: is it stopped?"),
            _ => anyhow!("process {pid} does not answer: {error}"),
        })?;
        let (process, folder) = match reply {
            Reply::Watching { process, spool } => (process, spool),
            Reply::Refused { reason } => bail!("process {pid} cannot be watched: {reason}"),
            _ => bail!("process {pid} gave an answer that this dltop does not know"),
        };
        let spool =
            Spool::hold(&folder).with_context(|| format!("cannot open {}", folder.display()))?;
        Ok(Self {
            begin: Some(SessionBegin { command: process.command, attached: true }),
            watched: Some((channel, spool, Follower::new(&folder))),
            limit: steps.map(StepLimit::new),
            leaving: false,
        })
    }
}

impl Source for Attached {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        if let Some(begin) = self.begin.take() {
            return Ok(Some(vec![Piece::Chunk(session_chunk(begin)?)]));
        }
        let Some((channel, _, follower)) = &mut self.watched else { return Ok(None) };
        let gone = channel.is_closed();
        let mut pieces = follower.poll().context("cannot read the spool")?;
        let mut done = self.leaving || gone && pieces.is_empty();
        let mut outcome = if gone && !self.leaving { Outcome::Gone } else { Outcome::Detached };
        if let Some(limit) = &mut self.limit {
            pieces = pieces.into_iter().flat_map(|piece| limit.cut(piece)).collect();
            if let Some(last) = limit.take_last(done) {
                pieces.push(last?);
                done = true;
                outcome = Outcome::Detached;
            }
        }
        if done {
            self.watched = None;
            pieces.push(Piece::Chunk(session_chunk(SessionEnd { outcome, code: 0 })?));
        }
        Ok(Some(pieces))
    }

    fn leave(&mut self) {
        self.leaving = true;
    }
}
