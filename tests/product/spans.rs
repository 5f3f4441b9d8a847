//! A Rust program with `tracing` spans of its own, and no use of the runtime.

#[path = "../programs/spans.rs"]
mod programs;

use std::fs::File;

use serde_json::{Value, json};

use self::programs::{SOURCE, command};
use crate::support::{Running, Sandbox, line_of, list};
use crate::terminal::Terminal;

fn report(case: &str) -> Value {
    Sandbox::new().report(&format!("-- {}", command(case)))
}

/// Each span's path and calls, in the order of the paths.
fn calls(report: &Value) -> Vec<(&str, u64)> {
    let spans = list(&report["spans"]).iter();
    let mut calls: Vec<_> =
        spans.map(|it| (it["path"].as_str().unwrap(), it["calls"].as_u64().unwrap())).collect();
    calls.sort();
    calls
}

fn find<'a>(rows: &'a Value, key: &str, name: &str) -> &'a Value {
    list(rows).iter().find(|row| row[key] == name).unwrap_or_else(|| panic!("no {name}: {rows}"))
}

#[test]
fn spans_are_timed_by_name_nesting_and_line_and_nothing_is_claimed_of_tensors() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("dltop record -o t.dltrace -- {}", command("model"))).exits(0);
    let report = sandbox.report("t.dltrace");
    assert_eq!(calls(&report), [("block", 18), ("block.linear", 36), ("linear", 6)]);
    assert_eq!(find(&report["ops"], "name", "linear")["calls"], 42);
    let span = |path| find(&report["spans"], "path", path);
    for (path, mark) in [("block", "// the block"), ("linear", "// the head")] {
        assert_eq!(span(path)["site"]["line"], line_of(SOURCE, mark));
    }
    let time = |path, kind: &str| span(path)[kind].as_u64().unwrap();
    let inside = time("block.linear", "inclusive_ns");
    assert_eq!(time("block", "inclusive_ns"), time("block", "self_ns") + inside);
    assert_eq!(find(&report["ops"], "name", "block")["self_ns"], time("block", "self_ns"));

    let unknown = ["redundant_ops", "cache_hits", "allocations", "gpu_kernels", "gpu_kernel_ns"];
    assert!(unknown.iter().all(|total| report["totals"][total].is_null()), "{report}");
    assert_eq!((&report["complete"], &report["findings"]), (&json!(true), &json!([])));
    assert_eq!(report["processes"][0]["framework"], "tracing spans");
    assert!(report["blind_spots"][0].as_str().unwrap().contains("no rule can see its tensors"));
    for limit in ["", "--max-allocations 9 ", "--deny input-wait ", "--max-wasted-share 1 "] {
        sandbox.run(&format!("dltop check {limit}t.dltrace")).exits(3).prints("no verdict");
    }
    let line = format!("spans.rs:{}", line_of(SOURCE, "// its projection"));
    let text = sandbox.run("dltop report t.dltrace").exits(0);
    text.prints("\n  linear ").prints(&line).omits("nothing worth hoisting");

    sandbox.run("dltop export --format folded -o t.folded t.dltrace").exits(0);
    let weight = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    let folded: u64 = sandbox.read("t.folded").lines().map(weight).sum();
    assert_eq!(folded, time("block", "inclusive_ns") + time("linear", "inclusive_ns"));
}

#[test]
fn steps_come_from_a_span_named_step_or_from_an_outermost_one_that_recurs() {
    let cases =
        [("model", 6), ("kept", 7), ("layers", 7), ("evaluated", 7), ("loaded", 7), ("once", 0)];
    for (case, steps) in cases {
        assert_eq!(report(case)["steps"], steps, "{case}");
    }
}

#[test]
fn each_thread_nests_alone_and_each_poll_of_a_future_is_a_call() {
    let threads = report("named");
    assert_eq!(calls(&threads), [("shard", 10), ("train", 1), ("train.step", 5)]);
    let futures = report("futures");
    assert_eq!(calls(&futures), [("other task", 10), ("step", 20)]);
    assert_eq!((&threads["steps"], &futures["steps"]), (&json!(5), &json!(5)));
}

#[test]
fn deep_crossed_and_missing_spans_are_survived() {
    let deep = report("deep");
    assert_eq!((&deep["totals"]["ops"], list(&deep["spans"]).len()), (&json!(200), 64));
    assert_eq!(calls(&report("crossed")), [("first", 1), ("second", 1)]);
    let none = Sandbox::new().run(&format!("dltop check -- {}", command("none")));
    none.exits(3).prints("no ops were seen");
}

#[test]
fn spans_before_the_first_op_change_nothing_for_a_program_on_the_runtime() {
    let (plain, late) = (report("runtime"), report("late-runtime"));
    assert_eq!(late["findings"][0]["rule"], "repeated-op");
    assert_eq!(late["findings"][0]["scope"], "model");
    assert!(late["processes"][0]["framework"].as_str().unwrap().starts_with("dltop-runtime"));
    assert_eq!((&late["steps"], &late["spans"]), (&json!(4), &json!([])));
    assert_eq!((&late["totals"], &late["blind_spots"]), (&plain["totals"], &json!([])));
}

#[test]
fn attaching_sees_spans_that_were_made_before_and_the_screens_show_them() {
    let sandbox = Sandbox::new();
    let log = File::create(sandbox.path("training.log")).unwrap();
    let model = Running(sandbox.command(&command("endless")).stdout(log).spawn().unwrap());
    sandbox.logs("token 3");
    let pid = model.0.id();
    sandbox.run("dltop").exits(0).prints(&format!("{pid}  tracing spans"));
    sandbox.run(&format!("dltop attach {pid} --steps 4 -o t.dltrace")).exits(0);
    let report = sandbox.report("t.dltrace");
    assert_eq!((&report["steps"], &report["complete"]), (&json!(4), &json!(true)));
    // It may join inside a block.
    let calls = calls(&report);
    assert!(
        matches!(calls[..], [("block", 12), ("block.linear", 24..=26), ("linear", 4)]),
        "{calls:?}"
    );

    let mut terminal = Terminal::open(&sandbox, &format!("dltop attach {pid}"));
    terminal.shows(&["LIVE", "no rule can see"]);
    terminal.after("3", &["Ops, over the whole run", "block", "linear"]);
    terminal.after("4", &["let whole = trace_span!"]);
    terminal.after("6", &["Timeline: step", "block", "linear", "= trace_span!"]);
    terminal.press("q");
    terminal.exits(0);
}
