//! Runs that are too long to keep whole.

use dltop_trace::format::{self, Batch, Decoder, FILE_HEADER, Item, Packer, Piece};
use dltop_trace::{Record, StreamId};
use serde_json::Value;

use crate::support::{Sandbox, line_of, list};
use crate::terminal::Terminal;

fn of_rule<'a>(report: &'a Value, rule: &str) -> Option<&'a Value> {
    list(&report["findings"]).iter().find(|finding| finding["rule"] == rule)
}

#[test]
fn workers_past_the_bound_still_count_and_keep_their_findings() {
    let (sandbox, source) = Sandbox::with_program("long_runs.py");
    let report = sandbox.report("-- python long_runs.py workers");
    // The parent, the first and the latest 64 workers, and the one with a finding of its own.
    assert_eq!((list(&report["processes"]).len(), &report["complete"]), (130, &true.into()));
    assert!(report["blind_spots"].to_string().contains("the first 64 and the latest 64"));
    let erf = list(&report["ops"]).iter().find(|op| op["name"] == "aten::erf").unwrap();
    assert_eq!(erf["calls"], 139);
    let title = of_rule(&report, "repeated-load").unwrap()["title"].as_str().unwrap();
    assert!(title.ends_with("again, 139 times so far"), "{title}");
    let repeat = of_rule(&report, "repeated-op").unwrap();
    assert_eq!(repeat["sites"][0]["line"], line_of(&source, "# in one worker"));
}

/// Copies `whole.dltrace` from a few events into `step` on, as a cap on its size would leave it,
/// or as a viewer would have it that `attached` while another watched.
fn start_late(sandbox: &Sandbox, step: u64, attached: bool) {
    let mut scanner = format::open(&sandbox.path("whole.dltrace")).unwrap();
    let (mut decoder, mut bytes) = (Decoder::default(), FILE_HEADER.to_vec());
    let mut events_in_step = 0;
    while let Some(piece) = scanner.next_piece().unwrap() {
        let Piece::Chunk(chunk) = &piece else { panic!("damage") };
        let (mut header, mut batch) = (chunk.header, Batch::default());
        decoder.decode(&piece, |item| {
            let Item::Record(stream, record) = item else { panic!("a gap") };
            let mut record = record.clone();
            if let Record::SessionBegin(begin) = &mut record {
                begin.attached = attached;
            }
            let is_event = stream != StreamId::SESSION && !record.is_definition();
            let begins = matches!(record, Record::StepBegin(begin) if begin.index == step);
            events_in_step += u64::from(is_event && (begins || events_in_step > 0));
            if is_event && events_in_step < 10 {
                header.events_before += 1;
            } else {
                batch.push(record);
            }
        });
        if batch.records() > 0 {
            Packer::default().pack(header, &batch).unwrap().write_to(&mut bytes).unwrap();
        }
    }
    sandbox.write("late.dltrace", bytes);
}

#[test]
fn a_viewer_that_joins_late_takes_no_full_buffer_for_a_leak() {
    let (sandbox, _) = Sandbox::with_program("long_runs.py");
    sandbox.run("dltop record -o whole.dltrace -- python long_runs.py 20").exits(0);
    start_late(&sandbox, 25, true);
    let report = sandbox.report("late.dltrace");
    assert_eq!((list(&report["findings"]).len(), &report["steps"]), (0, &14.into()));
}

#[test]
fn a_late_start_is_named_and_proves_no_leak() {
    let (sandbox, _) = Sandbox::with_program("long_runs.py");
    sandbox.run("dltop record -o whole.dltrace -- python long_runs.py 1000").exits(0);
    assert_eq!(sandbox.report("whole.dltrace")["findings"][0]["rule"], "memory-growth");
    start_late(&sandbox, 25, true);
    assert!(of_rule(&sandbox.report("late.dltrace"), "memory-growth").is_some());
    start_late(&sandbox, 25, false);
    let report = sandbox.report("late.dltrace");
    assert_eq!((list(&report["findings"]).len(), &report["steps"]), (0, &14.into()));
    sandbox.run("dltop check late.dltrace").exits(3).prints("The start of the run is not in");

    let mut terminal = Terminal::open(&sandbox, "dltop late.dltrace");
    terminal.shows(&["REPLAY", "14 steps", "blind spot The start of the run"]);
    terminal.after("6", &["Timeline: step 39"]);
    terminal.after(":0\r", &["the nearest is step 26", "Timeline: step 26", "  1 step "]);
}
