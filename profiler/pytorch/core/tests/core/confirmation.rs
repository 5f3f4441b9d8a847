//! When bytes are hashed, and what they confirm and refute.

use dltop_trace::EscapeKind;

use crate::tensors::Machine;

#[test]
fn bytes_confirm_or_refute_a_repeat_that_rests_on_shared_memory() {
    for (program, expected) in [
        // The first repeat makes its stack a suspect, the second is hashed, and the third compared.
        ("a = exp x; b = exp x; c = exp x; d = exp x", "b=a c=a d=a!"),
        ("a = exp n; b = exp n; c = exp n; d = exp n", "b=a? c=a? d=a!"),
        ("a = exp n; b = exp n; c = exp n; poke n; d = exp n", "b=a? c=a? d≠"),
        // A stack that has been refuted has no more repeats.
        ("a = exp n; b = exp n; c = exp n; poke n; d = exp n; e = exp n", "b=a? c=a? d≠"),
        // Doubt passes on to what is computed from a doubtful result.
        ("a = exp n; b = sin a; c = sin a", "c=b?"),
        ("a = exp x; export x; b = exp x", "b=a?"),
        ("graph; a = exp x; b = exp x", "b=a?"),
    ] {
        let machine = Machine::run(&format!("x = data; n = numpy; {program}"));
        assert_eq!(machine.repeats(), expected, "{program}");
    }
}

#[test]
fn a_hashed_result_that_changes_before_it_is_read_is_another_value() {
    let program = "x = data; a = exp x; b = exp x; c = exp x; d = sin a; POKE; e = sin c";
    assert_eq!(Machine::run(&program.replace("POKE", "")).repeats(), "b=a c=a e=d");
    let machine = Machine::run(&program.replace("POKE", "poke c"));
    assert_eq!(machine.repeats(), "b=a c=a");
    assert_eq!(machine.recorded.escapes, [(machine.outcomes[2].id, EscapeKind::Overwritten)]);
}

/// How many calls are hashed in each of 18 steps, when each repeats an op so many times.
fn hashed_calls(tensor: &str, calls: usize) -> Vec<usize> {
    let step = format!("{} step;", "a = exp x;".repeat(calls));
    let machine = Machine::run(&format!("x = {tensor}; {}", step.repeat(18)));
    let steps = machine.outcomes.chunks(calls);
    steps.map(|step| step.iter().filter(|op| op.was_hashed).count()).collect()
}

#[test]
fn the_steps_that_are_checked_depend_on_counts_alone() {
    // The second step has the first repeat. The next four are checked, and then every eighth.
    let expected = [0, 0, 1, 1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0];
    assert_eq!(hashed_calls("large", 1), expected);
    assert_eq!(hashed_calls("gpu", 1), expected);
    for small in ["data", "numpy"] {
        assert_eq!(hashed_calls(small, 1)[2..], [1; 16], "{small}");
    }
}

#[test]
fn a_stack_has_a_budget_in_each_step() {
    // 32 MiB are four tensors of 8 MiB, or sixteen results that are each copied twice from a GPU.
    assert_eq!(hashed_calls("large", 10)[..6], [4, 4, 4, 4, 4, 0]);
    assert_eq!(hashed_calls("gpu", 40)[..6], [16, 16, 16, 16, 16, 0]);
}
