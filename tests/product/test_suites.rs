//! `dltop check -- pytest`: each test is judged alone, and can be suppressed by name.

use serde_json::Value;

use crate::support::{Ran, Sandbox, in_repository, line_of, list};

const SUITE: &str = include_str!("../programs/suite.py");
const PYTEST: &str = "python -m pytest -q -p no:cacheprovider";

const SHORT: &str = "tests/test_model.py::TestDecoder::test_length[<b>&|*::{0}%0A]";
const LONG: &str = "tests/test_model.py::TestDecoder::test_length[long]";
const TWICE: &str = "tests/test_model.py::test_deterministic";

/// A checkout with this suite, and its trace as `t.dltrace`.
fn recorded(suite: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("tests/test_model.py", suite);
    sandbox.run(&format!("dltop record -o t.dltrace -- {PYTEST}")).exits(0);
    sandbox
}

fn check(sandbox: &Sandbox, arguments: &str) -> Value {
    sandbox.run(&format!("dltop check --format json {arguments}")).json()
}

fn failing(report: &Value) -> Vec<&str> {
    assert_ne!(report["check"]["status"], 3, "{}", report["check"]);
    let failed = list(&report["check"]["budgets"]).iter().filter(|it| it["passed"] == false);
    let mut tests: Vec<_> = failed.map(|budget| budget["test"].as_str().unwrap()).collect();
    tests.sort_unstable();
    tests.dedup();
    tests
}

#[test]
fn each_test_is_judged_alone_and_named_in_every_format() {
    let sandbox = recorded(SUITE);
    for (flags, tests) in [
        ("--no-config", &[SHORT, LONG, TWICE][..]),
        ("--max-redundant-ops 7", &[LONG]),
        ("--max-wasted-share repeated-op=0", &[SHORT, LONG, TWICE]),
        ("--max-peak-bytes 2MiB", &[SHORT, LONG]),
        ("--max-allocated-bytes 4MiB", &[LONG]),
        ("--max-allocations 70", &[LONG]),
        ("--max-redundant-ops 15", &[]),
    ] {
        assert_eq!(failing(&check(&sandbox, &format!("{flags} t.dltrace"))), tests, "{flags}");
    }
    sandbox
        .run("dltop check --max-allocated-bytes 4MiB t.dltrace")
        .prints(&format!("tests/test_model.py:{} (4.0 MiB)", line_of(SUITE, "# the keys")))
        .prints("measured over 10 tests, each test alone")
        .prints("check failed in 1 test");

    for format in ["text", "json", "markdown", "sarif", "junit", "github"] {
        let flags = "--deny repeated-op --max-peak-bytes 2MiB";
        let ran = sandbox.run(&format!("dltop check {flags} --format {format} t.dltrace")).exits(1);
        sandbox.write(&format!("check.{format}"), ran.out);
    }
    sandbox.write("read.py", include_str!("../programs/read_suite_formats.py"));
    let mut reader = sandbox.command("python read.py");
    reader.arg(in_repository("docs/report.schema.json")).args([SHORT, LONG, TWICE]);
    Ran::of(&mut reader).exits(0).prints("all read");

    sandbox.run("dltop report t.dltrace").prints(", 10 tests").prints("and 3 more");
    let all = sandbox.run("dltop report --all t.dltrace").out;
    assert_eq!(all.matches("::test_shapes[").count(), 6, "{all}");
}

