//! Saved traces: whole, damaged and wrong.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use dltop_trace::format::{self, Batch, Decoder, FILE_HEADER, Item, Packer, Piece};
use dltop_trace::{Record, StreamId};
use serde_json::{Value, json};

use crate::support::{DEMO, Sandbox, in_repository, list};

/// Every record of a trace that can be read.
pub fn records(trace: &Path) -> Vec<(StreamId, Record)> {
    let (mut scanner, mut decoder) = (format::open(trace).unwrap(), Decoder::default());
    let mut records = Vec::new();
    while let Some(piece) = scanner.next_piece().unwrap() {
        decoder.decode(&piece, |item| {
            if let Item::Record(stream, record) = item {
                records.push((stream, record.clone()));
            }
        });
    }
    records
}

/// What two runs of one program have in common.
pub fn counts(report: &Value) -> Value {
    let finding =
        |each: &Value| json!([each["rule"], each["sites"], each["loop"], each["suggestion"]]);
    json!([
        report["steps"],
        report["totals"],
        list(&report["findings"]).iter().map(finding).collect::<Value>()
    ])
}

#[test]
fn a_recording_replays_to_the_same_findings() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("dltop record -o a.dltrace -- {DEMO}")).exits(0).prints("final loss");
    let saved = sandbox.report("a.dltrace");
    assert_eq!(counts(&saved), counts(&sandbox.report(&format!("-- {DEMO}"))));
    assert_eq!((&saved["steps"], &saved["totals"]["redundant_ops"]), (&10.into(), &110.into()));
    for again in [".", "a.dltrace a.dltrace"] {
        assert_eq!(saved, sandbox.report(again), "{again}");
    }
}

/// Releases wrote these files. They must never be recorded anew.
#[test]
fn the_stored_traces_open_whole_with_the_same_findings() {
    let sandbox = Sandbox::new();
    symlink(in_repository("traces"), sandbox.path("traces")).unwrap();
    let expected: Value = serde_json::from_str(&sandbox.read("traces/expected.json")).unwrap();
    let names: BTreeSet<_> = (fs::read_dir(sandbox.path("traces")).unwrap().flatten())
        .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".dltrace")?.to_owned()))
        .collect();
    assert_eq!(names, expected.as_object().unwrap().keys().cloned().collect());
    assert!(dltop_examples::DEMOS.iter().all(|demo| names.contains(demo.name)));
    for name in names {
        let (trace, expected) = (format!("traces/{name}.dltrace"), &expected[&name]);
        let report = sandbox.report(&trace);
        assert_eq!((&report["complete"], &report["lost_events"]), (&true.into(), &0.into()));
        let at = |place: &Value| match place["file"].as_str() {
            Some(file) => json!(format!("{file}:{}", place["line"])),
            None => Value::Null,
        };
        let finding = |it: &Value| {
            let sites: Value = list(&it["sites"]).iter().map(at).collect();
            json!({"rule": it["rule"], "sites": sites, "loop": at(&it["loop"])})
        };
        let found = json!({
            "processes": list(&report["processes"]).len(),
            "steps": report["steps"],
            "ops": report["totals"]["ops"],
            "redundant_ops": report["totals"]["redundant_ops"],
            "findings": list(&report["findings"]).iter().map(finding).collect::<Value>(),
        });
        assert_eq!(&found, expected, "{name}");

        for (_, record) in records(&sandbox.path(&trace)) {
            let texts = match record {
                Record::Name(name) => vec![name.text.to_string()],
                Record::Process(process) => process.command,
                Record::SessionBegin(begin) => begin.command,
                _ => continue,
            };
            let is_local =
                |text: &&String| text.starts_with('/') && !text.starts_with("/opt/example/");
            assert_eq!(texts.iter().find(is_local), None, "{name}");
        }
    }
}

#[test]
fn a_file_that_is_no_trace_gets_one_line() {
    let sandbox = Sandbox::new();
    let mut newer = FILE_HEADER;
    newer[8] += 1;
    sandbox.write("empty.dltrace", "");
    sandbox.write("notes.dltrace", "some notes of mine, and no trace");
    sandbox.write("newer.dltrace", newer);
    for command in ["report", "check", "replay", "diff"] {
        for (file, cause) in [
            ("gone", "no such file"),
            ("empty", "empty"),
            ("notes", "not a dltop trace"),
            ("newer", "newer"),
        ] {
            let files = format!(" {file}.dltrace").repeat(if command == "diff" { 2 } else { 1 });
            let ran = sandbox.run(&format!("dltop {command}{files}"));
            let (_, after_name) = ran.err.split_once(&format!("{file}.dltrace: ")).unwrap();
            assert!(after_name.contains(cause), "{}", ran.err);
            ran.refuses(file);
        }
    }
    sandbox.run("dltop reprot").refuses("no such command");
}

