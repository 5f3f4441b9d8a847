//! Lists the processes that can be attached to, and connects to one.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use dltop_inject::Target;
use dltop_trace::control::{Channel, Reply, Request};
use dltop_trace::{Home, secrets};
use rustix::process::{Pid, test_kill_process};

use crate::probe;

const DESCRIBE_TIMEOUT: Duration = Duration::from_millis(500);

/// One of this user's processes.
pub struct Watchable {
    pub pid: u32,
    pub framework: String,
    pub command: Vec<String>,
}

pub fn watchable() -> Result<Vec<Watchable>> {
    let home = Home::open()?;
    let describe = |pid| match home.connect(pid).ok()?.ask(&Request::Describe, DESCRIBE_TIMEOUT) {
        Ok(Reply::Described { process }) => Some(process),
        _ => None,
    };
    let listening: Vec<_> = home.pids()?.into_iter().filter_map(describe).collect();
    let others = dltop_inject::candidates()
        .into_iter()
        .filter(|each| listening.iter().all(|known| known.pid != each.pid));
    let mut all: Vec<_> = others
        .map(|each| Watchable {
            pid: each.pid,
            framework: "torch, by ptrace".to_owned(),
            command: each.command,
        })
        .collect();
    let main = listening.into_iter().filter(|process| !process.role.is_worker());
    all.extend(main.map(|each| Watchable {
        pid: each.pid,
        framework: each.framework,
        command: each.command,
    }));
    for process in &mut all {
        secrets::mask_command(&mut process.command);
    }
    all.sort_by_key(|each| each.pid);
    Ok(all)
}

/// Refuses a process that does not exist, or is not this user's.
pub fn require_process(pid: u32) -> Result<()> {
    match Pid::from_raw(pid as i32).map(test_kill_process) {
        Some(Err(rustix::io::Errno::SRCH)) | None => bail!("there is no process {pid}"),
        Some(Err(_)) => bail!("process {pid} belongs to another user"),
        Some(Ok(())) => Ok(()),
    }
}

/// A process's command line, without its credentials.
pub fn command(pid: u32) -> Vec<String> {
    let mut command = dltop_inject::command(pid).unwrap_or_default();
    secrets::mask_command(&mut command);
    command
}

/// Connects to a process's control socket, if it has one.
pub fn connect(pid: u32, home: &Home) -> Result<Option<Channel>> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    match dltop_inject::connect(pid, home) {
        Ok(channel) => Ok(Some(channel)),
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => {
            require_process(pid).map(|()| None)
        }
        Err(error) => Err(anyhow!("cannot reach process {pid}: {error}")),
    }
}

/// Has a PyTorch process load the probe, when its main thread next runs Python.
pub fn inject_probe(pid: u32, home: &Home) -> Result<()> {
    let refuse = |error| refusal(pid, "watched", &error);
    let target = Target::inspect(pid).map_err(refuse)?;
    let statement = if dltop_inject::is_in_a_container(pid) {
        let home = probe::unpack_in_container(pid).map_err(|error| refuse(error.into()))?;
        probe::loading_statement(&probe::folder_in(&home), &home)?
    } else {
        probe::loading_statement(&probe::unpack(home)?, home.path())?
    };
    target.run(&statement).map_err(refuse)
}

pub fn refusal(pid: u32, verb: &str, error: &dltop_inject::Error) -> anyhow::Error {
    let advice = match error {
        dltop_inject::Error::NotPyTorch => {
            "; `dltop` lists what can be, and a Rust program needs dltop_layer::init()"
        }
        dltop_inject::Error::Forbidden(_) => {
            "; start the job with `dltop run --dormant -- CMD`, which can be attached to later without privileges"
        }
        _ => "",
    };
    anyhow!("process {pid} cannot be {verb}: {error}{advice}")
}

/// Removes the sockets that killed processes have left.
pub fn sweep_sockets(home: &Home) {
    let is_gone =
        |pid: &u32| Pid::from_raw(*pid as i32).is_some_and(|pid| test_kill_process(pid).is_err());
    // A process in another container is not seen from here, but its socket still answers.
    for pid in home.pids().unwrap_or_default().into_iter().filter(is_gone) {
        if home.connect(pid).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
            let _ = std::fs::remove_file(home.socket(pid));
        }
    }
}
