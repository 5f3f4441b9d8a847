//! Baselines: only what is new or worse fails.

use std::fs;

use crate::support::{DEMO, Sandbox, in_repository};

#[test]
fn a_baseline_survives_moves_and_fails_only_what_is_new_or_worse() {
    let (first, source) = Sandbox::with_program("decoder.py");
    first.run("dltop check --write-baseline base.toml -- python decoder.py").exits(0);
    let baseline = first.read("base.toml");

    // Another checkout, with the lines moved and respaced, and another number of steps.
    let other = Sandbox::new();
    let moved = format!(
        "\n\n\n{}",
        source.replace("keys = self.key(memory)  # the keys", "keys=self.key( memory ) # moved")
    );
    other.write("decoder.py", moved.replace("STEPS = 12", "STEPS = 7"));
    other.write("base.toml", format!("\u{feff}{}", baseline.replace('\n', "\r\n")));
    let check = |flags: &str| {
        other.run(&format!("dltop check --baseline base.toml -- python decoder.py{flags}"))
    };
    check("").exits(0).prints("in the baseline: 2 findings").omits("fixed");
    check(" --longer")
        .exits(1)
        .prints("worse than the baseline, which has 7 of its ops")
        .omits("step-invariant");
    check(" --twice")
        .exits(1)
        .prints("new since the baseline")
        .prints("beyond the baseline: 1, limit 0");
    check(" --fixed")
        .exits(0)
        .prints("fixed: repeated-op in decoder.py, `keys = self.key(memory)`");

    other.write("decoder.py", source.replace("STEPS = 12", "STEPS = 2"));
    check("").exits(3).prints("so few steps").omits("fixed");

    other.write("decoder.py", format!("\n{source}"));
    other.run("dltop check --write-baseline base.toml -- python decoder.py").exits(0);
    assert_eq!(other.read("base.toml"), baseline);
}

#[test]
fn a_baseline_raises_a_memory_limit_to_what_it_has() {
    let sandbox = Sandbox::new();
    sandbox.write("dltop.toml", "baseline = 'base.toml'\nmax-peak-bytes = '1KiB'");
    sandbox.run(&format!("dltop check --write-baseline base.toml -- {DEMO} --fixed")).exits(0);
    sandbox.run(&format!("dltop check -- {DEMO} --fixed")).exits(0).prints("(baseline)");
    let wasteful = format!("dltop check --max-redundant-ops 99 -- env DLTOP_OPTIMIZE=none {DEMO}");
    sandbox.run(&wasteful).exits(1).prints("FAIL  peak memory");
}

/// This file was written by the first release. It must never be written anew.
#[test]
fn the_stored_baseline_still_reads() {
    let sandbox = Sandbox::new();
    for name in ["decoder.dltrace", "decoder.baseline.toml"] {
        fs::copy(in_repository("traces").join(name), sandbox.path(name)).unwrap();
    }
    sandbox
        .run("dltop check --baseline decoder.baseline.toml decoder.dltrace")
        .exits(0)
        .prints("in the baseline: 2");
}

#[test]
fn a_baseline_is_never_lost_and_a_wrong_one_is_refused() {
    let sandbox = Sandbox::new();
    let kept = "dltop-baseline = 1\n";
    sandbox.write("base.toml", kept);
    sandbox.run("dltop check --write-baseline base.toml -- false").exits(3);
    assert_eq!(sandbox.read("base.toml"), kept);
    sandbox.write("train.py", "print(1)");
    sandbox.run("dltop check --write-baseline train.py -- true").refuses("is not a dltop baseline");

    let check = |name: &str| sandbox.run(&format!("dltop check --baseline {name} -- true"));
    check("gone.toml").refuses("gone.toml: no such file");
    check("train.py").refuses("train.py: it is not a dltop baseline");
    for (text, error) in [
        ("dltop-baseline = 2", "upgrade it"),
        ("dltop-baseline = 1\n[[line]]\nfile = 'a'", "base.toml:2:1: `function` is missing"),
    ] {
        sandbox.write("base.toml", text);
        check("base.toml").refuses(error);
    }
}
