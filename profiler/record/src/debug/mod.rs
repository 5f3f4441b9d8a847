//! The debugger inside a watched process: what is asked of it, and by whom.
//!
//! A source of events calls [`Recorder::read_results`] once an op has run, [`Recorder::examine`] just
//! before it writes the op, and [`Recorder::pause_at`] once it has released the writer. It calls none of
//! them unless [`Recorder::is_debugging`].

mod causes;
mod elements;
mod examine;
mod inspect;
mod pause;
mod readings;
mod statistics;
mod traits;

use std::env;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard};

use dltop_trace::debug::{
    Answer, BREAK_VARIABLE, Breakpoint, BreakpointTracker, Command, Paused, Until, WATCH_VARIABLE,
};

pub use elements::{Type as ElementType, first_element};
pub use examine::{Examination, Stop};
pub use readings::Readings;
pub use traits::{AtZero, OpTraits};

use crate::{Recorder, lock};

type Listener = Box<dyn Fn(bool) + Send + Sync>;

// What is asked for, as bits that the program's threads read without a lock.
const OPS: u8 = 1;
const STATISTICS: u8 = 1 << 1;
const STEPPING: u8 = 1 << 2;
const LINES: u8 = 1 << 3;

#[derive(Default)]
pub(crate) struct Debugger {
    wants: AtomicU8,
    /// Taken after the writer, where both are.
    state: Mutex<State>,
    changed: Condvar,
    /// Locked only while the writer is.
    watch: Mutex<Option<examine::Watch>>,
    /// Held during the call, so that the last call reports the last change.
    on_debug: Mutex<Option<Listener>>,
}

#[derive(Default)]
struct State {
    is_connected: bool,
    hits: BreakpointTracker,
    until: Until,
    /// How many steps had begun by the last op, if that was seen.
    steps_marked: Option<u64>,
    /// Whether the dltop that started the program wants statistics, and how many others do.
    launcher_watches: bool,
    watchers: usize,
    /// Counts the times that statistics stopped being wanted.
    statistics_gaps: u64,
    /// Whether they have been wanted since the program's first op.
    has_seen_all: bool,
    is_distributed: bool,
    pauses: u64,
    /// A thread has stopped. It is `paused` once it has looked at its tensors.
    is_stopped: bool,
    paused: Option<Box<Paused>>,
    question: Option<Command>,
    answer: Option<Result<Answer, &'static str>>,
}

impl Recorder {
    /// Whether ops are to be examined. It costs one load.
    #[inline]
    pub fn is_debugging(&self) -> bool {
        self.debugger().wants(OPS)
    }

    /// Whether each op's tensors are read, and not only those of one that pauses. It costs one load.
    #[inline]
    pub fn reads_tensors(&self) -> bool {
        self.debugger().wants(STATISTICS | STEPPING)
    }

    /// Whether a breakpoint needs every op's whole stack.
    pub fn breaks_at_lines(&self) -> bool {
        self.debugger().wants(LINES)
    }
}

impl Debugger {
    /// With `is_launched`, it starts with what dltop's environment asks for.
    pub fn new(is_launched: bool, on_debug: Option<Listener>) -> Self {
        let debugger = Self { on_debug: Mutex::new(on_debug), ..Self::default() };
        let setting =
            |name| if is_launched { env::var(name).unwrap_or_default() } else { String::new() };
        debugger.change(|state| {
            let typed = setting(BREAK_VARIABLE);
            let breakpoints: Vec<_> = typed.lines().filter_map(|line| line.parse().ok()).collect();
            state.hits.replace(&breakpoints);
            state.launcher_watches = setting(WATCH_VARIABLE) == "nan";
            state.has_seen_all = state.wants() & STATISTICS != 0;
        });
        debugger
    }

    /// Makes the caller the one debugger. Returns `false` if there is another.
    pub fn connect(&self) -> bool {
        !std::mem::replace(&mut self.state().is_connected, true)
    }

    pub fn disconnect(&self) {
        self.change(|state| {
            state.is_connected = false;
            state.clear_breakpoints();
        });
    }

    /// Nobody watches any more. That is also how a launcher that never connected is seen to be gone.
    pub fn recording_ended(&self) {
        self.change(|state| {
            state.launcher_watches = false;
            state.clear_breakpoints();
        });
    }

    pub fn add_watcher(&self) {
        self.change(|state| state.watchers += 1);
    }

    pub fn remove_watcher(&self) {
        self.change(|state| state.watchers -= 1);
    }

    #[inline]
    fn wants(&self, any: u8) -> bool {
        self.wants.load(Relaxed) & any != 0
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The caller must not hold the writer, which `on_debug` may take.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let on_debug = lock(&self.on_debug);
        let mut state = self.state();
        change(&mut state);
        let (now, before) = (state.wants(), self.wants.swap(state.wants(), Relaxed));
        if before & !now & STATISTICS != 0 {
            state.statistics_gaps += 1;
            state.has_seen_all = false;
        }
        if now == 0 {
            state.steps_marked = None;
        }
        drop(state);
        self.changed.notify_all();
        if (now ^ before) & OPS != 0
            && let Some(on_debug) = &*on_debug
        {
            on_debug(now != 0);
        }
    }
}

impl State {
    fn wants(&self) -> u8 {
        let any = |test: fn(&Breakpoint) -> bool| self.hits.breakpoints().any(test);
        let watches = self.launcher_watches || self.watchers > 0;
        let wants = [
            (OPS, self.is_stopped || any(|_| true)),
            (OPS | STATISTICS, watches || any(Breakpoint::needs_statistics)),
            (OPS | STEPPING, self.until != Until::Breakpoint),
            (OPS | LINES, any(|each| matches!(each, Breakpoint::Line { .. }))),
        ];
        wants.iter().filter(|(_, holds)| *holds).fold(0, |all, (bits, _)| all | bits)
    }

    fn clear_breakpoints(&mut self) {
        self.hits = BreakpointTracker::default();
        self.run(Until::Breakpoint);
    }

    fn run(&mut self, until: Until) {
        self.until = until;
        self.paused = None;
    }
}
