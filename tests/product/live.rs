//! The screens, on live processes.

use std::io::Read;
use std::path::Path;

use crate::support::{DEMO, DLTOP, Sandbox, eventually, line_of};
use crate::terminal::{Terminal, builder, numbers_after};

const ATTENTION: &str = include_str!("../../examples/src/attention.rs");

#[test]
fn the_demo_shows_another_process_learning_and_names_its_waste() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::open(&sandbox, "dltop demo");
    // The loss, and the hits and the reused blocks in all.
    let figures = |screen: &str| {
        let nth = |label, position: usize| numbers_after(screen, label).get(position).copied();
        Some([nth("╭ loss", 0)?, nth("hits", 1)?, nth("reuses", 1)?, nth("allocs", 1)?])
    };
    let [loss, hits, reuses, allocations] = terminal.wait(figures);
    assert!(allocations > 0.0);
    terminal.wait(|screen| {
        figures(screen).filter(|now| now[0] < loss * 0.8 && now[1] > hits && now[2] > reuses)
    });
    let pid = terminal.wait(|screen| numbers_after(screen, "pid").first().copied()) as u32;
    assert_ne!(pid, terminal.pid());

    let (site, the_loop) =
        (line_of(ATTENTION, "self.key.forward"), line_of(ATTENTION, "for position"));
    terminal.shows(&[
        "LIVE",
        &format!("attention.rs:{site}"),
        &format!("hoist above line {the_loop}"),
    ]);
    terminal.press("\r");
    terminal.shows(&["let keys = self.key.forward(memory)?;", "11 of 12 calls repeat the first"]);
    terminal.press("3/tanh_\r");
    terminal.wait(|screen| {
        (screen.contains("tanh_backward") && !screen.contains("matmul")).then_some(())
    });
    terminal.press("8");
    terminal.shows(&["step     0  loss"]);
    terminal.press("q");
    terminal.exits(0);
    eventually(|| {
        let state = std::fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("stat"));
        state.ok().filter(|state| !state.contains(") Z")).map_or(Ok(()), Err)
    });
}

#[test]
fn attaching_joins_in_mid_run_and_quitting_leaves_it_training() {
    let sandbox = Sandbox::new();
    let training = sandbox.start_training();
    sandbox.trains_on();
    let pid = training.0.id();
    sandbox.run("dltop").exits(0).prints(&format!("{pid}  dltop-runtime"));

    let mut terminal = Terminal::open(&sandbox, &format!("dltop attach {pid} -o seen.dltrace"));
    terminal.shows(&["LIVE", &format!("pid {pid}"), "repeated-op"]);
    assert!(terminal.wait(|screen| numbers_after(screen, "  step").first().copied()) > 50.0);
    // A second viewer joins the first, and takes exactly the steps that it asked for.
    sandbox.run(&format!("dltop attach {pid} --steps 4 -o four.dltrace")).exits(0);
    terminal.press("q");
    terminal.exits(0);

    sandbox.trains_on();
    eventually(|| if sandbox.spools() == 0 { Ok(()) } else { Err("it still records".into()) });
    let four = sandbox.report("four.dltrace");
    assert_eq!((&four["steps"], &four["complete"]), (&4.into(), &true.into()));
    assert_eq!(sandbox.report("seen.dltrace")["findings"][0]["rule"], "repeated-op");
    sandbox.run(&format!("dltop attach {pid} --steps 3")).exits(0).prints("11 of 12 calls");
}

#[test]
fn attaching_to_the_wrong_process_says_why() {
    let sandbox = Sandbox::new();
    sandbox.run("dltop attach 2147483647 --steps 1").refuses("there is no process 2147483647");
    sandbox
        .run(&format!("dltop attach {} --steps 1", std::process::id()))
        .refuses("dltop_layer::init()");
}

#[test]
fn quitting_a_run_asks_first_and_loses_no_output() {
    let sandbox = Sandbox::new();
    sandbox
        .write("job.sh", "echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 7");
    let mut terminal = Terminal::open(&sandbox, "dltop run -- sh job.sh");
    terminal.shows(&["No op has run so far", "before"]);
    terminal.press("q");
    terminal.shows(&["The program is still running"]);
    terminal.press("l");
    terminal.wait(|screen| screen.starts_with("before").then_some(()));
    sandbox.write("go", "");
    terminal.wait(|screen| screen.split_whitespace().take(2).eq(["before", "after"]).then_some(()));
    terminal.exits(7);
}

#[test]
fn closing_the_terminal_ends_dltop_and_hangs_up_on_the_program() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.sh",
        "trap 'touch hung-up; exit' HUP; touch ready; while :; do sleep 0.05; done",
    );
    let size = portable_pty::PtySize::default();
    let pair = portable_pty::native_pty_system().openpty(size).unwrap();
    let mut dltop = pair.slave.spawn_command(builder(&sandbox, "dltop run -- sh job.sh")).unwrap();
    eventually(|| sandbox.path("ready").metadata().map_err(|error| error.to_string()));
    let mut first_frame = [0; 200];
    pair.master.try_clone_reader().unwrap().read_exact(&mut first_frame).unwrap();
    drop(pair);
    eventually(|| dltop.try_wait().unwrap().ok_or_else(|| "dltop runs on".into()));
    assert!(sandbox.path("hung-up").exists());
}

