//! `dltop check`: thresholds, configuration, suppressions, and when it gives no verdict.

use std::thread;

use dltop_trace::{Capabilities, Record, Role};
use serde_json::{Value, json};

use crate::support::{DEMO, Ran, Sandbox, line_of, list};
use crate::traces::rewrite;

fn with_demo_trace() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut record = sandbox.command(&format!("dltop record -o t.dltrace -- {DEMO}"));
    Ran::of(record.env("DLTOP_OPTIMIZE", "none")).exits(0);
    sandbox
}

#[test]
fn the_wasteful_demo_fails_and_the_mended_one_passes_with_the_same_loss() {
    let sandbox = Sandbox::new();
    let mut losses = Vec::new();
    for optimize in ["all", "none"] {
        for (form, status, text) in
            [("", 1, "11 of 12 calls repeat the first"), (" --fixed", 0, "check passed")]
        {
            let mut check =
                sandbox.command(&format!("dltop check --max-redundant-ops 0 -- {DEMO}{form}"));
            let ran = Ran::of(check.env("DLTOP_OPTIMIZE", optimize))
                .exits(status)
                .prints(text)
                .omits("final loss");
            losses
                .push(ran.err.trim().rsplit_once("final loss ").unwrap().1.parse::<f64>().unwrap());
        }
    }
    assert!(losses.iter().all(|loss| (loss - losses[0]).abs() < 1e-4), "{losses:?}");
}

#[test]
fn each_threshold_passes_at_its_measured_value_and_fails_below_it() {
    let sandbox = with_demo_trace();
    let thresholds = "redundant-ops redundant-ratio redundant-bytes-ratio wasted-share allocations allocated-bytes peak-bytes";
    for threshold in thresholds.split(' ') {
        let check = |limit: f64| {
            sandbox.run(&format!("dltop check --format json --max-{threshold} {limit} t.dltrace"))
        };
        let reading = check(0.0).exits(1).json()["check"]["budgets"][0].clone();
        assert_eq!(reading["blame"][0]["site"]["file"], "examples/src/attention.rs", "{threshold}");
        let measured = reading["measured"].as_f64().unwrap();
        check(measured.max(if threshold.ends_with("bytes") { measured.ceil() } else { 0.0 }))
            .exits(0);
        check(measured * 0.99).exits(1);
    }
    let check = |flags: &str| sandbox.run(&format!("dltop check {flags} t.dltrace"));
    check("--max-redundant-ops 11")
        .exits(0)
        .prints("ok    redundant ops per step: 11, limit 11")
        .prints("attention.rs:");
    check("--max-redundant-ops step-invariant=0 --deny step-invariant").exits(0);
    check("--max-redundant-ops 99 --max-redundant-ops repeated-op=10").exits(1);
    check("--deny step-invariant,repeated-op").exits(1);
    check("--no-config").exits(1).prints("by default --max-redundant-bytes-ratio 0.02");
    for wrong in [
        "--max-redundant-ops -1",
        "--max-redundant-ratio 2",
        "--max-wasted-share NaN",
        "--max-peak-bytes 1XB",
    ] {
        assert!(check(wrong).exits(2).err.contains("it must be a"), "{wrong}");
    }
    assert!(check("--deny repeted-op").exits(2).err.contains("did you mean `repeated-op`?"));
}

#[test]
fn warm_up_is_left_out_and_each_rank_has_its_own_verdict() {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", "RANK=0 $@ --fixed & RANK=1 $@; wait");
    sandbox.run(&format!("dltop record -o t.dltrace -- sh job.sh {DEMO}")).exits(0);
    let ran = sandbox.run("dltop check --max-redundant-ops 10 t.dltrace").exits(1);
    ran.prints("ok    redundant ops per step, rank 0: 0")
        .prints("FAIL  redundant ops per step, rank 1: 11");
    // The pool takes its memory from the system in the first steps only.
    sandbox
        .run("dltop check --max-allocations 0 --warm-up-steps 2 t.dltrace")
        .exits(0)
        .prints("over 8 steps");
    sandbox.run("dltop check --max-allocations 5 --warm-up-steps 0 t.dltrace").exits(1);
}

