//! One picture of a job that makes no progress: who stands where, and who holds up whom.

mod judge;
mod parties;

use std::collections::BTreeSet;

use dltop_trace::{Capabilities, ExitCause, Outcome, Role, SessionEnd, StreamId};
use serde::Serialize;

use super::patience::{self, Patience};
use super::tracker::{Stalled, Thread};
use super::waits::{Call, Wait};
use crate::ProcessSummary;
use judge::Job;
use parties::parties;

/// A picture that a new viewer gets shows a stall from this length on.
const MIN_STALL_NS: u64 = 500_000_000;

/// Where the processes of a job stand.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Standstill {
    /// Whether it has lasted too long to be anything else.
    #[serde(skip)]
    pub is_hang: bool,
    /// What holds the job up.
    pub cause: Cause,
    /// How long it has been seen to last. A dump has no clock.
    pub duration_ns: Option<u64>,
    /// The processes, with those that do the same at the same lines together. The suspects come first.
    pub parties: Vec<Party>,
}

/// What holds a job up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// Ranks wait in a call that the suspects have not made.
    MissingRank,
    /// Ranks have made different calls, where all must make the same.
    Mismatch,
    /// Each rank waits for another.
    Deadlock,
    /// All ranks have made the call, and it does not end.
    Transport,
    /// A loader's worker does not deliver its batch.
    Worker,
    /// A process stands still, and waits for no other.
    Alone,
    /// Nothing: the processes make progress.
    None,
}

/// What a process does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// It sleeps.
    Sleeping,
    /// It waits for a lock, a file, a socket or another process.
    Blocked,
    /// It goes round a loop that does nothing.
    Spinning,
    /// It waits for a loader's workers.
    AwaitingBatch,
    /// Its dump has no call that waits.
    Idle,
    /// It has exited.
    Exited,
    /// Its events have stopped, as when it is killed or stopped, or its machine is lost.
    Silent,
    /// It is not in the trace.
    Absent,
    /// It computes outside torch, or in one long op.
    Busy,
    /// It compiles.
    Compiling,
    /// It saves state.
    Saving,
    /// A debugger or a prompt waits for a person.
    Paused,
    /// It waits for other ranks.
    Waiting,
    /// It makes progress.
    Running,
}

/// The processes that do the same at the same lines.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Party {
    /// Their ranks, or for workers those of their parents.
    pub ranks: Vec<u32>,
    /// Their process ids.
    pub pids: Vec<u32>,
    /// Their streams.
    #[serde(skip)]
    pub streams: Vec<StreamId>,
    /// Whether they are workers.
    #[serde(rename = "workers")]
    pub are_workers: bool,
    /// Whether they are what holds the job up.
    #[serde(rename = "suspect")]
    pub is_suspect: bool,
    /// What they do.
    pub state: State,
    /// The call that the first of them waits in.
    pub call: Option<Call>,
    /// The ranks that they wait for.
    pub waits_for: Vec<u32>,
    /// The threads of the first of them. The one that runs the model comes first.
    pub threads: Vec<Thread>,
}

/// What is known of the run beside its processes.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub end: Option<SessionEnd>,
    /// Whether it was running before the recording began, so that it may have had steps unseen.
    pub began_late: bool,
}

/// One process, or a rank that is not in the trace.
struct Member<'a> {
    rank: Option<u32>,
    process: Option<&'a ProcessSummary>,
    stalled: Option<&'a Stalled>,
    state: State,
    wait: Option<Wait>,
    is_suspect: bool,
}

impl Standstill {
    /// One for each start of the job, and for each other process, that stands still.
    pub(crate) fn all(processes: &[&ProcessSummary], run: Run) -> Vec<Self> {
        let is_stalled = |it: &ProcessSummary| it.role != Role::Worker && run.stall(it).is_some();
        let has_failed =
            |it: &ProcessSummary| it.communication.last_calls.is_some() && run.has_failed(it);
        if !processes.iter().any(|it| is_stalled(it) || has_failed(it)) {
            return Vec::new();
        }
        let attempts = super::attempts(processes.iter().copied());
        let ranked: BTreeSet<_> = attempts.iter().flatten().map(|(_, it)| it.stream).collect();
        let alone = processes.iter().filter(|it| !ranked.contains(&it.stream)).map(|&it| vec![it]);
        let jobs = attempts.into_iter().map(|it| it.into_values().collect()).chain(alone);
        let picture = |job: Vec<&ProcessSummary>| {
            let stalled = job.iter().any(|it| is_stalled(it)).then(|| {
                Job::new(job.iter().map(|it| Member::new(it, run)).collect(), processes, run)
                    .judge()
            });
            let is_unexplained = stalled.as_ref().is_none_or(|it| !it.is_hang);
            let has_failed = is_unexplained && job.iter().any(|it| has_failed(it));
            has_failed.then(|| Self::of_last_calls(&job, run)).flatten().or(stalled)
        };
        jobs.filter_map(picture).collect()
    }

