use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_function_of_constants_is_hoisted_above_the_step_loop() {
    check(|| {
        let table = weight(&[8, 16]);
        let updated = weight(&[8, 16]);
        // loop
        for _ in steps(4) {
            let mask = table.map("exp"); // waste: step-invariant hoist
            let scale = updated.map("exp"); // quiet: step-invariant
            let start = zeros(&[8, 16]); // quiet: step-invariant
            let result = random(&[8, 16]).zip("mul", &mask).zip("mul", &scale).zip("add", &start);
            updated.add_(&result);
        }
    });
}

#[test]
fn two_equal_steps_may_be_chance() {
    let summary = check(|| {
        let table = weight(&[8, 16]);
        for _ in steps(2) {
            table.map("exp").print(); // quiet: step-invariant
        }
    });
    assert!(!summary.lead().unwrap().shows_invariants());
}

#[test]
fn a_benchmark_s_constant_batch_is_said_once() {
    let summary = check(|| {
        let layer = weight(&[16, 16]);
        let batch = random(&[8, 16]);
        // loop
        for _ in steps(6) {
            let hidden = batch.linear(&layer); // waste: step-invariant hoist
            hidden.map("tanh").linear(&layer); // waste: step-invariant hoist
        }
    });
    let title = only_finding(&summary).advice().title;
    assert_eq!(title, "every step computes the same, from the same input");
    assert!(summary.blind_spots.iter().any(|spot| spot.contains("as in a benchmark")));
}

#[test]
fn autocast_converts_frozen_weights_in_every_step() {
    check(|| {
        let frozen = weight(&[16, 16]);
        let shared = weight(&[16, 16]);
        for _ in steps(4) {
            let x = random(&[16, 16]);
            op("mm", [&x, &frozen]).autocast().run().print(); // waste: step-invariant cast-weights
            op("mm", [&x, &shared]).autocast().run().print(); // quiet: step-invariant
            x.linear(&shared).print();
        }
    });
}
