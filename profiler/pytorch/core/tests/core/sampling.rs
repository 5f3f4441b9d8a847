//! Which steps are captured, and how the others are counted.

use proptest::prelude::*;

use crate::loops::{MODEL_OPS, Machine, PLAIN, Settings};
use crate::steps::programs;
use crate::support::{Step, seeded};

const SAMPLED: Settings =
    Settings { allow_sampling: true, op_ns: 1_000_000, cost_ns: 375_000, ..PLAIN };

fn training(steps: u64) -> String {
    format!("for _ in stream({steps}):\n    model()\n    backward()\n    optimizer()")
}

/// The number of steps that were captured, and of all that were counted.
fn counts(machine: &Machine) -> (usize, usize) {
    let steps = &machine.recorded.steps;
    (steps.iter().filter(|step| step.is_captured).count(), steps.len())
}

/// The number of whole steps in each window.
fn windows(machine: &Machine) -> Vec<usize> {
    let runs = machine.recorded.steps.chunk_by(|a, b| a.is_captured == b.is_captured);
    runs.filter(|run| run[0].is_captured).map(<[Step]>::len).collect()
}

#[test]
fn the_first_window_has_ten_steps_and_the_others_three() {
    assert_eq!(windows(&Machine::run(&training(400), SAMPLED)), [10, 3, 3]);
}

#[test]
fn nothing_is_left_out_if_a_viewer_wants_all_or_recording_is_cheap() {
    for settings in [
        Settings { allow_sampling: false, ..SAMPLED },
        Settings { cost_ns: 10_000, ..SAMPLED },
        Settings { op_ns: 1000, cost_ns: 1000, ..SAMPLED },
    ] {
        assert_eq!(counts(&Machine::run(&training(500), settings)), (500, 500));
    }
}

#[test]
fn steps_between_windows_are_timed_truly() {
    let steps = Machine::run(&training(400), SAMPLED).recorded.steps;
    let times = Vec::from_iter(steps.iter().filter_map(|step| step.duration_ns));
    assert!(times.len() > 390 && times.iter().all(|&it| it == (MODEL_OPS + 2) * SAMPLED.op_ns));
}

#[test]
fn steps_that_no_call_marks_are_counted_by_their_iterator_or_estimated() {
    let nested = "for _ in range(40):\n    for _ in range(4):\n        model()\n        backward()\n        \
                  optimizer()\n    for _ in range(50):\n        functional()";
    for (source, expected, is_estimated) in [
        ("for _ in range(2000):\n    functional()", 1984..=2000, false),
        ("for _ in stream(2000):\n    functional()", 1960..=2040, true),
        (nested, 2120..=2200, true),
        (
            "for _ in stream(500):\n    compute()\n    for _ in stream(4):\n        infer()",
            490..=510,
            true,
        ),
    ] {
        let machine = Machine::run(source, Settings { cost_ns: 250_000, ..SAMPLED });
        let (captured, counted) = counts(&machine);
        assert!(
            captured < 300 && expected.contains(&counted),
            "{captured} of {counted}:\n{source}"
        );
        assert_eq!(machine.recorded.blind_spots.contains("estimated"), is_estimated, "{source}");
    }
}

#[test]
fn an_activity_that_begins_between_windows_gets_one_at_once() {
    let source = format!("{}\nfor _ in range(12):\n    infer()", training(30));
    assert_eq!(windows(&Machine::run(&source, SAMPLED)), [10, 10]);
}

#[test]
fn a_handlers_call_before_its_loop_begins_no_window() {
    let source = "\
for _ in range(500):
    with request(1):
        infer()
        for _ in range(6):
            infer()";
    let machine = Machine::run(source, SAMPLED);
    assert!(matches!(counts(&machine), (..100, 3000)), "{:?}", counts(&machine));
}

#[test]
fn a_new_viewer_gets_a_first_window_at_once() {
    let source = "\
for _ in stream(2):
    viewer()
    for _ in stream(50):
        model()
        backward()
        optimizer()";
    assert_eq!(windows(&Machine::run(source, SAMPLED)), [10, 10]);
}

#[test]
fn a_worker_is_sampled_by_what_its_ops_cost() {
    let source = "for _ in stream(10000):\n    model()";
    let settings = Settings { is_worker: true, op_ns: 100_000, cost_ns: 20_000, ..SAMPLED };
    // Each window has 50 ms of cost, and they are 7.1 s apart in a run of 16 s.
    assert_eq!(Machine::run(source, settings).overhead_ns / 50_000_000, 3);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn windows_keep_within_their_budget(
        steps in 1500..4000_u64,
        op_ns in 200_000..2_000_000_u64,
        cost_percent in 3..40_u64,
    ) {
        let cost_ns = op_ns * cost_percent / 100;
        let machine = Machine::run(&training(steps), Settings { op_ns, cost_ns, ..SAMPLED });
        prop_assert_eq!(counts(&machine).1 as u64, steps);
        let first_window_ns = windows(&machine)[0] as u64 * MODEL_OPS * cost_ns;
        prop_assert!(machine.overhead_ns - first_window_ns < machine.time_ns * 12 / 1000);
    }

    /// These costs put the edges of windows anywhere in the programs.
    #[test]
    fn sampling_finds_the_same_activities_and_steps(
        op_ns in 500_000..40_000_000_u64,
        cost_percent in 2..12_u64,
    ) {
        let settings = Settings { op_ns, cost_ns: op_ns * cost_percent / 100, ..SAMPLED };
        let is_marked = |name: &str| !["no mod", "cannot be read"].iter().any(|it| name.contains(it));
        for (name, expected, source) in programs().filter(|it| is_marked(it.0)) {
            prop_assert_eq!(Machine::run(source, settings).activities(), expected, "{}", name);
        }
    }
}

#[test]
fn short_calls_in_an_inner_loop_lose_no_step_though_the_iterator_is_seldom_read() {
    let source = "for _ in range(3000):\n    for _ in range(20):\n        infer()";
    let machine = Machine::run(source, Settings { op_ns: 2000, cost_ns: 2000, ..SAMPLED });
    assert!(matches!(counts(&machine), (..200, 3000)), "{:?}", counts(&machine));
}

#[test]
fn a_step_that_is_held_up_as_a_window_ends_loses_none_after_it() {
    let source = |at: u64| {
        format!(
            "for _ in stream(3000):\n    for _ in range(3):\n        infer()\n        \
             if once({at}):\n            stall()"
        )
    };
    let settings = Settings { op_ns: 2000, cost_ns: 20_000, ..SAMPLED };
    let last_captured = windows(&Machine::run(&source(9000), settings))[0] as u64 - 1;
    let machine = Machine::run(&source(3 * last_captured + 1), settings);
    assert!(matches!(counts(&machine), (..200, 3000)), "{:?}", counts(&machine));
}
