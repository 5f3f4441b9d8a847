//! What the format promises: whole chunks survive any cut or flipped byte.

use dltop_trace::format::{Batch, ChunkHeader, ChunkKind, Decoder, Item, Packer, Scanner};
use dltop_trace::{
    Metric, Name, NameId, Record, StepBegin, StepCause, StepEnd, StreamId, Timestamp,
};

const STREAM: StreamId = StreamId(7);
const STEPS: u64 = 5;

fn step(index: u64) -> Vec<Record> {
    let time = Timestamp(index * 1000);
    vec![
        StepBegin { index, time }.into(),
        Metric { name: NameId(1), value: index as f64, time }.into(),
        StepEnd { overhead_ns: 3, ..StepEnd::new(StepCause::Explicit, time) }.into(),
    ]
}

fn name() -> Record {
    Name { id: NameId(1), text: "a long name ".repeat(30).into() }.into()
}

/// A chunk of definitions and one for each step, and where each ends.
fn chunks() -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut ends) = (Vec::new(), Vec::new());
    let mut write = |kind, events_before, steps_begun, records: Vec<Record>| {
        let mut batch = Batch::default();
        records.into_iter().for_each(|record| batch.push(record));
        let header = ChunkHeader { kind, stream: STREAM, segment: 0, events_before, steps_begun };
        Packer::default().pack(header, &batch).unwrap().write_to(&mut bytes).unwrap();
        ends.push(bytes.len());
    };
    write(ChunkKind::Definitions, 0, 0, vec![name()]);
    (0..STEPS).for_each(|index| write(ChunkKind::Events, index * 3, index + 1, step(index)));
    (bytes, ends)
}

/// The records, and the number of bytes that could not be read.
fn read(bytes: &[u8]) -> (Vec<Record>, u64) {
    let mut scanner = Scanner::new(bytes);
    let mut decoder = Decoder::default();
    let (mut records, mut damage) = (Vec::new(), 0);
    while let Some(piece) = scanner.next_piece().unwrap() {
        decoder.decode(&piece, |item| match item {
            Item::Record(_, record) => records.push(record.clone()),
            Item::Damage(bytes) => damage += bytes,
            Item::Gap(_, events) | Item::LateStart(_, events) => assert_eq!(events, 3),
        });
    }
    (records, damage + scanner.leftover_bytes())
}

fn records_of(chunks: impl Iterator<Item = usize>) -> Vec<Record> {
    chunks
        .flat_map(|chunk| if chunk == 0 { vec![name()] } else { step(chunk as u64 - 1) })
        .collect()
}

#[test]
fn a_cut_at_any_byte_leaves_every_whole_chunk() {
    let (bytes, ends) = chunks();
    for length in 0..=bytes.len() {
        let whole = ends.partition_point(|&end| end <= length);
        let leftover = length - ends[..whole].last().unwrap_or(&0);
        assert_eq!(read(&bytes[..length]), (records_of(0..whole), leftover as u64), "{length}");
    }
}

#[test]
fn a_flipped_byte_costs_its_own_chunk_and_is_noticed() {
    let (bytes, ends) = chunks();
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x10;
        let hit = ends.partition_point(|&end| end <= at);
        let (records, damage) = read(&flipped);
        assert_eq!(records, records_of((0..ends.len()).filter(|&chunk| chunk != hit)), "{at}");
        assert!(damage > 0, "{at}");
    }
}
