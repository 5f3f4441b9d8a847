//! Pauses the program's threads, and serves the debugger's commands.
//!
//! The thread that stopped answers the questions about its tensors itself, so that none of them is
//! borrowed beyond its op. Every other thread waits at the end of its own next op.

use std::env;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{MutexGuard, PoisonError};

use dltop_trace::Slot;
use dltop_trace::debug::inspection::Operands;
use dltop_trace::debug::{Answer, Command, Reason, Status, Until};

use super::inspect::Inspection;
use super::readings::result_slots;
use super::{Debugger, State, Stop};
use crate::Recorder;

const COLLECTIVES: &str = "This is one rank of a distributed job. The others wait at their next \
                           collective, and fail if the pause outlasts its time-out.";

impl Recorder {
    /// Waits while another thread is paused, and then pauses this one if `stop` says so. The caller
    /// must not hold the writer.
    pub fn pause_at(&self, stop: Option<Stop>, operands: &dyn Operands) {
        let debugger = self.debugger();
        let mut state = debugger.wait(debugger.state(), |state| state.is_stopped);
        let Some(stop) = stop.filter(|stop| state.still_wants(&stop.paused.reason)) else { return };
        state.is_stopped = true;
        drop(state);
        self.clock().stop();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.serve_pause(stop, operands)));
        self.clock().restart();
        debugger.change(|state| {
            state.is_stopped = false;
            state.paused = None;
        });
        if outcome.is_err() {
            self.give_up("an internal error");
        }
    }

    fn serve_pause(&self, Stop { op, mut paused }: Stop, operands: &dyn Operands) {
        let (debugger, mut inspection) = (self.debugger(), Inspection::new(&op, operands));
        paused.inputs = inspection.reports((0..op.inputs.len() as u32).map(Slot::Input));
        paused.outputs = inspection
            .reports(result_slots(op.inputs.iter().map(|input| input.flags), op.outputs.len()));

        let mut state = debugger.state();
        // The debugger may have left while the tensors were read.
        if !state.still_wants(&paused.reason) {
            return;
        }
        let has_rank =
            self.process().rank.is_some() && env::var("WORLD_SIZE").as_deref() != Ok("1");
        paused.warning = (has_rank || state.is_distributed).then(|| COLLECTIVES.to_owned());
        state.pauses += 1;
        paused.number = state.pauses;
        state.until = Until::Breakpoint;
        state.paused = Some(paused);
        state.question = None;
        loop {
            state =
                debugger.wait(state, |state| state.paused.is_some() && state.question.is_none());
            let (Some(question), Some(_)) = (state.question.take(), &state.paused) else {
                return;
            };
            drop(state);
            let answer = inspection.answer(&question);
            state = debugger.state();
            state.answer = Some(answer);
            debugger.changed.notify_all();
        }
    }

    /// Carries out a command of the one debugger, on the thread of its connection.
    pub(crate) fn run_command(&self, command: Command) -> Result<Answer, &'static str> {
        let debugger = self.debugger();
        match command {
            Command::Status => {}
            Command::Break(breakpoints) => {
                debugger.change(|state| state.hits.replace(&breakpoints));
            }
            Command::Run(until) => debugger.change(|state| state.run(until)),
            Command::PeerIsPaused => {
                let mark = dltop_trace::Mark {
                    thread: Default::default(),
                    stack: None,
                    kind: dltop_trace::MarkKind::PeerPaused,
                };
                self.write(|writer| writer.emit(mark));
            }
            question => return debugger.ask(question),
        }
        let status = debugger.state().status();
        if status.paused.is_some() {
            self.flush_now();
        }
        Ok(Answer::Status(status))
    }
}

impl Debugger {
    fn ask(&self, question: Command) -> Result<Answer, &'static str> {
        let mut state = self.state();
        state.question = Some(question);
        state.answer = None;
        self.changed.notify_all();
        let mut state = self.wait(state, |state| state.paused.is_some() && state.answer.is_none());
        state.answer.take().unwrap_or(Err("it is not paused"))
    }

    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        condition: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_while(state, |it| condition(it)).unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn status(&self) -> Status {
        let breakpoints = self.hits.breakpoints().cloned().collect();
        Status { breakpoints, until: self.until, paused: self.paused.clone() }
    }

    fn still_wants(&self, reason: &Reason) -> bool {
        match reason {
            Reason::Breakpoint(reached) => self.hits.breakpoints().any(|each| each == reached),
            Reason::NextOp => self.until == Until::NextOp,
            Reason::NextStep => self.until == Until::NextStep,
        }
    }
}
