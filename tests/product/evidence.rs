//! `dltop check` passes only if it has seen the work that its thresholds are about.

use crate::support::{DEMO, Ran, Sandbox};

fn check(flags: &str, way: &str) -> Ran {
    let (sandbox, _) = Sandbox::with_program("hidden_work.py");
    sandbox.run(&format!("dltop check {flags}-- python hidden_work.py {way}"))
}

#[test]
fn the_work_of_a_pool_s_workers_counts_though_they_are_killed() {
    check("", "in_a_pool").exits(1).prints("54 of 60 calls repeat");
    check("", "in_a_clean_pool").exits(0).omits("killed");
}

#[test]
fn a_child_that_is_unwatched_or_survives_gives_no_verdict_if_it_uses_torch() {
    check("", "without_the_probe").exits(3).prints("(python hidden_work.py) used torch unwatched");
    check("", "in_a_survivor").exits(3).prints("uses torch and outlived the command");
    check("", "beside_a_survivor_without_torch").exits(0);
}

#[test]
fn a_recording_ends_only_with_its_process_and_says_if_that_was_sudden() {
    check("", "after_a_failed_exit").exits(1);
    // Whether the waste had been written by then depends on the clock.
    check("", "in_a_killed_child").exits(3).prints("has no end");
}

#[test]
fn ops_that_cannot_be_compared_give_no_verdict_on_waste_but_one_on_memory() {
    for (way, why) in [("compiled", "whole model is compiled"), ("in_long_steps", "too many ops")] {
        let (sandbox, _) = Sandbox::with_program("hidden_work.py");
        sandbox.run(&format!("dltop record -o t.dltrace -- python hidden_work.py {way}")).exits(0);
        sandbox.run("dltop check t.dltrace").exits(3).prints(why);
        sandbox.run("dltop check --max-peak-bytes 1GB t.dltrace").exits(0);
    }
}

#[test]
fn a_rule_that_needs_more_steps_than_the_run_has_gives_no_verdict() {
    let sandbox = Sandbox::new();
    for (steps, status) in [(6, 3), (7, 0)] {
        let demo = format!("dltop demo attention --train --fixed --steps {steps}");
        sandbox.run(&format!("dltop check --deny memory-growth -- {demo}")).exits(status);
    }
}

#[test]
fn borrowed_memory_counts_once_and_mapped_files_do_not() {
    let report = check("--format json --max-peak-bytes 1MiB ", "borrowed").exits(1).json();
    let peak = report["check"]["budgets"][0]["measured"].as_f64().unwrap();
    assert!((9.5e6..9.55e6).contains(&peak), "{peak}");
}

#[test]
fn an_earlier_trace_never_passes_for_a_run_that_did_not_replace_it() {
    let sandbox = Sandbox::new();
    let record = |command: &str| sandbox.run(&format!("dltop record -o t.dltrace -- {command}"));
    let check = |input: &str| sandbox.run(&format!("dltop check --max-redundant-ops 99 {input}"));
    sandbox.write("killed.sh", "sleep 0.1; kill -KILL $PPID");
    for (command, status) in [("true", 2), ("false", 1), ("./absent", 2), ("sh killed.sh", -1)] {
        record(DEMO).exits(0);
        check("t.dltrace").exits(0);
        assert_eq!(record(command).status.code().unwrap_or(-1), status);
        for input in ["t.dltrace", "."] {
            check(input).exits(3).prints("a run that did not replace it");
        }
    }
}

#[test]
fn a_spawned_worker_is_a_worker_from_its_first_op() {
    check("", "with_a_spawned_loader").exits(0);
}
