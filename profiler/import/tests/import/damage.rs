//! Files as producers break them and people save them.

use dltop_trace::Record;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::{execution_trace, gzip, kineto, node, op, read};

fn ops(count: usize) -> Vec<String> {
    (0..count).map(|index| op(index, &format!("aten::op{index}"))).collect()
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let text = kineto(&ops(4));
    let value: serde_json::Value = serde_json::from_str(&text).unwrap();
    let (front, back) = text.as_bytes().split_at(text.len() / 2);
    let clean = read(text.clone()).unwrap();
    assert!(clean.records.iter().any(|it| matches!(it, Record::Process(it) if it.rank == Some(3))));
    for saved in [
        format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).into_bytes(),
        format!("{value}").into(),
        format!("\n {value:#}").replace("  ", "\t").into(),
        text.replace("\n]", ",\n{}]").into(),
        text.replace("}},\n", "}}\n").into(),
        text.replace("\"pid\": 7", "\"pid\": \"7\"").into(),
        text.replace("\"External id\"", "\"a\": inf, \"b\": [-Infinity, NaN], \"External id\"")
            .into(),
        text.replace("\"rank\": 3", "\"rank\": 3.0").into(),
        [gzip(front), gzip(back)].concat(),
        gzip(&gzip(text.as_bytes())),
        [front, back].map(|part| zstd::encode_all(part, 1).unwrap()).concat(),
    ] {
        assert_eq!(read(saved.clone()).unwrap().records, clean.records, "{}", saved.escape_ascii());
    }
}

#[test]
fn a_name_that_was_not_escaped_is_kept_as_it_was_meant() {
    for name in [
        r#"say "hi", twice"#,
        r#"5" disk"#,
        r"C:\Users\new\x.py",
        r"C:\work\",
        "two\nlines\t\u{1}",
        r#"{"a": "b", "c": {"d": 1}}"#,
    ] {
        let events = [op(0, "aten::a"), op(1, name), op(2, "aten::b")];
        let nodes = [node(0, "aten::a"), node(1, name), node(2, "aten::b")];
        for text in [kineto(&events), execution_trace(&nodes)] {
            let read = read(text).unwrap();
            assert_eq!((read.op_names(), read.lost), (vec!["aten::a", name, "aten::b"], 0));
        }
    }
    let mut bytes = kineto(&ops(1)).into_bytes();
    let at = bytes.windows(3).position(|part| part == b"op0").unwrap();
    bytes[at] = 0xff;
    assert_eq!(read(bytes).unwrap().op_names(), ["aten::\u{fffd}p0"]);
}

#[test]
fn a_missing_comma_or_quote_in_every_event_loses_none() {
    let text = kineto(&ops(5));
    for broken in [text.replace("7, \"tid\"", "7 \"tid\""), text.replace("\"dur\":", "\"dur:")] {
        let broken = read(broken).unwrap();
        assert_eq!((broken.ops, broken.lost), (read(text.clone()).unwrap().ops, 0));
    }
}

#[test]
fn an_event_that_is_beyond_mending_is_counted_and_placed() {
    let mut events = ops(5);
    events[1].pop();
    events[3] = events[3].replace("\"ts\": 1030.5", "\"ts\": nan");
    let text = kineto(&events);
    let places = [1, 3].map(|index| text.find(&events[index]).unwrap());
    let read = read(text).unwrap();
    assert_eq!((read.op_names(), read.lost), (vec!["aten::op0", "aten::op2", "aten::op4"], 2));
    assert_eq!(
        read.flaws,
        [format!("trace: 2 events could not be read, at byte {}, {}", places[0], places[1])]
    );
}

#[test]
fn a_blank_block_is_a_flaw_wherever_it_starts_and_ends() {
    let text = kineto(&ops(12));
    let length = ops(1)[0].len() * 2 + 4;
    for (start, blank) in (0..text.len() - length).flat_map(|start| [(start, 0), (start, 0xff)]) {
        let mut bytes = text.clone().into_bytes();
        bytes[start..start + length].fill(blank);
        if let Ok(read) = read(bytes) {
            assert!(!read.flaws.is_empty(), "{blank} from byte {start}");
            assert!(read.op_names().iter().all(|name| name.len() <= "aten::op11".len()));
        }
    }
}

#[test]
fn events_inside_arguments_are_not_taken_for_the_traces_own() {
    // The file is long enough for threads to start in the middle of it.
    let decoys = format!("\"inner\": [{}], \"External id\"", ops(40).join(","));
    let events: Vec<_> =
        (0..300).map(|index| op(index, "aten::real").replace("\"External id\"", &decoys)).collect();
    let read = read(kineto(&events)).unwrap();
    assert_eq!((read.op_names(), read.flaws.len()), (vec!["aten::real"; 300], 0));
}

#[test]
fn damage_all_through_a_long_file_costs_only_the_damaged_events() {
    let mut events = ops(60_000);
    let mut expected = Vec::new();
    for (index, event) in events.iter_mut().enumerate() {
        match index % 97 {
            13 => event.truncate(10 + index % 150),
            _ => expected.push(format!("aten::op{index}")),
        }
    }
    let read = read(kineto(&events)).unwrap();
    assert_eq!(read.lost as usize, events.len() - expected.len());
    assert!(read.op_names() == expected);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_befalls_one_event_the_others_are_kept(
        at in 1_usize..150,
        removed in 0_usize..30,
        inserted in prop::collection::vec(prop::sample::select(b"\"\\{}[],: 1a\0".to_vec()), 0..4),
    ) {
        let mut events = ops(5);
        let past = (at + removed).min(events[2].len());
        events[2].replace_range(at..past, str::from_utf8(&inserted).unwrap());
        let read = read(kineto(&events)).unwrap();
        for index in [0, 1, 3, 4] {
            let op = (format!("aten::op{index}"), (1 + index) * 1000);
            prop_assert!(read.ops.contains(&op), "{index} is lost to {}", events[2]);
        }
    }
}
