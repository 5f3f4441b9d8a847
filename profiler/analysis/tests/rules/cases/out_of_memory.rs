use dltop_trace::ExitCause;

use crate::check::{check, only_finding};
use crate::script::memory::*;
use crate::script::*;

/// One MiB.
const LARGE: &[u64] = &[512, 512];

#[test]
fn a_refusal_names_what_held_the_memory_and_helps_with_the_largest_kind() {
    let summary = check(|| {
        with_holdings();
        let table = random(LARGE);
        parameter(&table, "Model.table");
        let layer = weight(LARGE).trainable();
        let hidden = table.linear(&layer).linear(&layer).linear(&layer);
        refuse(MIB, false); // waste: out-of-memory manual
        hidden.print();
    });
    let advice = only_finding(&summary).advice();
    assert_eq!(advice.title, "a request for 1.0 MiB of main memory fails");
    let held = "tensors had 4.0 MiB: saved activations 3.0 MiB, parameters 1.0 MiB";
    assert_eq!((&*advice.notes[0].1, &*advice.hint), (held, "save fewer activations"));
}

#[test]
fn no_saving_helps_a_request_for_more_than_the_machine_has() {
    let summary = check(|| {
        with_holdings();
        measure(500, 500);
        refuse(9000 * MIB, false); // waste: out-of-memory manual
    });
    assert!(only_finding(&summary).advice().suggestion.starts_with("no saving elsewhere"));
}

#[test]
fn the_failures_of_a_search_are_one_finding_that_is_no_error() {
    let summary = check(|| {
        refuse(64 * MIB, false);
        refuse(32 * MIB, false); // waste: out-of-memory deliberate
        steps(3).for_each(|_| random(LARGE).print());
    });
    let title = "2 requests fail, the last for 32.0 MiB of main memory, and the program goes on";
    assert_eq!(only_finding(&summary).advice().title, title);
}

#[test]
fn cleaning_up_after_the_error_is_not_surviving_it() {
    check(|| {
        refuse(32 * MIB, false); // waste: out-of-memory manual
        (0..100).for_each(|_| random(&[4]).print());
        exit(ExitCause::OutOfMemory);
    });
}

#[test]
fn an_op_that_finds_another_way_has_not_failed() {
    check(|| {
        refuse(32 * MIB, true); // quiet: out-of-memory
        random(LARGE).print();
    });
}

#[test]
fn what_a_backward_pass_frees_was_saved_and_what_stays_is_not() {
    let summary = check(|| {
        with_holdings();
        let (layer, batch) = (weight(LARGE).trainable(), random(LARGE));
        for _ in steps(3) {
            let mask = random(LARGE);
            let loss = mask.linear(&layer).zip("mul", &batch);
            drop(mask);
            loss.print();
            backward(loss);
        }
    });
    let account = summary.processes[0].memory.as_ref().unwrap();
    for kinds in [account.peak.kinds, account.step(2).unwrap().kinds] {
        assert_eq!((kinds.activations, kinds.other), (3 * MIB, MIB));
    }
    assert_eq!((account.peak_step, account.latest.kinds.total()), (Some(0), 0));
}
