//! Makes the traces of a large job from one of a small job, for `benches/ranks.py`.
//!
//! `many_ranks FILE FOLDER RANKS CULPRIT` writes a file for every eight ranks. The culprit is a copy
//! of the small job's rank 2, and each other rank one of its rank 0. No two machines' clocks agree.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use dltop_trace::format::{self, Chunks, Decoder, FILE_HEADER, Item, Piece};
use dltop_trace::{Record, SessionBegin, StreamId};

const HOUR_NS: u64 = 3_600_000_000_000;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [file, folder, ranks, culprit] = &arguments[..] else {
        return Err("usage: many_ranks FILE FOLDER RANKS CULPRIT".into());
    };
    let (ranks, culprit): (u32, u32) = (ranks.parse()?, culprit.parse()?);
    let (mut scanner, mut decoder) = (format::open(file.as_ref())?, Decoder::default());
    let mut records = Vec::new();
    while let Some(piece) = scanner.next_piece()? {
        decoder.decode(&piece, |item| {
            if let Item::Record(stream, record) = item {
                records.push((stream, record.clone()));
            }
        });
    }
    let stream_of = |rank| {
        let is_it =
            |record: &Record| matches!(record, Record::Process(it) if it.rank == Some(rank));
        records.iter().find(|(_, record)| is_it(record)).map(|(stream, _)| *stream)
    };
    for first in (0..ranks).step_by(8) {
        let mut bytes = FILE_HEADER.to_vec();
        let mut write = |piece| match piece {
            Piece::Chunk(chunk) => chunk.write_to(&mut bytes).expect("memory takes any bytes"),
            Piece::Damage(_) => {}
        };
        let mut chunks = Chunks::new(&mut write);
        let command = vec!["train.py".to_owned()];
        chunks.push(StreamId::SESSION, SessionBegin { command, attached: false }.into());
        for rank in first..ranks.min(first + 8) {
            let original = stream_of(if rank == culprit { 2 } else { 0 });
            for (_, record) in records.iter().filter(|(stream, _)| Some(*stream) == original) {
                let mut record = record.clone();
                match &mut record {
                    Record::Process(process) => {
                        (process.rank, process.pid) = (Some(rank), 4000 + rank % 8);
                        process.started_unix_ns += u64::from(first * 37 % 101) * HOUR_NS;
                    }
                    Record::Group(group) => group.members = (0..ranks).collect(),
                    _ => {}
                }
                chunks.push(StreamId(u64::from(rank) + 1), record);
            }
        }
        chunks.finish()?;
        let name = format!("node{}.dltrace.partial", first / 8);
        File::create(Path::new(folder).join(name))?.write_all(&bytes)?;
    }
    Ok(())
}
