use dltop_trace::OpFlags;

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_loop_reads_numbers_one_by_one() {
    let summary = check(|| {
        for _ in steps(3) {
            let rows = random(&[8, 16]);
            // loop
            for row in 0..7 {
                rows.rows(row..row + 1).sum().item(); // waste: host-sync read-once
            }
            rows.sum().item(); // quiet: host-sync
        }
    });
    let title = only_finding(&summary).advice().title;
    assert_eq!(title, "7 numbers are read one by one in each step");
}

#[test]
fn requests_that_overlap_each_make_one_read() {
    check(|| {
        for _ in steps(3) {
            for thread in 0..8 {
                let score = random(&[8, 16]).sum();
                let read = op("item", [&score]).flags(OpFlags::HOST_READ); // quiet: host-sync
                read.on_thread(thread).run_for_effect();
            }
        }
    });
}

#[test]
fn a_read_that_can_end_its_loop_or_that_follows_a_recurrence_is_needed() {
    check(|| {
        for _ in steps(3) {
            let rows = random(&[8, 16]);
            for row in 0..8 {
                rows.rows(row..row + 1).sum().item(); // quiet: host-sync
                if row == 99 {
                    break;
                }
            }
            let mut state = random(&[8, 16]);
            for _ in 0..8 {
                state = state.map("tanh");
                state.sum().item(); // quiet: host-sync
            }
        }
    });
}
