//! What the screens show of traces.

use std::fs;
use std::time::{Duration, Instant};

use crate::support::{DEMO, Sandbox, in_repository, line_of, list};
use crate::terminal::{Terminal, numbers_after};

/// Compares the screen with a file in `tests/snapshots`, or with `DLTOP_ACCEPT` set, writes that.
#[track_caller]
fn snapshot(terminal: &Terminal, name: &str) {
    let path = in_repository(&format!("tests/snapshots/{name}.txt"));
    let tidy = |screen: &str| {
        screen.lines().map(|line| format!("{}\n", line.trim_end())).collect::<String>()
    };
    if std::env::var_os("DLTOP_ACCEPT").is_some() {
        std::thread::sleep(Duration::from_secs(2));
        return fs::write(path, terminal.wait(|screen| Some(tidy(screen)))).unwrap();
    }
    let (wanted, started) = (fs::read_to_string(path).unwrap(), Instant::now());
    let is_late = || started.elapsed() > Duration::from_secs(60);
    let seen =
        terminal.wait(|screen| Some(tidy(screen)).filter(|seen| *seen == wanted || is_late()));
    assert!(seen == wanted, "{name} should be:\n{wanted}\nand is:\n{seen}");
}

fn snapshots(trace: &str, (rows, columns): (u16, u16), screens: &[(&str, &str)]) {
    let sandbox = Sandbox::with_trace(trace);
    let mut terminal = Terminal::of_size(&sandbox, "dltop t.dltrace", rows, columns);
    terminal.shows(&["REPLAY"]);
    for (keys, name) in screens {
        terminal.press(keys);
        snapshot(&terminal, &format!("{trace}-{name}-{columns}"));
    }
}

const EVERY_SCREEN: [(&str, &str); 11] = [
    ("1", "overview"),
    ("2", "findings"),
    ("v", "patch"),
    ("3", "ops"),
    ("4", "source"),
    ("5", "memory"),
    ("6", "timeline"),
    ("v", "flame-graph"),
    ("7", "graph"),
    ("i", "inspector"),
    ("8", "processes"),
];

#[test]
fn every_screen_when_narrow() {
    snapshots("decoder", (24, 80), &EVERY_SCREEN);
}

#[test]
fn every_screen_when_wide() {
    snapshots("decoder", (44, 180), &EVERY_SCREEN);
}

#[test]
fn the_runtime_s_cache_and_pool_have_their_places() {
    let screens =
        [("1", "overview"), ("3vvv", "lines"), ("5v", "churn"), ("?", "help"), ("?2v", "patch")];
    snapshots("attention", (30, 110), &screens);
}

#[test]
fn the_tables_agree_with_the_report() {
    let sandbox = Sandbox::with_trace("decoder");
    let report = sandbox.report("t.dltrace");
    let mut terminal = Terminal::of_size(&sandbox, "dltop t.dltrace", 60, 200);
    terminal.shows(&["REPLAY"]);
    let calls: u64 = list(&report["ops"]).iter().map(|op| op["calls"].as_u64().unwrap()).sum();
    terminal.after("3", &[&format!(" {calls} calls in")]);
    let repeats = |screen: &str| {
        let rows =
            screen.lines().filter(|line| line.contains(['▸', '▾']) && !line.contains("share"));
        rows.filter_map(|row| {
            row.trim_end_matches([' ', '│']).rsplit(' ').next()?.parse::<u64>().ok()
        })
        .sum::<u64>()
    };
    let wanted = report["totals"]["redundant_ops"].as_u64().unwrap();
    terminal.after("/addmm\r", &["/addmm"]);
    // One runs inside each `linear`, of which 7 repeat in each of 12 steps.
    terminal.wait(|screen| (repeats(screen) == 84).then_some(()));
    terminal.after("43vvv", &["│ line "]);
    terminal.wait(|screen| (repeats(screen) == wanted).then_some(()));
}

