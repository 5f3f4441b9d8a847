//! Says what a stalled process is doing, and how long it may before that is a hang.

use dltop_trace::{ThreadState, TimeKind};

use super::State;
use super::tracker::{Stalled, Thread};
use crate::{ActivityKind, Place, ProcessSummary};

const SECOND_NS: u64 = 1_000_000_000;
/// A hang lasts so many usual steps, and this long at least.
const STEPS: u64 = 10;
const SHORT_NS: u64 = 7 * SECOND_NS;
/// The same for what healthy programs do too, such as computing a metric in Python, or setting up.
const LONG_NS: u64 = 120 * SECOND_NS;

/// How soon a stall is a hang.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Patience {
    Short,
    Long,
    Endless,
}

impl Patience {
    /// Whether a process has stood still for that long. A stall that has ended at a line before may
    /// last twice as long there.
    pub fn is_over(self, process: &ProcessSummary, stalled: &Stalled) -> bool {
        let least_ns = match self {
            Self::Short => SHORT_NS,
            Self::Long => LONG_NS,
            Self::Endless => return false,
        };
        let steps = process.activities.iter().filter_map(|it| it.durations.percentile(0.5));
        let line = stalled.threads.first().and_then(Thread::line);
        let mut survived = process.communication.survived.iter();
        let before = survived.find(|(at, _)| line.is_some_and(|line| line.same_line(at)));
        let limits = steps.map(|step_ns| step_ns.saturating_mul(STEPS));
        let limits = limits.chain(before.map(|(_, time_ns)| time_ns.saturating_mul(2)));
        stalled.duration_ns >= limits.fold(least_ns, u64::max)
    }
}

/// What a stalled process does, if it waits for no other rank.
pub(super) fn state(stalled: &Stalled) -> State {
    let Some(thread) = stalled.threads.first() else { return State::Idle };
    let any = |kind| stalled.threads.iter().any(|it| it.kind == kind);
    match thread.state {
        _ if stalled.threads.iter().any(waits_for_a_person) => State::Paused,
        _ if any(TimeKind::Compile) => State::Compiling,
        _ if thread.kind == TimeKind::Checkpoint => State::Saving,
        _ if spins(thread) => State::Spinning,
        _ if thread.is_busy => State::Busy,
        _ if thread.kind == TimeKind::Input
            && calls_into(thread, &["/queue", "/selectors.py", "/threading.py"]) =>
        {
            State::AwaitingBatch
        }
        ThreadState::Sleeping => State::Sleeping,
        _ => State::Blocked,
    }
}

/// How long a process may stay in a state, as far as the state says.
pub(super) fn of_state(state: State, stalled: &Stalled) -> Patience {
    let may_be_slow = |thread: &Thread| {
        calls_into(thread, &["/subprocess.py", "/multiprocessing/po", "/concurrent/futures/"])
            || line_has(thread, "os.system(")
            || [".poll(", ".is_alive(", ".done(", ".ready("].iter().any(|it| thread.polls(it))
            || may_be_storing(thread)
    };
    match state {
        State::Paused | State::Compiling | State::Saving => Patience::Endless,
        State::Spinning => Patience::Short,
        _ if stalled.threads.iter().any(|it| it.is_busy) => Patience::Long,
        _ if stalled.threads.first().is_some_and(may_be_slow) => Patience::Long,
        _ => Patience::Short,
    }
}

/// How long a process that nobody waits for may stand where it does. Only training is meant to go
/// on: a server waits for its requests, and a notebook for its next cell.
pub(super) fn of_place(process: &ProcessSummary, stalled: &Stalled) -> Patience {
    let Some(thread) = stalled.threads.first().filter(|_| trains(process)) else {
        return Patience::Endless;
    };
    let loops = process.activities.iter().filter(|it| !it.is_requests);
    let is_around = |site: &Place| thread.loops.iter().any(|it| it.same_line(site));
    if loops.filter_map(|it| it.site.as_ref()).any(is_around) {
        Patience::Short
    } else if thread.loops.is_empty() {
        Patience::Endless
    } else {
        Patience::Long
    }
}

pub(super) fn trains(process: &ProcessSummary) -> bool {
    process.activities.iter().any(|it| it.kind == ActivityKind::Training && !it.is_requests)
}

fn waits_for_a_person(thread: &Thread) -> bool {
    calls_into(
        thread,
        &["/bdb.py", "/pdb.py", "/cmd.py", "pydevd", "/code.py", "/IPython/terminal/"],
    ) || thread.callees().iter().any(|it| it.function.as_deref() == Some("raw_input"))
        || thread.callees().is_empty() && line_has(thread, "input(")
}

/// Slow storage looks like any other wait, so only the words of the code tell it.
fn may_be_storing(thread: &Thread) -> bool {
    let line = thread.line().and_then(Place::text).and_then(|text| text.split('#').next());
    let functions = thread.frames.iter().filter_map(|frame| frame.function.as_deref());
    functions.chain(line).any(|text| {
        ["save", "dump", "write", "upload", "copyfile", "copytree"]
            .iter()
            .any(|it| text.contains(it))
    })
}

/// Whether it is in a `while` loop that does nothing but test its condition.
fn spins(thread: &Thread) -> bool {
    let Some((header, line)) = thread.loops.last().zip(thread.frames.last()) else { return false };
    let code = |number: u32| {
        let text = header.source.as_deref()?.lines().nth(number.checked_sub(1)? as usize)?;
        Some(text.split('#').next()?.trim())
    };
    let is_empty = |number| code(number).is_some_and(|it| it.ends_with("pass") || it == "continue");
    thread.is_busy
        && line.file == header.file
        && code(header.line).is_some_and(|it| it.starts_with("while"))
        && [header.line, header.line.saturating_add(1)]
            .into_iter()
            .any(|last| line.line <= last && is_empty(last))
}

fn calls_into(thread: &Thread, files: &[&str]) -> bool {
    thread.callees().iter().any(|frame| files.iter().any(|file| frame.file.contains(file)))
}

/// Whether its innermost line calls a function of this name, and not one whose name only ends so.
fn line_has(thread: &Thread, call: &str) -> bool {
    let text = thread.frames.last().and_then(Place::text).unwrap_or_default();
    let is_in_a_name = |it: char| it.is_alphanumeric() || matches!(it, '_' | '.');
    text.match_indices(call).any(|(at, _)| !text[..at].ends_with(is_in_a_name))
}
