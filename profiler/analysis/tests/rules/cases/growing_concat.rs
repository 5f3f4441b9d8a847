use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_result_that_is_read_only_at_the_end_is_joined_once() {
    let summary = check(|| {
        let mut all = weight(&[0, 2048]);
        let mut window = weight(&[20, 2048]);
        // loop
        for _ in steps(9) {
            let scores = random(&[4, 2048]);
            all = concat(&all, &scores); // waste: growing-concat join-once
            window = concat(&window, &scores).rows(4..24); // quiet: growing-concat
            window.print();
        }
        all.sum().item();
    });
    assert!(only_finding(&summary).advice().suggestion.starts_with("append the parts to a list"));
}

#[test]
fn a_result_that_is_read_as_it_grows_needs_one_buffer_and_no_gradient() {
    check(|| {
        let mut cache = weight(&[0, 2048]);
        let mut trained = weight(&[0, 2048]).trainable();
        // loop
        for _ in 0..9 {
            let keys = random(&[4, 2048]);
            cache = concat(&cache, &keys); // waste: growing-concat preallocate
            cache.sum().print();
            trained = concat(&trained, &keys); // quiet: growing-concat
            trained.sum().print();
        }
    });
}

#[test]
fn a_small_result_is_left_alone() {
    check(|| {
        let mut all = weight(&[0, 16]);
        for _ in 0..20 {
            all = concat(&all, &random(&[4, 16])); // quiet: growing-concat
        }
    });
}
