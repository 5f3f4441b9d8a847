//! The screens, on live processes and on traces.

use std::io::Read;
use std::path::Path;

use crate::support::{Sandbox, eventually, in_repository, line_of};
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
    terminal.press("4");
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
    terminal.shows(&["waiting for the first op", "before"]);
    terminal.press("q");
    terminal.shows(&["The program is still running"]);
    terminal.press("l");
    terminal.wait(|screen| screen.starts_with("before").then_some(()));
    sandbox.write("go", "");
    terminal.shows(&["before\nafter"]);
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
fn a_replay_shows_its_findings_at_any_size() {
    let sandbox = Sandbox::new();
    std::fs::copy(in_repository("traces/attention.dltrace"), sandbox.path("a.dltrace")).unwrap();
    let mut terminal = Terminal::open(&sandbox, "dltop a.dltrace");
    terminal.shows(&["REPLAY", "repeated-op", "hoist above line"]);
    for (rows, columns) in [(10, 40), (11, 53), (24, 80), (13, 200)] {
        terminal.resize(3, 30);
        terminal.shows(&["dltop needs"]);
        terminal.resize(rows, columns);
        for (key, text) in [("2", "╭ Findings"), ("3", "╭ Ops"), ("1", "╭ Worth fixing")] {
            terminal.press(key);
            terminal.shows(&[text]);
        }
    }
    terminal.press("q");
    terminal.exits(0);
    sandbox.run("dltop replay a.dltrace").refuses("the screens need a terminal");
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
