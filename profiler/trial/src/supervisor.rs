//! Starts a run, holds it to its limits, and leaves none of its processes behind.

use std::collections::BTreeMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::{End, Outcome, Purpose, Run, isolation, mirror};

const INTERVAL: Duration = Duration::from_millis(25);
/// Memory is looked at in one of this many intervals.
const INTERVALS_A_LOOK: u32 = 8;
/// How long a recording has to save its trace, once it is told to end.
const GRACE: Duration = Duration::from_secs(15);

/// Carries out a run. The calling process must have one thread, and be there for this alone.
pub fn supervise(run: &Run) -> io::Result<Outcome> {
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let not_run = |end| Ok(Outcome { end, seconds: 0.0, peak_bytes: 0 });
    let mut command = match prepare(run)? {
        Ok(command) => command,
        Err(refusal) => return not_run(End::NotIsolated(refusal.to_string())),
    };
    process::set_parent_process_death_signal(Some(Signal::TERM))?;
    // Ranks that leave their parent's session still end up as children of this process.
    process::set_child_subreaper(Some(process::getpid()))?;
    match command.spawn() {
        Ok(child) => {
            watch(child, run, &is_interrupted).inspect(|_| end_all()).inspect_err(|_| end_all())
        }
        Err(error) => not_run(End::NotStarted(error.to_string())),
    }
}

/// The inner error says why there is no isolation.
fn prepare(run: &Run) -> io::Result<io::Result<Command>> {
    let (here, python) = (env::current_dir()?, run.folder.join("python"));
    crate::write_harness(&python)?;
    let (mut replaced, mut existing) = (Vec::new(), Vec::new());
    for (number, (path, text)) in run.files.iter().enumerate() {
        if path.exists() {
            let copy = run.folder.join(format!("file-{number}"));
            fs::write(&copy, text)?;
            fs::set_permissions(&copy, fs::metadata(path)?.permissions())?;
            replaced.push((path.clone(), copy));
            existing.push((path.clone(), text.clone()));
        } else {
            fs::write(python.join(path.file_name().unwrap_or_default()), text)?;
        }
    }
    let mut start = here.clone();
    if run.is_isolated {
        if let Err(refusal) = isolation::enter(&run.folder, &replaced) {
            return Ok(Err(refusal));
        }
    } else if !existing.is_empty() {
        start = run.folder.join("mirror");
        mirror::build(&here, &start, &existing)?;
    }
    let mut words = run.command.iter().map(|word| match Path::new(word).strip_prefix(&here) {
        Ok(within) if word.as_encoded_bytes().ends_with(b".py") => start.join(within),
        _ => PathBuf::from(word),
    });
    let mut command = Command::new(words.next().unwrap_or_default());
    let settings = serde_json::json!({
        "folder": run.folder, "purpose": run.purpose, "counter": run.counter, "steps": run.steps,
    });
    let inherited = env::var_os("PYTHONPATH").unwrap_or_default();
    let path = [python]
        .into_iter()
        .chain(env::split_paths(&inherited).filter(|it| !it.as_os_str().is_empty()));
    command
        .args(words)
        .current_dir(start)
        .env("DLTOP_TRIAL", settings.to_string())
        .env("PYTHONPATH", env::join_paths(path).map_err(io::Error::other)?)
        .envs([("PYTHONHASHSEED", "0"), ("PYTHONUNBUFFERED", "1")])
        // A dozen short runs are nothing that anyone wants in an experiment tracker.
        .envs([("WANDB_MODE", "disabled"), ("COMET_MODE", "disabled"), ("NEPTUNE_MODE", "debug")])
        .stdin(Stdio::null())
        .stdout(fs::File::create(run.folder.join("stdout"))?)
        .stderr(fs::File::create(run.folder.join("stderr"))?)
        .process_group(0);
    Ok(Ok(command))
}

fn watch(mut child: Child, run: &Run, is_interrupted: &AtomicBool) -> io::Result<Outcome> {
    let (started, mut peak_bytes) = (Instant::now(), 0);
    let mut intervals = 0;
    let end = loop {
        if let Some(status) = child.try_wait()? {
            break End::Exited(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
        }
        intervals += 1;
        if intervals % INTERVALS_A_LOOK == 0 {
            peak_bytes = descendants().into_iter().map(resident_bytes).sum::<u64>().max(peak_bytes);
        }
        if is_interrupted.load(Relaxed) {
            break End::Interrupted;
        } else if peak_bytes > run.max_bytes {
            break End::TooLarge;
        } else if started.elapsed().as_secs_f64() > run.max_seconds {
            break End::TooLong;
        }
        thread::sleep(INTERVAL);
    };
    let seconds = started.elapsed().as_secs_f64();
    if end == End::TooLong && run.purpose == Purpose::Recording {
        process::kill_process(Pid::from_child(&child), Signal::TERM)?;
        let asked = Instant::now();
        while child.try_wait()?.is_none()
            && asked.elapsed() < GRACE
            && !is_interrupted.load(Relaxed)
        {
            thread::sleep(INTERVAL);
        }
    }
    Ok(Outcome { end, seconds, peak_bytes })
}

/// Each round can leave orphans, which become children of this process.
fn end_all() {
    loop {
        for pid in descendants() {
            // It may have ended by itself.
            let _ = process::kill_process(pid, Signal::KILL);
        }
        if process::wait(WaitOptions::empty()).is_err_and(|error| error != rustix::io::Errno::INTR)
        {
            return;
        }
    }
}

fn descendants() -> Vec<Pid> {
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(pid) = entry.file_name().to_string_lossy().parse() else { continue };
        let status = fs::read(entry.path().join("stat")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let parent =
            status.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(1)?.parse().ok());
        children.entry(parent.unwrap_or(0)).or_default().push(pid);
    }
    let (mut found, mut next) = (Vec::new(), vec![process::getpid().as_raw_pid()]);
    while let Some(pid) = next.pop() {
        let own = children.remove(&pid).unwrap_or_default();
        found.extend(own.iter().filter_map(|&pid| Pid::from_raw(pid)));
        next.extend(own);
    }
    found
}

/// Each page counts once for all the processes that share it, as a loader's workers do their parent's.
fn resident_bytes(pid: Pid) -> u64 {
    let sums =
        fs::read_to_string(format!("/proc/{}/smaps_rollup", pid.as_raw_pid())).unwrap_or_default();
    let kilobytes =
        sums.lines().find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB"));
    kilobytes.and_then(|it| it.parse::<u64>().ok()).unwrap_or(0) * 1024
}
