//! Which loop has the steps, and where each ends.

use dltop_trace::StepCause::{self, BareLoop, Loop, Optimizer};

use crate::loops::{MODEL_OPS, Machine, PLAIN, Settings};

/// Runs of equal steps: how many, their cause, and the line of their loop (0 for none).
type Runs = Vec<(usize, StepCause, u32)>;

fn steps(source: &str, settings: Settings) -> Runs {
    let machine = Machine::run(source, settings);
    let steps = machine.recorded.whole_steps().map(|end| (end.cause, end.loop_line.unwrap_or(0)));
    let steps = Vec::from_iter(steps);
    steps.chunk_by(PartialEq::eq).map(|run| (run.len(), run[0].0, run[0].1)).collect()
}

const TRAINING: &str = "\
for _ in range(5):
    model()
    backward()
    optimizer()";

const EPOCHS: &str = "\
for _ in range(2):
    for _ in stream(3):
        fetch()
        model()
        backward()
        optimizer()
    for _ in stream(2):
        model()";

const ACCUMULATION: &str = "\
for _ in range(3):
    for _ in range(4):
        model()
        backward()
    optimizer()";

const BY_HAND: &str = "\
for _ in range(2):
    for _ in range(3):
        model()
        backward()
        by_hand()";

const GENERATION: &str = "\
for _ in range(3):
    for _ in range(4):
        model()";

const UNREADABLE_NESTING: &str = "\
for _ in stream(3):
    compute()
    for _ in stream(4):
        model()";

const SET_UP: &str = "\
for _ in range(7):
    zeros()
for _ in range(3):
    compute()
for _ in range(4):
    model()
for _ in range(2):
    compute()";

const BACKGROUND_THREAD: &str = "\
background()
for _ in range(5):
    model()
    background()
    backward()
    optimizer()";

const ATTACHED: &str = "\
attach()
for _ in range(5):
    model()";

#[test]
fn each_shape_of_program_has_its_steps() {
    let epoch = [(3, Optimizer, 2), (2, Loop, 7)];
    for (source, expected) in [
        (TRAINING, vec![(5, Optimizer, 1)]),
        (EPOCHS, [epoch, epoch].concat()),
        // The innermost loop that holds both the backward pass and the update.
        (ACCUMULATION, vec![(3, Optimizer, 1)]),
        (BY_HAND, vec![(6, Optimizer, 2)]),
        // Only the iterators show these passes, as no op runs between two inner loops.
        (GENERATION, vec![(3, Loop, 1)]),
        (UNREADABLE_NESTING, vec![(3, Loop, 1)]),
        // A loop that computes nothing has no steps, nor has one that does less than an earlier one.
        (SET_UP, vec![(3, BareLoop, 3), (4, Loop, 5)]),
        (BACKGROUND_THREAD, vec![(5, Optimizer, 2)]),
        // The pass in which a recording begins is no step.
        (ATTACHED, vec![(4, Loop, 2)]),
    ] {
        assert_eq!(steps(source, PLAIN), expected, "{source}");
    }
}

#[test]
fn loops_that_only_prepare_for_the_model_leave_the_count() {
    assert_eq!(Machine::run(SET_UP, PLAIN).state.steps.finished(), 4);
}

#[test]
fn of_two_training_loops_the_outer_has_the_steps() {
    let adversarial = "\
for _ in range(4):
    for _ in range(3):
        model()
        backward()
        optimizer()
    model()
    backward()
    optimizer()";
    let machine = Machine::run(adversarial, PLAIN);
    assert_eq!(machine.state.steps.finished(), 4);
    assert_eq!(machine.recorded.steps.last().unwrap().loop_line, Some(1));
}

#[test]
fn without_source_steps_run_from_one_optimiser_step_to_the_next() {
    assert_eq!(steps(TRAINING, Settings { has_source: false, ..PLAIN }), [(4, Optimizer, 0)]);
}

#[test]
fn a_named_loop_alone_has_steps() {
    let named = |line| Settings { named_line: Some(line), ..PLAIN };
    assert_eq!(steps(GENERATION, named(3)), [(12, Loop, 2)]);
    assert_eq!(steps(EPOCHS, named(8)), [(4, Loop, 7)]);
    assert!(Machine::run(ATTACHED, named(1)).state.steps.missed_named_loop());
}

#[test]
fn a_loaders_worker_has_none() {
    assert_eq!(steps(TRAINING, Settings { is_worker: true, ..PLAIN }), []);
}

#[test]
fn a_step_carries_the_probes_time_within_it() {
    let machine = Machine::run(GENERATION, PLAIN);
    let overheads = Vec::from_iter(machine.recorded.whole_steps().map(|end| end.overhead_ns));
    let whole = 4 * MODEL_OPS * PLAIN.cost_ns;
    // The last step ends with its last op, before the time that recording that op takes.
    assert_eq!(overheads, [whole, whole, whole - PLAIN.cost_ns]);
}
