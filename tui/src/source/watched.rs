//! One process whose recorder has agreed to be watched.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use dltop_analysis::text;
use dltop_trace::control::{Channel, Reply, Request};
use dltop_trace::format::Piece;
use dltop_trace::spool::{Follower, Spool};

use super::contained::Contained;
use super::step_limit::StepLimit;

const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// What to ask of each process.
#[derive(Clone, Default)]
pub struct Terms {
    pub wants_all: bool,
    pub watches_nan: bool,
    pub step: Option<String>,
    pub steps: Option<u64>,
}

pub struct Watched {
    pub command: Vec<String>,
    /// Closing it tells the process that nobody watches any more.
    channel: Channel,
    _spool: Spool,
    follower: Follower,
    /// The paths of those two lead through it, so it is dropped after them.
    contained: Option<Contained>,
    limit: Option<StepLimit>,
}

/// Why no more will come from a process.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Gone,
    Left,
}

impl Watched {
    /// Breakpoints are left for a debugger to set.
    pub fn start(pid: u32, mut channel: Channel, terms: &Terms) -> Result<Self> {
        let mut ask = |request| {
            channel.ask(&request, REPLY_TIMEOUT).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => {
                    anyhow!("process {pid} does not answer: is it stopped?")
                }
                _ => anyhow!("process {pid} does not answer: {error}"),
            })
        };
        if terms.watches_nan
            && let Reply::Refused { reason } = ask(Request::WatchNan)?
        {
            bail!("process {pid} cannot be watched for NaNs: {reason}");
        }
        if let Some(position) = terms.step.clone()
            && let Reply::Refused { reason } = ask(Request::NameStep { position })?
        {
            bail!("the steps of process {pid} cannot be named: {reason}");
        }
        let (process, folder) =
            match ask(if terms.wants_all { Request::Watch } else { Request::Sample })? {
                Reply::Watching { process, spool } => (process, spool),
                Reply::Refused { reason } => bail!("process {pid} cannot be watched: {reason}"),
                _ => bail!("process {pid} gave an answer that this dltop does not know"),
            };
        let cannot = || format!("cannot open {}", text::harmless(&folder.to_string_lossy()));
        let is_contained = dltop_inject::is_in_a_container(pid);
        let contained = is_contained.then(|| Contained::find(pid, &folder));
        let contained = contained.transpose().with_context(cannot)?;
        let (held, followed) = match &contained {
            Some(contained) => (contained.path_to_hold(), contained.path_to_follow()),
            None => (folder.clone(), folder.clone()),
        };
        Ok(Self {
            command: process.command,
            channel,
            _spool: Spool::hold(&held).with_context(cannot)?,
            follower: Follower::new(&followed),
            contained,
            limit: terms.steps.map(StepLimit::new),
        })
    }

    /// Adds what is ready to `pieces`.
    pub fn poll(&mut self, is_leaving: bool, pieces: &mut Vec<Piece>) -> Result<Option<Ending>> {
        let is_gone = self.channel.is_closed();
        let mut read = self.follower.poll().context("cannot read the spool")?;
        if let Some(contained) = &self.contained {
            read.iter_mut().try_for_each(|piece| contained.renumber(piece))?;
        }
        let ending = match is_leaving {
            true => Some(Ending::Left),
            false => (is_gone && read.is_empty()).then_some(Ending::Gone),
        };
        let Some(limit) = &mut self.limit else {
            pieces.extend(read);
            return Ok(ending);
        };
        pieces.extend(read.into_iter().flat_map(|piece| limit.cut(piece)));
        let Some(last) = limit.take_last(ending.is_some()) else { return Ok(ending) };
        pieces.push(last?);
        Ok(Some(Ending::Left))
    }
}
