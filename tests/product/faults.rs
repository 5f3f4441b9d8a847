//! What goes wrong around a run: processes die, disks fill, pipes close and sockets go stale.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;

use crate::support::{DEMO, PYTHON, Ran, Running, Sandbox, eventually, list};

const LONG_DEMO: &str = "dltop demo --train --steps 60";

/// Starts a command whose output is the sandbox's training log, and waits until it trains.
fn start(sandbox: &Sandbox, line: &str) -> Running {
    let log = File::create(sandbox.path("training.log")).unwrap();
    let started = Running(sandbox.command(line).stdout(log).spawn().unwrap());
    sandbox.logs("step     0");
    started
}

/// The one process that has a control socket.
fn watched(sandbox: &Sandbox) -> Pid {
    let pids = dltop_trace::Home::at(&sandbox.home()).unwrap().pids().unwrap();
    assert_eq!(pids.len(), 1);
    Pid::from_raw(pids[0] as i32).unwrap()
}

#[track_caller]
fn saves_something(sandbox: &Sandbox, trace: &str) {
    let size = || sandbox.path(&format!("{trace}.partial")).metadata().map_or(0, |it| it.len());
    eventually(|| (size() > 999).then_some(()).ok_or("it has saved nothing".into()));
}

#[track_caller]
fn finds_the_repeat(report: &Value) {
    assert_eq!(report["findings"][0]["rule"], "repeated-op", "{report}");
}

