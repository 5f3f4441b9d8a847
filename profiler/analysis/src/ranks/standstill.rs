//! One picture of a job that makes no progress: who stands where, and who holds up whom.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dltop_trace::{Capabilities, ExitCause, Outcome, Role, SessionEnd, StreamId, TimeKind};
use serde::Serialize;

use super::patience::{self, Patience};
use super::tracker::{Stalled, Thread};
use super::waits::{Call, Ledgers, Wait};
use crate::ProcessSummary;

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
        let mut whole =
            telling.filter(|it| it.is_hang || it.cause != Cause::Alone).unwrap_or(nothing);
        let listed: BTreeSet<_> = whole.parties.iter().flat_map(|it| it.streams.clone()).collect();
        let others = processes.iter().filter(|it| !listed.contains(&it.stream));
        whole.parties.extend(parties(&Vec::from_iter(others.map(|it| Member::new(it, run)))));
        whole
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

struct Job<'a> {
    members: Vec<Member<'a>>,
    workers: Vec<&'a ProcessSummary>,
    /// Those of all the run's processes.
    pids: BTreeSet<u32>,
    run: Run,
}

impl<'a> Job<'a> {
    fn new(mut members: Vec<Member<'a>>, all: &[&'a ProcessSummary], run: Run) -> Self {
        let ranks = members.iter().filter_map(|it| Some((it.rank?, it.process?, it.stalled)));
        let mut ledgers = Ledgers::of(ranks);
        for member in members.iter_mut().filter(|it| it.state != State::Paused) {
            if let Member {
                rank: Some(rank), process: Some(process), stalled: Some(stalled), ..
            } = *member
            {
                member.wait = ledgers.wait_of(rank, process, stalled);
                member.state = member.wait.as_ref().map_or(member.state, |_| State::Waiting);
            }
        }
        // A stack does not say whom it waits for. It can only be those that do not wait themselves.
        let others: Arc<[u32]> =
            members.iter().filter(|it| it.wait.is_none()).filter_map(|it| it.rank).collect();
        for wait in members.iter_mut().flat_map(|member| &mut member.wait) {
            wait.missing.get_or_insert_with(|| others.clone());
        }
        let workers = all.iter().copied().filter(|it| it.role == Role::Worker).collect();
        Self { members, workers, pids: all.iter().map(|it| it.pid).collect(), run }
    }

    fn judge(mut self) -> Standstill {
        let (cause, is_hang) = match self.members.iter().any(|it| it.wait.is_some()) {
            true => self.judge_waits(),
            false => self.judge_each(),
        };
        let is_involved = |it: &&Member<'_>| it.is_suspect || it.wait.is_some();
        let stalls = self.members.iter().filter(is_involved).filter_map(|it| it.stalled);
        let duration_ns = stalls.map(|stalled| stalled.duration_ns).max().filter(|&it| it > 0);
        Standstill { is_hang, cause, duration_ns, parties: parties(&self.members) }
    }

    /// No rank waits for another.
    fn judge_each(&mut self) -> (Cause, bool) {
        let (mut cause, mut is_hang) = (Cause::Alone, false);
        for at in 0..self.members.len() {
            let Member { process: Some(process), stalled: Some(stalled), state, .. } =
                self.members[at]
            else {
                continue;
            };
            let patience = match state {
                State::AwaitingBatch => self.for_set_up(process),
                _ => patience::of_place(process, stalled),
            };
            let is_stuck = self.is_stuck(at, patience);
            self.members[at].is_suspect = is_stuck || state == State::AwaitingBatch;
            is_hang |= is_stuck;
            if state == State::AwaitingBatch {
                cause = Cause::Worker;
            }
        }
        (cause, is_hang)
    }

    fn judge_waits(&mut self) -> (Cause, bool) {
        let has_waited = |members: &[Member<'_>], patience| {
            members.iter().any(|it| it.wait.is_some() && it.has_waited(patience))
        };
        let has_failed =
            self.members.iter().flat_map(|it| it.process).any(|it| self.run.has_failed(it));
        // What cannot be seen may be healthy, unless the job has failed over it.
        let unseen = if has_failed { Patience::Short } else { Patience::Long };
        let is_mismatched =
            |it: &Member<'_>| it.wait.as_ref().is_some_and(|wait| wait.is_mismatched);
        if self.members.iter().any(is_mismatched) {
            self.suspect_the_fewest(is_mismatched);
            return (Cause::Mismatch, has_waited(&self.members, Patience::Short));
        }

        let mut lists = Vec::from_iter(self.members.iter().map(Member::missing));
        lists.sort_by_key(|list| list.as_ptr());
        lists.dedup_by_key(|list| (list.as_ptr(), list.len()));
        let mut missing: BTreeSet<u32> = lists.into_iter().flatten().copied().collect();
        let is_circular = !missing.is_empty();
        let mut roots = Vec::new();
        for (at, member) in self.members.iter().enumerate() {
            if member.rank.is_some_and(|rank| missing.remove(&rank)) && member.wait.is_none() {
                roots.push(at);
            }
        }
        if roots.is_empty() && missing.is_empty() {
            self.suspect_the_fewest(|it| it.wait.is_some());
            let are_alike = !is_circular && self.members.iter().all(|it| !it.is_suspect);
            return match are_alike {
                true => (Cause::Transport, has_waited(&self.members, unseen)),
                false => (Cause::Deadlock, has_waited(&self.members, Patience::Short)),
            };
        }

        let mut is_hang = !missing.is_empty() && has_waited(&self.members, unseen);
        let waited_long = has_waited(&self.members, Patience::Short);
        let calls = || self.members.iter().flat_map(|it| &it.wait).map(|wait| &wait.call);
        let all_take_orders = calls().all(Call::takes_orders);
        for &at in &roots {
            let Member { rank: Some(rank), process: Some(process), .. } = self.members[at] else {
                continue;
            };
            let waiter = self.members.iter().find(|it| it.missing().contains(&rank));
            if self.members[at].state == State::Running
                && waiter.and_then(|it| it.wait.as_ref()).is_some_and(|it| it.finds_silent(process))
            {
                self.members[at].state = State::Silent;
            }
            let patience = match self.for_set_up(process) {
                _ if all_take_orders && !patience::trains(process) && !is_a_dump(process) => {
                    Patience::Endless
                }
                patience => patience.min(unseen),
            };
            is_hang |= match self.members[at].state {
                State::Exited | State::Silent => waited_long,
                _ => self.is_stuck(at, patience),
            };
            self.members[at].is_suspect = true;
        }
        self.members.extend(missing.into_iter().map(Member::absent));
        (Cause::MissingRank, is_hang)
    }

    /// Before its first step a process may be downloading, or filling a buffer.
    fn for_set_up(&self, process: &ProcessSummary) -> Patience {
        if process.steps > 0 || self.run.began_late { Patience::Short } else { Patience::Long }
    }

    /// Whether a member has stood still for longer than this and its state allow. If it waits for a
    /// batch, the workers that are making one join the picture.
    fn is_stuck(&mut self, at: usize, patience: Patience) -> bool {
        let Member { process: Some(process), stalled: Some(stalled), state, .. } = self.members[at]
        else {
            return false;
        };
        let mut of_state = patience::of_state(state, stalled);
        if state == State::AwaitingBatch {
            let workers = self.workers_of(process);
            let of_worker = |it: &Member<'_>| Some(patience::of_state(it.state, it.stalled?));
            let stuck = workers.iter().filter(|it| it.is_suspect).filter_map(of_worker).min();
            let is_any_running = workers.iter().any(|it| it.state == State::Running);
            of_state = stuck.unwrap_or(if is_any_running { Patience::Long } else { of_state });
            self.members.extend(workers.into_iter().filter(|it| it.is_suspect));
        }
        self.members[at].has_waited(patience.max(of_state))
    }

    /// Those that stand still in the making of a batch are suspects.
    fn workers_of(&self, parent: &ProcessSummary) -> Vec<Member<'a>> {
        let is_its = |worker: &&&ProcessSummary| {
            let latest = worker.communication.latest.as_ref();
            // A fork server's child has a parent that is not in the trace.
            match latest.map(|(it, _)| it.parent).filter(|pid| self.pids.contains(pid)) {
                Some(pid) => {
                    pid == parent.pid && worker.rank.is_none_or(|it| Some(it) == parent.rank)
                }
                None => worker.rank == parent.rank,
            }
        };
        let mut workers =
            Vec::from_iter(self.workers.iter().filter(is_its).map(|it| Member::new(it, self.run)));
        for worker in &mut workers {
            let thread = worker.stalled.and_then(|stalled| stalled.threads.first());
            worker.is_suspect = thread.is_some_and(|thread| thread.kind == TimeKind::Input);
            worker.rank = parent.rank;
            if worker.state == State::AwaitingBatch {
                worker.state = State::Blocked;
            }
        }
        workers
    }

    /// Where ranks disagree, those that are not with the most are the suspects. Of equally many, all are.
    fn suspect_the_fewest(&mut self, is_concerned: impl Fn(&Member<'_>) -> bool) {
        let key = |member: &Member<'_>| {
            let call = member.wait.as_ref().map(|wait| &wait.call);
            let site =
                call.and_then(|call| call.site.as_ref()).map(|at| (at.file.clone(), at.line));
            (call.map(|call| (call.name.clone(), call.bytes)), site)
        };
        let mut counts = BTreeMap::<_, usize>::new();
        self.members
            .iter()
            .filter(|it| is_concerned(it))
            .for_each(|it| *counts.entry(key(it)).or_default() += 1);
        let most = counts.values().max().copied().unwrap_or(0);
        let is_tied = counts.values().filter(|&&count| count == most).count() > 1;
        for member in self.members.iter_mut().filter(|it| is_concerned(it)) {
            member.is_suspect = is_tied || counts[&key(member)] < most;
        }
    }
}

