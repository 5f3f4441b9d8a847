//! One short look at every process of a job. It gives no process a probe, and stops none.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use dltop_inject::{Family, Part, Relative};
use dltop_trace::format::Piece;
use dltop_trace::{Flaw, Home, Outcome, SessionBegin, SessionEnd};

use super::outside::{Outside, STILL};
use super::watched::{Terms, Watched};
use super::{Source, processes, session_chunk};

/// A probe takes its picture after [`STILL`], and writes it out within a tenth of a second more.
const OF_PROBES: Duration = STILL.saturating_add(Duration::from_millis(400));
const OF_OTHERS: Duration = STILL.saturating_add(Duration::from_millis(120));

pub struct Glance {
    first: Vec<Piece>,
    /// A rank's probe also knows its collectives.
    watched: Vec<Watched>,
    outside: Vec<Outside>,
    until: Option<Instant>,
}

impl Glance {
    pub fn at(pid: u32) -> Result<Self> {
        processes::require_process(pid)?;
        let (home, mut relatives) = (Home::open()?, Family::around(pid).newcomers());
        // A launcher only waits for its ranks.
        let parents_of_ranks =
            Vec::from_iter(relatives.iter().filter(|it| it.part == Part::Rank).map(|it| it.parent));
        relatives.retain(|it| it.part != Part::Other || !parents_of_ranks.contains(&it.pid));
        let (mut watched, mut outside, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for relative @ Relative { pid, .. } in relatives {
            let seen = Outside::open(relative);
            let is_stopped = seen.as_ref().is_ok_and(Outside::is_stopped);
            let wants_probe = !is_stopped && (seen.is_err() || relative.part == Part::Rank);
            let channel = wants_probe.then(|| processes::connect(pid, &home).ok()?).flatten();
            match (channel.and_then(|it| Watched::start(pid, it, &Terms::default()).ok()), seen) {
                (None, Err(error)) => failures.push(processes::refusal(pid, "looked at", &error)),
                (probe, seen) => {
                    watched.extend(probe);
                    outside.extend(seen);
                }
            }
        }
        if watched.is_empty() && outside.is_empty() {
            let nothing = || anyhow!("neither process {pid} nor any under it is Python with torch");
            return Err(failures.into_iter().next().unwrap_or_else(nothing));
        }
        let begin =
            session_chunk(SessionBegin { command: processes::command(pid), attached: true });
        let flaws =
            failures.iter().map(|it| session_chunk(Flaw { text: it.to_string(), lost_events: 0 }));
        let first = [begin]
            .into_iter()
            .chain(flaws)
            .map(|it| it.map(Piece::Chunk))
            .collect::<Result<_>>()?;
        let until = Some(Instant::now() + if watched.is_empty() { OF_OTHERS } else { OF_PROBES });
        Ok(Self { first, watched, outside, until })
    }
}

impl Source for Glance {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        let Some(until) = self.until else { return Ok(None) };
        let (mut pieces, is_over) = (std::mem::take(&mut self.first), Instant::now() >= until);
        for watched in &mut self.watched {
            watched.poll(is_over, &mut pieces)?;
        }
        for outside in &mut self.outside {
            if outside.look().is_some() && is_over {
                outside.take_picture();
                pieces.extend(outside.drain()?);
            }
        }
        if is_over {
            (self.until, self.watched) = (None, Vec::new());
            let end = SessionEnd { outcome: Outcome::Detached, code: 0 };
            pieces.push(Piece::Chunk(session_chunk(end)?));
        }
        Ok(Some(pieces))
    }

    fn leave(&mut self) {
        self.until = self.until.map(|_| Instant::now());
    }
}
