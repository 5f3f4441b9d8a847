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
