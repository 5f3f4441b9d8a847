use dltop_trace::TimeKind::{Ops, Other, Python};
use dltop_trace::{SampleFlags, ThreadState};

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_line_takes_a_tenth_of_a_step_and_is_not_called_avoidable() {
    let summary = check(|| {
        for _ in steps(6) {
            spend(Python, 30); // waste: python-time manual
            spend(Ops, 65);
            random(&[8]).print();
            call(|| spend(Python, 5)); // quiet: python-time
        }
    });
    let finding = only_finding(&summary);
    assert!((finding.share - 0.3).abs() < 0.01, "{}", finding.share);
    assert_eq!(summary.processes[0].measured.avoidable_ns, 0);
}

#[test]
fn a_function_s_lines_are_one_cause_if_it_runs_no_op() {
    check(|| {
        for _ in steps(6) {
            spend(Python, 7); // waste: python-time manual
            spend(Python, 6); // waste: python-time manual
            spend(dltop_trace::TimeKind::Compile, 87);
        }
    });
}

#[test]
fn a_sleep_is_told_from_work() {
    let summary = check(|| {
        for _ in steps(6) {
            spend_as(Other, ThreadState::Sleeping, SampleFlags::empty(), 50); // waste: python-time manual
            spend(Ops, 50);
        }
    });
    assert_eq!(only_finding(&summary).advice().title, "a step sleeps for 50.0 ms");
}

#[test]
fn the_overhead_of_ops_and_a_single_stall_are_left_alone() {
    check(|| {
        for step in steps(6) {
            for kind in [Python, Ops] {
                spend(kind, 20); // quiet: python-time
            }
            spend(Python, if step == 3 { 500 } else { 0 }); // quiet: python-time
        }
    });
}

#[test]
fn waits_for_the_gil_are_one_cause() {
    let (state, flags) = (ThreadState::WaitingForGil, SampleFlags::empty());
    let summary = check(|| {
        for _ in steps(6) {
            spend_as(Python, state, flags, 40); // waste: python-time manual
            spend(Ops, 30);
            spend_as(Python, state, flags, 30); // waste: python-time manual
        }
    });
    assert_eq!(only_finding(&summary).advice().title, "a step waits for the GIL for 70.0 ms");
}

#[test]
fn a_few_short_samples_give_no_shares() {
    let summary = check(|| {
        for _ in steps(4) {
            spend(Python, 1); // quiet: python-time
        }
    });
    assert!(summary.processes[0].main_time().is_none());
}

#[test]
fn one_long_sample_beside_many_short_ones_is_no_evidence() {
    check(|| {
        for step in steps(20) {
            spend(Ops, 20);
            spend_unseen(if step == 3 { 120 } else { 1 }); // quiet: python-time
        }
    });
}
