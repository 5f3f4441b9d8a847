//! The step of the GitHub action that records and checks, with the files that a runner gives it.

use std::path::Path;

use serde_json::Value;

use crate::support::{DEMO, DLTOP, Ran, Sandbox, in_repository};

/// How the step ended, its summary, and its SARIF if it offers any.
fn step(command: &str, arguments: [&str; 2]) -> (Ran, String, Option<Value>) {
    let sandbox = Sandbox::new();
    sandbox.write("my budgets.toml", "max-redundant-ratio = 1");
    let path = format!("{}:/usr/bin:/bin", Path::new(DLTOP).parent().unwrap().display());
    let mut step = sandbox.command("bash");
    step.arg(in_repository("scripts/action/check")).arg(command).args(arguments).env("PATH", path);
    step.env("RUNNER_TEMP", sandbox.path("")).env("GITHUB_OUTPUT", sandbox.path("outputs"));
    let ran = Ran::of(step.env("GITHUB_STEP_SUMMARY", sandbox.path("summary")));

    let outputs = sandbox.read("outputs");
    assert!(outputs.contains(&format!("status={}\n", ran.status.code().unwrap())), "{ran:?}");
    let sarif = outputs.lines().find_map(|line| line.strip_prefix("sarif="));
    let sarif = sarif.map(|path| serde_json::from_str(&sandbox.read(path)).unwrap());
    (ran, sandbox.read("summary"), sarif)
}

#[test]
fn waste_fails_the_job_and_is_shown_in_each_place() {
    let (ran, summary, sarif) = step(DEMO, ["", "--watch nan"]);
    ran.exits(1).prints("::error file=");
    assert!(summary.starts_with("## dltop: check failed"), "{summary}");
    assert_eq!(sarif.unwrap()["runs"][0]["results"][0]["ruleId"], "repeated-op");
}

#[test]
fn arguments_are_quoted_as_in_a_shell() {
    let (ran, summary, sarif) =
        step(&format!("true\n{DEMO}"), ["--config \\\n'my budgets.toml'", ""]);
    ran.exits(0);
    assert!(summary.starts_with("## dltop: check passed") && sarif.is_some(), "{summary}");
}

#[test]
fn a_failed_command_fails_the_job_and_closes_no_alert() {
    let (ran, summary, sarif) = step(&format!("{DEMO} --fixed; false | cat; true"), ["", ""]);
    ran.exits(3);
    assert!(summary.contains("no verdict") && sarif.is_none(), "{summary}");
}

#[test]
fn wrong_arguments_are_refused_before_the_command_runs() {
    let wrong = ["--bogus", "--deny 'open", "--watch nan", "--help"].map(|it| [it, ""]);
    for arguments in wrong.into_iter().chain([["", "--bogus"]]) {
        let (ran, _, sarif) = step("echo it ran", arguments);
        ran.exits(2).prints("::error::dltop cannot use the input").omits("it ran");
        assert!(sarif.is_none());
    }
}
