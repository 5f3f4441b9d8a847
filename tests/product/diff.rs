//! `dltop diff`: did the hoist pay?

use serde_json::Value;

use crate::support::{DEMO, Sandbox, list};

#[test]
fn it_shows_what_a_hoist_changed_and_warns_of_unlike_runs() {
    let (sandbox, _) = Sandbox::with_program("decoder.py");
    for form in ["plain", "fixed", "longer", "wider"] {
        sandbox.run(&format!("dltop record -o {form} -- python decoder.py --{form}")).exits(0);
    }
    let diff =
        |old, new| sandbox.run(&format!("dltop diff --format json {old} {new}")).exits(0).json();
    let changes = |diff: &Value| {
        list(&diff["findings"]).iter().map(|each| each["change"].clone()).collect::<Vec<_>>()
    };
    let calls = |diff: &Value, group: &str, name: &str| {
        let row = list(&diff[group])
            .iter()
            .find(|row| row["name"] == name)
            .unwrap_or_else(|| panic!("no {name}: {diff:#}"));
        [&row["old"], &row["new"]].map(|side| side["calls"].as_f64().unwrap())
    };

    let hoisted = diff("plain", "fixed");
    assert_eq!((changes(&hoisted), &hoisted["comparable"]), (vec!["gone".into(); 2], &true.into()));
    let [before, after] = calls(&hoisted, "by_op", "aten::linear");
    assert_eq!(before - after, 7.0);
    let [before, after] = calls(&hoisted, "by_line", "decoder.py: keys = self.key(memory)");
    assert!(after > 0.0 && before >= 7.0 * after, "{before} {after}");
    let [before, after] = calls(&hoisted, "by_module", "Decoder.key");
    assert!(after < before);
    for figure in ["allocations", "allocated_bytes", "peak_bytes"] {
        assert!(
            hoisted["totals"]["new"][figure].as_f64() < hoisted["totals"]["old"][figure].as_f64(),
            "{figure}"
        );
    }
    let spread =
        ["q1", "median", "q3"].map(|each| hoisted["step_ns"]["new"][each].as_f64().unwrap());
    assert!(spread[0] > 0.0 && spread.is_sorted());
    sandbox
        .run("dltop diff plain fixed")
        .exits(0)
        .prints("gone: repeated-op `linear` at decoder.py:")
        .prints("time, middle half");
    sandbox
        .run("dltop diff --format markdown fixed plain")
        .exits(0)
        .prints("- new: repeated-op")
        .prints("| by line |");

    assert_eq!(changes(&diff("plain", "longer")), ["changed"]);
    let same = diff("plain", "plain");
    assert!(
        changes(&same).is_empty()
            && list(&same["by_line"]).is_empty()
            && same["step_time_differs"] == false
    );

    sandbox
        .run("dltop diff plain wider")
        .prints("warning: most lines work on tensors of another size");
    sandbox.run(&format!("dltop record -o demo -- {DEMO}")).exits(0);
    sandbox
        .run("dltop diff plain demo")
        .prints("warning: the runs differ in their framework")
        .prints("different programs");
}

#[test]
fn it_compares_like_activities_however_many_steps_each_has() {
    let (sandbox, _) = Sandbox::with_program("validates.py");
    for (name, flags, steps) in [
        ("short", "", "8 3"),
        ("long", "", "20 30"),
        ("sampled", "--capture sampled ", "400 30"),
        ("none", "", "8 0"),
    ] {
        let command = format!("dltop record {flags}-o {name} -- python validates.py {steps}");
        sandbox.run(&command).exits(0);
    }
    for (other, is_comparable) in [("long", true), ("sampled", true), ("none", false)] {
        let diff = sandbox.run(&format!("dltop diff --format json short {other}")).exits(0).json();
        assert_eq!(diff["comparable"], is_comparable, "{other}: {}", diff["warnings"]);
        assert_eq!(diff["activity"]["new"]["kind"], "training");
        assert_eq!(diff["totals"]["old"]["calls"], diff["totals"]["new"]["calls"], "{other}");
        assert!(list(&diff["by_line"]).is_empty(), "{other}: {}", diff["by_line"]);
    }
    sandbox
        .run("dltop diff short none")
        .prints("compared: training at validates.py:")
        .prints("warning: the activities differ: only the old run has inference at validates.py:");
}
