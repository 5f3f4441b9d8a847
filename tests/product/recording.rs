//! `dltop record` stands in for its command, and never harms it.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{DEMO, Ran, Running, Sandbox, eventually, list};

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
fn the_program_outlives_a_killed_dltop() {
    let sandbox = Sandbox::new();
    let log = File::create(sandbox.path("training.log")).unwrap();
    let mut command =
        sandbox.command("dltop record -o t.dltrace -- dltop demo --train --steps 200");
    let dltop = Running(command.stdout(log).spawn().unwrap());
    (0..2).for_each(|_| sandbox.trains_on());
    drop(dltop);
    eventually(|| {
        Some(sandbox.read("training.log"))
            .filter(|log| !log.contains("final loss"))
            .map_or(Ok(()), Err)
    });
    assert_eq!(sandbox.report("t.dltrace.partial")["complete"], false);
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

#[test]
fn a_failure_to_start_or_to_save_costs_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("old.dltrace", "precious");
    sandbox.run("dltop record -o old.dltrace -- ./absent").refuses("cannot run ./absent");
    assert_eq!(sandbox.read("old.dltrace"), "precious");
    assert!(!sandbox.path("old.dltrace.partial").exists());
    sandbox
        .run("dltop record -o no/such.dltrace -- touch ran")
        .refuses("cannot save to no/such.dltrace");
    sandbox.write("train.py", "precious");
    sandbox.run("dltop record -o train.py -- touch ran").refuses("train.py is not a dltop trace");
    assert!(!sandbox.path("ran").exists());
}
