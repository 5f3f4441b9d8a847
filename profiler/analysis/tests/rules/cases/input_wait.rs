use dltop_trace::TimeKind;

use crate::check::{check, only_finding};
use crate::script::*;

const LONG_NS: u64 = 20_000_000;

#[test]
fn most_steps_wait_long() {
    let summary = check(|| {
        for _ in steps(6) {
            wait_for_batch(LONG_NS); // waste: input-wait add-workers
            random(&[8, 16]).print();
        }
    });
    let advice = only_finding(&summary).advice();
    assert_eq!(advice.title, "a step waits 20.0 ms for its batch");
    assert!(advice.suggestion.contains("`num_workers`"));
}

#[test]
fn a_few_long_waits_and_many_short_ones_are_left_alone() {
    check(|| {
        for step in steps(13) {
            wait_for_batch(if step < 4 { LONG_NS } else { 50_000 }); // quiet: input-wait
            random(&[8, 16]).print();
        }
    });
}

#[test]
fn a_wait_that_a_worker_s_waste_explains_goes_to_that_finding() {
    let summary = check(|| {
        worker(|| {
            let window = weight(&[8, 16]);
            // loop
            for _ in 0..20 {
                window.map("cos").print(); // waste: repeated-op hoist
            }
        });
        for _ in steps(6) {
            wait_for_batch(LONG_NS); // quiet: input-wait
            random(&[8, 16]).print();
        }
    });
    assert!(only_finding(&summary).advice().title.ends_with("20 times per worker"));
}

#[test]
fn samples_name_the_slow_line_of_the_dataset() {
    let summary = check(|| {
        let item = || {
            spend(TimeKind::Input, 18); // waste: input-wait add-workers
            spend(TimeKind::Input, 2); // quiet: input-wait
        };
        for _ in steps(6) {
            fetch(item); // waste: input-wait add-workers
            random(&[8, 16]).print();
        }
    });
    assert_eq!(only_finding(&summary).advice().marks[0].1, "90% of making a batch");
}

#[test]
fn the_share_is_of_all_steps_with_the_slow_first_ones_of_epochs() {
    let summary = check(|| {
        for _ in 0..4 {
            for step in steps(4) {
                let wait_ns = if step == 0 { 5 * LONG_NS } else { LONG_NS };
                wait_for_batch(wait_ns); // waste: input-wait add-workers
                random(&[8, 16]).print();
            }
            // The fetch that finds the loader empty.
            wait_for_batch(1000);
        }
    });
    let finding = only_finding(&summary);
    assert_eq!(finding.advice().title, "a step waits 20.0 ms for its batch");
    // After the warm-up, three steps of 100 ms and twelve of 20 ms.
    assert!((finding.share - 20.0 / 36.0).abs() < 0.02, "{}", finding.share);
}
