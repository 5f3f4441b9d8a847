//! The account of a step's time, on real PyTorch. Each loop of the program is slow in one way alone,
//! so nothing here depends on how fast the machine is.

use serde_json::Value;

use crate::support::{Sandbox, line_of, list};
use crate::terminal::Terminal;

#[test]
fn each_kind_of_time_is_found_at_its_line_and_shown_everywhere() {
    let (sandbox, source) = Sandbox::with_program("time_kinds.py");
    let line = |mark| line_of(&source, mark);
    sandbox.run("dltop record -o t.dltrace -- python time_kinds.py").exits(0);
    let report = sandbox.run("dltop report --all --format json t.dltrace").exits(0).whole_json();

    let shares = |time: &Value| -> Vec<(f64, String)> {
        let kinds = time.as_object().unwrap().iter();
        kinds.map(|(kind, share)| (share.as_f64().unwrap(), kind.clone())).collect()
    };
    let sum: f64 = shares(&report["time"]).iter().map(|(share, _)| share).sum();
    assert!((sum - 1.0).abs() < 1e-6, "{}", report["time"]);
    for (function, kind) in [
        ("computes", "python"),
        ("sleeps", "other"),
        ("waits_for_the_gil", "python"),
        ("collects", "gc"),
        ("saves", "checkpoint"),
        ("loads", "input"),
    ] {
        let mut activities = list(&report["activities"]).iter();
        let time = &activities.find(|it| it["site"]["function"] == function).unwrap()["time"];
        let greatest = shares(time).into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        assert_eq!(greatest.1, kind, "{function}: {time}");
    }

    let details = |rule: &str, mark| {
        let is_there = |it: &&Value| list(&it["sites"]).iter().any(|at| at["line"] == line(mark));
        let mut of_rule = list(&report["findings"]).iter().filter(|it| it["rule"] == rule);
        let found = of_rule.find(is_there).unwrap_or_else(|| panic!("no {rule} at {mark}"));
        found["evidence"]["details"].clone()
    };
    assert_eq!(details("python-time", "# the busy line")["doing"], "running");
    assert_eq!(details("python-time", "# the sleep")["doing"], "sleeping");
    assert_eq!(details("gc-pause", "# the collection")["is_forced"], true);
    assert_eq!(details("slow-setting", "# the setting")["setting"], "anomaly-mode");
    assert_eq!(details("input-wait", "# the slow item")["has_workers"], true);
    assert!(details("checkpoint-stall", "# the checkpoint")["saves"].as_u64() >= Some(2));
    let holder = |it: &Value| it["evidence"]["details"]["gil_holder"]["line"].clone();
    assert!(list(&report["findings"]).iter().any(|it| holder(it) == line("# the holder")));

    let sleep = format!("time_kinds.py:{}", line("# the sleep"));
    sandbox
        .run("dltop export --format folded -o - t.dltrace")
        .prints(&format!("{sleep});sleeping "));
    sandbox.run("dltop export --format chrome -o - t.dltrace").prints(&format!("sleeping {sleep}"));
    sandbox.run("dltop check --deny gc-pause t.dltrace").exits(1);
    sandbox.run("dltop diff t.dltrace t.dltrace").prints("time, total of");

    let mut screen = Terminal::of_size(&sandbox, "dltop replay t.dltrace", 50, 160);
    screen.shows(&["the end", "verdict", "Costliest lines, of all steps"]);
    screen.after("4", &["of steps", "Its share of the steps"]);
    screen.lacks("200%");
    screen.after("6v", &["Flame graph", "of the steps", "other threads and workers"]);
    screen.after("1A", &["Show one activity"]);
    screen.after(
        &format!("/time_kinds.py:{}\r\r", line("# the sleep") - 2),
        &["waiting limits this run", "▲"],
    );
    screen.after("W", &["Step 17 took", &format!("more: sleeping at {sleep}")]);
    screen.after("G\r", &["Timeline: step 17", "outside ops, sampled", "sleeping"]);
}

#[test]
fn a_trace_without_samples_claims_nothing_of_python() {
    let sandbox = Sandbox::with_trace("decoder");
    let report = sandbox.report("t.dltrace");
    assert!(report["time"]["ops"].is_f64() && report["time"]["python"].is_null());
    assert!(report["lines"].is_null());
    sandbox.run("dltop report t.dltrace").prints("no samples explain the 38% between ops");
    sandbox.run("dltop check --deny python-time t.dltrace").exits(3);
}
