//! Turns chunks into records, and notices the events that are missing between them.

use foldhash::HashMap;

use super::chunk::{Chunk, ChunkKind};
use super::codec::read_records;
use super::scanner::Piece;
use crate::{Record, StreamId, secrets};

/// One thing read from a trace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Item<'a> {
    /// A record of a stream.
    Record(StreamId, &'a Record),
    /// This many of a stream's events came before the first one read.
    LateStart(StreamId, u64),
    /// This many of a stream's events are missing here: dropped when recording, or damaged.
    Gap(StreamId, u64),
    /// This many bytes could not be read.
    Damage(u64),
}

/// Decodes the pieces of a trace in order. It masks the credentials that an older trace may hold.
#[derive(Default)]
pub struct Decoder {
    decompressor: zstd::bulk::Decompressor<'static>,
    unpacked: Vec<u8>,
    /// The number of the next event that is expected from each stream.
    next_event: HashMap<StreamId, u64>,
    has_masked: bool,
}

impl Decoder {
    /// Calls `each` with every item in `piece`.
    pub fn decode(&mut self, piece: &Piece, mut each: impl FnMut(Item)) {
        match piece {
            Piece::Damage(bytes) => each(Item::Damage(*bytes)),
            Piece::Chunk(chunk) => match chunk.header.kind {
                ChunkKind::Definitions => drop(self.unpack(chunk, &mut each)),
                ChunkKind::Events => self.decode_events(chunk, &mut each),
                ChunkKind::Unknown(_) => {}
            },
        }
    }

    /// Whether any record so far held a credential.
    pub fn has_masked(&self) -> bool {
        self.has_masked
    }

    fn decode_events(&mut self, chunk: &Chunk, each: &mut impl FnMut(Item)) {
        let (stream, first) = (chunk.header.stream, chunk.header.events_before);
        // Each saved trace numbers the session's events from zero.
        match self.next_event.get(&stream) {
            _ if stream == StreamId::SESSION => {}
            None if first > 0 => each(Item::LateStart(stream, first)),
            Some(&next) if first > next => each(Item::Gap(stream, first - next)),
            // Two recordings of one run, or one file given twice: each event counts once.
            Some(&next) if first < next => return,
            _ => {}
        }
        let read = self.unpack(chunk, each);
        self.next_event.insert(stream, first.saturating_add(read.into()));
    }

    fn unpack(&mut self, chunk: &Chunk, each: &mut impl FnMut(Item)) -> u32 {
        self.unpacked.resize(chunk.raw_bytes, 0);
        let length = self.decompressor.decompress_to_buffer(&chunk.stored, &mut self.unpacked[..]);
        let read = read_records(&self.unpacked[..length.unwrap_or(0)], |record| {
            self.has_masked |= secrets::mask(record);
            each(Item::Record(chunk.header.stream, record));
        });
        if read != chunk.records {
            each(Item::Damage(chunk.size() as u64));
        }
        read
    }
}
