use dltop_trace::TimeKind::{Checkpoint, Ops};

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn saving_between_epochs_counts_but_for_the_last_time() {
    let summary = check(|| {
        for _ in 0..4 {
            for _ in steps(3) {
                spend(Ops, 10);
            }
            spend(Checkpoint, 30); // waste: checkpoint-stall manual
        }
    });
    let time = summary.processes[0].main_time().unwrap();
    assert_eq!([time.wall_ns, time.between_ns], [200e6, 90e6]);
    assert_eq!(only_finding(&summary).share, 0.45);
}

#[test]
fn one_checkpoint_is_left_alone() {
    check(|| {
        for step in steps(9) {
            spend(Ops, 10);
            spend(Checkpoint, if step == 4 { 300 } else { 0 }); // quiet: checkpoint-stall
        }
    });
}

#[test]
fn saves_are_told_apart_by_steps_that_no_sample_falls_in() {
    check(|| {
        for _ in steps(5) {
            random(&[8]).print();
            spend(Checkpoint, 50); // waste: checkpoint-stall manual
        }
    });
}

#[test]
fn only_the_steps_that_save_are_charted_as_wasteful() {
    let summary = check(|| {
        for step in steps(13) {
            random(&[8]).print();
            spend(Checkpoint, if step % 4 == 2 { 300 } else { 0 }); // waste: checkpoint-stall manual
            spend(Ops, 10);
            random(&[8]).print();
        }
    });
    let steps = summary.processes[0].timeline.iter();
    let wasteful = steps.filter(|it| it.figures.avoidable_ns * 4 > it.figures.duration_ns);
    assert_eq!(wasteful.map(|it| it.index).collect::<Vec<_>>(), [2, 6, 10]);
}
