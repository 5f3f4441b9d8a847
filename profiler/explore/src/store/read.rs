//! Reads one interval from a store.

use std::io;
use std::sync::PoisonError;

use dltop_analysis::{StepReader, StepTrace};
use dltop_trace::StreamId;
use dltop_trace::format::{ChunkKind, Decoder, Item};

use super::{Position, StoredChunk, StoredInterval, TraceStore};

/// The streams whose definitions are kept between reads.
const MAX_READERS: usize = 8;
/// The chunks past an interval that are searched for the kernels which it launched.
const CHUNKS_AFTER: usize = 2;

#[derive(Default)]
pub(super) struct Reader {
    steps: StepReader,
    /// The segment whose definitions it holds, and the last chunk of them.
    defined: Option<(u32, u64)>,
}

impl TraceStore {
    /// All that happened in an interval, as far as that has come.
    pub fn read(&self, stream: StreamId, number: usize) -> io::Result<StepTrace> {
        self.read_as_one(stream, number, number)
    }

    pub(super) fn read_as_one(
        &self,
        stream: StreamId,
        number: usize,
        last: usize,
    ) -> io::Result<StepTrace> {
        let gone = || io::Error::other("it is no longer kept");
        let (from, StoredInterval { start, live_bytes, .. }, end, chunks) = {
            let index = self.index();
            let indexed = index.streams.get(&stream).ok_or_else(gone)?;
            let interval = indexed.interval(number).ok_or_else(gone)?;
            let before = if interval.adjoins { number.checked_sub(1) } else { None };
            let from = before.and_then(|number| indexed.interval(number)).unwrap_or(interval).start;
            let segment = indexed.chunks_from(from.chunk).next().ok_or_else(gone)?.name.number;
            let end = indexed.end_of(last);
            let within = indexed.chunks.iter().take_while(|stored| stored.number <= end.chunk);
            let is_needed = |stored: &&StoredChunk| {
                stored.number >= from.chunk
                    || stored.kind == ChunkKind::Definitions && stored.name.number == segment
            };
            let after = indexed.chunks_from(end.chunk.saturating_add(1)).take(CHUNKS_AFTER);
            let chunks: Vec<_> = within.filter(is_needed).chain(after).copied().collect();
            (from, *interval, end, chunks)
        };

        let mut readers = self.0.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let mut reader = readers.remove(&stream).unwrap_or_default();
        let (mut decoder, mut has_begun) = (Decoder::default(), false);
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
                    reader.steps.begin(from < start, live_bytes);
                }
                if here >= end {
                    reader.steps.feed_later(record);
                } else if here >= from || record.is_definition() {
                    reader.steps.feed(record);
                }
                here.records += 1;
            });
        }
        let trace = reader.steps.finish();
        if readers.len() == MAX_READERS {
            readers.pop_first();
        }
        readers.insert(stream, reader);
        Ok(trace)
    }
}
