//! A standstill in words.

use dltop_trace::{CollectiveKind, ThreadState};

use super::{Call, Cause, Party, Standstill, State, Thread};
use crate::{Place, text};

/// Further runs of numbers are counted.
const MAX_RUNS: usize = 5;

/// Sorted numbers after their noun: `rank 3`, `ranks 0-8, 10 and 15`.
pub fn list(noun: &str, numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    let mut parts = Vec::new();
    for run in runs.clone().take(MAX_RUNS) {
        match run {
            [first, _, .., last] => parts.push(format!("{first}-{last}")),
            _ => parts.extend(run.iter().map(u32::to_string)),
        }
    }
    let more: usize = runs.skip(MAX_RUNS).map(<[u32]>::len).sum();
    parts.extend((more > 0).then(|| format!("{more} more")));
    let last = parts.pop().unwrap_or_default();
    match (numbers.len(), parts.is_empty()) {
        (1, _) => format!("{noun} {last}"),
        (_, true) => format!("{noun}s {last}"),
        (_, false) => format!("{noun}s {} and {last}", parts.join(", ")),
    }
}

impl Call {
    /// `all_reduce #24 of 64.5 KiB`.
    pub fn brief(&self) -> String {
        let number = self.sequence.map(|it| format!(" #{it}")).unwrap_or_default();
        let size = self.bytes.map(|it| format!(" of {}", text::bytes(it as f64)));
        format!("{}{number}{}", self.name, size.unwrap_or_default())
    }

    /// ` in group 3`. Most jobs have only the default group, which goes without saying.
    fn in_group(&self) -> String {
        let group = self.group.as_ref().filter(|title| title.starts_with("group"));
        group.map(|title| format!(" in {title}")).unwrap_or_default()
    }
}

impl Thread {
    /// What it does, in a word or two.
    pub fn doing(&self) -> String {
        let state = match self.state {
            ThreadState::Running => "running",
            ThreadState::Sleeping => "sleeping",
            ThreadState::WaitingForGil => "waiting for the GIL",
            ThreadState::Blocked => "blocked",
            _ => "stopped",
        };
        self.op.as_ref().map_or(state.to_owned(), |op| format!("{state} in {op}"))
    }
}

impl Party {
    /// `ranks 0-2`, `worker 4211 of rank 1`, `process 4200`.
    pub fn who(&self) -> String {
        let mut pids = self.pids.clone();
        pids.sort_unstable();
        match (self.are_workers, self.ranks.is_empty()) {
            (false, false) => list("rank", &self.ranks),
            (false, true) => list("pid", &pids),
            (true, true) => list("worker", &pids),
            (true, false) => format!("{} of {}", list("worker", &pids), list("rank", &self.ranks)),
        }
    }

    /// The first of them, whose threads it has.
    pub fn first(&self) -> String {
        match (self.are_workers, self.ranks.first(), self.pids.first()) {
            (false, Some(rank), _) => format!("rank {rank}"),
            (are_workers, _, pid) => {
                format!("{} {}", if are_workers { "worker" } else { "pid" }, pid.unwrap_or(&0))
            }
        }
    }