#[test]
fn commands_that_print_for_want_of_a_screen_keep_to_the_configured_warm_up() {
    let sandbox = Sandbox::with_trace("decoder");
    sandbox.write("dltop.toml", "warm-up-steps = 3");
    let job = sandbox.start_training();
    let attach = format!("attach {} --steps 6", job.0.id());
    for command in ["t.dltrace", "demo --steps 6", &format!("run -- {DEMO}"), &attach] {
        sandbox.run(&format!("dltop {command}")).exits(0).prints("after 3 of warm-up");
    }
}

#[test]
fn a_configuration_is_found_above_reads_however_it_was_saved_and_yields_to_flags() {
    let sandbox = with_demo_trace();
    sandbox.write("deep/pyproject.toml", "[project]\nname = 'other'");
    let check = |flags: &str| {
        Ran::of(
            sandbox
                .command(&format!("dltop check{flags} ../t.dltrace"))
                .current_dir(sandbox.path("deep")),
        )
    };
    let text = "[tool.dltop]\nmax-peak-bytes = '1.5 GB'\n[tool.dltop.rules.repeated-op]\nmax-redundant-ops = 11\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in
        [text.as_bytes(), format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes(), &utf16]
    {
        sandbox.write("pyproject.toml", saved);
        check("")
            .exits(0)
            .prints("--max-peak-bytes 1500000000")
            .prints("--max-redundant-ops repeated-op=11");
    }
    check(" --max-peak-bytes 1MiB").exits(1);
    sandbox.write("dltop.toml", "deny = ['repeated-op']");
    check("").exits(1).omits("peak");
    check(" --config ../pyproject.toml").exits(0);
}

