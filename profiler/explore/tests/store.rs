//! A store gives back what was written to it.

use dltop_analysis::{Analysis, Options};
use dltop_explore::{Player, StoreWriter, TraceStore};
use dltop_trace::format::{self, Batch, ChunkHeader, ChunkKind, Decoder, Item, Packer, Piece};
use dltop_trace::{End, Home, Record, StepBegin, StepCause, StepEnd, StreamId, Timestamp};

/// The stored PyTorch trace, as its stream and that stream's records.
fn records() -> (StreamId, Vec<Record>) {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../traces/decoder.dltrace");
    let (mut scanner, mut decoder) = (format::open(path.as_ref()).unwrap(), Decoder::default());
    let (mut own, mut records) = (StreamId::SESSION, Vec::new());
    while let Some(piece) = scanner.next_piece().unwrap() {
        decoder.decode(&piece, |item| match item {
            Item::Record(stream, record) if stream != StreamId::SESSION => {
                own = stream;
                records.push(record.clone());
            }
            _ => {}
        });
    }
    (own, records)
}

/// Stores them in chunks of `length` events, with three chunks to a segment.
fn stored(home: &Home, length: usize, cap_bytes: u64) -> (StreamId, TraceStore) {
    let (stream, records) = records();
    let (definitions, events): (Vec<_>, Vec<_>) =
        records.into_iter().partition(Record::is_definition);
    let (mut writer, mut decoder) =
        (StoreWriter::new(home, cap_bytes).unwrap(), Decoder::default());
    let mut analysis = Analysis::default();
    for (number, part) in events.chunks(length).enumerate() {
        let chunks = [(ChunkKind::Definitions, &definitions[..]), (ChunkKind::Events, part)];
        for (kind, records) in chunks.into_iter().skip(usize::from(number % 3 > 0)) {
            let mut batch = Batch::default();
            records.iter().for_each(|record| batch.push(record.clone()));
            let (segment, events_before) = (number as u32 / 3, (number * length) as u64);
            let header = ChunkHeader { kind, stream, segment, events_before, steps_begun: 0 };
            writer.add(
                &Piece::Chunk(Packer::default().pack(header, &batch).unwrap()),
                &mut decoder,
                &mut analysis,
            );
        }
    }
    (stream, writer.store())
}

fn describe(store: &TraceStore, stream: StreamId, step: u64) -> String {
    let interval = store.step(stream, step).unwrap();
    let trace = store.read(stream, interval.number).unwrap();
    assert_eq!((interval.step, interval.ops), (Some(step), trace.own().len() as u64));
    let op = |at: usize| {
        let op = &trace.ops[at];
        format!("{} {:?} {:?}\n", op.full_name, op.place().map(|place| place.line), op.outputs)
    };
    trace.own().map(op).collect::<String>() + &format!("{:?} {}", trace.memory, trace.spans.len())
}

#[test]
fn a_step_reads_the_same_wherever_chunks_and_segments_end() {
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(&folder.path().join("home")).unwrap();
    let (stream, whole) = stored(&home, usize::MAX, u64::MAX);
    for length in [97, 1500] {
        let (_, store) = stored(&home, length, u64::MAX);
        for step in [11, 0, 5, 6, 1] {
            assert_eq!(describe(&store, stream, step), describe(&whole, stream, step), "{length}");
        }
    }

    let (_, capped) = stored(&home, 500, 300_000);
    let oldest = capped.step(stream, 0).unwrap().step.unwrap();
    assert!((3..11).contains(&oldest), "{oldest}");
    for step in oldest..12 {
        assert_eq!(describe(&capped, stream, step), describe(&whole, stream, step));
    }
}

#[test]
fn playing_to_a_step_gives_what_the_analysis_knew_then() {
    let folder = tempfile::tempdir().unwrap();
    let (stream, store) = stored(&Home::at(&folder.path().join("home")).unwrap(), 700, u64::MAX);
    let (definitions, events): (Vec<_>, Vec<_>) =
        records().1.into_iter().partition(Record::is_definition);
    let (mut analysis, mut known) = (Analysis::default(), Vec::new());
    for record in definitions.into_iter().chain(events) {
        analysis.feed(Item::Record(stream, &record));
        if matches!(record, Record::StepEnd(_)) && analysis.summary().steps() > known.len() as u64 {
            known.push(format!("{:?}", analysis.summary().totals));
        }
    }
    let mut player = Player::new(store.clone(), Options::default());
    for step in [3, 4, 9, 2, 2, 10, 0] {
        player.seek(stream, store.step(stream, step).unwrap().number);
        while player.advance().unwrap() {}
        assert_eq!(format!("{:?}", player.summary().totals), known[step as usize], "{step}");
    }
}

fn add_events(
    (writer, analysis): &mut (StoreWriter, Analysis),
    stream: StreamId,
    events: impl IntoIterator<Item = Record>,
) {
    let mut batch = Batch::default();
    events.into_iter().for_each(|record| batch.push(record));
    let kind = ChunkKind::Events;
    let header = ChunkHeader { kind, stream, segment: 0, events_before: 0, steps_begun: 0 };
    let piece = Piece::Chunk(Packer::default().pack(header, &batch).unwrap());
    writer.add(&piece, &mut Decoder::default(), analysis);
}

fn an_op() -> Record {
    records().1.into_iter().find(|record| matches!(record, Record::Op(_))).unwrap()
}

#[test]
fn processes_that_have_ended_make_room_under_the_cap() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = (
        StoreWriter::new(&Home::at(&folder.path().join("home")).unwrap(), 50_000).unwrap(),
        Analysis::default(),
    );
    let (op, end) = (an_op(), End { failure: None, time: Timestamp(0) });
    add_events(&mut writer, StreamId(1), [op.clone()]);
    for worker in 2..100 {
        add_events(&mut writer, StreamId(worker), [op.clone(), end.clone().into()]);
    }
    let store = writer.0.store();
    let kept: Vec<_> = (1..100).filter(|&it| store.latest(StreamId(it)).is_some()).collect();
    assert!(kept.len() <= 12 && kept.starts_with(&[1]) && kept.ends_with(&[98, 99]), "{kept:?}");
}

#[test]
fn the_index_keeps_the_latest_steps_and_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = (
        StoreWriter::new(&Home::at(&folder.path().join("home")).unwrap(), u64::MAX).unwrap(),
        Analysis::default(),
    );
    let (op, stream, store) = (an_op(), StreamId(1), writer.0.store());
    let (cause, time) = (StepCause::Explicit, Timestamp(0));
    let end = StepEnd::new(cause, time);
    let step = |index| [StepBegin { index, time }.into(), op.clone(), end.into()];
    add_events(&mut writer, stream, (0..100_000).flat_map(step));
    assert_eq!(store.blind_spot(), None);
    for start in [100_000, 200_000] {
        add_events(&mut writer, stream, (start..start + 100_000).flat_map(step));
    }
    assert_eq!(store.step(stream, 0).unwrap().step, Some(300_000 - (1 << 18)));
    assert!(store.blind_spot().is_some());
}