#[test]
fn a_cut_or_damaged_trace_is_read_as_far_as_it_goes_and_gives_no_verdict() {
    let sandbox = Sandbox::new();
    let whole = fs::read(in_repository("traces/attention.dltrace")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for broken in [&whole[..whole.len() * 2 / 3], &whole[..whole.len() - 1], &flipped] {
        sandbox.write("broken.dltrace", broken);
        let report = sandbox.report("broken.dltrace");
        assert_eq!(
            (&report["complete"], &report["findings"][0]["rule"]),
            (&false.into(), &"repeated-op".into())
        );
        sandbox
            .run("dltop check --max-redundant-ops 1000 broken.dltrace")
            .exits(3)
            .prints("no verdict");
    }
    sandbox.write("bare.dltrace", FILE_HEADER);
    sandbox.run("dltop check bare.dltrace").exits(3).prints("the trace is cut short");
}

#[test]
fn a_flipped_byte_anywhere_is_reported_and_costs_no_more_than_its_chunk() {
    let sandbox = Sandbox::with_trace("decoder");
    let (bytes, whole) =
        (fs::read(sandbox.path("t.dltrace")).unwrap(), sandbox.report("t.dltrace"));
    let (mut scanner, mut end) =
        (format::open(&sandbox.path("t.dltrace")).unwrap(), FILE_HEADER.len());
    // Where to flip, in the file's header and in each chunk, and the ops that may go with it.
    let mut flips = vec![(3, 0), (10, 0)];
    while let Some(piece) = scanner.next_piece().unwrap() {
        let mut ops = 0;
        Decoder::default().decode(&piece, |item| {
            ops += u64::from(matches!(item, Item::Record(_, Record::Op(_) | Record::InnerOp(_))));
        });
        let Piece::Chunk(chunk) = piece else { panic!("damage") };
        end += chunk.size();
        flips.push((end - chunk.size() / 2, ops));
    }
    assert!(flips.len() > 5);
    let causes = |report: &Value| {
        let cause = |it: &Value| json!([it["rule"], it["sites"][0], it["loop"]]);
        list(&report["findings"]).iter().map(cause).collect::<Vec<_>>()
    };
    for (at, ops) in flips {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x20;
        sandbox.write("t.dltrace", flipped);
        let report = sandbox.report("t.dltrace");
        assert_eq!(report["complete"], false, "byte {at}");
        assert_eq!(
            report["totals"]["ops"],
            whole["totals"]["ops"].as_u64().unwrap() - ops,
            "byte {at}"
        );
        for cause in causes(&report) {
            // With the source goes the name of the loop, but it is never another.
            let is_it = |true_one: &Value| {
                *true_one == cause || json!([true_one[0], true_one[1], null]) == cause
            };
            assert!(causes(&whole).iter().any(is_it), "byte {at} gives {cause}");
        }
        sandbox.run("dltop report t.dltrace").exits(0).prints("damaged");
    }
}

/// Copies one of the stored traces, passing each record of its process through `change`.
pub fn rewrite(sandbox: &Sandbox, name: &str, mut change: impl FnMut(&mut Record)) {
    let mut scanner = format::open(&in_repository(&format!("traces/{name}"))).unwrap();
    let (mut decoder, mut bytes) = (Decoder::default(), FILE_HEADER.to_vec());
    while let Some(piece) = scanner.next_piece().unwrap() {
        let Piece::Chunk(chunk) = &piece else { panic!("damage") };
        let mut batch = Batch::default();
        decoder.decode(&piece, |item| {
            let Item::Record(stream, record) = item else { panic!("a gap") };
            let mut record = record.clone();
            if stream != StreamId::SESSION || matches!(record, Record::SessionBegin(_)) {
                change(&mut record);
            }
            batch.push(record);
        });
        Packer::default().pack(chunk.header, &batch).unwrap().write_to(&mut bytes).unwrap();
    }
    sandbox.write(name, bytes);
}

#[test]
fn absurd_numbers_in_a_trace_cause_no_panic() {
    let sandbox = Sandbox::new();
    for period in [1, 3, 7] {
        let mut seen = 0;
        rewrite(&sandbox, "decoder.dltrace", |record| {
            seen += 1;
            match record {
                _ if seen % period != 0 => {}
                Record::Op(op) => (op.duration_ns, op.start.0) = (u64::MAX, u64::MAX),
                Record::InnerOp(op) => (op.depth, op.duration_ns) = (u16::MAX, u64::MAX),
                Record::Alloc(alloc) => alloc.bytes = u64::MAX,
                Record::StepBegin(begin) => begin.index = u64::MAX,
                Record::StepEnd(end) => (end.loop_line, end.time.0) = (Some(0), u64::MAX),
                Record::Layout(layout) => layout.tensor.shape.fill(u64::MAX),
                Record::Frame(frame) => {
                    (frame.location.column, frame.location.end_column) = (u32::MAX, 1);
                }
                _ => {}
            }
        });
        sandbox.run("dltop report --all decoder.dltrace").exits(0).prints("step-invariant");
        sandbox.run("dltop check --max-peak-bytes 1 decoder.dltrace").exits(1);
        sandbox.run("dltop diff decoder.dltrace decoder.dltrace").exits(0);
    }
}

/// A later release must read each kind as this one wrote it. The test above opens every trace.
#[test]
fn every_kind_of_record_is_in_a_stored_trace() {
    let model = include_str!("../../profiler/trace/src/model/mod.rs");
    let table = model.split("\nrecords! {").nth(1).unwrap().split('}').next().unwrap();
    let kinds = table.lines().filter_map(|line| line.split_once(" => ")?.1.strip_suffix(','));
    let mut missing = BTreeSet::from_iter(kinds);
    assert!(missing.len() > 60);
    let mut seen = HashSet::new();
    for file in fs::read_dir(in_repository("traces")).unwrap().flatten() {
        if file.path().extension().is_some_and(|it| it == "dltrace") {
            for (_, record) in records(&file.path()) {
                if seen.insert(std::mem::discriminant(&record)) {
                    missing.remove(format!("{record:?}").split('(').next().unwrap());
                }
            }
        }
    }
    // A trace that has a flaw does not open whole.
    assert_eq!(missing, BTreeSet::from(["Flaw"]));
}
