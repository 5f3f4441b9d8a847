//! A recorder writing to a real spool.

use std::fs;
use std::path::Path;

use dltop_record::{Config, Recorder};
use dltop_trace::format::{Decoder, Item};
use dltop_trace::spool::{Follower, Spool};
use dltop_trace::{Capabilities, Home, Metric, Record};
use tempfile::TempDir;

/// Starts a recorder with small chunks and segments, and a spool capped at `cap_bytes`.
fn start(cap_bytes: u64) -> (TempDir, Spool, Recorder) {
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(&folder.path().join("home")).unwrap();
    let spool = Spool::create(&home).unwrap();
    let mut config = Config::new("test 1.0", Capabilities::empty());
    config.spool = Some(spool.path().to_owned());
    config.home = Some(home);
    config.limits.chunk_bytes = 8 << 10;
    config.limits.segment_bytes = 512 << 10;
    config.limits.spool_bytes = cap_bytes;
    (folder, spool, Recorder::start(config))
}

fn record(recorder: &Recorder, values: std::ops::Range<usize>) {
    for value in values {
        recorder.write(|writer| {
            let name = writer.name("loss");
            // The square root fills all the bits, so the chunks do not compress to nothing.
            writer.emit(Metric { name, value: (value as f64).sqrt(), time: recorder.now() });
        });
    }
}

/// The values that can be read now. Each must follow the definitions of its own segment.
fn read(follower: &mut Follower, decoder: &mut Decoder, is_named: &mut bool) -> Vec<usize> {
    let mut values = Vec::new();
    loop {
        let pieces = follower.poll().unwrap();
        if pieces.is_empty() {
            return values;
        }
        for piece in &pieces {
            decoder.decode(piece, |item| match item {
                Item::Record(_, Record::Process(_)) | Item::Gap(..) => *is_named = false,
                Item::Record(_, Record::Name(_)) => *is_named = true,
                Item::Record(_, Record::Metric(metric)) => {
                    assert!(*is_named);
                    values.push(metric.value.powi(2).round() as usize);
                }
                _ => {}
            });
        }
    }
}

fn size_of(folder: &Path) -> u64 {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn the_reader_gets_every_event_and_frees_what_it_has_read() {
    let (_folder, spool, recorder) = start(u64::MAX);
    let (mut follower, mut decoder) = (Follower::new(spool.path()), Decoder::default());
    let mut is_named = false;
    for round in 0..4 {
        let values = round * 50_000..(round + 1) * 50_000;
        record(&recorder, values.clone());
        recorder.flush_and_wait();
        assert!(size_of(spool.path()) > 256 << 10);
        assert_eq!(read(&mut follower, &mut decoder, &mut is_named), Vec::from_iter(values));
        assert!(size_of(spool.path()) < 64 << 10);
    }
    recorder.finish();
    read(&mut follower, &mut decoder, &mut is_named);
    assert_eq!(fs::read_dir(spool.path()).unwrap().count(), 1, "only the lock is left");
}

#[test]
fn a_spool_that_nobody_reads_keeps_its_newest_segments_whole() {
    const CAP: u64 = 1 << 20;
    let (_folder, spool, recorder) = start(CAP);
    record(&recorder, 0..400_000);
    recorder.finish();
    assert!((CAP / 2..=CAP).contains(&size_of(spool.path())));
    let values = read(&mut Follower::new(spool.path()), &mut Decoder::default(), &mut false);
    assert!(values[0] > 0 && values.iter().copied().eq(values[0]..400_000));
}

#[test]
fn a_write_inside_a_write_is_refused_and_does_not_deadlock() {
    let (_folder, _spool, recorder) = start(u64::MAX);
    let inner = || (recorder.write(|_| ()), recorder.exclude_writers().is_some());
    assert_eq!(recorder.write(|_| inner()), Some((None, false)));
    assert_eq!(inner(), (Some(()), true));
}
