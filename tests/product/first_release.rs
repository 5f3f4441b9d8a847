//! What the docs of the first release, commit 395fa88, told people to write still works.
//!
//! The commands here and the files in `tests/first-release` are from those docs, and never change.
//! Some commands share a recording, as each start of torch takes seconds. Left out are those that
//! install, or that need a GPU, a cluster or another tool.

use crate::importing::gpu_rank;
use crate::support::{Ran, Sandbox, line_of};
use crate::terminal::Terminal;

const CONFIGURATION: &str = include_str!("../first-release/dltop.toml");
const PROGRAM: &str = include_str!("../first-release/train.rs");

/// Each line for the shell, its exit status, and a part of what it prints.
const COMMANDS: &[(&str, i32, &str)] = &[
    ("dltop record -o run.dltrace -- python train.py --steps 10", 0, "loss "),
    ("dltop check run.dltrace", 1, "repeated-op"),
    ("dltop check --max-redundant-ops 0 run.dltrace", 1, "FAIL  redundant ops"),
    ("dltop check --max-peak-bytes 2GiB --deny step-invariant run.dltrace", 1, "ok    peak"),
    ("dltop check --write-baseline dltop-baseline.toml run.dltrace", 0, "passed"),
    ("dltop check --baseline dltop-baseline.toml -- python train.py --steps 10", 0, "passed"),
    ("dltop check --format markdown run.dltrace", 1, "## dltop: check failed"),
    ("dltop check --format github run.dltrace", 1, "::error file=train.py,"),
    ("dltop check --format junit run.dltrace", 1, "<failure "),
    (
        "dltop record --no-source --max-size 200MB -o after.dltrace -- python train.py --fixed",
        0,
        "loss ",
    ),
    ("dltop diff run.dltrace after.dltrace", 0, "repeated-op"),
    ("dltop report --watch nan -- python train.py", 0, "no NaN was found"),
    ("dltop report --all --format json run.dltrace", 0, r#""rule": "step-invariant""#),
    ("dltop report logs/", 0, "2 processes"),
    ("cat run.json.zst | dltop report -", 0, "gemm"),
    ("dltop export --format chrome -o perfetto.json run.dltrace; cat perfetto.json", 0, "linear"),
    ("dltop export --format parquet -o tables/node7 run.dltrace; ls tables/node7", 0, "ops"),
    ("DLTOP_OPTIMIZE=none dltop demo softmax --train --steps 3", 0, "checksum"),
    ("dltop explain repeated-op", 0, "It fires when"),
    ("dltop man", 0, ".TH"),
    ("dltop completions bash", 0, "_dltop()"),
];

/// Each command that opens the screens, and what they then show.
const SCREENS: &[(&str, &str)] = &[
    ("dltop run.dltrace", "repeated-op"),
    ("dltop replay run.dltrace", "repeated-op"),
    ("dltop run.pt.trace.json.gz", "GPU"),
    ("dltop run --break nan -- python train.py", "ENDED"),
    ("dltop demo", "repeated-op"),
    ("dltop demo nan", "NaN"),
];

mod program {
    include!("../first-release/train.rs");

    #[test]
    #[ignore = "it is the program that another test watches"]
    fn run() -> Result<()> {
        main()
    }
}

#[test]
fn its_commands_and_its_configuration_work() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", include_str!("../programs/decoder.py"));
    (0..2).for_each(|rank| sandbox.write(&format!("logs/{rank}.json"), gpu_rank(rank, 300)));
    sandbox.write("run.json.zst", zstd::encode_all(gpu_rank(0, 300).as_bytes(), 0).unwrap());
    sandbox.write("run.pt.trace.json", gpu_rank(0, 300));
    sandbox.run("gzip run.pt.trace.json").exits(0);
    for &(line, status, text) in COMMANDS {
        Ran::of(&mut sandbox.shell(line)).exits(status).prints(text);
    }

    let watch = |line: &str, text| {
        let mut terminal = Terminal::open(&sandbox, line);
        terminal.shows(&[text]);
        terminal.press("q");
        terminal.exits(0);
    };
    SCREENS.iter().for_each(|&(line, text)| watch(line, text));

    let job = sandbox.start_training();
    let pid = job.0.id();
    sandbox.run(&format!("dltop optimize {pid} pool,fusion")).exits(0).prints("on: pool,fusion ");
    watch(&format!("dltop attach {pid}"), "LIVE");
    drop(job);

    sandbox.write("dltop.toml", CONFIGURATION);
    let ran = sandbox.run("dltop check run.dltrace").exits(0).prints("after 2 of warm-up");
    let ran = ran.prints("limit 5.0%").prints("limit 1.4 GiB").prints("in the baseline: ");
    ran.prints("(--max-redundant-ops repeated-op=0)").prints("(--deny step-invariant)");
}

#[test]
fn its_rust_program_builds_and_is_watched() {
    let tests = std::env::current_exe().unwrap();
    let program = format!("{} --exact first_release::program::run --ignored", tests.display());
    let report = Sandbox::new().report(&format!("-- {program}"));
    assert_eq!(report["steps"], 200);
    let finding = &report["findings"][0];
    assert_eq!(finding["rule"], "repeated-op");
    assert_eq!(finding["sites"][0]["line"], line_of(PROGRAM, "the same for every query"));
}
