//! Forks, signals, killed viewers and unmapped memory: the program behaves as it does unwatched.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::support::{Sandbox, eventually, in_repository, line_of, list};
use crate::terminal::{Terminal, builder};

#[test]
fn no_child_hangs_that_is_forked_beside_threads_on_busy_cores() {
    let (sandbox, _) = Sandbox::with_program("forks.py");
    let is_done = AtomicBool::new(false);
    let ran = thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let ran = sandbox.run("dltop record -o t.dltrace -- python forks.py 200");
        is_done.store(true, Relaxed);
        ran
    });
    ran.exits(0).prints("hung: 0\n");
    let report = sandbox.report("t.dltrace");
    assert_eq!((list(&report["processes"]).len(), &report["complete"]), (221, &true.into()));
}

#[test]
fn a_signal_arrives_once_whoever_else_is_sent_it() {
    let (sandbox, _) = Sandbox::with_program("signals.py");
    let ran = sandbox.run("python signals.py dltop record -o /dev/null --").exits(0);
    assert_eq!(ran.out.matches(": True\n").count(), 8, "{}", ran.out);
}

/// Notes each interrupt and hang-up, and ends a while after the first.
const LISTENER: &str = "trap 'echo INT >> heard' INT; trap 'echo HUP >> heard' HUP; touch ready
                        until [ -e heard ]; do sleep 0.05; done
                        for i in 1 2 3 4 5 6 7 8 9 10; do sleep 0.1; done";

fn with_a_listener() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", LISTENER);
    sandbox
}

fn listens(sandbox: &Sandbox) {
    eventually(|| sandbox.path("ready").metadata().map_err(|error| error.to_string()));
}

#[test]
fn the_terminal_s_interrupt_arrives_once_also_in_a_group_of_the_program_s_own() {
    for wrapper in
        ["", "python -c __import__('os').setpgrp();__import__('os').execlp('sh','sh','job.sh') "]
    {
        let sandbox = with_a_listener();
        let line = format!("dltop record -o /dev/null -- {wrapper}sh job.sh");
        let mut terminal = Terminal::open(&sandbox, &line);
        listens(&sandbox);
        // dltop sees the program change its group a moment later.
        thread::sleep(std::time::Duration::from_millis(500));
        terminal.press("\x03");
        terminal.exits(0);
        assert_eq!(sandbox.read("heard"), "INT\n", "{wrapper}");
    }
}

#[test]
fn a_terminal_that_goes_in_the_middle_of_a_key_ends_dltop_and_hangs_up_once() {
    for command in ["run", "record -o /dev/null"] {
        let sandbox = with_a_listener();
        let pair = portable_pty::native_pty_system().openpty(Default::default()).unwrap();
        let line = format!("dltop {command} -- sh job.sh");
        let mut dltop = pair.slave.spawn_command(builder(&sandbox, &line)).unwrap();
        listens(&sandbox);
        if command == "run" {
            pair.master.try_clone_reader().unwrap().read_exact(&mut [0; 200]).unwrap();
            // Half an escape sequence leaves the reader waiting for the rest.
            let mut keys = pair.master.take_writer().unwrap();
            keys.write_all(b"\x1b[<0;").unwrap();
            thread::sleep(std::time::Duration::from_millis(300));
        }
        drop(pair);
        eventually(|| dltop.try_wait().unwrap().ok_or_else(|| "dltop runs on".into()));
        assert_eq!(sandbox.read("heard"), "HUP\n", "{command}");
    }
}

#[test]
fn a_job_goes_on_unchanged_whenever_attach_is_killed() {
    let (sandbox, _) = Sandbox::with_program("killed_attach.py");
    let killer = in_repository("tests/programs/kill_at.c");
    sandbox.run(&format!("cc -shared -fPIC -o kill_at.so {}", killer.display())).exits(0);
    let ran = sandbox.run("python killed_attach.py dltop ./kill_at.so");
    ran.exits(0).prints("computing True\nreading True\npolling True\n");
}

#[test]
fn memory_that_is_no_longer_mapped_is_left_alone() {
    let (sandbox, source) = Sandbox::with_program("unmapped.py");
    for flags in ["", "--watch nan "] {
        let report = sandbox.report(&format!("{flags}-- python unmapped.py"));
        assert_eq!(report["complete"], true, "{}", report["flaws"]);
        let confirmed = list(&report["findings"])
            .iter()
            .filter(|finding| finding["evidence"]["confirmed_steps"].as_u64() > Some(0))
            .flat_map(|finding| list(&finding["sites"]))
            .map(|site| &site["line"]);
        assert_eq!(Vec::from_iter(confirmed), [line_of(&source, "# confirmed")]);
    }
}