#[test]
fn a_mistake_in_a_configuration_is_placed_and_corrected() {
    let sandbox = Sandbox::new();
    for (text, error) in [
        (
            "\nmax_redundant_op = 1",
            ":2:1: unknown key `max_redundant_op`; did you mean `max-redundant-ops`?",
        ),
        (
            "deny = ['repeated-op', 'step-invarient']",
            ":1:24: unknown rule `step-invarient`; did you mean `step-invariant`?",
        ),
        ("[rules.repeated]", ":1:8: unknown rule `repeated`; did you mean `repeated-op`?"),
        (
            "\u{feff}max-allocations = -1",
            ":1:19: `max-allocations`: it must be a number, 0 or more",
        ),
        (
            "max-redundant-ratio = nan",
            ":1:23: `max-redundant-ratio`: it must be a number from 0 to 1",
        ),
        ("max-peak-bytes = true", ":1:18: `max-peak-bytes`: it must be a size"),
        ("ignore = ['a[']", ":1:11: `ignore`: "),
        ("ignore = ''", ":1:10: `ignore`: a pattern must name"),
        ("deny = [", ":1:9: "),
    ] {
        sandbox.write("dltop.toml", text);
        sandbox.run("dltop check -- touch ran").refuses(&format!("dltop.toml{error}"));
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn comments_and_paths_suppress_and_unused_ones_are_reported() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    let source = source.replace("self.key(memory)  # the keys", "(\nself.key(memory)\n)  # noqa  # dltop: ignore[repeated-op]").replace(
        "import torch\n",
        "import torch  # dltop: ignore[repeated-op, step-invarient]\nNOTE = '# dltop: ignore'\n",
    );
    sandbox.write("models/decoder.py", &source);
    sandbox.run("dltop record -o t.dltrace -- python models/decoder.py").exits(0);
    let check = |flags: &str| sandbox.run(&format!("dltop check {flags} t.dltrace"));
    let at = format!("models/decoder.py:{}: unused suppression", line_of(&source, "import torch"));
    let ran = check("--deny repeated-op")
        .exits(0)
        .prints("suppressed: 1 finding")
        .prints(&at)
        .prints("did you mean");
    assert_eq!(ran.out.matches("unused suppression").count(), 2);

    check("--max-redundant-ops 0").exits(1);
    for (text, status) in [
        ("ignore = ['models']", 0),
        ("ignore = '*.py'", 0),
        ("ignore = ['/*.py']", 1),
        ("rules.repeated-op.ignore = 'models/**'", 1),
    ] {
        sandbox.write("dltop.toml", text);
        check("--max-redundant-ops 0").exits(status);
    }
    for (pattern, status) in [("../models", 0), ("decoder.py", 1)] {
        sandbox.write("ci/dltop.toml", format!("ignore = '{pattern}'"));
        check("--config ci/dltop.toml --max-redundant-ops 0").exits(status);
    }
    sandbox.write("dltop.toml", "ignore = ['vendor/']");
    check("--deny repeated-op")
        .prints("dltop.toml:1:11: unused suppression: no finding is in `vendor/`");
}

#[test]
fn a_rust_comment_suppresses_from_the_line_above() {
    let sandbox = Sandbox::new();
    for (comment, status) in
        [("// dltop: ignore[repeated-op]", 0), ("// dltop: ignore[step-invariant]", 1)]
    {
        rewrite(&sandbox, "attention.dltrace", |record| {
            if let Record::Source(source) = record {
                source.text =
                    source.text.replacen("let mut contexts = Vec::new();", comment, 1).into();
            }
        });
        sandbox.run("dltop check --deny repeated-op attention.dltrace").exits(status);
    }
}

#[test]
fn it_never_passes_on_no_evidence() {
    let sandbox = Sandbox::new();
    let check = |input: &str| {
        sandbox.run(&format!("dltop check --max-redundant-ops 1000 {input}")).exits(3)
    };
    check("-- true").prints("no verdict: no ops were seen");
    check("--deny step-invariant -- dltop demo --train --steps 2").prints("so few steps");
    sandbox.write("crash.sh", "$@; exit 9");
    check(&format!("-- sh crash.sh {DEMO}")).prints("the command exited with status 9");

    rewrite(&sandbox, "attention.dltrace", |record| {
        if let Record::Process(process) = record {
            process.capabilities = Capabilities::empty();
        }
    });
    check("attention.dltrace").prints("does not say which tensors are equal");
    assert_eq!(sandbox.report("attention.dltrace")["totals"]["redundant_ops"], Value::Null);

    rewrite(&sandbox, "attention.dltrace", |record| {
        if let Record::Process(process) = record {
            process.role = Role::Worker;
        }
    });
    check("attention.dltrace").prints("no verdict: only a data loader's workers ran ops");

    // The probe stands down before a package that only calls itself torch, and the program goes on.
    sandbox.write("torch/__init__.py", "__version__ = '0.1'");
    sandbox.write("job.py", "import torch\nprint('went on')");
    sandbox.write("both.sh", "$1 job.py; shift; $@");
    let ran = check(&format!("-- sh both.sh python {DEMO}")).prints("torch 0.1 cannot be watched");
    assert!(ran.err.contains("went on"));
}

#[test]
fn twenty_runs_under_load_give_the_same_counts_and_the_same_verdict() {
    let (sandbox, _) = Sandbox::with_program("decoder.py");
    let limits = "--max-redundant-ops 0 --max-redundant-bytes-ratio 0 --max-allocations 0 --max-allocated-bytes 0 --max-peak-bytes 0";
    let counts = |program: &str| {
        let report = sandbox
            .run(&format!("dltop check --format json {limits} -- {program}"))
            .exits(1)
            .json();
        let counted = list(&report["findings"]).iter();
        let mut names: Vec<_> = counted.map(|each| each["fingerprint"].to_string()).collect();
        names.sort();
        let budgets = list(&report["check"]["budgets"])
            .iter()
            .map(|each| json!([each["measured"], each["blame"]]));
        json!([report["steps"], report["totals"], names, budgets.collect::<Value>()])
    };
    for program in [DEMO, "python decoder.py"] {
        let alone = counts(program);
        // The runs are each other's load.
        let loaded: Vec<_> = thread::scope(|scope| {
            let runners = [(); 5].map(|()| scope.spawn(|| [(); 4].map(|()| counts(program))));
            runners.into_iter().flat_map(|runner| runner.join().unwrap()).collect()
        });
        loaded.iter().for_each(|counts| assert_eq!(*counts, alone));
    }
}
