//! A make-believe framework. Its ops compute nothing, and write the records that real ones would.
//!
//! Each op is recorded at the line that calls it, and a tensor's memory is freed as it is dropped.

mod compiler;
mod gpu;
mod learning;
pub mod memory;
mod op;
mod ranks;
mod recorder;
mod samples;
mod tensor;

use std::panic::Location;

use dltop_trace::{
    Capabilities, CountedSteps, Load, LoadCause, Mark, MarkKind, Phase, Range, RangeKind, Role,
    StepBegin, StepCause, StepEnd, ThreadState, TimeKind, Timestamp,
};

pub use compiler::{Compile, graph_break};
pub use gpu::{launch_outside_ops, on_a_gpu, recorder_waits, synchronize};
pub use learning::*;
pub use op::op;
pub use ranks::*;
pub use recorder::record;
use recorder::{THREAD, with};
pub use samples::*;
pub use tensor::{Tensor, concat, empty, random, weight, zeros};

/// The passes of a loop, each of which is a step: `for _ in steps(9)`.
#[track_caller]
pub fn steps(count: u64) -> impl Iterator<Item = u64> {
    passes(count, StepCause::Explicit)
}

/// The same for a loop that updates weights.
#[track_caller]
pub fn training(count: u64) -> impl Iterator<Item = u64> {
    passes(count, StepCause::Optimizer)
}

#[track_caller]
fn passes(count: u64, cause: StepCause) -> impl Iterator<Item = u64> {
    let loop_line = Location::caller().line();
    (0..=count).filter(move |&pass| {
        with(|recorder| {
            let time = recorder.now();
            if pass > 0 {
                let stack = Some(recorder.stack_at(loop_line + 1, 0));
                let loop_line = Some(loop_line);
                recorder.push(StepEnd { stack, loop_line, ..StepEnd::new(cause, time) });
                recorder.finished_steps += 1;
            }
            if pass < count {
                recorder.push(StepBegin { index: recorder.finished_steps, time });
            }
        });
        pass < count
    })
}

/// Calls a function, so that the ops in it have this line as their caller.
#[track_caller]
pub fn call<T>(function: impl FnOnce() -> T) -> T {
    let at = Location::caller();
    let outer = with(|recorder| {
        let stack = recorder.stack(at);
        recorder.caller.replace(stack)
    });
    let result = function();
    with(|recorder| recorder.caller = outer);
    result
}

/// Runs a data loader's worker, from its start to its end.
pub fn worker(script: impl FnOnce()) {
    recorder::record_child(Role::Worker, script);
}

/// Makes the process one of dltop's own runtime, and not of PyTorch.
pub fn on_the_runtime() {
    with(|recorder| {
        recorder.process.capabilities |= Capabilities::CACHE | Capabilities::EVERY_WRITE;
    });
}

/// Makes the trace one that another tool wrote.
pub fn imported() {
    with(|recorder| recorder.process.capabilities |= Capabilities::IMPORTED);
}

/// Reads a file. A file that has been rewritten has another `version`.
#[track_caller]
pub fn load(file: &str, version: u64) {
    let at = Location::caller();
    with(|recorder| {
        let duration_ns = 1_000_000;
        let load = Load {
            resource: recorder.name(file),
            version,
            bytes: 1 << 20,
            cause: LoadCause::Read,
            thread: THREAD,
            stack: Some(recorder.stack(at)),
            phase: Phase::Forward,
            start: recorder.spend(duration_ns),
            duration_ns,
        };
        recorder.push(load);
    });
}

/// Waits for a batch from a loader that has no workers.
#[track_caller]
pub fn wait_for_batch(duration_ns: u64) {
    let at = Location::caller();
    with(|recorder| {
        let stack = Some(recorder.stack(at));
        recorder.push(Mark { thread: THREAD, stack, kind: MarkKind::Fetch });
        let name = recorder.name("next batch");
        let start = recorder.spend(duration_ns);
        recorder.sample_since(start, TimeKind::Input, ThreadState::Running);
        recorder.push(Range { name, thread: THREAD, kind: RangeKind::Input, start, duration_ns });
    });
}

/// Ends steps whose ops were not captured. It is given the time, after half a second of theirs.
pub fn count(steps: impl FnOnce(Timestamp) -> CountedSteps) {
    with(|recorder| {
        recorder.spend(500_000_000);
        recorder.push(steps(recorder.now()));
    });
}
