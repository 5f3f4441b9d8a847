//! Reads one stretch from a tape.

use std::io;
use std::sync::PoisonError;

use dltop_analysis::{Detail, DetailReader};
use dltop_trace::format::{ChunkKind, Decoder, Item};
use dltop_trace::{Record, StreamId};

use super::{Position, Stored, Stretch, Tape};

/// The streams whose definitions are kept between reads.
const MOST_READERS: usize = 8;
/// The chunks past a stretch that are searched for the kernels which it launched.
const CHUNKS_AFTER: usize = 2;

#[derive(Default)]
pub(super) struct Reader {
    detail: DetailReader,
    /// The segment whose definitions it holds, and the last chunk of them.
    defined: Option<(u32, u64)>,
}

impl Tape {
    /// All that happened in a stretch, as far as that has come.
    pub fn read(&self, stream: StreamId, number: usize) -> io::Result<Detail> {
        self.read_as_one(stream, number, number)
    }

    pub(super) fn read_as_one(
        &self,
        stream: StreamId,
        number: usize,
        last: usize,
    ) -> io::Result<Detail> {
        let gone = || io::Error::other("it is no longer kept");
        let (from, Stretch { start, live_bytes, .. }, end, chunks) = {
            let index = self.index();
            let track = index.tracks.get(&stream).ok_or_else(gone)?;
            let stretch = track.stretch(number).ok_or_else(gone)?;
            let before = number.checked_sub(1).filter(|_| stretch.adjoins);
            let from = before.and_then(|number| track.stretch(number)).unwrap_or(stretch).start;
            let segment = track.chunks_from(from.chunk).next().ok_or_else(gone)?.name.number;
            let end = track.end_of(last);
            let within = track.chunks.iter().take_while(|stored| stored.number <= end.chunk);
            let is_needed = |stored: &&Stored| {
                stored.number >= from.chunk
                    || stored.kind == ChunkKind::Definitions && stored.name.number == segment
            };
            let after = track.chunks_from(end.chunk.saturating_add(1)).take(CHUNKS_AFTER);
            let chunks: Vec<_> = within.filter(is_needed).chain(after).copied().collect();
            (from, *stretch, end, chunks)
        };

        let mut readers = self.0.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let mut reader = readers.remove(&stream).unwrap_or_default();
        let (mut decoder, mut has_begun) = (Decoder::default(), false);
        let mut last_op = None;
        for stored in chunks {
            if stored.kind == ChunkKind::Definitions {
                let segment = stored.name.number;
                if reader
                    .defined
                    .is_some_and(|(held, last)| held == segment && stored.number <= last)
                {
                    continue;
                }
                reader.defined = Some((segment, stored.number));
            }
            let mut here = Position { chunk: stored.number, records: 0 };
            decoder.decode(&self.load(&stored)?, |item| {
                let Item::Record(_, record) = item else { return };
                if here >= start && !std::mem::replace(&mut has_begun, true) {
                    reader.detail.begin(from < start, live_bytes);
                }
                let is_inside = (from..end).contains(&here);
                let is_wanted = match &record {
                    Record::Op(op) if is_inside => {
                        last_op = Some(op.id);
                        true
                    }
                    Record::Kernel(kernel) if here >= end => {
                        kernel.op.is_some() && kernel.op <= last_op
                    }
                    other => is_inside || other.is_definition(),
                };
                if is_wanted {
                    reader.detail.feed(record);
                }
                here.records += 1;
            });
        }
        let detail = reader.detail.finish();
        if readers.len() == MOST_READERS {
            readers.pop_first();
        }
        readers.insert(stream, reader);
        Ok(detail)
    }
}
