//! Which activities a program has, and where each step ends.

use crate::loops::{MODEL_OPS, Machine, PLAIN, Settings};

/// Each program of `programs.txt`: what it is, its activities and its source.
pub fn programs() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    include_str!("programs.txt").split("\n== ").skip(1).map(|case| {
        let (title, source) = case.split_once('\n').unwrap();
        let (name, activities) = title.rsplit_once(": ").unwrap();
        (name, activities, source)
    })
}

fn program(name: &str) -> &'static str {
    programs().find(|(other, ..)| other.starts_with(name)).unwrap().2
}

fn activities(source: &str, settings: Settings) -> String {
    let machine = Machine::run(source, settings);
    assert!(!machine.recorded.has_joined_outside, "{source}");
    machine.activities()
}

#[test]
fn each_shape_of_program_has_its_activities() {
    let found =
        programs().map(|(name, expected, source)| (name, expected, activities(source, PLAIN)));
    let wrong = Vec::from_iter(found.filter(|(_, expected, found)| expected != found));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_pass_in_which_a_recording_begins_is_no_step() {
    let attach = |source: &str, at: &str, run: u32| {
        let line = source.lines().find(|line| line.contains(at)).unwrap();
        let margin = &line[..line.len() - line.trim_start().len()];
        let once = format!("{margin}if once({run}):\n{margin}    attach()\n{line}");
        activities(&source.replacen(line, &once, 1), PLAIN)
    };
    assert_eq!(attach(program("a training loop"), "backward", 4), "training@1×15");
    // In an epoch's last batch, in its validation, and in a decoder's loop.
    assert_eq!(attach(program("epochs with"), "backward", 11), "inference@9×15 training@2×24");
    assert_eq!(attach(program("epochs with"), "infer", 1), "inference@7×13 training@2×24");
    assert_eq!(attach(program("a decoder's"), "model", 5), "training@2×28");
    // The next prompt shows that its tokens are no steps.
    assert_eq!(attach(program("generation"), "infer", 0), "inference@1×12");
}

#[test]
fn without_source_steps_run_from_one_optimiser_step_to_the_next() {
    let settings = Settings { has_source: false, ..PLAIN };
    assert_eq!(activities(program("a training loop"), settings), "training@0×19");
    assert_eq!(activities(program("a decoder's"), settings), "training@0×29");
}

#[test]
fn a_named_loop_alone_has_steps() {
    let named = |line| Settings { named_line: Some(line), ..PLAIN };
    assert_eq!(activities(program("generation"), named(3)), "inference@2×56");
    assert_eq!(activities(program("epochs with"), named(8)), "inference@7×15");
    assert_eq!(activities(program("epochs with"), named(1)), "training@1×3");
    assert!(
        Machine::run(program("loops that only"), named(1))
            .state
            .steps
            .missed_named_step()
            .is_some()
    );
}

#[test]
fn a_loaders_worker_has_none() {
    assert_eq!(activities(program("a training loop"), Settings { is_worker: true, ..PLAIN }), "");
}

#[test]
fn each_test_is_marked_and_a_fixture_is_not() {
    let tests = Machine::run(program("tests"), PLAIN).recorded.tests;
    let names = Vec::from_iter(tests.iter().map(|name| name.as_deref().unwrap_or("end")));
    assert_eq!(names.join(" "), "test_1 end test_2 end test_3 end test_4 end");
}

#[test]
fn a_step_has_its_own_time_and_carries_the_probes() {
    let steps = Machine::run(program("generation"), PLAIN).recorded.steps;
    // The first is joined from four. The last ends with its last op, before that op is recorded.
    for (index, step) in steps.iter().enumerate() {
        assert_eq!(step.duration_ns, Some(4 * MODEL_OPS * PLAIN.op_ns));
        let recorded_ops = 4 * MODEL_OPS - u64::from(index + 1 == steps.len());
        assert_eq!(step.overhead_ns, recorded_ops * PLAIN.cost_ns);
    }
}

#[test]
fn a_request_takes_no_time_that_it_waits_for_the_next() {
    let steps = Machine::run(program("requests that overlap"), PLAIN).recorded.steps;
    assert!(
        steps.iter().all(|it| it.is_captured && it.duration_ns == Some(MODEL_OPS * PLAIN.op_ns))
    );
}

#[test]
fn an_update_outside_the_loop_over_small_batches_belongs_to_the_last_of_them() {
    let source = "\
for _ in range(1):
  for _ in range(100):
    compute()
    for _ in range(2):
        model()
        backward()
    by_hand()
    by_hand()";
    let steps = Machine::run(source, PLAIN).recorded.steps;
    let ops = steps.iter().map(|step| step.duration_ns.unwrap() / PLAIN.op_ns - MODEL_OPS - 2);
    assert_eq!(Vec::from_iter(ops), [vec![0, 2], [1, 2].repeat(99)].concat());
}