    /// Gloo aborts at once on some calls that do not match, so that no rank stands still.
    fn of_last_calls(job: &[&ProcessSummary], run: Run) -> Option<Self> {
        let members = job.iter().map(|it| Member {
            stalled: it.communication.last_calls.as_deref(),
            state: State::Exited,
            ..Member::new(it, run)
        });
        let picture = Job::new(members.collect(), &[], run).judge();
        (picture.cause == Cause::Mismatch).then_some(Self { is_hang: true, ..picture })
    }

    /// Every process as it was last seen, whether or not it stands still.
    pub(crate) fn of_everything(processes: &[&ProcessSummary], run: Run) -> Self {
        let all = Self::all(processes, run);
        let telling = all.into_iter().max_by_key(|it| (it.is_hang, it.cause != Cause::Alone));
        let nothing =
            Self { is_hang: false, cause: Cause::None, duration_ns: None, parties: Vec::new() };
        let mut whole = telling.filter(Self::is_telling).unwrap_or(nothing);
        let listed: BTreeSet<_> = whole.parties.iter().flat_map(|it| it.streams.clone()).collect();
        let others = processes.iter().filter(|it| !listed.contains(&it.stream));
        whole.parties.extend(parties(&Vec::from_iter(others.map(|it| Member::new(it, run)))));
        whole
    }

    /// Whether it is more than a process that stands still, which healthy programs do.
    pub(crate) fn is_telling(&self) -> bool {
        self.is_hang || self.cause != Cause::Alone
    }

    /// The party that a process is in.
    pub fn party_of(&self, stream: StreamId) -> Option<&Party> {
        self.parties.iter().find(|party| party.streams.contains(&stream))
    }
}

impl Run {
    fn has_failed(self, process: &ProcessSummary) -> bool {
        let seen = &process.communication;
        let is_failure = |end: SessionEnd| match end.outcome {
            Outcome::Detached => false,
            Outcome::Gone => !seen.has_ended,
            _ => end.code != 0,
        };
        seen.exit.is_some_and(|cause| cause != ExitCause::Done) || self.end.is_some_and(is_failure)
    }

    /// The stall that a process is in, or that it failed in.
    fn stall(self, process: &ProcessSummary) -> Option<&Stalled> {
        let seen = &process.communication;
        let latest = seen.latest.as_ref().filter(|(_, is_over)| !is_over).map(|(it, _)| &**it);
        let has_succeeded = self.end.is_some_and(|end| end.outcome == Outcome::Exited);
        let stalled = match self.has_failed(process) {
            _ if is_a_dump(process) => return latest,
            true => seen.longest.as_deref().or(latest),
            false => latest.filter(|_| !seen.has_ended && !has_succeeded),
        };
        stalled.filter(|stalled| stalled.duration_ns >= MIN_STALL_NS)
    }
}

fn is_a_dump(process: &ProcessSummary) -> bool {
    process.capabilities.contains(Capabilities::UNTIMED)
}

impl<'a> Member<'a> {
    fn new(process: &'a ProcessSummary, run: Run) -> Self {
        let stalled = run.stall(process);
        let state = match stalled {
            Some(stalled) => patience::state(stalled),
            None if process.communication.has_ended => State::Exited,
            None => State::Running,
        };
        Self {
            rank: process.rank,
            process: Some(process),
            stalled,
            state,
            wait: None,
            is_suspect: false,
        }
    }

    fn absent(rank: u32) -> Self {
        let (process, stalled, wait) = Default::default();
        Self { rank: Some(rank), process, stalled, state: State::Absent, wait, is_suspect: true }
    }

    fn has_waited(&self, patience: Patience) -> bool {
        let Some((process, stalled)) = self.process.zip(self.stalled) else { return false };
        is_a_dump(process) && patience != Patience::Endless
            || !process.communication.has_paused_peer && patience.is_over(process, stalled)
    }

    fn threads(&self) -> &'a [Thread] {
        let latest = self.process.and_then(|it| it.communication.latest.as_ref());
        let latest = latest.filter(|_| self.state == State::Running).map(|(it, _)| &**it);
        self.stalled.or(latest).map_or(&[], |stalled| &stalled.threads)
    }

    fn missing(&self) -> &[u32] {
        self.wait.as_ref().and_then(|wait| wait.missing.as_deref()).unwrap_or_default()
    }
}