#[test]
fn a_pattern_suppresses_a_test_and_leaves_its_finding_to_the_others() {
    let sandbox = recorded(SUITE);
    let deny = |flags: &str| check(&sandbox, &format!("--deny repeated-op {flags}t.dltrace"));
    for (text, tests) in [
        ("ignore = ['test_model.py::test_deterministic']", &[SHORT, LONG][..]),
        ("ignore = ['::test_det*', '::test_length[long]']", &[SHORT]),
        ("ignore = ['tests/test_model.py::TestDecoder']", &[TWICE]),
        ("rules.repeated-op.ignore = ['::test_length']", &[TWICE]),
        ("rules.dead-result.ignore = ['::test_length']", &[SHORT, LONG, TWICE]),
    ] {
        sandbox.write("dltop.toml", text);
        assert_eq!(failing(&deny("")), tests, "{text}");
    }
    sandbox.write("dltop.toml", "");

    let of_decoder = |report: &Value, key: &str| {
        let is_it = |it: &&Value| {
            it["rule"] == "repeated-op" && it["sites"][0]["line"] == line_of(SUITE, "# the keys")
        };
        list(&report[key]).iter().find(is_it).unwrap().clone()
    };
    let both = of_decoder(&deny(""), "findings");
    assert_eq!(list(&both["tests"]).len(), 2);
    for (ignored, left, ops) in [(LONG, SHORT, 7.0), (SHORT, LONG, 15.0)] {
        let report = deny(&format!("--ignore-test {ignored} "));
        let [open, suppressed] = ["findings", "suppressed"].map(|key| of_decoder(&report, key));
        assert_eq!([list(&open["tests"]), list(&suppressed["tests"])], [[left], [ignored]]);
        assert_eq!(open["per_step"]["redundant_ops"], ops);
        assert_eq!(open["activity"]["test"], left);
        assert_eq!(open["fingerprint"], both["fingerprint"]);
    }

    let peak = "dltop check --max-peak-bytes 2MiB --ignore-test TestDecoder t.dltrace";
    sandbox.run(peak).exits(0).omits("unused");
    sandbox
        .run("dltop report --ignore-test test_length --ignore-test ::test_gone t.dltrace")
        .omits("= tests:")
        .prints("no test that ran an op matches `::test_gone`");
    sandbox.write("dltop.toml", "rules.repeated-op.ignore = ['::test_shapes']");
    sandbox.run("dltop check t.dltrace").prints("no finding is in `::test_shapes`");
    sandbox.write("dltop.toml", "ignore = ['::']");
    sandbox.run("dltop check t.dltrace").refuses("a pattern must name a test");
}

#[test]
fn a_comment_at_a_test_s_definition_covers_that_test() {
    let comment = "# dltop: ignore[repeated-op]";
    let suite = SUITE
        .replace("def test_deterministic():", &format!("def test_deterministic():  {comment}"))
        .replace("class TestDecoder:\n", &format!("class TestDecoder:\n    {comment}\n"))
        .replace("def test_shapes", &format!("{comment}\ndef test_shapes"))
        + "\n\nclass TestInherits(TestDecoder):\n    pass\n"
        + "\n\nclass TestOther:\n    def test_length(self):\n        decode(4)\n";
    let report = check(&recorded(&suite), "--deny repeated-op t.dltrace");
    assert_eq!(failing(&report), ["tests/test_model.py::TestOther::test_length"]);
    assert_eq!(list(&report["unused_suppressions"]).len(), 1);
}

#[test]
fn a_baseline_holds_however_many_tests_reach_a_line_and_wherever_they_run() {
    let sandbox = recorded(SUITE);
    sandbox.run("dltop check --write-baseline base.toml t.dltrace").exits(0);
    let more = "\n\n@pytest.mark.parametrize('length', [3, 16, 17])\n\
                def test_more(length):\n    decode(length)\n";
    sandbox.write("tests/test_model.py", format!("{SUITE}{more}"));
    sandbox.run(&format!("dltop record -o t.dltrace -- {PYTEST} -n 2")).exits(0);
    let report = check(&sandbox, "--baseline base.toml t.dltrace");
    assert_eq!(failing(&report), ["tests/test_model.py::test_more[17]"]);

    let workers = list(&report["processes"]).iter().filter(|it| it["steps"] != 0);
    assert_eq!(workers.count(), 2);
    assert_eq!(list(&report["activities"]).len(), 14);
    // Only one of the workers has the test with steps enough for these rules.
    let flags = "--deny step-invariant --deny memory-growth t.dltrace";
    sandbox.run(&format!("dltop check {flags}")).exits(0).prints("measured over 13 tests");
}

#[test]
fn a_thousand_tests_that_share_their_waste_have_one_finding() {
    let many = "\n\n@pytest.mark.parametrize('case', range(1000))\n\
                def test_many(case):\n    x = torch.randn(4)\n    assert x.exp().equal(x.exp())\n";
    let sandbox = recorded(&format!("import pytest\nimport torch\n{many}"));
    let report = check(&sandbox, "--deny repeated-op --max-peak-bytes 1 t.dltrace");
    assert_eq!(failing(&report).len(), 1000);
    assert_eq!(list(&report["findings"]).len(), 1);
    let text = sandbox.run("dltop report t.dltrace").prints("and 992 more").out;
    assert!(text.lines().count() < 60, "{text}");
}
