use dltop_trace::Cause::{Absent, Computed, Constant, Data, Passed};

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_nan_is_traced_back_to_the_overflow_that_caused_it() {
    let summary = check(|| {
        for _ in steps(2) {
            let scores = random(&[8, 16]);
            let exp = op("exp", [&scores]).measured(Absent, Computed).run();
            let sum = op("sum", [&exp]).measured(Absent, Passed).run();
            let quotient = op("div", [&exp, &sum]); // waste: nan-origin manual
            let nan = quotient.measured(Computed, Absent).run();
            op("log", [&nan]).measured(Passed, Absent).run().print(); // quiet: nan-origin
        }
    });
    let finding = only_finding(&summary);
    let origin = finding.nan_origin().unwrap();
    assert_eq!((&*origin.chain[0].name, origin.op.step), ("exp", Some(0)));
    assert_eq!(finding.advice().hint, "prevent the overflow");
    assert_eq!(finding.weight(), 1.0);
}

#[test]
fn a_mask_and_a_nan_that_is_replaced_are_no_fault() {
    check(|| {
        let x = random(&[8, 16]);
        op("masked_fill", [&x]).measured(Absent, Constant).run().print(); // quiet: nan-origin
        let nan = op("sqrt", [&x]).measured(Computed, Absent).run(); // quiet: nan-origin
        op("nan_to_num", [&nan]).measured(Absent, Absent).run().print();
    });
}

#[test]
fn a_nan_that_a_worker_made_is_not_blamed_on_its_parent() {
    check(|| {
        worker(|| {
            let x = random(&[8, 16]);
            op("log", [&x]).measured(Computed, Absent).run().print(); // waste: nan-origin manual
        });
        op("exp", [&weight(&[8, 16])]).measured(Data, Absent).run().print(); // quiet: nan-origin
    });
}

#[test]
fn without_the_option_a_loss_that_is_not_finite_has_its_step_and_layer() {
    let summary = check(|| {
        for step in training(6) {
            let (result, spoilt) = (random(&[8]), if step < 4 { 1.0 } else { f32::NAN });
            result.print();
            result_of("model.mask", &result, f32::INFINITY);
            result_of("model.attention", &result, spoilt);
            result_of("model.head", &result, spoilt);
            backward_from(spoilt); // waste: nan-origin manual
        }
    });
    let advice = summary.findings[0].advice();
    assert_eq!(advice.title, "the loss is NaN in step 4, first in `model.attention`");
    assert!(advice.suggestion.contains("--watch nan"));
}
