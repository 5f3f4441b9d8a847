//! Which steps are captured, and how the others are counted.

use dltop_pytorch_core::ONE_OP_IN;
use proptest::prelude::*;

use crate::loops::{MODEL_OPS, Machine, PLAIN, Settings};
use crate::support::seeded;

const SAMPLED: Settings =
    Settings { allow_sampling: true, op_ns: 100_000, cost_ns: 20_000, ..PLAIN };

fn training(steps: u64) -> String {
    format!("for _ in stream({steps}):\n    model()\n    backward()\n    optimizer()")
}

/// The number of steps that were captured, and of all that were counted.
fn counts(machine: &Machine) -> (u64, u64) {
    let captured = machine.recorded.whole_steps().count() as u64;
    (captured, captured + machine.recorded.skipped.iter().map(|it| it.steps).sum::<u64>())
}

/// The number of whole steps in each window.
fn windows(machine: &Machine) -> Vec<usize> {
    let steps = Vec::from_iter(machine.recorded.whole_steps());
    let are_near = |a: &&dltop_trace::StepEnd, b: &&dltop_trace::StepEnd| {
        b.time.ns_since(a.time) < 100_000_000
    };
    steps.chunk_by(are_near).map(<[_]>::len).collect()
}

#[test]
fn the_first_window_has_ten_steps_and_the_others_three() {
    assert_eq!(windows(&Machine::run(&training(1100), SAMPLED)), [10, 3, 3, 3]);
}

#[test]
fn nothing_is_left_out_if_a_viewer_wants_all_or_recording_is_cheap() {
    for settings in
        [Settings { allow_sampling: false, ..SAMPLED }, Settings { cost_ns: 1000, ..SAMPLED }]
    {
        assert_eq!(counts(&Machine::run(&training(500), settings)), (500, 500));
    }
}

#[test]
fn each_counter_is_as_exact_as_the_docs_say() {
    let in_one_sample = u64::from(ONE_OP_IN) / MODEL_OPS;
    for (source, expected, is_estimated) in [
        (&*training(2000), 2000..=2000, false),
        ("for _ in range(2000):\n    model()", 2000 - in_one_sample..=2000, false),
        ("for _ in stream(2000):\n    fetch()\n    model()", 2000..=2001, false),
        ("for _ in stream(2000):\n    model()", 1900..=2100, true),
    ] {
        let machine = Machine::run(source, SAMPLED);
        let (captured, counted) = counts(&machine);
        assert!(captured < 40 && expected.contains(&counted), "{captured} of {counted}:\n{source}");
        assert_eq!(machine.recorded.blind_spots.contains("estimated"), is_estimated, "{source}");
    }
}

#[test]
fn a_new_viewer_gets_a_first_window_at_once() {
    let source = "\
for _ in stream(2):
    viewer()
    for _ in stream(100):
        model()
        backward()
        optimizer()";
    assert_eq!(windows(&Machine::run(source, SAMPLED)), [10, 10]);
}

#[test]
fn a_worker_is_sampled_by_what_its_ops_cost() {
    let source = "for _ in stream(10000):\n    model()";
    let machine = Machine::run(source, Settings { is_worker: true, ..SAMPLED });
    // Each window has 50 ms of cost, of which two thirds are measured.
    assert_eq!(machine.overhead_ns / 33_340_000, 4);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn an_optimisers_steps_are_all_counted_within_the_budget(
        steps in 1500..4000_u64,
        op_ns in 200_000..2_000_000_u64,
        cost_percent in 3..40_u64,
    ) {
        let cost_ns = op_ns * cost_percent / 100;
        let machine = Machine::run(&training(steps), Settings { op_ns, cost_ns, ..SAMPLED });
        prop_assert_eq!(counts(&machine).1, steps);
        prop_assert_eq!(machine.state.steps.finished(), steps);
        let after_first_window_ns = machine.overhead_ns - 10 * MODEL_OPS * cost_ns;
        prop_assert!(after_first_window_ns as f64 * 1.5 < machine.time_ns as f64 * 0.025);
    }
}