#[test]
fn a_killed_program_leaves_a_trace_up_to_its_last_second() {
    let sandbox = Sandbox::new();
    let mut dltop = start(&sandbox, "dltop record -o t.dltrace -- dltop demo --train");
    sandbox.logs("step    50");
    thread::sleep(Duration::from_secs(1));
    kill_process(watched(&sandbox), Signal::KILL).unwrap();
    assert_eq!(dltop.0.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    let report = sandbox.report("t.dltrace");
    assert!(report["steps"].as_u64().unwrap() >= 50 && report["complete"] == false, "{report}");
    finds_the_repeat(&report);
}

#[test]
fn the_program_has_the_same_result_whether_dltop_is_killed_or_stopped() {
    let alone = Sandbox::new().run(LONG_DEMO).exits(0).out;
    for signal in [Signal::KILL, Signal::STOP] {
        let sandbox = Sandbox::with_trace("decoder");
        let earlier = fs::read(sandbox.path("t.dltrace")).unwrap();
        let mut dltop = start(&sandbox, &format!("dltop record -o t.dltrace -- {LONG_DEMO}"));
        saves_something(&sandbox, "t.dltrace");
        kill_process(Pid::from_child(&dltop.0), signal).unwrap();
        sandbox.logs("final loss");
        assert_eq!(sandbox.read("training.log"), alone);
        assert!(fs::read(sandbox.path("t.dltrace")).unwrap() == earlier);
        if signal == Signal::STOP {
            kill_process(Pid::from_child(&dltop.0), Signal::CONT).unwrap();
            assert!(dltop.0.wait().unwrap().success());
            let report = sandbox.report("t.dltrace");
            assert_eq!((&report["steps"], &report["complete"]), (&60.into(), &true.into()));
        } else {
            // All that is left of that run outlasts the next one too.
            sandbox.run(&format!("dltop record -o t.dltrace -- {DEMO}")).exits(0);
            assert_eq!(sandbox.report("t.dltrace.partial")["complete"], false);
            assert_eq!(sandbox.spools(), 0);
        }
    }
}

#[test]
fn an_output_that_fills_up_costs_neither_the_run_nor_the_earlier_trace() {
    let sandbox = Sandbox::with_trace("decoder");
    let earlier = fs::read(sandbox.path("t.dltrace")).unwrap();
    // Under the limit, dltop could not unpack its probe.
    sandbox.run("dltop report -- true");
    // To a writer, a limit on the size of files is a full disk. The program lifts it for itself.
    sandbox.write("small.sh", "ulimit -S -f 100; exec \"$@\"");
    sandbox.write("free.sh", "ulimit -S -f unlimited; exec \"$@\"");
    let demo = "dltop demo --train --steps 25";
    let ran = sandbox.run(&format!("sh small.sh dltop record -o t.dltrace -- sh free.sh {demo}"));
    let Ran { out, err, .. } = ran.exits(2);
    assert_eq!(out, sandbox.run(demo).out);
    assert!(err.contains("cannot save to t.dltrace (the start is in t.dltrace.partial)"), "{err}");
    assert!(fs::read(sandbox.path("t.dltrace")).unwrap() == earlier);
    assert_eq!(sandbox.report("t.dltrace.partial")["complete"], false);
}

#[test]
fn an_output_that_cannot_be_written_is_refused_before_the_command_runs() {
    let sandbox = Sandbox::with_trace("decoder");
    for (output, cause) in [
        ("/dev/full", "No space left"),
        ("/proc/t.dltrace", "cannot save to /proc/t.dltrace"),
        ("no/such.dltrace", "there is no folder no"),
        (".", "it is a folder"),
        ("new/", "it is a folder"),
        ("-", "standard output"),
    ] {
        for command in ["record", "run"] {
            sandbox.run(&format!("dltop {command} -o {output} -- touch ran")).refuses(cause);
        }
    }
    assert!(!sandbox.path("ran").exists());
    sandbox.run("dltop export --format chrome -o /dev/full t.dltrace").refuses("No space left");
    let mut report = sandbox.command("dltop report t.dltrace");
    Ran::of(report.stdout(File::create("/dev/full").unwrap())).refuses("cannot write the output");
}

#[test]
fn viewers_come_and_die_beside_a_recording_that_misses_nothing() {
    let sandbox = Sandbox::new();
    let mut dltop = start(&sandbox, "dltop record -o t.dltrace -- dltop demo --train");
    let pid = watched(&sandbox).as_raw_nonzero();
    let attach = |rest: &str| {
        Running(sandbox.command(&format!("dltop attach {pid} {rest}")).spawn().unwrap())
    };
    let doomed = attach("--steps 1000000 -o doomed.dltrace");
    let mut viewers = [attach("--steps 12 -o 12.dltrace"), attach("--steps 8 -o 8.dltrace")];
    saves_something(&sandbox, "doomed.dltrace");
    drop(doomed);
    for (viewer, steps) in viewers.iter_mut().zip([12, 8]) {
        assert!(viewer.0.wait().unwrap().success());
        let report = sandbox.report(&format!("{steps}.dltrace"));
        assert_eq!((&report["steps"], &report["complete"]), (&steps.into(), &true.into()));
        finds_the_repeat(&report);
    }
    kill_process(Pid::from_child(&dltop.0), Signal::TERM).unwrap();
    dltop.0.wait().unwrap();
    let report = sandbox.report("t.dltrace");
    assert!(report["lost_events"] == 0 && report["steps"].as_u64().unwrap() >= 12, "{report}");
}

#[test]
fn a_stale_socket_misleads_nobody_even_when_its_pid_is_reused() {
    let sandbox = Sandbox::new();
    let dead = sandbox.start_training().0.id();
    let socket = |pid: u32| sandbox.home().join(format!("{pid}.sock"));
    assert!(socket(dead).exists());
    let mut stranger = Running(sandbox.command("sleep 600").spawn().unwrap());
    let reused = stranger.0.id();
    fs::hard_link(socket(dead), socket(reused)).unwrap();

    sandbox.run("dltop").exits(0).omits("dltop-runtime");
    sandbox.run(&format!("dltop attach {dead} --steps 1")).refuses("there is no process");
    sandbox.run(&format!("dltop attach {reused} --steps 1")).refuses("not Python with torch");
    sandbox.run(&format!("dltop optimize {reused}")).refuses("no optimisations to switch");
    assert!(stranger.0.try_wait().unwrap().is_none());

    // A program that is given the pid takes the socket's place.
    sandbox
        .write("heir.sh", "ln \"$DLTOP_DIR/$1.sock\" \"$DLTOP_DIR/$$.sock\"; shift; exec \"$@\"");
    let heir = start(&sandbox, &format!("sh heir.sh {dead} dltop demo --train"));
    sandbox.run(&format!("dltop attach {} --steps 3", heir.0.id())).exits(0).prints("3 steps");
    sandbox.run("dltop report -- true");
    assert!(!socket(dead).exists() && socket(heir.0.id()).exists());
}

#[test]
fn a_closed_pipe_is_no_error_and_changes_no_verdict() {
    let sandbox = Sandbox::with_trace("decoder");
    for (line, status) in [
        ("dltop", 0),
        ("dltop --help", 0),
        ("dltop man", 0),
        ("dltop completions bash", 0),
        ("dltop explain repeated-op", 0),
        ("dltop t.dltrace", 0),
        ("dltop report --format json t.dltrace", 0),
        ("dltop check t.dltrace", 1),
        ("dltop diff t.dltrace t.dltrace", 0),
        ("dltop export --format chrome -o - t.dltrace", 0),
        ("dltop export --format dot -o - t.dltrace", 0),
        ("dltop demo --steps 3", 0),
        ("dltop record -o new.dltrace -- dltop demo --train --steps 3", 0),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran = Ran::of(sandbox.command(line).stdout(writer));
        assert_eq!((ran.status.code(), &*ran.err), (Some(status), ""), "{line}");
    }
}

#[test]
fn every_path_may_have_spaces_and_accents() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    let (script, trace) = ("mes modèles/décodeur 1.py", "résultats d'été/la trace.dltrace");
    sandbox.write(script, source);
    sandbox.write("résultats d'été/notes", "");
    let dltop = |words: &[&str]| {
        let mut command = sandbox.command("dltop");
        command.env("DLTOP_DIR", sandbox.home().join("à moi"));
        Ran::of(command.env("XDG_CACHE_HOME", sandbox.path("mémoire cache")).args(words))
    };
    dltop(&["record", "-o", trace, "--", &PYTHON, script]).exits(0).prints("loss");
    dltop(&["report", "résultats d'été"]).exits(0).prints(script).prints("self.key(memory)");
    let report = dltop(&["report", "--format", "json", trace]).exits(0).json();
    assert!(report["findings"][0]["sites"][0]["file"].as_str().unwrap().ends_with(script));
    let sarif = dltop(&["report", "--format", "sarif", trace]);
    sarif.exits(0).prints("mes%20mod%C3%A8les/d%C3%A9codeur%201.py");
    dltop(&["check", "--write-baseline", "déjà vu.toml", trace]).exits(0);
    dltop(&["check", "--baseline", "déjà vu.toml", trace]).exits(0);
    dltop(&["export", "--format", "parquet", "-o", "mes données", trace]).exits(0);
    assert!(sandbox.path("mes données/ops").is_dir() && !list(&report["ops"]).is_empty());
}

