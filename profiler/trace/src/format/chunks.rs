//! Packs records into the chunks of dltop's own format.

use std::io;
use std::mem;

use super::{Batch, ChunkHeader, ChunkKind, Packer, Piece};
use crate::{Record, StreamId};

/// Small enough that reading one step again unpacks little else.
const CHUNK_BYTES: usize = 256 << 10;

/// Packs records that no recorder has written.
pub struct Chunks<'a> {
    each: &'a mut dyn FnMut(Piece),
    packer: Packer,
    /// The header of the next chunk of events.
    header: ChunkHeader,
    definitions: Batch,
    events: Batch,
    failure: Option<io::Error>,
}

impl<'a> Chunks<'a> {
    /// It calls `each` with every chunk.
    pub fn new(each: &'a mut dyn FnMut(Piece)) -> Self {
        Self {
            each,
            packer: Packer::default(),
            header: first_header(StreamId::SESSION),
            definitions: Batch::default(),
            events: Batch::default(),
            failure: None,
        }
    }

    /// The records that follow are those of a stream which has had so many events.
    pub fn resume(&mut self, stream: StreamId, events_before: u64) {
        self.flush();
        self.header = ChunkHeader { events_before, ..first_header(stream) };
    }

    /// One process's records must all come together, unless [`Chunks::resume`] says where they go on.
    pub fn push(&mut self, stream: StreamId, record: Record) {
        if stream != self.header.stream {
            self.flush();
            self.header = first_header(stream);
        }
        if let Record::StepBegin(begin) = &record {
            self.header.steps_begun = begin.index + 1;
        }
        let batch = if record.is_definition() { &mut self.definitions } else { &mut self.events };
        batch.push_ref(&record);
        if batch.bytes().len() >= CHUNK_BYTES {
            self.flush();
        }
    }

    /// Packs the rest.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush();
        self.failure.map_or(Ok(()), Err)
    }

    fn flush(&mut self) {
        let definitions = mem::take(&mut self.definitions);
        let events = mem::take(&mut self.events);
        for (kind, batch) in [(ChunkKind::Definitions, &definitions), (ChunkKind::Events, &events)]
        {
            if batch.records() == 0 {
                continue;
            }
            match self.packer.pack(ChunkHeader { kind, ..self.header }, batch) {
                Ok(chunk) => (self.each)(Piece::Chunk(chunk)),
                Err(failure) => self.failure = Some(failure),
            }
        }
        self.header.events_before += u64::from(events.records());
    }
}

fn first_header(stream: StreamId) -> ChunkHeader {
    ChunkHeader { kind: ChunkKind::Events, stream, segment: 0, events_before: 0, steps_begun: 0 }
}
