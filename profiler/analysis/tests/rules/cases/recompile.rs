use dltop_trace::{ActivityId, CountedSteps, StepCause};

use crate::check::{check, only_finding};
use crate::script::*;

const SIZE: &str = "tensor 'x' size mismatch at index 1. expected 4, actual 5";
const GRAD_MODE: &str = "GLOBAL_STATE changed: grad_mode";

#[test]
fn one_change_that_recompiles_two_regions_is_one_finding() {
    let summary = check(|| {
        let mut first = Compile::function().with_static_shapes();
        let mut second = Compile::function().with_static_shapes();
        for step in steps(6) {
            if step % 2 == 0 {
                for region in [&mut first, &mut second] {
                    region.again(&[SIZE]); // waste: recompile dynamic-shapes
                    region.backward();
                }
            }
            random(&[8, 16]).print();
        }
    });
    let finding = only_finding(&summary);
    let advice = finding.advice();
    assert!(advice.title.ends_with("in 2 steps, as the shape of `x` changes"), "{}", advice.title);
    assert!(advice.suggestion.contains("without `dynamic=False`"));
    // Each of two steps compiles four graphs, and five steps follow the warm-up.
    assert_eq!(finding.paid_ns, 8e9 / 5.0);
    assert!(finding.share > 0.99);
    assert_eq!(summary.processes[0].compiled.compilations.len(), 12);
}

#[test]
fn shapes_that_become_dynamic_and_modes_and_layers_are_left_alone() {
    check(|| {
        let (mut model, mut layer) = (Compile::function(), Compile::function());
        let mut scaled = Compile::function();
        for step in steps(9) {
            match step {
                0..=3 => model.again(&[SIZE]), // quiet: recompile
                4 => model.again(&[GRAD_MODE, SIZE]),
                5 => model.again(&["self.training == True", SIZE]),
                _ => {}
            }
            if step < 2 {
                (0..4).for_each(|_| layer.again(&["self.index == 1"])); // quiet: recompile
            }
            if step < 3 {
                scaled.again(&["scale == 0.5"]); // quiet: recompile
            }
            random(&[8, 16]).print();
        }
    });
}

#[test]
fn a_version_for_another_mode_does_not_hide_the_cause() {
    let summary = check(|| {
        let mut model = Compile::function();
        for _ in steps(6) {
            model.again(&[GRAD_MODE, "L['rate'] == 0.1"]); // waste: recompile pass-as-tensor
            random(&[8, 16]).print();
        }
    });
    assert!(only_finding(&summary).advice().suggestion.starts_with("make `rate` a tensor"));
}

#[test]
fn the_limit_is_a_finding_even_in_the_warm_up() {
    let summary = check(|| {
        let layer = Compile::function();
        for step in steps(3) {
            if step == 0 {
                layer.reach_the_limit("len(cache) == 7"); // waste: recompile manual
            }
            random(&[8, 16]).print();
        }
    });
    let finding = only_finding(&summary);
    assert!(finding.is_worth_showing() && !finding.has_cost());
    assert!(finding.advice().title.contains("runs uncompiled, as the length of `cache` changes"));
}

#[test]
fn steps_between_windows_count_with_their_compilations_though_not_timed() {
    let summary = check(|| {
        let mut model = Compile::function().with_static_shapes();
        model.again(&[]);
        for _ in steps(1) {
            random(&[8, 16]).print();
        }
        for (index, duration_ns) in [(1, Some(500_000_000)), (2, None), (3, Some(1_500_000_000))] {
            if index > 1 {
                model.again(&[SIZE]); // waste: recompile dynamic-shapes
            }
            count(|time| CountedSteps {
                index,
                steps: 1,
                duration_ns,
                activity: ActivityId(0),
                cause: StepCause::Explicit,
                stack: None,
                loop_line: None,
                thread: None,
                time,
            });
        }
    });
    // Three steps of half a second, and two compilations of one.
    assert_eq!(only_finding(&summary).share, 2.0 / 3.5);
}