    /// What they do, to follow [`Party::who`]: `wait in all_reduce #24 for rank 3`.
    pub fn doing(&self) -> String {
        let is_one =
            if self.are_workers || self.ranks.is_empty() { &self.pids } else { &self.ranks }.len()
                == 1;
        let [ending, is, has] = if is_one { ["s", "is", "has"] } else { ["", "are", "have"] };
        let op = self.threads.first().and_then(|thread| thread.op.as_ref());
        let in_op = op.map(|op| format!(" in {op}")).unwrap_or_default();
        match (self.state, &self.call) {
            (_, Some(call)) => {
                let whom = match &self.waits_for {
                    ranks if ranks.is_empty() => String::new(),
                    ranks if *ranks == self.ranks => " for each other".to_owned(),
                    ranks => format!(" for {}", list("rank", ranks)),
                };
                let group = if call.peer.is_some() { String::new() } else { call.in_group() };
                format!("wait{ending} in {}{group}{whom}", call.brief())
            }
            (State::Sleeping, _) => format!("sleep{ending}{in_op}"),
            (State::Spinning, _) => format!("spin{ending} in an empty loop"),
            (State::AwaitingBatch, _) => format!("wait{ending} for a batch"),
            (State::Idle, _) => format!("{has} no collective under way"),
            (State::Exited, _) => format!("{has} exited"),
            (State::Silent, _) => format!("{has} fallen silent: killed, stopped or cut off"),
            (State::Absent, _) => format!("{is} not in this trace"),
            (State::Busy, _) => format!("{is} busy{in_op}"),
            (State::Compiling, _) => format!("{is} compiling"),
            (State::Saving, _) => format!("{is} saving"),
            (State::Paused, _) => format!("{is} paused at a prompt"),
            (State::Running, _) => format!("{is} running"),
            _ if self.threads.first().is_some_and(|it| it.state == ThreadState::Unknown) => {
                format!("{is} stopped")
            }
            (State::Blocked | State::Waiting, _) => format!("{is} blocked{in_op}"),
        }
    }

    /// The line that they stand at, or else that of their call.
    pub fn line(&self) -> Option<&Place> {
        self.threads.first().and_then(Thread::line).or_else(|| self.call.as_ref()?.site.as_ref())
    }
}

impl Standstill {
    /// What holds the job up, in one clause.
    pub fn headline(&self) -> String {
        let suspects = || self.parties.iter().filter(|party| party.is_suspect);
        let waiting = || self.parties.iter().filter_map(|it| Some((it, it.call.as_ref()?)));
        let each = |verb: &str| {
            let calls =
                waiting().take(2).map(|(it, call)| format!("{} {verb} {}", it.who(), call.brief()));
            Vec::from_iter(calls).join(", ")
        };
        let Some(first) = self.parties.first() else { return "no process was seen".to_owned() };
        match (self.cause, waiting().next()) {
            (Cause::MissingRank, Some((party, call))) => {
                let is_suspect =
                    |rank: &u32| suspects().any(|it| it.ranks.binary_search(rank).is_ok());
                let ranks = Vec::from_iter(party.waits_for.iter().copied().filter(is_suspect));
                let is = if ranks.len() == 1 { "is" } else { "are" };
                if CollectiveKind::named(&call.name).is_none() {
                    return format!(
                        "the other ranks wait for {} in {}",
                        list("rank", &ranks),
                        call.name
                    );
                }
                format!(
                    "{} {is} missing from {}{}",
                    list("rank", &ranks),
                    call.brief(),
                    call.in_group()
                )
            }
            (Cause::Mismatch, Some((_, call))) => {
                format!("the calls{} do not match: {}", call.in_group(), each("in"))
            }
            (Cause::Deadlock, _) => format!("the ranks wait for each other: {}", each("in")),
            (Cause::Transport, Some((party, call))) => {
                format!("{} does not end, though it is called by {}", call.brief(), party.who())
            }
            (Cause::Worker, _) if first.are_workers => {
                format!("no batch comes from {}", first.who())
            }
            (Cause::None, _) => "no process is seen to wait for another".to_owned(),
            _ => format!("{} {}", first.who(), first.doing()),
        }
    }

    /// ` for 12.0 s`, or nothing if that is not known.
    pub fn lasting(&self) -> String {
        self.duration_ns.map(|it| format!(" for {}", text::duration(it as f64))).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ranks_are_joined_and_many_are_counted() {
        let many = Vec::from_iter((0..20).step_by(2));
        for (ranks, words) in [
            (&[3][..], "rank 3"),
            (&[9, 14], "ranks 9 and 14"),
            (&[0, 1], "ranks 0 and 1"),
            (&[0, 1, 2], "ranks 0-2"),
            (&[0, 1, 2, 4, 6, 7], "ranks 0-2, 4, 6 and 7"),
            (&many, "ranks 0, 2, 4, 6, 8 and 5 more"),
        ] {
            assert_eq!(list("rank", ranks), words);
        }
    }
}
