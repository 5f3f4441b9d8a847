//! The graph and the debugger's screens, on traces and on live programs of both kinds.

use crate::support::{Ran, Sandbox, in_repository, line_of, list};
use crate::terminal::Terminal;

#[test]
fn the_graph_is_walked_between_producers_consumers_passes_and_repeats() {
    let sandbox = Sandbox::with_trace("decoder");
    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY"]);
    terminal.after(
        "d",
        &["repeated-op at decoder.py:29, and what bounds it", "linear ×8", "from the optimiser"],
    );
    terminal.after(">", &["call 3 of 8", "repeats linear at decoder.py:29"]);
    terminal.after("R", &["call 1 of 8"]);
    terminal.after("K", &["Producers", "add at decoder.py:42", "a step earlier"]);
    terminal.after("\r", &["┏ add", "╭ step 11 ─"]);
    terminal.after("H", &["┏ Linear: linear", "call 1 of 8"]);
    terminal.after("B", &["Its backward ops"]);
    terminal.after("\r", &["› backward", "forward linear at decoder.py:29"]);
    terminal.after("B", &["call 1 of 8", "grad    "]);
    terminal.after("J", &["┏ matmul ×8", "decoder.py:30"]);

    terminal.after("/f32[3840]\r", &["Matches", "div at"]);
    terminal.after("\r", &["› positions()", "┏ div"]);
    terminal.escapes_from("› positions()");
    terminal.after("+", &["┏ arange"]);
    terminal.after("-", &["┏ ▸ positions()"]);
}

#[test]
fn it_says_which_input_argument_or_write_kept_a_call_from_repeating() {
    let (sandbox, source) = Sandbox::with_program("differences.py");
    sandbox.run("dltop record -o t.dltrace -- python differences.py").exits(0);
    let mut terminal = Terminal::of_size(&sandbox, "dltop t.dltrace", 40, 160);
    terminal.shows(&["REPLAY"]);
    terminal.after("7", &["╭ step 3"]);
    let write =
        format!("was written in between by `mul_` at differences.py:{}", line_of(&source, "mul_"));
    let cases = [
        ("sin", 2, &*write),
        ("pow", 2, "Argument 2 of `pow` was 2, and is now 3"),
        ("cos", 2, "another slice: it starts at element 8, not 0"),
        ("tan", 2, "`randn` counts as new each time"),
        ("exp", 1, "Input 1 of `exp`, f32[8], was written by the optimiser's `add_`"),
        ("exp", 2, "It has the same inputs and arguments"),
    ];
    for (op, call, reason) in cases {
        let keys = format!("/aten::{op}\r{}w", ">".repeat(call - 1));
        terminal.after(&keys, &[&format!("this {op} a repeat"), reason]);
        terminal.escapes_from("or why not?");
    }
}

#[test]
fn a_live_program_is_paused_inspected_and_stepped_and_runs_on_when_dltop_quits() {
    let sandbox = Sandbox::new();
    let training = sandbox.start_training();
    let mut terminal = Terminal::open(&sandbox, &format!("dltop attach {}", training.0.id()));
    terminal.shows(&["repeated-op"]);
    terminal.after("x", &["PAUSED", "Paused after"]);
    terminal.after("basetp:3\r", &["setp:3: that is no kind of breakpoint", "step:N"]);
    terminal.after(
        "aop:softmax\rc",
        &["Paused after softmax, at the breakpoint op:softmax", "Values [", "mean "],
    );
    terminal.after("7", &["┏ softmax"]);
    terminal.press("n");
    terminal.lacks("┏ softmax");
    terminal.after("bdqit", &["Paused after from_slice"]);
    terminal.press("q");
    terminal.exits(0);
    sandbox.trains_on();
}

