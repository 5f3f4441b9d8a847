//! Reads one step of a trace without unpacking the rest.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::chunk::{ChunkHeader, ChunkKind, HEADER_BYTES, MARKER, StoredHeader};
use super::header::{FILE_HEADER, open_past_header};
use super::{Decoder, Item, OpenError, Scanner};
use crate::{Record, StreamId};

/// Where each chunk of a trace lies. It is built from the chunks' headers alone, so it needs no
/// index in the file and works on one that was cut short.
#[derive(Debug)]
pub struct StepIndex {
    file: File,
    chunks: Vec<Place>,
}

#[derive(Debug)]
struct Place {
    header: ChunkHeader,
    offset: u64,
    size: u64,
}

impl StepIndex {
    /// Indexes the trace at `path`.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let file = open_past_header(path)?;
        let chunks = locate_chunks(&file).map_err(|error| OpenError::new(path, error))?;
        Ok(Self { file, chunks })
    }

    /// The events of one step, from its `StepBegin` to its `StepEnd`, among the definitions that
    /// they need. Empty when the trace does not hold the step's beginning.
    pub fn read_step(&self, stream: StreamId, index: u64) -> io::Result<Vec<Record>> {
        let own = || self.chunks.iter().filter(|place| place.header.stream == stream);
        let begins_here = |place: &&Place| {
            place.header.kind == ChunkKind::Events && place.header.steps_begun > index
        };
        let Some(first) = own().find(begins_here) else { return Ok(Vec::new()) };
        let needed = own().filter(|place| {
            place.offset >= first.offset
                || place.header.kind == ChunkKind::Definitions
                    && place.header.segment == first.header.segment
        });

        let mut step = StepFilter { index, records: Vec::new(), state: State::Before };
        let mut decoder = Decoder::default();
        for place in needed {
            (&self.file).seek(SeekFrom::Start(place.offset))?;
            if let Some(piece) = Scanner::new((&self.file).take(place.size)).next_piece()? {
                decoder.decode(&piece, |item| step.offer(item));
            }
            if step.state == State::After {
                break;
            }
        }
        let begun = step.records.iter().any(|record| matches!(record, Record::StepBegin(_)));
        Ok(if begun { step.records } else { Vec::new() })
    }
}

fn locate_chunks(file: &File) -> io::Result<Vec<Place>> {
    let length = file.metadata()?.len();
    let mut chunks = Vec::new();
    let mut offset = FILE_HEADER.len() as u64;
    let mut bytes = [0; HEADER_BYTES];
    while offset + HEADER_BYTES as u64 <= length {
        file.read_exact_at(&mut bytes, offset)?;
        if let Some(stored) = StoredHeader::parse(&bytes) {
            let size = (HEADER_BYTES + stored.stored_bytes) as u64;
            chunks.push(Place { header: stored.header, offset, size });
            offset += size;
        } else {
            let marker = bytes[1..].iter().position(|&byte| byte == MARKER[0]);
            offset += marker.map_or(HEADER_BYTES, |at| at + 1) as u64;
        }
    }
    Ok(chunks)
}

/// Keeps definitions, and the events of one step.
struct StepFilter {
    index: u64,
    records: Vec<Record>,
    state: State,
}

#[derive(PartialEq, Eq, Clone, Copy)]
enum State {
    Before,
    Inside,
    After,
}

impl StepFilter {
    fn offer(&mut self, item: Item) {
        let Item::Record(_, record) = item else { return };
        match (&record, self.state) {
            (_, State::After) => {}
            (Record::StepBegin(begin), _) if begin.index > self.index => self.state = State::After,
            (Record::StepBegin(begin), _) if begin.index == self.index => {
                // A stretch that proved to be no step leaves its index to the next.
                self.records.retain(Record::is_definition);
                self.records.push(record);
                self.state = State::Inside;
            }
            (Record::StepEnd(end), State::Inside) => {
                let abandoned = end.cause == crate::StepCause::Abandoned;
                self.state = if abandoned { State::Before } else { State::After };
                self.records.push(record);
            }
            (_, State::Inside) => self.records.push(record),
            (_, State::Before) if record.is_definition() => self.records.push(record),
            (_, State::Before) => {}
        }
    }
}
