//! Joining a job from outside its container, which is made of namespaces.

use std::fs;
use std::io::Write;

use crate::attaching::ends_unharmed;
use crate::support::{DEMO, Running, Sandbox, line_of};
use crate::terminal::Terminal;

const UNSHARE: &str = "unshare --map-root-user --mount --pid --net --kill-child";

fn has_namespaces(sandbox: &Sandbox) -> bool {
    let tried = sandbox.command(&format!("{UNSHARE} --mount-proc true")).output();
    let has_worked = tried.as_ref().is_ok_and(|it| it.status.success());
    if !has_worked {
        // What `eprintln!` prints is not shown for a test that passes.
        let _ = writeln!(std::io::stderr(), "skipped, as namespaces cannot be made: {tried:?}");
    }
    has_worked
}

/// Starts `job.py` by this command, as the first process of a container, and waits until it trains.
/// Gives the host's pid for it too. `None` where namespaces cannot be made.
fn start(command: &str) -> Option<(Sandbox, Running, u32)> {
    let (sandbox, _) = Sandbox::with_program("job.py");
    has_namespaces(&sandbox).then_some(())?;
    sandbox.write("container.sh", include_str!("../programs/container.sh"));
    let log = fs::File::create(sandbox.path("training.log")).unwrap();
    let mut command = sandbox.command(&format!("{UNSHARE} sh container.sh dltop python {command}"));
    let unshare = Running(command.stdout(log).spawn().unwrap());
    sandbox.trains_on();
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", unshare.0.id()));
    Some((sandbox, unshare, children.unwrap().trim().parse().unwrap()))
}

#[track_caller]
fn is_recorded(sandbox: &Sandbox, pid: u32) {
    sandbox.run(&format!("dltop attach {pid} --steps 6 -o t.dltrace")).exits(0);
    let report = sandbox.report("t.dltrace");
    assert_eq!([&report["steps"], &report["processes"][0]["pid"]], [6, pid]);
    assert_eq!(report["complete"], true);
    let site = &report["findings"][0]["sites"][0];
    assert_eq!(site["file"], "/job/job.py");
    assert_eq!(site["line"], line_of(&sandbox.read("job.py"), "# the table"));
}

#[test]
fn a_job_in_a_container_is_listed_dumped_joined_and_paused() {
    let Some((sandbox, _unshare, pid)) = start("python job.py") else { return };
    sandbox.run("dltop").exits(0).prints(&format!("{pid}  torch, by ptrace"));
    sandbox.run(&format!("dltop dump {pid}")).exits(0).prints("steps, weights = train(");
    is_recorded(&sandbox, pid);

    let mut terminal = Terminal::open(&sandbox, &format!("dltop attach {pid} --break op:exp"));
    terminal.shows(&["Paused after exp"]);
    terminal.press("q");
    terminal.exits(0);

    let folders = Vec::from_iter(fs::read_dir(format!("/proc/{pid}/root/scratch")).unwrap());
    assert_eq!(folders.len(), 1, "the probe is where code can be loaded from");
    ends_unharmed(&sandbox);
}

#[test]
fn a_dormant_job_in_a_container_is_joined_by_its_own_socket() {
    let dormant = "env HOME=/scratch dltop run --dormant -- python job.py";
    let Some((sandbox, _unshare, pid)) = start(dormant) else { return };
    is_recorded(&sandbox, pid);
    let folders = Vec::from_iter(fs::read_dir(format!("/proc/{pid}/root/scratch")).unwrap());
    assert_eq!(folders.len(), 1, "it has its own cache, and was given no second probe");
    ends_unharmed(&sandbox);
}

#[test]
fn dltop_runs_in_a_container_whose_process_group_is_the_host_s() {
    let sandbox = Sandbox::new();
    if has_namespaces(&sandbox) {
        let ran = sandbox.run(&format!("{UNSHARE} --mount-proc dltop check -- {DEMO}"));
        ran.exits(1).prints("repeated-op");
    }
}

#[test]
fn the_probe_is_put_where_code_can_be_loaded_from() {
    let (sandbox, _) = Sandbox::with_program("decoder.py");
    if has_namespaces(&sandbox) {
        sandbox.write("container.sh", include_str!("../programs/container.sh"));
        let check = "env HOME=/tmp dltop check -- python decoder.py";
        let ran = sandbox.run(&format!("{UNSHARE} sh container.sh dltop python {check}"));
        ran.exits(1).prints("repeated-op");
    }
}
