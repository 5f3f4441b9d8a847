//! Tells by its Python stack whether a process serves another, and when it has finished a task.

use dltop_record::thread_id;
use dltop_trace::{Mark, MarkKind, Owner, Role};

use crate::callbacks::Thread;
use crate::probe::{Host, Probe};
use crate::python::Description;
use crate::stacks::{self, Path};

/// The file and the function of each kind of worker's main loop.
const MAIN_LOOPS: [(&str, &str, Role); 3] = [
    ("/data/_utils/worker.py", "_worker_loop", Role::Worker),
    ("/multiprocessing/pool.py", "worker", Role::PoolWorker),
    ("/concurrent/futures/process.py", "_process_worker", Role::PoolWorker),
];

/// The calling process's part in its job.
pub fn role(host: &Host) -> Role {
    stack(host).find_map(|frame| role_of(&frame)).unwrap_or(Role::Main)
}

/// A spawned child first runs the top of its parent's script, and unpickles its tensors. Its role is
/// not known until then. A fork server may run that script for its children, and never has a role.
pub fn is_preparing_a_child(host: &Host) -> bool {
    let frames: Vec<_> = stack(host).collect();
    let runs = |file, function| frames.iter().any(|frame| is_in(frame, file, function));
    let (server, spawn) = ("/multiprocessing/forkserver.py", "/multiprocessing/spawn.py");
    runs(server, "main") && !runs(server, "_serve_one")
        || runs(spawn, "_main") && !runs("/multiprocessing/process.py", "_bootstrap")
}

/// A pool's worker is about to write to a pipe. If that is a task's result, the pool may kill the
/// worker as soon as it has it, so the task's last step is ended and its events are written first.
pub fn before_a_write(probe: &Probe, thread: &mut Thread) {
    if thread.ops.started == thread.ops_at_last_task {
        return;
    }
    let is_framework =
        |frame: &Description| stacks::owner(&frame.file, &probe.host.folders) == Owner::Framework;
    if !stack(probe.host).take_while(is_framework).any(|frame| role_of(&frame).is_some()) {
        return;
    }
    thread.ops_at_last_task = thread.ops.started;
    probe.write_between_windows(|state, writer| {
        state.steps.finish();
        state.mark_steps(probe, writer, &Path::default(), &mut thread.dead, probe.recorder.now());
        writer.emit(Mark { thread: thread_id(), stack: None, kind: MarkKind::TaskDone });
    });
    probe.recorder.flush_and_wait();
}

/// The calling thread's frames, innermost first.
fn stack(host: &Host) -> impl Iterator<Item = Description> {
    host.frames().into_iter().rev().map(|frame| host.python.describe(&frame))
}

fn role_of(frame: &Description) -> Option<Role> {
    MAIN_LOOPS.iter().find(|(file, function, _)| is_in(frame, file, function)).map(|it| it.2)
}

fn is_in(frame: &Description, file: &str, function: &str) -> bool {
    frame.function == function && frame.file.ends_with(file)
}
