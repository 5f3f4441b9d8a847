//! The debugger's commands. They pause and step a live program, and search a finished run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_analysis::Finding;
use dltop_explore::{Hit, Search};
use dltop_trace::OpId;
use dltop_trace::debug::{Breakpoint, Paused, Reason, Until};

use super::app::App;
use super::dialogs::Question;
use super::keys::{Command, Focus};
use super::work::{Derived, Reply, Request};

#[derive(Default)]
pub struct Debugging {
    /// An op to go to once its step has been read.
    pending_op: Option<PendingOp>,
    /// Whether to search from the start once the trace has been read.
    search_when_loaded: bool,
    /// Whether it was a pause that narrowed the screens to one process.
    narrowed_by_pause: bool,
    has_reported_misses: bool,
    is_cancelled: Arc<AtomicBool>,
    search: Derived<u64, Result<Option<Hit>, String>>,
    search_count: u64,
}

#[derive(Clone, Copy)]
enum PendingOp {
    Op(OpId),
    /// The op at which the program has paused, which is yet to be read from its spool.
    Pause(OpId),
    First,
    Last,
}

impl Debugging {
    pub fn is_busy(&self) -> bool {
        self.search.is_busy()
    }
}

impl Drop for Debugging {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Relaxed);
    }
}

impl App {
    pub fn start_with(&mut self, breakpoints: &[Breakpoint]) {
        if !breakpoints.is_empty() {
            self.debugging.search_when_loaded = self.model.is_replay;
            self.set_breakpoints(breakpoints.to_vec());
        }
    }

    pub fn set_breakpoints(&mut self, breakpoints: Vec<Breakpoint>) {
        self.control.send(Request::Break(breakpoints.clone()));
        self.model.breakpoints = breakpoints;
    }

    /// Runs `command` if it is a debugger command. Returns whether it was.
    pub fn debug(&mut self, command: Command) -> bool {
        match (command, self.model.paused().map(|(pid, _)| pid)) {
            (Command::Pause, _) => match self.model.process() {
                Some(process) => {
                    self.control.send(Request::Pause(process.pid));
                    self.say("pausing after the next op…");
                }
                None => self.say("no op has run yet"),
            },
            (Command::Continue, _) if self.model.is_paused() => {
                for pid in self.model.pauses.keys().copied().chain(self.model.stepping.take()) {
                    self.control.send(Request::Run(pid, Until::Breakpoint));
                }
                self.debugging.pending_op = None;
                if std::mem::take(&mut self.debugging.narrowed_by_pause) {
                    self.narrow(None);
                }
                self.pin(None);
            }
            (Command::NextOp | Command::NextStep, None) if self.model.is_paused() => {
                self.say("it has not stopped yet, and may be waiting for another process; c continues them all");
            }
            (Command::NextOp, Some(pid)) if !self.is_before_paused_op() => {
                self.step(pid, Until::NextOp);
            }
            (Command::NextStep, Some(pid)) => self.step(pid, Until::NextStep),
            (Command::SaveTensor, Some(_)) => match self.screens.inspector.tensor() {
                Some((name, _)) => self.ask(Question::Tensor, name),
                None => self.say("only a tensor of the op at the pause can be saved"),
            },
            (Command::Continue | Command::ContinueBack, None) => {
                let (interval, op) = self.position(command == Command::ContinueBack);
                self.search(interval, op, command == Command::ContinueBack);
            }
            (Command::NextOp, _) => self.walk(1),
            (Command::PreviousOp, _) => self.walk(-1),
            _ => return false,
        }
        true
    }

    /// Handles updates from the processes and from a search. Returns whether there were any.
    pub fn follow_processes(&mut self) -> bool {
        let mut has_news = false;
        while let Some(reply) = self.control.next_reply() {
            has_news = true;
            match reply {
                Reply::Notice(notice) => self.say(notice),
                Reply::Values(slot, window, rows) => self.model.values = Some((slot, window, rows)),
                Reply::Pauses(pauses) => self.note_pauses(pauses),
            }
        }
        if !self.model.is_replay
            && self.model.is_over()
            && !std::mem::replace(&mut self.debugging.has_reported_misses, true)
        {
            let missed =
                self.model.breakpoints.iter().filter(|each| !self.model.stops.contains(each));
            let missed: Vec<_> = missed.map(ToString::to_string).collect();
            if !missed.is_empty() {
                self.say(format!("no op stopped at {}", missed.join(", ")));
            }
        }
        if self.model.is_over() && std::mem::take(&mut self.debugging.search_when_loaded) {
            self.search(0, None, false);
        }
        if self.debugging.search.poll() {
            has_news = true;
            self.show_hit();
        }
        has_news
    }

    /// Selects an op of the displayed step, or of the step before it.
    pub fn go_to_op(&mut self, op: OpId) {
        if let Ok((interval, step)) = self.model.step()
            && step.trace.position(op).is_some_and(|at| at < step.trace.first)
        {
            self.pin_anywhere(interval.number.saturating_sub(1));
        }
        self.hold_step();
        self.debugging.pending_op = Some(PendingOp::Op(op));
    }

    /// For a fault, goes to the step where it began, and for a NaN to its op.
    pub fn seek_finding(&mut self, finding: &Finding) {
        if let Some(origin) = finding.nan_origin() {
            self.seek_op(origin.op.id);
        } else if let Some(step) = finding.first_step {
            self.go_to_step(step);
        }
    }

    pub fn seek_op(&mut self, op: OpId) {
        let (Ok(store), Some(process)) = (&self.model.store, self.model.process()) else { return };
        let interval = store.interval_with(process.stream, op);
        self.pin_anywhere(interval.map_or(0, |interval| interval.number));
        self.debugging.pending_op = Some(PendingOp::Op(op));
    }

