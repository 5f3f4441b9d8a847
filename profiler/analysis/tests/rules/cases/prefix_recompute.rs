use dltop_trace::{Fact, Growth};

use crate::check::{check, only_finding};
use crate::script::*;

#[track_caller]
fn grown(name: &str, length: u64, keeps_prefix: bool) {
    let growth = Growth { old_length: length - 1, length, keeps_prefix: Some(keeps_prefix) };
    op(name, [&random(&[length, 64])]).showing(Fact::Growth(growth)).run().print();
}

#[test]
fn a_longer_sequence_whose_old_positions_stay_the_same() {
    let summary = check(|| {
        // loop
        for step in steps(8) {
            let length = 100 + step;
            grown("gru", length, true); // waste: prefix-recompute cache-prefix
            grown("gru", length, false); // quiet: prefix-recompute
            grown("gru", length, step % 2 == 0); // quiet: prefix-recompute
            grown("linear", length, true); // quiet: prefix-recompute
        }
    });
    let finding = only_finding(&summary);
    assert_eq!(finding.advice().hint, "carry the state");
    assert!((90_000.0..100_000.0).contains(&finding.paid_ns), "{}", finding.paid_ns);
}
