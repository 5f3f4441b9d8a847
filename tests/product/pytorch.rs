//! The probe, in unmodified PyTorch programs.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Ran, Sandbox, line_of, list};

/// Each finding's rule, its lines and its loop.
fn findings(report: &Value) -> BTreeSet<(String, Vec<usize>, Option<usize>)> {
    let line = |place: &Value| place["line"].as_u64().map(|line| line as usize);
    let describe = |finding: &Value| {
        let lines: BTreeSet<_> = list(&finding["sites"]).iter().filter_map(line).collect();
        (
            finding["rule"].as_str().unwrap().to_owned(),
            Vec::from_iter(lines),
            line(&finding["loop"]),
        )
    };
    list(&report["findings"])
        .iter()
        .filter(|finding| finding["deliberate"] == false)
        .map(describe)
        .collect()
}

#[test]
fn both_rules_name_the_line_and_the_loop_and_the_mended_form_is_quiet() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    let line = |mark| line_of(&source, mark);
    let report = sandbox.report("-- python decoder.py");
    let expected = [
        ("repeated-op".to_owned(), vec![line("# the keys")], Some(line("for _ in range(LENGTH)"))),
        (
            "step-invariant".to_owned(),
            vec![line("# the positions")],
            Some(line("for _ in range(STEPS)")),
        ),
    ];
    assert_eq!(findings(&report), expected.into());
    assert_eq!((&report["steps"], &report["complete"]), (&12.into(), &true.into()));
    assert!(report["findings"][0]["evidence"]["confirmed_steps"].as_u64() > Some(0));
    assert!(
        report["totals"]["allocations"].as_u64() > Some(0)
            && report["totals"]["cache_hits"].is_null()
    );
    sandbox.run("dltop check --max-redundant-ops 0 -- python decoder.py --fixed").exits(0);
}

#[test]
fn work_that_only_looks_repeated_is_left_alone() {
    let (sandbox, source) = Sandbox::with_program("look_alikes.py");
    let report = sandbox.report("-- python look_alikes.py");
    // The one true repeat shows that the rules were at work.
    let lines: Vec<_> = findings(&report).into_iter().flat_map(|(_, lines, _)| lines).collect();
    assert_eq!(lines, [line_of(&source, "# truly repeated")]);
    assert!(list(&report["findings"]).iter().any(|finding| finding["deliberate"] == true));
}

#[test]
fn watching_changes_no_bit() {
    let (sandbox, _) = Sandbox::with_program("every_kind.py");
    sandbox.write("theirs/sitecustomize.py", "print('their sitecustomize ran')");
    let run =
        |line| Ran::of(sandbox.command(line).env("PYTHONPATH", sandbox.path("theirs"))).exits(0);
    let (plain, watched) =
        (run("python every_kind.py"), run("dltop record -o t.dltrace -- python every_kind.py"));
    assert_eq!(watched.prints("their sitecustomize ran").prints("digest").out, plain.out);
    let report = sandbox.report("t.dltrace");
    assert!(
        report["complete"] == true && report["totals"]["ops"].as_u64() > Some(1000),
        "{}",
        report["flaws"]
    );
    assert!(report["blind_spots"].to_string().contains("sparse"));
}

#[test]
fn steps_and_workers_are_found_in_a_loop_over_epochs() {
    let (sandbox, source) = Sandbox::with_program("epochs.py");
    for method in ["fork", "spawn"] {
        let report = sandbox.report(&format!("-- python epochs.py {method}"));
        let roles: Vec<_> =
            list(&report["processes"]).iter().map(|process| &process["role"]).collect();
        assert_eq!(roles, ["main", "worker", "worker"]);
        assert_eq!((&report["steps"], &report["complete"]), (&8.into(), &true.into()), "{method}");
        let lines: Vec<_> = findings(&report).into_iter().flat_map(|(_, lines, _)| lines).collect();
        assert_eq!(lines, [line_of(&source, "hann_window")]);
    }
}

/// Checks a shape's steps, and that its findings are exactly the marked ones. Gives their advice.
#[track_caller]
fn advice_for(shape: &str, steps: u64) -> String {
    let (sandbox, source) = Sandbox::with_program("shapes.py");
    let report = sandbox.report(&format!("-- python shapes.py {shape}"));
    assert_eq!((&report["steps"], &report["complete"]), (&steps.into(), &true.into()));

    let body = source.lines().zip(1..).skip(line_of(&source, &format!("def {shape}(")));
    let body = body.take_while(|(line, _)| !line.starts_with("def "));
    let marked = body.filter_map(|(line, number)| {
        let name = line.split_once("# waste: ")?.1;
        Some((number, Some(line_of(&source, &format!("# above: {name}")))))
    });
    let found = findings(&report)
        .into_iter()
        .flat_map(|(_, lines, the_loop)| lines.into_iter().map(move |line| (line, the_loop)));
    assert_eq!(found.collect::<BTreeSet<_>>(), marked.collect());
    list(&report["findings"]).iter().map(|finding| finding["suggestion"].to_string()).collect()
}

#[test]
fn nested_loops_with_no_op_between_them_are_told_apart() {
    assert!(advice_for("pairs", 12).contains("its 3 distinct results"));
}

#[test]
fn steps_are_found_without_an_optimiser_with_two_and_beside_a_pool() {
    advice_for("by_hand", 10);
    advice_for("adversarial", 7);
    advice_for("pooled", 5);
}

#[test]
fn advice_says_when_a_line_cannot_be_moved_as_it_stands() {
    let advice = advice_for("partly", 6);
    assert!(
        advice.contains("only the `linear` inside this call")
            && advice.contains("a name of its own"),
        "{advice}"
    );
}

#[test]
fn a_validation_loop_does_not_water_a_budget_down() {
    let (sandbox, _) = Sandbox::with_program("shapes.py");
    let ran = sandbox.run("dltop check --max-redundant-ops 2 -- python shapes.py validated");
    ran.exits(1).prints("redundant ops per step: 3, limit 2");
}

#[test]
fn the_step_loop_can_be_named() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    let named = |line| {
        sandbox.report(&format!("--capture all --step decoder.py:{line} -- python decoder.py"))
    };
    assert_eq!(named(line_of(&source, "for _ in range(LENGTH)"))["steps"], 12 * 8);
    assert!(named(1)["blind_spots"].to_string().contains("no op ran in a loop at"));
}
