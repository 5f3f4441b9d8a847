use dltop_trace::Phase;

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_gradient_that_is_never_cleared_is_applied_again() {
    let summary = check(|| {
        let (parameter, gradient) = (weight(&[8]).trainable(), weight(&[8]));
        for _ in training(5) {
            backward_from(1.0);
            op("add_", [&gradient, &random(&[8])]).during(Phase::Backward).run_in_place();
            op("clamp_", [&gradient]).run_in_place();
            op("add_", [&parameter, &gradient]).during(Phase::Optimizer).run_in_place(); // waste: stale-gradient manual
        }
    });
    let finding = only_finding(&summary);
    assert_eq!((finding.first_step, finding.evidence.steps), (Some(1), 4));
}

#[test]
fn accumulation_and_what_is_cleared_in_time_are_left_alone() {
    check(|| {
        let (parameter, gradient) = (weight(&[8]).trainable(), weight(&[8]));
        for _ in training(5) {
            // Another model's pass leaves the first of these behind.
            for pass in 0..3 {
                backward_from(1.0);
                op("add_", [&gradient, &random(&[8])]).during(Phase::Backward).run_in_place();
                gradient.print();
                if pass == 0 {
                    op("zero_", [&gradient]).during(Phase::Optimizer).run_overwriting();
                }
            }
            op("add_", [&parameter, &gradient]).during(Phase::Optimizer).run_in_place(); // quiet: stale-gradient
        }
    });
}