#[test]
fn a_frozen_screen_stands_still_and_saves_all_that_was_seen() {
    let sandbox = Sandbox::new();
    let training = sandbox.start_training();
    let mut terminal = Terminal::open(&sandbox, &format!("dltop attach {}", training.0.id()));
    terminal.shows(&["repeated-op"]);
    terminal.after(" ", &["FROZEN"]);
    let step = |screen: &str| numbers_after(screen, "  step").first().copied();
    let frozen_at = terminal.wait(step);
    sandbox.trains_on();
    terminal.after("6", &["Timeline: step", "FROZEN"]);
    assert_eq!(terminal.wait(step), frozen_at);

    sandbox.write("notes.txt", "mine");
    terminal.after("s\x15notes.txt\r", &["notes.txt is not a dltop trace"]);
    terminal.after("s\x15so far.dltrace\r", &["saved so far.dltrace"]);
    terminal.after(" ", &["LIVE"]);
    terminal.wait(|screen| step(screen).filter(|&now| now > frozen_at));
    std::fs::rename(sandbox.path("so far.dltrace"), sandbox.path("t.dltrace")).unwrap();
    let report = sandbox.report("t.dltrace");
    assert_eq!(
        (&report["complete"], &report["findings"][0]["rule"]),
        (&true.into(), &"repeated-op".into())
    );
    assert_eq!(sandbox.read("notes.txt"), "mine");
}

#[test]
fn a_crash_leaves_the_data_its_status_and_its_last_words() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.sh",
        format!("{DLTOP} demo --train --steps 5; printf 'out of \\033]0;x\\007luck'; exit 9"),
    );
    let mut terminal = Terminal::of_size(&sandbox, "dltop run -- sh job.sh", 24, 80);
    terminal.shows(&["exited with status 9", "out of luck", "repeated-op"]);
    assert!(!terminal.written().contains("\x1b]0;"));
    terminal.after("3", &["matmul"]);
    terminal.press("q");
    terminal.exits(9);
}

#[test]
fn without_a_terminal_each_command_prints_the_report() {
    let sandbox = Sandbox::with_trace("attention");
    for line in ["dltop t.dltrace", "dltop demo --steps 4", &format!("dltop run -- {DEMO}")] {
        sandbox.run(line).exits(0).prints("11 of 12 calls repeat the first").omits("\x1b");
    }
    sandbox.write("job.sh", "echo hello; exit 7");
    sandbox.run("dltop run -- sh job.sh").exits(7).prints("hello\n");
    sandbox.run("dltop demo --break nan").refuses("--break needs a screen");
}

#[test]
fn a_library_s_waste_shows_live_with_the_user_s_line_and_its_share() {
    let (sandbox, source) = Sandbox::with_program("deberta.py");
    let mut terminal = Terminal::open(&sandbox, "dltop run -- python deberta.py");
    terminal.shows(&["LIVE", "step-invariant", "modeling_deberta_v2.py", "serving"]);
    terminal.press("2");
    let call = format!("deberta.py:{}", line_of(&source, "model(torch"));
    terminal.shows(&[
        "query_proj(rel_embeddings)",
        "key_proj(rel_embeddings)",
        &call,
        "% of a step",
    ]);
    sandbox.write("stop", "");
    terminal.shows(&["ENDED"]);
    terminal.press("q");
    terminal.exits(0);
}

#[test]
fn a_sampled_run_narrows_live_and_says_which_steps_it_did_not_capture() {
    let (sandbox, _) = Sandbox::with_program("validated.py");
    let line = "dltop run -o t.dltrace -- python validated.py 1000000";
    let mut terminal = Terminal::open(&sandbox, line);
    terminal.shows(&["LIVE", "training steps of", "only timed", "gaps: not captured"]);
    terminal.after("A/inference\r\r6", &["only inference", "inference steps of", "(inference)"]);
    terminal.after("Ag\r", &["training steps of"]);
    sandbox.write("stop", "");
    terminal.shows(&["ENDED"]);
    terminal.press("q");
    terminal.exits(0);

    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY"]);
    // The first window ends at the step before the first that is missing.
    let is_missing = |step: &u64| {
        terminal.after(&format!(":{step}"), &[&format!("go to step: {step}")]);
        terminal.press("\r");
        terminal.lacks("go to step");
        terminal.wait(|screen| match screen.contains(&format!("step {step} was not captured")) {
            true => Some(true),
            false => screen.contains(&format!("\n step {step} ")).then_some(false),
        })
    };
    let missing = (0..).find(is_missing).unwrap();
    terminal.after(&format!(":{}\r", missing - 1), &[&format!(" of {missing} ")]);
}

#[test]
fn a_program_without_steps_does_not_read_as_stuck() {
    let sandbox = Sandbox::new();
    let waits = "while not os.path.exists('stop'):\n    time.sleep(0.05)";
    sandbox.write("idle.py", format!("import os, time, torch\ntorch.ones(4).sum()\n{waits}\n"));
    let mut terminal = Terminal::open(&sandbox, "dltop run -- python idle.py");
    terminal.shows(&["LIVE", "No loop or request has made a step yet", "idle.py:4"]);
    sandbox.write("stop", "");
    terminal.shows(&["ENDED", "No steps were found"]);
    terminal.press("q");
    terminal.exits(0);
}
