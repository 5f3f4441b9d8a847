//! Tells by its Python stack whether a process serves another.

use dltop_pytorch_core::Description;
use dltop_trace::{Owner, Role};

use super::sources::Sources;
use crate::sys::Frames;

/// The file and the function of each kind of worker's main loop.
const MAIN_LOOPS: [(&str, &str, Role); 3] = [
    ("/data/_utils/worker.py", "_worker_loop", Role::Worker),
    ("/multiprocessing/pool.py", "worker", Role::PoolWorker),
    ("/concurrent/futures/process.py", "_process_worker", Role::PoolWorker),
];

/// The calling process's part in its job.
pub fn role(frames: Frames<'_>) -> Role {
    frames.descriptions().find_map(|frame| role_of(&frame)).unwrap_or(Role::Main)
}

/// A spawned child first runs the top of its parent's script, and unpickles its tensors. Its role is
/// not known until then. A fork server may run that script for its children, and never has a role.
pub fn is_preparing_a_child(frames: Frames<'_>) -> bool {
    let frames: Vec<_> = frames.descriptions().collect();
    let runs = |file, function| frames.iter().any(|frame| is_in(frame, file, function));
    let (server, spawn) = ("/multiprocessing/forkserver.py", "/multiprocessing/spawn.py");
    runs(server, "main") && !runs(server, "_serve_one")
        || runs(spawn, "_main") && !runs("/multiprocessing/process.py", "_bootstrap")
}

/// Whether a worker is in its own main loop, and not in a task's code.
pub fn is_in_main_loop(frames: Frames<'_>, sources: &Sources) -> bool {
    let is_framework = |frame: &Description| sources.owner(&frame.file) == Owner::Framework;
    frames.descriptions().take_while(is_framework).any(|frame| role_of(&frame).is_some())
}

fn role_of(frame: &Description) -> Option<Role> {
    let found = MAIN_LOOPS.iter().find(|(file, function, _)| is_in(frame, file, function));
    found.map(|&(.., role)| role)
}

fn is_in(frame: &Description, file: &str, function: &str) -> bool {
    frame.function == function && frame.file.ends_with(file)
}