/// Groups the members that do the same at the same lines.
fn parties(members: &[Member<'_>]) -> Vec<Party> {
    let mut parties = BTreeMap::new();
    for member in members {
        let (threads, call) = (member.threads(), member.wait.as_ref().map(|wait| &wait.call));
        let are_workers = member.process.is_some_and(|it| it.role.is_worker());
        let main = threads
            .iter()
            .skip(1)
            .find(|thread| member.process.is_some_and(|it| it.pid == thread.id));
        let frames = threads.first().into_iter().chain(main).flat_map(|thread| &thread.frames);
        let lines = Vec::from_iter(
            frames.chain(call.and_then(|it| it.site.as_ref())).map(|it| (it.line, &it.file)),
        );
        // Each send and receive of a pipeline has another peer and group.
        let what = call
            .map(|it| (&it.name, it.bytes, it.peer.is_none().then_some((&it.group, it.sequence))));
        let key = (are_workers, member.is_suspect, member.state, lines, what);
        let (party, lists) = parties.entry(key).or_insert_with(|| {
            let party = Party {
                ranks: Vec::new(),
                pids: Vec::new(),
                streams: Vec::new(),
                are_workers,
                is_suspect: member.is_suspect,
                state: member.state,
                call: call.cloned(),
                waits_for: Vec::new(),
                threads: threads.to_vec(),
            };
            (party, BTreeSet::new())
        });
        party.ranks.extend(member.rank);
        party.pids.extend(member.process.map(|it| it.pid).filter(|&pid| pid != 0));
        party.streams.extend(member.process.map(|it| it.stream));
        // Ranks that wait in one call share their list.
        if lists.insert(member.missing().as_ptr()) {
            party.waits_for.extend(member.missing());
        }
    }
    let mut parties = Vec::from_iter(parties.into_values().map(|(party, _)| party));
    for party in &mut parties {
        for list in [&mut party.ranks, &mut party.waits_for] {
            list.sort_unstable();
            list.dedup();
        }
    }
    let suspects: BTreeSet<_> =
        parties.iter().filter(|it| it.is_suspect).flat_map(|it| it.ranks.clone()).collect();
    parties.sort_by_cached_key(|it| {
        // Those that wait for the suspects alone show best where it began.
        let others = it.waits_for.iter().filter(|rank| !suspects.contains(rank)).count();
        let closeness = (others > 0, !(it.waits_for.len() - others));
        let by_part = match it.is_suspect {
            true => (0, !it.are_workers, it.state, (false, 0), it.ranks.len()),
            false => (1, it.are_workers, it.state, closeness, !it.ranks.len()),
        };
        (by_part, it.ranks.first().copied(), it.pids.first().copied())
    });
    parties
}
