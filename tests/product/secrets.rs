//! Credentials stay out of what dltop stores and prints.

use std::fs;

use dltop_trace::Record;
use dltop_trace::format::{self, Piece, read_records};

use crate::support::Sandbox;
use crate::traces::rewrite;

const SECRET: &str = "swordfish";
/// A chunk's payload follows its header: see `docs/trace-format.md`.
const HEADER_BYTES: usize = 56;

/// The records as they are stored, which a `Decoder` would mask.
pub fn stored(sandbox: &Sandbox, trace: &str) -> String {
    let (mut scanner, mut all) = (format::open(&sandbox.path(trace)).unwrap(), String::new());
    while let Some(Piece::Chunk(chunk)) = scanner.next_piece().unwrap() {
        let mut written = Vec::new();
        chunk.write_to(&mut written).unwrap();
        let bytes = zstd::decode_all(&written[HEADER_BYTES..]).unwrap();
        read_records(&bytes, |record| all += &format!("{record:?}"));
    }
    all
}

#[test]
fn a_new_trace_holds_none() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    sandbox.write("decoder.py", source + &format!("API_KEY = '{SECRET}'\n"));
    let command = format!(
        "env HF_TOKEN={SECRET} python decoder.py --api-key {SECRET} --db=mysql://me:{SECRET}@db"
    );
    sandbox.run(&format!("dltop record -o t.dltrace -- {command}")).exits(0);
    let stored = stored(&sandbox, "t.dltrace");
    assert!(stored.contains("API_KEY = '*********'") && stored.contains("HF_TOKEN=***"));
    assert!(!stored.contains(SECRET));
}

#[test]
fn an_older_trace_prints_none() {
    let sandbox = Sandbox::new();
    rewrite(&sandbox, "decoder.dltrace", |record| match record {
        Record::SessionBegin(begin) => begin.command.push(format!("--password={SECRET}")),
        Record::Process(process) => process.command.push(format!("--password={SECRET}")),
        Record::Source(source) => {
            source.text =
                source.text.replace("# the keys", &format!("; secret = '{SECRET}'")).into();
        }
        _ => {}
    });
    assert!(stored(&sandbox, "decoder.dltrace").contains(SECRET));
    let report = sandbox.run("dltop report decoder.dltrace").exits(0);
    report.prints("--password=***").prints("secret = '*********'");
    let mut commands = vec!["diff decoder.dltrace".to_owned()];
    for format in ["text", "json", "markdown", "sarif", "junit", "github"] {
        commands.extend(["report", "check"].map(|it| format!("{it} --format {format}")));
    }
    commands.extend(["chrome", "folded", "dot"].map(|it| format!("export -o - --format {it}")));
    for command in commands {
        let ran = sandbox.run(&format!("dltop {command} decoder.dltrace")).omits(SECRET);
        assert!(!ran.out.is_empty(), "{command}");
    }
    sandbox.run("dltop check --write-baseline b.toml decoder.dltrace").exits(0);
    assert!(!fs::read_to_string(sandbox.path("b.toml")).unwrap().contains(SECRET));
}