#[test]
fn the_configuration_suppresses_as_in_a_report_and_a_broken_one_stops_nothing() {
    let sandbox = Sandbox::with_trace("decoder");
    sandbox.write("dltop.toml", "rules.repeated-op.ignore = 'decoder.py'");
    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY"]);
    terminal.after("a", &["step-invariant"]);
    assert!(!terminal.written().contains("repeated-op"));
    sandbox.run("dltop t.dltrace").exits(0).prints("suppressed: 1 finding").omits("repeated-op");

    sandbox.write("dltop.toml", "ignor = 'decoder.py'");
    let terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY", "repeated-op", "the configuration is left out", "dltop.toml"]);
    let ran = sandbox.run("dltop t.dltrace").exits(0).prints("repeated-op");
    assert!(ran.err.contains("the configuration is left out"), "{}", ran.err);
}

#[test]
fn a_replay_goes_to_any_step_and_plays_on_from_there() {
    let sandbox = Sandbox::with_trace("decoder");
    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["12 steps", "the end"]);
    let redundant = |screen: &str| numbers_after(screen, "redundant").get(1).copied();
    let in_all = terminal.wait(redundant);
    terminal.after(":7\r", &["  8 steps", "\n step 7"]);
    terminal.after("[[[", &["  5 steps", "\n step 4"]);
    assert!(terminal.wait(redundant) < in_all / 2.0);
    terminal.after("6]", &["Timeline: step 5", "  6 steps"]);
    terminal.after(":99\r", &["step 99 is not recorded; the nearest is step 11"]);
    terminal.after(":x\r", &["x is not the number of a step"]);

    terminal.after("1:0\r{{{{{{{{{{{{{{{{ ", &["playing at 1/65536×", "  1 step "]);
    terminal.after("}}}}}}}}}}}}}}", &["12 steps", "the end"]);
    terminal.wait(|screen| redundant(screen).filter(|&now| now == in_all));
    terminal.click(0, "━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━");
    terminal.shows(&["\n outside steps"]);
    terminal.press("q");
    terminal.exits(0);
    assert_eq!(sandbox.spools(), 0);
}

#[test]
fn the_slow_rank_is_named_and_any_screen_narrows_to_it() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("env RANK=0 dltop record -o 0.dltrace -- {DEMO} --fixed")).exits(0);
    sandbox
        .run(&format!("env RANK=1 DLTOP_OPTIMIZE=none dltop record -o 1.dltrace -- {DEMO}"))
        .exits(0);
    let slowest = &sandbox.report("0.dltrace 1.dltrace")["slowest_rank"];
    let [own, median] = ["own_ns", "median_own_ns"].map(|name| slowest[name].as_f64().unwrap());
    let lag = format!("rank 1 works {:.0}% longer", (own / median - 1.0) * 100.0);
    let mut terminal = Terminal::open(&sandbox, "dltop 0.dltrace 1.dltrace");
    terminal.shows(&["REPLAY", "repeated-op"]);
    terminal.after("8", &["rank 0", "rank 1 straggler", &lag]);
    terminal.after("\r2", &["only rank 0", "Nothing worth hoisting"]);
    terminal.after("p", &["only rank 1", "11 of 12 calls", "unoptimised"]);
    terminal.after(":3\r", &["  4 steps"]);
    terminal.after("p7", &["pid", "+1", "  4 steps", "╭ step 3"]);
}