    /// Selects the pending op, if its step has been read. Returns whether it did.
    pub fn select_pending_op(&mut self) -> bool {
        let Some(pending_op) = self.debugging.pending_op else { return false };
        if matches!(pending_op, PendingOp::Pause(_)) {
            self.model.pinned = self.extent().map(|(_, last)| last);
        }
        let Some((_, step)) = self.model.current_step() else { return false };
        let own = &step.trace.ops[step.trace.first..];
        let op = match pending_op {
            PendingOp::Op(op) | PendingOp::Pause(op) => own.iter().find(|each| each.id == op),
            PendingOp::First => own.first(),
            PendingOp::Last => own.last(),
        };
        let Some(op) = op.map(|op| op.id) else { return false };
        self.model.op = Some(op);
        self.debugging.pending_op = None;
        self.screens.graph.show_op(op);
        true
    }

    fn step(&mut self, pid: u32, until: Until) {
        self.model.stepping = Some(pid);
        self.control.send(Request::Run(pid, until));
    }

    /// Shows a new pause, unless the user is busy with another process.
    fn note_pauses(&mut self, pauses: BTreeMap<u32, Paused>) {
        let old = std::mem::replace(&mut self.model.pauses, pauses);
        let is_new = |(pid, paused): &(&u32, &Paused)| {
            old.get(pid).is_none_or(|it| it.number != paused.number)
        };
        let new: Vec<_> =
            self.model.pauses.iter().filter(is_new).map(|(&pid, it)| (pid, it.clone())).collect();
        for (pid, paused) in new {
            if let Reason::Breakpoint(breakpoint) = paused.reason {
                self.model.stops.push(breakpoint);
            }
            self.model.stepping.take_if(|stepping| *stepping == pid);
            if self.model.paused().is_none_or(|(shown, _)| shown != pid) {
                continue;
            }
            self.model.freeze(false);
            self.notice = None;
            self.widen();
            if self.model.process().is_none_or(|process| process.stream != paused.stream) {
                self.debugging.narrowed_by_pause |= self.model.narrowed.is_none();
                self.narrow(self.model.process().is_some().then_some(paused.stream));
            }
            self.model.op = Some(paused.op);
            self.model.values = None;
            self.debugging.pending_op = Some(PendingOp::Pause(paused.op));
            self.show_op();
        }
    }

    fn show_op(&mut self) {
        if self.screen != Focus::Graph {
            self.visit(Focus::Inspector);
        }
    }

    /// Whether the inspector shows an op earlier than the one at which the program is paused.
    fn is_before_paused_op(&self) -> bool {
        let paused = self.model.paused().map(|(_, paused)| paused.op);
        self.screen == Focus::Inspector && self.model.op.is_some() && self.model.op < paused
    }

    /// Selects the next op if `by` is 1, or the previous op if it is -1.
    fn walk(&mut self, by: isize) {
        let Some((interval, step)) = self.model.current_step() else { return };
        let detail = &step.trace;
        let (first, last) = self.extent().unwrap_or_default();
        let here =
            self.model.op.and_then(|op| detail.position(op)).filter(|&at| at >= detail.first);
        let next = here.map_or(Some(detail.first), |at| at.checked_add_signed(by));
        match next.filter(|at| detail.own().contains(at)) {
            Some(at) => self.go_to_op(detail.ops[at].id),
            None if interval.number == if by > 0 { last } else { first } => {
                self.say(if by > 0 { "this is the last op" } else { "this is the first op" });
            }
            None => {
                self.pin(self.neighbour(by));
                self.debugging.pending_op =
                    Some(if by > 0 { PendingOp::First } else { PendingOp::Last });
            }
        }
    }

    /// Where a search starts. From the end of the run, one that goes forward starts over.
    fn position(&self, is_backward: bool) -> (usize, Option<OpId>) {
        let (first, last) = self.extent().unwrap_or_default();
        let is_shown = |op: &OpId| {
            let position = |(_, step): (_, &dltop_explore::StepView)| {
                step.trace.position(*op).filter(|&at| at >= step.trace.first)
            };
            self.model.current_step().and_then(position).is_some()
        };
        match self.model.pinned {
            Some(number) => (number, self.model.op.filter(is_shown)),
            None => (if is_backward { last } else { first }, None),
        }
    }

    fn search(&mut self, interval: usize, op: Option<OpId>, is_backward: bool) {
        let (Ok(store), Some(process)) = (self.model.store.clone(), self.model.process()) else {
            return;
        };
        let stream = process.stream;
        let interval = interval.max(self.extent().unwrap_or_default().0);
        self.debugging.search_count += 1;
        let breakpoints = self.model.breakpoints.clone();
        let activity = self.model.view.only_in(stream);
        let search = Search { stream, activity, breakpoints, interval, op, is_backward };
        let is_cancelled = self.debugging.is_cancelled.clone();
        self.debugging.search.want(self.debugging.search_count, || {
            move || store.search(&search, &is_cancelled).map_err(|error| error.to_string())
        });
        self.say("searching…");
    }

    fn show_hit(&mut self) {
        let Some((_, found)) = self.debugging.search.get() else { return };
        match found.as_ref().clone() {
            Ok(Some(hit)) => {
                self.pin(Some(hit.interval));
                self.debugging.pending_op = Some(PendingOp::Op(hit.op));
                self.say(format!("stopped at {}", hit.breakpoint));
                self.show_op();
            }
            Ok(None) if self.model.breakpoints.iter().all(Breakpoint::needs_statistics) => {
                self.say(
                    "no further op stops; a trace knows of NaNs only if recorded with --watch nan",
                );
            }
            Ok(None) => self.say("no further op stops at a breakpoint"),
            Err(why) => self.say(format!("cannot search: {why}")),
        }
    }
}
