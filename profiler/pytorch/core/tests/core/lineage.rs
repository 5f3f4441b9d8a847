//! Which ops repeat an earlier one, by lineage.

use dltop_trace::{EscapeKind, OpFlags, Scalar};
use proptest::prelude::*;

use crate::support::seeded;
use crate::tensors::Machine;

#[track_caller]
fn check(cases: &[(&str, &str)]) {
    for (program, expected) in cases {
        let machine = Machine::run(&format!("x = data; y = data; w = weight; {program}"));
        assert_eq!(machine.repeats(), *expected, "{program}");
    }
}

#[test]
fn the_same_op_on_the_same_values_is_a_repeat() {
    check(&[
        ("a = exp x; b = exp x", "b=a"),
        ("a = exp x; b = exp x; c = sin a; d = sin b", "b=a d=c"),
        ("a = add x 2; b = add x 2", "b=a"),
        ("a = add x wrapped:0.5; b = add x wrapped:0.5", "b=a"),
        ("v = t x; a = exp v; u = t x; b = exp u", "b=a"),
        ("v = t x; u = t v; a = exp x; b = exp u", "b=a"),
        ("c = clone x; a = exp x; b = exp c", "b=a"),
        ("a = dropout x 0; b = dropout x 0", "b=a"),
        ("a = batch_norm x y 0; b = batch_norm x y 0", "b=a"),
        ("a = exp w; b = exp w", "b=a"),
        ("a = exp x; step; b = exp x", "b=a"),
    ]);
}

#[test]
fn anything_that_can_change_the_result_makes_another_value() {
    check(&[
        ("a = exp x; b = exp y", ""),
        ("a = exp x; b = sin x", ""),
        ("a = add x y; b = add y x", ""),
        ("a = add x 1; b = add x 1.0", ""),
        ("a = add x 0.0; b = add x -0.0", ""),
        ("a = add x wrapped:1; b = add x wrapped:2", ""),
        ("a = exp x; v = t x; b = exp v", ""),
        ("a = exp x; x = add_ x 1; b = exp x", ""),
        ("a = exp x; v = t x; v = add_ v 1; b = exp x", ""),
        ("a = exp x; move x; b = exp x", ""),
        ("a = exp x; c = custom x; b = exp x", ""),
        ("a = exp y; c = batch_norm x y 1; b = exp y", ""),
        ("a = exp x; autocast; b = exp x; autocast; c = exp x", "c=a"),
    ]);
}

#[test]
fn an_op_that_cannot_be_compared_is_never_a_repeat() {
    check(&[
        ("a = dropout x 1; b = dropout x 1", ""),
        ("a = empty 4; b = empty 4", ""),
        ("a = add x generator; b = add x generator", ""),
        ("s = nested; a = exp s; b = exp s", ""),
        ("compiled; a = exp x; b = exp x", ""),
        ("tangents; a = exp x; b = exp x", ""),
    ]);
    assert!(Machine::run("s = nested; a = exp s").recorded.blind_spots.contains("nested"));
}

#[test]
fn a_result_is_forgotten_once_it_can_no_longer_replace_a_later_one() {
    check(&[
        ("a = exp w; backward a; b = exp w", ""),
        ("a = exp x; gap; b = exp x", ""),
        ("a = exp x; graph; b = exp x", ""),
        ("a = exp x; step; c = sin y; step; b = exp x", ""),
    ]);
}

#[test]
fn a_weight_becomes_a_leaf_once() {
    let machine = Machine::run("w = weight; a = exp w; b = sin w; c = exp a");
    let kinds = Vec::from_iter(machine.recorded.escapes.iter().map(|&(_, kind)| kind));
    assert_eq!(kinds, [EscapeKind::BecameLeaf]);
}

#[test]
fn wrapped_numbers_keep_their_place_among_the_scalars() {
    let machine = Machine::run("x = data; a = add x wrapped:0.5 3 wrapped:2.5 4");
    let expected = [
        (1, Scalar::Float(0.5)),
        (2, Scalar::Int(3)),
        (3, Scalar::Float(2.5)),
        (4, Scalar::Int(4)),
    ];
    assert_eq!(machine.outcomes[0].scalars, expected);
}

/// A statement on three variables, which all hold tensors.
fn statement() -> impl Strategy<Value = String> {
    let variable = || prop::sample::select(&["a", "b", "c"][..]);
    let forms = [
        "R = exp A",
        "R = sin A",
        "R = add A B",
        "R = add A 1",
        "R = clone A",
        "R = t A",
        "R = add_ A B",
        "R = dropout A 1",
        "R = custom A",
        "R = data",
        "R = weight",
        "step",
        "gap",
    ];
    (prop::sample::select(forms.to_vec()), variable(), variable(), variable())
        .prop_map(|(form, r, a, b)| form.replace('R', r).replace('A', a).replace('B', b))
}

fn run(statements: &[String], ending: &str) -> Machine {
    Machine::run(&format!("a = data; b = data; c = weight; {}; {ending}", statements.join("; ")))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_repeat_has_the_bytes_of_the_op_that_it_repeats(
        statements in prop::collection::vec(statement(), 0..80),
    ) {
        let machine = run(&statements, "");
        for op in &machine.outcomes {
            let first = machine.outcomes.iter().find(|it| it.id.as_value() == op.value).unwrap();
            prop_assert_eq!(op.bytes, first.bytes);
            prop_assert!(!op.flags.contains(OpFlags::REFUTED));
        }
    }

    #[test]
    fn after_any_program_a_pure_op_that_is_called_twice_is_a_repeat(
        statements in prop::collection::vec(statement(), 0..40),
    ) {
        let machine = run(&statements, "y = add a b; z = add a b");
        let [.., first, second] = &machine.outcomes[..] else { unreachable!() };
        prop_assert_eq!(first.value, second.value);
    }
}