#[test]
fn another_user_can_neither_read_a_process_s_events_nor_reach_its_socket() {
    const NOBODY: u32 = 65534;
    if !geteuid().is_root() {
        return eprintln!("skipped: only root can act as another user");
    }
    let sandbox = Sandbox::new();
    let open_up = |path| fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    open_up(sandbox.home().parent().unwrap().to_owned());
    sandbox.write("careless.sh", "umask 0; exec \"$@\"");
    let line = "sh careless.sh dltop record -o t.dltrace -- dltop demo --train";
    let mut dltop = start(&sandbox, line);
    let paths: Vec<_> =
        fs::read_dir(sandbox.home()).unwrap().map(|it| it.unwrap().path()).collect();
    assert_eq!(paths.len(), 2, "a socket and a spool");
    let attempts = || {
        let attempt = |path: &std::path::PathBuf| match path.extension() {
            Some(_) => UnixStream::connect(path).map(drop),
            None => fs::read_dir(path).map(drop),
        };
        paths.iter().map(|path| attempt(path).map_err(|error| error.kind())).collect::<Vec<_>>()
    };
    let as_nobody = || {
        // SAFETY: it takes no pointer, and changes only this thread, which ends at once.
        let impersonate = || unsafe { (libc::setfsgid(NOBODY), libc::setfsuid(NOBODY)) };
        thread::scope(|scope| scope.spawn(|| (impersonate(), attempts()).1).join().unwrap())
    };
    assert_eq!(attempts(), [Ok(()); 2]);
    assert_eq!(as_nobody(), [Err(ErrorKind::PermissionDenied); 2]);
    open_up(sandbox.home());
    assert_eq!(as_nobody(), [Err(ErrorKind::PermissionDenied); 2]);
    kill_process(Pid::from_child(&dltop.0), Signal::TERM).unwrap();
    dltop.0.wait().unwrap();

    // Nor does dltop use a folder that is open to others, or theirs.
    sandbox.run("dltop").refuses("other users can enter it");
    std::os::unix::fs::chown(sandbox.home(), Some(NOBODY), None).unwrap();
    sandbox.run("dltop").refuses("it belongs to another user");
}
