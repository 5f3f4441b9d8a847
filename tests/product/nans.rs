//! `--watch nan`, on programs of both kinds.

use std::collections::BTreeMap;

use dltop_examples::DEMOS;
use serde_json::Value;

use crate::runtime;
use crate::support::{Sandbox, line_of, list};

fn origins(report: &Value) -> Vec<Value> {
    list(&report["findings"]).iter().filter(|it| it["rule"] == "nan-origin").cloned().collect()
}

/// Each line that is marked so, with the rest of its comment.
fn marked<'a>(source: &'a str, mark: &str) -> BTreeMap<u64, &'a str> {
    let rest = |line: &'a str| Some(line.split_once(mark)?.1);
    (1..).zip(source.lines()).filter_map(|(number, line)| Some((number, rest(line)?))).collect()
}

#[track_caller]
fn agree_with_the_marks(findings: &[Value], source: &str) {
    let line = |place: &Value| place["line"].as_u64().unwrap();
    let titles: BTreeMap<_, _> =
        findings.iter().map(|it| (line(&it["sites"][0]), it["title"].as_str().unwrap())).collect();
    let expected = marked(source, " origin: ");
    assert!(titles.keys().eq(expected.keys()), "{titles:#?}\nand not {expected:#?}");
    for (line, words) in expected {
        assert!(titles[&line].contains(words), "{words:?} is not in {:?}", titles[&line]);
    }
    let firsts = findings.iter().map(|it| &it["nan"]["chain"][0]).filter(|op| !op.is_null());
    let firsts: BTreeMap<_, _> = firsts.map(|op| (line(&op["site"]), op["op"].as_str())).collect();
    for (line, op) in marked(source, " from: ") {
        assert_eq!(firsts.get(&line), Some(&Some(op)), "line {line} of {firsts:#?}");
    }
}

#[test]
fn pytorch_faults_are_found_and_their_look_alikes_are_not() {
    let (sandbox, source) = Sandbox::with_program("nans.py");
    sandbox
        .run("dltop record --watch nan --capture sampled -o t.dltrace -- python nans.py")
        .exits(0);
    agree_with_the_marks(&origins(&sandbox.report("t.dltrace")), &source);
    (sandbox.run("dltop report t.dltrace").exits(0))
        .prints("overflows f16 to inf")
        .prints("has no softmax")
        .prints("f64[3]: min -5, max 1.099");
}

#[test]
fn a_nan_from_unseen_code_is_called_that_unless_a_scaler_expects_it() {
    let (sandbox, source) = Sandbox::with_program("nans.py");
    let report = sandbox.report("--watch nan -- python nans.py unseen");
    let [found] = &origins(&report)[..] else { panic!("{:#}", report["findings"]) };
    assert_eq!(found["sites"][0]["line"], line_of(&source, "# alone:"));
    assert_eq!(found["nan"]["cause"], "unseen");
    assert!(report["blind_spots"].to_string().contains("complex"));
}

#[test]
fn the_same_on_the_runtime() {
    let sandbox = Sandbox::new();
    let report = |case: usize| {
        sandbox.report(&format!("--watch nan -- {}", runtime::command(&case.to_string())))
    };
    let findings: Vec<_> =
        (0..runtime::NANS.len()).flat_map(|case| origins(&report(case))).collect();
    agree_with_the_marks(&findings, runtime::SOURCE);
}

#[test]
fn the_demo_fails_a_check_until_it_is_mended() {
    let (sandbox, demo) = (Sandbox::new(), "dltop demo nan --train --steps 10");
    let source = DEMOS.iter().find(|demo| demo.name == "nan").unwrap().source;
    sandbox
        .run(&format!("dltop record --watch nan -o t.dltrace -- {demo}"))
        .prints("final loss NaN");
    let found = &origins(&sandbox.report("t.dltrace"))[0];
    assert_eq!(found["sites"][0]["line"], line_of(source, "weights.div("));
    let (first, inputs) = (&found["nan"]["chain"][0], list(&found["nan"]["op"]["inputs"]));
    assert_eq!(first["site"]["line"], line_of(source, "scores.exp()"));
    assert!(first["inputs"][0]["maximum"].as_f64().unwrap() > f64::from(f32::MAX).ln());
    assert!(inputs.iter().all(|input| input["nans"] == 0 && input["positive_infs"] != 0));
    for format in ["text", "markdown", "sarif", "junit", "github"] {
        let ran = sandbox.run(&format!("dltop check --format {format} t.dltrace"));
        ran.exits(1).prints("makes a NaN").omits("% of a step");
    }
    sandbox.run(&format!("dltop check --deny nan-origin -- {demo}")).exits(1);
    sandbox
        .run(&format!("dltop check --watch nan -- {demo} --fixed"))
        .exits(0)
        .prints("nan-origin");

    sandbox.run(&format!("dltop check -- {demo}")).exits(1).prints("the loss is NaN in step 5");
    // Without statistics a NaN may go unseen, which must not pass for there being none.
    sandbox.run(&format!("dltop record -o plain.dltrace -- {demo} --fixed")).exits(0);
    sandbox.run("dltop check --deny nan-origin plain.dltrace").exits(3).prints("--watch nan");
    sandbox.run("dltop report --watch nan plain.dltrace").refuses("--watch needs a command");
}

#[test]
fn a_nan_from_before_attaching_is_blamed_on_no_op() {
    let sandbox = Sandbox::new();
    let log = std::fs::File::create(sandbox.path("training.log")).unwrap();
    let job = sandbox.command("dltop demo nan --train").stdout(log).spawn();
    let job = crate::support::Running(job.unwrap());
    sandbox.logs("NaN");
    let ran = sandbox.run(&format!("dltop attach {} --watch nan --steps 3", job.0.id()));
    ran.exits(0).prints("was there before watching began").omits("makes a NaN");
}
