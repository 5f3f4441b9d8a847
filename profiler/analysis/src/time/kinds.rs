//! The names of the kinds of time.

use dltop_trace::{ThreadState, TimeKind};

/// Every kind, in the order in which they are listed.
pub const KINDS: [TimeKind; 8] = [
    TimeKind::Ops,
    TimeKind::Python,
    TimeKind::Collector,
    TimeKind::Input,
    TimeKind::Compile,
    TimeKind::Communication,
    TimeKind::Checkpoint,
    TimeKind::Other,
];

/// Every state of a thread.
pub const STATES: [ThreadState; 6] = [
    ThreadState::Running,
    ThreadState::Sleeping,
    ThreadState::Blocked,
    ThreadState::WaitingForGil,
    ThreadState::WaitingForGpu,
    ThreadState::Unknown,
];

/// A kind's name for programs.
pub fn kind_key(kind: TimeKind) -> &'static str {
    names(kind).0
}

/// Its name for people.
pub fn kind_name(kind: TimeKind) -> &'static str {
    names(kind).1
}

/// A state's name for programs.
pub fn state_key(state: ThreadState) -> &'static str {
    match state {
        ThreadState::Running => "running",
        ThreadState::Sleeping => "sleeping",
        ThreadState::Blocked => "blocked",
        ThreadState::WaitingForGil => "gil",
        ThreadState::WaitingForGpu => "gpu",
        _ => "unknown",
    }
}

/// What a thread does, for people: its kind of time, or in Python what it waits for.
pub fn what(kind: TimeKind, state: ThreadState) -> &'static str {
    match (kind, state) {
        (TimeKind::Python, ThreadState::WaitingForGil) => "GIL wait",
        (_, ThreadState::WaitingForGpu) => "GPU wait",
        (TimeKind::Other, ThreadState::Sleeping) => "sleeping",
        (TimeKind::Other, ThreadState::Blocked) => "blocked",
        _ => kind_name(kind),
    }
}

fn names(kind: TimeKind) -> (&'static str, &'static str) {
    match kind {
        TimeKind::Ops => ("ops", "ops"),
        TimeKind::Python => ("python", "Python"),
        TimeKind::Collector => ("gc", "collector"),
        TimeKind::Input => ("input", "input wait"),
        TimeKind::Compile => ("compile", "compiling"),
        TimeKind::Communication => ("communication", "collectives"),
        TimeKind::Checkpoint => ("checkpoint", "saving"),
        _ => ("other", "waiting"),
    }
}
