use dltop_trace::PlanOrigin::{Hit, Uncached};

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn one_signature_is_planned_again_and_again() {
    let summary = check(|| {
        on_the_runtime();
        for _ in steps(3) {
            for row in 0..40 {
                let x = random(&[1, 16]);
                op("softmax", [&x]).plan(0, Uncached).run().print(); // waste: plan-rebuild enable
                op("sort", [&x]).plan(row + 1, Uncached).run().print(); // quiet: plan-rebuild
            }
        }
    });
    let finding = only_finding(&summary);
    assert_eq!((finding.redundant_ops, finding.paid_ns), (39.0, 39.0 * 50_000.0));
    assert!(finding.advice().suggestion.starts_with("turn the plan cache on"));
}

#[test]
fn the_plan_cache_absorbs_that() {
    let summary = check(|| {
        on_the_runtime();
        for _ in steps(3) {
            for _ in 0..40 {
                let x = random(&[1, 16]);
                op("softmax", [&x]).plan(0, Hit).run().print(); // waste: plan-rebuild enable
            }
        }
    });
    assert!(only_finding(&summary).is_absorbed());
}
