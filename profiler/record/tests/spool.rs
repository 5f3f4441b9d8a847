//! A recorder writing to a real spool.

use std::fs;

use dltop_record::{Config, Recorder};
use dltop_trace::format::{self, Decoder, Item};
use dltop_trace::spool::Spool;
use dltop_trace::{Home, Metric, Record, Sees};

const EVENTS: usize = 5000;

#[test]
fn each_segment_reads_alone_and_together_they_hold_every_event() {
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(&folder.path().join("home")).unwrap();
    let spool = Spool::create(&home).unwrap();
    let mut config = Config::new("test 1.0", Sees::empty());
    (config.spool, config.home) = (Some(spool.path().to_owned()), Some(home));
    (config.limits.chunk_bytes, config.limits.segment_bytes) = (1 << 10, 8 << 10);
    let recorder = Recorder::start(config);
    for value in 0..EVENTS {
        recorder.write(|writer| {
            let name = writer.name("loss");
            writer.emit(Metric { name, value: value as f64, time: recorder.now() });
        });
    }
    recorder.finish();

    let mut segments: Vec<_> =
        fs::read_dir(spool.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
    segments.retain(|path| path.extension().is_some());
    segments.sort();
    assert!(segments.len() > 3);
    let mut values = Vec::new();
    for segment in segments {
        let (mut scanner, mut decoder) = (format::open(&segment).unwrap(), Decoder::default());
        let (mut introduced, mut named) = (false, false);
        while let Some(piece) = scanner.next_piece().unwrap() {
            decoder.decode(&piece, |item| match item {
                Item::Record(_, Record::Process(_)) => introduced = true,
                Item::Record(_, Record::Name(_)) => named = true,
                Item::Record(_, Record::Metric(metric)) => {
                    values.extend((introduced && named).then_some(metric.value as usize));
                }
                _ => {}
            });
        }
    }
    assert_eq!(values, Vec::from_iter(0..EVENTS));
}
