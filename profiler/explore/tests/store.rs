//! A store gives back what was written to it.

use dltop_analysis::{Analysis, Options};
use dltop_explore::{Player, StoreWriter, TraceStore};
use dltop_trace::format::{self, Batch, ChunkHeader, ChunkKind, Decoder, Item, Packer, Piece};
use dltop_trace::{
    ActivityId, CountedSteps, End, Home, Record, Skipped, StepBegin, StepCause, StepDoubts,
    StepEnd, StepRevision, StreamId, Timestamp,
};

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
    writer: &mut (StoreWriter, Analysis),
    stream: StreamId,
    events: impl IntoIterator<Item = Record>,
) {
    add_events_after(writer, stream, 0, events);
}

fn add_events_after(
    (writer, analysis): &mut (StoreWriter, Analysis),
    stream: StreamId,
    events_before: u64,
    events: impl IntoIterator<Item = Record>,
) {
    let mut batch = Batch::default();
    events.into_iter().for_each(|record| batch.push(record));
    let kind = ChunkKind::Events;
    let header = ChunkHeader { kind, stream, segment: 0, events_before, steps_begun: 0 };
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

/// One process's store, which is told of a run in words.
struct Scripted {
    writer: (StoreWriter, Analysis),
    ops: std::vec::IntoIter<Record>,
    events: u64,
    store: TraceStore,
    _folder: tempfile::TempDir,
}

const ONLY: StreamId = StreamId(1);

impl Scripted {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(&folder.path().join("home")).unwrap();
        let writer = StoreWriter::new(&home, u64::MAX).unwrap();
        let mut ops = records().1;
        ops.retain(|record| matches!(record, Record::Op(_)));
        let (store, ops) = (writer.store(), ops.into_iter());
        Self { writer: (writer, Analysis::default()), ops, events: 0, store, _folder: folder }
    }

    /// `begin:N` and `join:N` take a step's index, `end:N` an activity, and `count:N` the first of
    /// ten steps that are not captured.
    fn run(&mut self, script: &str) {
        let (cause, time) = (StepCause::Loop, Timestamp(0));
        let record = |word: &str| -> Record {
            let (verb, number) = word.split_once(':').unwrap_or((word, "0"));
            let index: u64 = number.parse().unwrap();
            let activity = Some(ActivityId(index as u32));
            match verb {
                "op" => self.ops.next().unwrap(),
                "begin" => StepBegin { index, time }.into(),
                "end" => StepEnd { activity, ..StepEnd::new(cause, time) }.into(),
                "doubt" => StepDoubts { from: vec![index], likely: None }.into(),
                "join" => StepRevision { from: index, joins: true }.into(),
                "gap" => Skipped { steps: 0, duration_ns: 0, time }.into(),
                "count" => {
                    let (activity, duration_ns, stack, loop_line) =
                        (ActivityId(0), None, None, None);
                    CountedSteps {
                        thread: None,
                        index,
                        steps: 10,
                        duration_ns,
                        activity,
                        cause,
                        stack,
                        loop_line,
                        time,
                    }
                    .into()
                }
                _ => panic!("{word}"),
            }
        };
        let events: Vec<_> = script.split(' ').map(record).collect();
        let before = self.events;
        self.events += events.len() as u64;
        add_events_after(&mut self.writer, ONLY, before, events);
    }

    /// The step, the activity and the ops of each interval.
    fn intervals(&self) -> Vec<(Option<u64>, Option<u32>, u64)> {
        self.store.with_intervals(ONLY, |all| {
            all.iter().map(|it| (it.step, it.activity.map(|id| id.0), it.ops)).collect()
        })
    }
}

#[test]
fn joined_steps_become_one_interval_of_the_activity_that_ends_it() {
    let mut run = Scripted::new();
    run.run("begin:0 op end:0 doubt:1 begin:1 op op end:1 op begin:2 op end:1 begin:3 op");
    let apart = [(Some(1), Some(1), 2), (None, None, 1), (Some(2), Some(1), 1), (Some(3), None, 1)];
    assert_eq!(run.intervals()[1..], apart);
    let looked_at = run.store.step(ONLY, 2).unwrap();

    run.run("join:1 op end:2 begin:2 op end:2 begin:3 op end:2");
    let joined = [(Some(1), Some(2), 6), (Some(2), Some(2), 1), (Some(3), Some(2), 1)];
    assert_eq!(run.intervals()[1..], joined);
    assert_eq!(run.store.read(ONLY, 1).unwrap().own().len(), 6);
    // Its number is now that of step 3.
    assert_eq!(run.store.find_again(ONLY, &looked_at).unwrap().step, Some(1));
    assert_eq!(run.store.track(ONLY, Some(ActivityId(1))).latest(), None);
}

#[test]
fn a_track_keeps_to_its_activity() {
    let mut run = Scripted::new();
    run.run("op begin:0 op end:0 begin:1 op end:1 begin:2 op end:0 op begin:3 op end:1 begin:4 op");
    let track = run.store.track(ONLY, Some(ActivityId(0)));
    let found = [track.latest(), track.after(1), track.before(3), track.nearest(2), track.step(3)];
    assert_eq!(found.map(|it| it.unwrap().step.unwrap()), [2, 2, 0, 2, 2]);
    assert_eq!((track.extent(), track.after(3), track.before(1)), (Some((1, 3)), None, None));
    assert_eq!((track.share(3), track.at_share(0.1).unwrap().number), (1.0, 1));
}

#[test]
fn playing_to_the_end_of_a_window_counts_no_later_step() {
    let mut run = Scripted::new();
    run.run("begin:0 op end:0 gap count:1 gap begin:11 op end:0 gap count:12");
    let mut player = Player::new(run.store.clone(), Options::default());
    for step in [0, 11] {
        player.seek(ONLY, run.store.step(ONLY, step).unwrap().number);
        while player.advance().unwrap() {}
        assert_eq!(player.summary().steps(), step + 1);
    }
}