#[test]
fn pytorch_stops_at_its_first_nan_and_the_trace_leads_back_to_it() {
    let (sandbox, source) = Sandbox::with_program("differences.py");
    let mut terminal =
        Terminal::open(&sandbox, "dltop run -o t.dltrace --break nan -- python differences.py");
    let line = format!("differences.py:{}", line_of(&source, ".log()"));
    terminal.shows(&[
        "Paused after log, at the breakpoint nan",
        "step 2, forward",
        &line,
        "The NaN begins here",
    ]);
    terminal.shows(&["NaN      -inf         0    0.6931"]);
    terminal.after("<", &["-1.0000         0    1.0000    2.0000"]);
    terminal.after("S\r", &["saved log-input-1.npy"]);
    terminal.after("N", &["sub, as recorded"]);
    terminal.after("c", &["ENDED"]);
    terminal.press("q");
    terminal.exits(0);
    let saved = std::fs::read(sandbox.path("log-input-1.npy")).unwrap();
    assert!(saved.ends_with([-1.0, 0.0, 1.0, 2.0].map(f32::to_le_bytes).as_flattened()));

    let mut terminal = Terminal::open(&sandbox, "dltop replay --break nan t.dltrace");
    terminal.shows(&["log, as recorded", "step 2, forward", "The NaN begins here", "0.6931"]);
    terminal.after("c", &["no further op stops"]);
    terminal.after("bdaop:exp\rc", &["exp, as recorded", "step 3"]);
    terminal.after("C", &["exp, as recorded", "step 2"]);
    terminal.after("bdastep:1\rC", &["step 1, forward"]);
    terminal.after("N", &["step 0, "]);
    terminal.after("1", &["Worth fixing"]);
    terminal.after(":3\r]", &["nan-origin"]);
    terminal.after("d", &["┏ log", "╭ step 2"]);
}

#[test]
fn a_worker_s_nan_is_its_own_and_its_pause_is_no_wait_for_data() {
    let (sandbox, source) = Sandbox::with_program("bad_batches.py");
    let line =
        "dltop run --capture all -o t.dltrace --break nan --break op:nope -- python bad_batches.py";
    let mut terminal = Terminal::open(&sandbox, line);
    terminal.shows(&["Paused after sqrt", ", in worker"]);
    std::thread::sleep(std::time::Duration::from_secs(3));
    terminal.after("bdqc", &["ENDED", "no op stopped at op:nope"]);
    terminal.press("q");
    terminal.exits(0);
    let report = sandbox.report("t.dltrace");
    let nans: Vec<_> =
        list(&report["findings"]).iter().filter(|it| it["rule"] == "nan-origin").collect();
    assert_eq!(nans.len(), 1);
    assert_eq!(nans[0]["sites"][0]["line"], line_of(&source, ".sqrt()"));
    assert!((1..12).contains(&report["steps"].as_u64().unwrap()), "{}", report["steps"]);

    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY", "nan-origin"]);
    terminal.after("p", &["only pid"]);
    terminal.lacks("nan-origin");
    terminal.after("p", &["only worker", "nan-origin"]);
}

#[test]
fn the_graph_is_exported_for_graphviz() {
    let sandbox = Sandbox::with_trace("decoder");
    sandbox.run("dltop export --format dot --at-step 3 -o g.dot t.dltrace").exits(0);
    let mut reader = std::process::Command::new(&*crate::exporting::READERS);
    let read = Ran::of(
        reader
            .arg(in_repository("tests/programs/read_exports.py"))
            .arg("dot")
            .arg(sandbox.path("g.dot")),
    );
    let edges = read.exits(0).json();
    let (keys, state) = ("Linear: linear x8 decoder.py:29", "tanh x8 decoder.py:31");
    for edge in [["add decoder.py:42", keys, ""], [state, "matmul x8 decoder.py:30", "dashed"]] {
        assert!(list(&edges).contains(&edge.to_vec().into()), "{edge:?} is not in {edges:#}");
    }
    sandbox
        .run("dltop export --format dot --at-step 40 -o g.dot t.dltrace")
        .refuses("the nearest is step 11");
    sandbox.run("dltop export --format dot --rank 1 -o g.dot t.dltrace").refuses("no rank 1");
}
