//! Joining a PyTorch job that is under way, and outliving dltop.

use std::fs::File;

use dltop_trace::{Record, Scalar};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Running, Sandbox, eventually, in_repository, line_of};
use crate::terminal::Terminal;
use crate::traces::records;

/// Starts `job.py` by this command, and waits until it trains.
fn start(command: &str) -> (Sandbox, Running) {
    let (sandbox, _) = Sandbox::with_program("job.py");
    sandbox.write(
        "without_ptrace.py",
        std::fs::read(in_repository("tests/programs/without_ptrace.py")).unwrap(),
    );
    let log = File::create(sandbox.path("training.log")).unwrap();
    let job = Running(sandbox.command(command).stdout(log).spawn().unwrap());
    sandbox.trains_on();
    (sandbox, job)
}

/// Lets the job end, and checks that it was neither changed nor signalled.
#[track_caller]
pub fn ends_unharmed(sandbox: &Sandbox) {
    sandbox.trains_on();
    sandbox.write("stop", "");
    let last = eventually(|| {
        sandbox
            .read("training.log")
            .lines()
            .find(|line| line.starts_with("agrees"))
            .map(str::to_owned)
            .ok_or("it trains on".into())
    });
    assert_eq!(last, "agrees: True, signals: []");
}

#[test]
fn a_job_that_dltop_did_not_start_is_joined_left_and_joined_again() {
    let (sandbox, job) = start("python job.py");
    let pid = job.0.id();
    sandbox.run("dltop").exits(0).prints(&format!("{pid}  torch, by ptrace"));
    for _ in 0..4 {
        sandbox.run(&format!("dltop attach {pid} --steps 6 -o t.dltrace")).exits(0);
        let report = sandbox.report("t.dltrace");
        let finding = &report["findings"][0];
        assert_eq!(
            (&report["steps"], &finding["rule"]),
            (&6.into(), &"step-invariant".into()),
            "{}",
            report["findings"]
        );
        assert_eq!(finding["sites"][0]["line"], line_of(&sandbox.read("job.py"), "# the table"));
        assert!(
            ["Model.layers.0", "Model.layers.1"].iter().any(|path| finding["scope"] == *path),
            "{}",
            finding["scope"]
        );
    }
    ends_unharmed(&sandbox);

    let (mut names, mut scalars) = (Vec::new(), Vec::new());
    for (_, record) in records(&sandbox.path("t.dltrace")) {
        match record {
            Record::Name(name) => names.push(name.text),
            Record::Scalars(found) => scalars.extend(found.values),
            _ => {}
        }
    }
    assert!(names.contains(&"Model.layers.1.attention".into()));
    assert!(scalars.contains(&(2, Scalar::Float(-0.01))), "the optimiser's `alpha` is missing");
}

#[test]
fn a_job_whose_main_thread_only_waits_is_joined() {
    let (sandbox, job) = start("python job.py thread");
    // Two come at once, and one must wait for the other to let go.
    let attach = || sandbox.run(&format!("dltop attach {} --steps 4", job.0.id()));
    std::thread::scope(|scope| {
        for viewer in [scope.spawn(attach), scope.spawn(attach)] {
            viewer.join().unwrap().exits(0).prints("4 steps");
        }
    });
    ends_unharmed(&sandbox);
}

#[test]
fn a_native_wait_is_not_cut_short() {
    let (sandbox, job) = start("python job.py epoll");
    let errors = File::create(sandbox.path("errors.log")).unwrap();
    let mut dltop = sandbox.command(&format!("dltop attach {} --steps 4 -o t.dltrace", job.0.id()));
    let mut dltop = Running(dltop.stderr(errors).spawn().unwrap());
    eventually(|| {
        Some(())
            .filter(|()| sandbox.read("errors.log").contains("the job stands still"))
            .ok_or(sandbox.read("errors.log"))
    });
    sandbox.write("wake", "!");
    assert!(dltop.0.wait().unwrap().success());
    ends_unharmed(&sandbox);
}

#[test]
fn where_ptrace_is_forbidden_a_dormant_job_is_joined_and_another_is_refused() {
    let (sandbox, job) = start("python job.py");
    let attach =
        |job: &Running| format!("python without_ptrace.py dltop attach {} --steps 4", job.0.id());
    sandbox.run(&attach(&job)).refuses("seccomp filter, such as a container's, blocks the system call; start the job with `dltop run --dormant");
    ends_unharmed(&sandbox);
    sandbox
        .run("python without_ptrace.py dltop doctor python")
        .exits(0)
        .prints("ok  probe")
        .prints("ok  files")
        .prints("no  attach");

    let (sandbox, job) = start("dltop run --dormant -- python job.py");
    assert_eq!(sandbox.spools(), 0);
    sandbox.run(&attach(&job)).exits(0).prints("4 steps");

    let mut terminal = Terminal::open(&sandbox, "dltop");
    terminal.shows(&["Pick a process", &format!("{:<8} torch 2", job.0.id())]);
    terminal.press("q");
    terminal.exits(0);
    let mut terminal = Terminal::open(&sandbox, &format!("dltop attach {}", job.0.id()));
    terminal.shows(&["LIVE", "captured "]);
    terminal.press("q");
    terminal.exits(0);
    ends_unharmed(&sandbox);
}

#[test]
fn a_process_that_is_not_pytorch_is_refused_untouched() {
    let sandbox = Sandbox::new();
    let mut other = Running(sandbox.command("sleep 600").spawn().unwrap());
    sandbox
        .run(&format!("dltop attach {} --steps 1", other.0.id()))
        .refuses("not Python with torch");
    assert!(other.0.try_wait().unwrap().is_none());
    sandbox.run("dltop doctor true").exits(0).prints("no  python");
    sandbox.run("dltop doctor ./absent").refuses("cannot run ./absent");
}

#[test]
fn the_job_goes_on_while_dltop_is_stalled_and_after_it_is_killed() {
    let (sandbox, mut dltop) = start("dltop record -o t.dltrace -- python job.py");
    kill_process(Pid::from_child(&dltop.0), Signal::STOP).unwrap();
    sandbox.trains_on();
    dltop.0.kill().and_then(|()| dltop.0.wait()).unwrap();
    ends_unharmed(&sandbox);
}

#[test]
fn the_job_goes_on_when_its_spool_can_grow_no_more() {
    let (sandbox, _) = Sandbox::with_program("many_steps.py");
    // To the writer, a limit on the size of files is a full disk.
    sandbox.write("job.sh", "ulimit -f 40; exec \"$1\" -B many_steps.py counted");
    let watched = sandbox.run("dltop record -o t.dltrace -- sh job.sh python").exits(0);
    assert_eq!(
        watched.err.matches("recording stopped, and the program goes on").count(),
        1,
        "{}",
        watched.err
    );
    assert_eq!(watched.out, sandbox.run("python many_steps.py counted").exits(0).out);
}
