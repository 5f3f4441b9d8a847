//! Lists the processes that can be attached to, and connects to one.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use dltop_inject::Target;
use dltop_trace::control::{Channel, Reply, Request};
use dltop_trace::{Home, secrets};
use rustix::process::{Pid, test_kill_process};

const DESCRIBE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a process has to open its socket after the probe is injected.
const PROBE_LOAD_TIMEOUT: Duration = Duration::from_secs(30);
const NOTICE_DELAY: Duration = Duration::from_secs(3);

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

/// Connects to a process's control socket. A PyTorch process that has none is given the probe.
pub fn connect(pid: u32) -> Result<Channel> {
    let home = Home::open()?;
    let connect = || match home.connect(pid) {
        Ok(channel) => Ok(Some(channel)),
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
            ) =>
        {
            require_process(pid).map(|()| None)
        }
        Err(error) => Err(anyhow!("cannot reach process {pid}: {error}")),
    };
    if let Some(channel) = connect()? {
        return Ok(channel);
    }
    inject_probe(pid, &home)?;
    let (started, mut has_notified) = (Instant::now(), false);
    while started.elapsed() < PROBE_LOAD_TIMEOUT {
        if let Some(channel) = connect()? {
            return Ok(channel);
        }
        if started.elapsed() > NOTICE_DELAY && !has_notified {
            has_notified = true;
            crate::say(format_args!("waiting for the main thread of process {pid} to run Python"));
        }
        thread::sleep(Duration::from_millis(10));
    }
    bail!(
        "process {pid} has not loaded the probe: its main thread is asleep or in native code. It will once that runs Python; attach again then"
    )
}

fn inject_probe(pid: u32, home: &Home) -> Result<()> {
    let folder = crate::probe::unpack(home)?;
    let statement = crate::probe::loading_statement(&folder, home)?;
    Target::inspect(pid, &[&folder, home.path()]).and_then(|target| target.run(&statement)).map_err(|error| {
        let advice = match error {
            dltop_inject::Error::NotPyTorch => "; `dltop` lists what can be, and a Rust program needs dltop_layer::init()",
            dltop_inject::Error::Forbidden(_) => "; start the job with `dltop run --dormant -- CMD`, which can be attached to later without privileges",
            _ => "",
        };
        anyhow!("process {pid} cannot be watched: {error}{advice}")
    })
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
