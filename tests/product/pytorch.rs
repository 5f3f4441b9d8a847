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
