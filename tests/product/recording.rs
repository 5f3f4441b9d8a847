//! `dltop record` stands in for its command, and never harms it.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{DEMO, Ran, Running, Sandbox, list};

#[test]
fn stdio_and_the_status_pass_through() {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", "cat; echo complaint >&2; exit 5");
    sandbox.write("input", "some input");
    let mut command = sandbox.command("dltop record -o t.dltrace -- sh job.sh");
    let ran = Ran::of(command.stdin(File::open(sandbox.path("input")).unwrap())).exits(5);
    assert_eq!(ran.out, "some input");
    assert!(ran.err.starts_with("complaint\ndltop: No ops were seen"), "{}", ran.err);
    assert_eq!(sandbox.spools(), 0);
}

#[test]
fn a_signal_reaches_the_command_and_ends_dltop_in_the_same_way() {
    let sandbox = Sandbox::new();
    let log = File::create(sandbox.path("training.log")).unwrap();
    let mut command = sandbox.command("dltop record -o t.dltrace -- dltop demo --train");
    let mut dltop = Running(command.stdout(log).spawn().unwrap());
    (0..2).for_each(|_| sandbox.trains_on());
    kill_process(Pid::from_child(&dltop.0), Signal::TERM).unwrap();
    assert_eq!(dltop.0.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    let report = sandbox.report("t.dltrace");
    assert_eq!(
        (&report["complete"], &report["findings"][0]["rule"]),
        (&false.into(), &"repeated-op".into())
    );
}

#[test]
fn one_trace_holds_every_process() {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", "RANK=0 $@ & RANK=1 $@ --fixed; wait");
    let report = sandbox.report(&format!("-- sh job.sh {DEMO}"));
    let ranks: Vec<_> = list(&report["processes"]).iter().map(|process| &process["rank"]).collect();
    assert_eq!(ranks, [0, 1]);
    assert_eq!(list(&report["findings"][0]["pids"]), [report["processes"][0]["pid"].clone()]);
}
