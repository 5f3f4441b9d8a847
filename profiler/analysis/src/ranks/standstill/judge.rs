//! Decides who holds a job up, and whether that has lasted long enough to be a hang.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dltop_trace::{Role, TimeKind};

use super::{Cause, Member, Run, Standstill, State, is_a_dump, parties};
use crate::ProcessSummary;
use crate::ranks::patience::{self, Patience};
use crate::ranks::waits::{Call, Ledgers};

pub(super) struct Job<'a> {
    members: Vec<Member<'a>>,
    workers: Vec<&'a ProcessSummary>,
    /// Those of all the run's processes.
    pids: BTreeSet<u32>,
    run: Run,
}

impl<'a> Job<'a> {
    pub fn new(mut members: Vec<Member<'a>>, all: &[&'a ProcessSummary], run: Run) -> Self {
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

    pub fn judge(mut self) -> Standstill {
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