#[test]
fn odd_text_keeps_the_columns_straight_and_a_huge_step_reads_as_a_few_boxes() {
    let (sandbox, source) = Sandbox::with_program("unusual.py");
    sandbox.run("dltop record -o t.dltrace -- python unusual.py").exits(0);
    let mut terminal = Terminal::of_size(&sandbox, "dltop t.dltrace", 30, 90);
    terminal.shows(&["REPLAY"]);
    let screens = [
        ("3vv/title\r", "╭ Ops"),
        ("4", "╭ Line"),
        ("6/title\r", "╭ Timeline"),
        ("7", "╭ step 3"),
        ("5", "╭ Alive at the peak"),
    ];
    terminal.after("6", &["Timeline: step 3"]);
    for (keys, title) in screens {
        terminal.after(keys, &[title, "编码器"]);
        terminal.wait(|_| {
            let edge =
                |row| terminal.look(|screen| screen.cell(row, 89).unwrap().contents().to_owned());
            (2..28).all(|row| ["╮", "│", "╯"].contains(&&*edge(row))).then_some(())
        });
    }
    assert!(!terminal.written().contains("\x1b]0;"));
    let the_loop = format!("loop at unusual.py:{} ×25000", line_of(&source, "# the long loop"));
    terminal.after("7", &[&the_loop]);
    terminal.press("q");
    terminal.exits(0);

    let mut terminal = Terminal::open(&sandbox, "env NO_COLOR=1 dltop --ascii t.dltrace");
    terminal.shows(&["REPLAY"]);
    for (key, text) in [
        ("3vv", "+ Ops"),
        ("4", "+ Line"),
        ("5", "Within step"),
        ("6", "Timeline: step"),
        ("7", "x25000"),
    ] {
        terminal.after(key, &[text]);
    }
    let written = terminal.written();
    assert!(written.is_ascii() && !written.contains("38;5;") && !written.contains("48;5;"));
}

#[test]
fn pasted_text_is_never_taken_for_keys() {
    let sandbox = Sandbox::with_trace("decoder");
    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY"]);
    assert!(terminal.look(vt100::Screen::bracketed_paste));
    terminal.after("\x1b[200~q\x1b[201~3/\x1b[200~aten::bm\rq\x1b[201~m", &[" /aten::bmm"]);
    terminal.press("\rq");
    terminal.exits(0);
    terminal.is_restored();
}

#[test]
fn activities_are_told_apart_and_any_screen_narrows_to_one() {
    let (sandbox, source) = Sandbox::with_program("validated.py");
    sandbox.run("dltop record -o t.dltrace -- python validated.py 3").exits(0);
    let [training, validation] = ["# the training", "# the validation"]
        .map(|mark| format!("validated.py:{}", line_of(&source, mark)));
    let only = format!("only inference at {validation}");
    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&[
        "REPLAY",
        "18 training steps of 27",
        &format!("inference {validation}"),
        "set-up",
        &format!("Step time: training at {training}"),
        "Where a training step goes",
        "Memory: training",
        "of a training step",
    ]);

    terminal.click(0, &format!("inference {validation}"));
    terminal.shows(&[&only, "9 inference steps of 27", "Where an inference step goes"]);
    terminal.lacks("repeated-op");
    terminal.after("3", &["Ops, in inference", "aten::sigmoid"]);
    terminal.lacks("aten::tanh");
    terminal.after("6", &["Timeline: step 26 (inference)"]);
    terminal.after("[[[", &["Timeline: step 17 (inference)", "6 inference steps of 18"]);
    terminal.after("]", &["Timeline: step 24 (inference)"]);
    terminal.after(":1\r", &["step 1 belongs to another activity; the nearest is step 6"]);
    terminal.after("[7", &["╭ step 6 (inference)", "1 inference step of 7"]);
    terminal.after("baop:tanh\rc", &["no further op stops"]);

    // The picker knows of the steps that the replay has not reached.
    terminal.after("A/TRAIN\r", &["/TRAIN: 1 of 2"]);
    terminal.after("\r", &["only training", "╭ step 9 (training)", "7 training steps of 10"]);
    terminal.after(":0\rA/nothing", &["No activity matches"]);
    terminal.escapes_from("/nothing");
    terminal.after("G\r", &[&only, "╭ step 6 (inference)"]);
    terminal.after("1", &["esc shows all"]);
    terminal.escapes_from(&only);
    terminal.shows(&["6 training steps of 7"]);
}
