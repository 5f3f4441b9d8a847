use dltop_trace::TimeKind::Ops;

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_forced_collection_may_go_only_if_it_frees_nothing() {
    for (freed, help) in [(0, "remove the call"), (7, "call `gc.freeze()`")] {
        let summary = check(|| {
            for _ in steps(6) {
                spend(Ops, 20);
                collect(true, freed, 80); // waste: gc-pause manual
            }
        });
        let finding = only_finding(&summary);
        assert!((finding.share - 0.8).abs() < 0.01, "{}", finding.share);
        assert!(finding.advice().suggestion.starts_with(help));
    }
}

#[test]
fn automatic_collections_count_at_the_line_that_makes_the_objects() {
    check(|| {
        for step in steps(13) {
            spend(Ops, 50);
            collect(false, 0, step % 3 * 10); // waste: gc-pause manual
        }
    });
}

#[test]
fn one_long_collection_among_short_ones_is_left_alone() {
    check(|| {
        for step in steps(13) {
            spend(Ops, 50);
            collect(false, 0, if step == 4 { 200 } else { 1 }); // quiet: gc-pause
        }
    });
}
