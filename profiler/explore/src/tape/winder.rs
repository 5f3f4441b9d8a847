//! Writes a tape, and notes where its stretches begin.

use std::collections::VecDeque;
use std::fs::{self, OpenOptions};
use std::io::{self, Seek};
use std::sync::Arc;

use dltop_analysis::LiveBytes;
use dltop_trace::format::{Chunk, ChunkKind, Decoder, Item, Piece};
use dltop_trace::spool::{PartName, Spool};
use dltop_trace::{Home, Record, StepCause, StreamId, Timestamp};
use foldhash::HashMap;

use super::{Position, Shared, Stored, Stretch, Tape};

/// A stretch with more ops than this goes on in another.
const MOST_OPS: u64 = 1 << 18;

/// A stream keeps this many stretches on the index, the latest. Only a tape with no cap gets so far.
const MOST_STRETCHES: usize = 1 << 18;

/// What an entry of the index counts as against the cap, so that the cap bounds memory too.
const ENTRY_BYTES: u64 = 4096;

/// The one writer of a [`Tape`].
pub struct Winder {
    tape: Tape,
    cap_bytes: u64,
    stored_bytes: u64,
    chunks: u64,
    heads: HashMap<StreamId, Head>,
    /// The segments that will get no more, the oldest first, each with its size.
    finished: VecDeque<(PartName, u64)>,
}

/// Where a stream has got to.
#[derive(Default)]
struct Head {
    segment: Option<u32>,
    segment_bytes: u64,
    /// The stretch under way. It is on the index once it has an op.
    open: Stretch,
    began: Timestamp,
    live: LiveBytes,
    has_ended: bool,
}

impl Winder {
    /// Starts an empty tape. Past `cap_bytes`, its oldest segments go.
    pub fn new(home: &Home, cap_bytes: u64) -> io::Result<Self> {
        let (index, readers) = Default::default();
        let tape = Tape(Arc::new(Shared { folder: Spool::create(home)?, index, readers }));
        let (heads, finished) = Default::default();
        Ok(Self { tape, cap_bytes, stored_bytes: 0, chunks: 0, heads, finished })
    }

    /// The tape.
    pub fn tape(&self) -> Tape {
        self.tape.clone()
    }

    /// Decodes a piece for `each`, and keeps it. A failure to keep it shows in [`Tape::failure`].
    pub fn take(&mut self, piece: &Piece, decoder: &mut Decoder, mut each: impl FnMut(Item)) {
        let (Piece::Chunk(chunk), None) = (piece, self.tape.failure()) else {
            return decoder.decode(piece, each);
        };
        let head = self.heads.entry(chunk.header.stream).or_default();
        let (mut here, mut closed) = (Position { chunk: self.chunks, records: 0 }, Vec::new());
        if head.segment.is_none() {
            head.open.start = here;
        }
        decoder.decode(piece, |item| {
            head.follow(&item, &mut here, &mut closed);
            each(item);
        });
        closed.extend((head.open.ops > 0).then_some(head.open));
        if here.records > 0
            && let Err(error) = self.keep(chunk, closed)
        {
            self.tape.index().failure = Some(format!("later steps could not be kept: {error}"));
        }
    }

    fn keep(&mut self, chunk: &Chunk, stretches: Vec<Stretch>) -> io::Result<()> {
        let (stream, segment) = (chunk.header.stream, chunk.header.segment);
        let name = PartName { stream, number: segment };
        let path = name.path_in(self.tape.0.folder.path());
        let mut file = OpenOptions::new().create(true).append(true).open(path)?;
        let (offset, size) = (file.seek(io::SeekFrom::End(0))?, chunk.size() as u64);
        chunk.write_to(&mut file)?;
        let weight = size + ENTRY_BYTES * stretches.len().max(1) as u64;
        {
            let mut index = self.tape.index();
            let track = index.tracks.entry(stream).or_default();
            let kind = chunk.header.kind;
            track.chunks.push_back(Stored { number: self.chunks, name, kind, offset, size });
            for stretch in stretches {
                track.stretches.pop_back_if(|last| last.number == stretch.number);
                if track.stretches.len() == MOST_STRETCHES {
                    track.stretches.pop_front();
                    track.has_too_many_steps = true;
                }
                track.stretches.push_back(stretch);
            }
        }
        let head = self.heads.entry(stream).or_default();
        if let Some(before) = head.segment.replace(segment).filter(|&before| before != segment) {
            let name = PartName { stream, number: before };
            self.finished.push_back((name, std::mem::take(&mut head.segment_bytes)));
        }
        head.segment_bytes += weight;
        if head.has_ended {
            self.finished.push_back((name, head.segment_bytes));
            self.heads.remove(&stream);
        }
        (self.chunks, self.stored_bytes) = (self.chunks + 1, self.stored_bytes + weight);
        while self.stored_bytes > self.cap_bytes
            && let Some((oldest, bytes)) = self.finished.pop_front()
        {
            self.stored_bytes -= bytes;
            self.remove(oldest)?;
        }
        Ok(())
    }

    fn remove(&mut self, name: PartName) -> io::Result<()> {
        let mut index = self.tape.index();
        if let Some(track) = index.tracks.get_mut(&name.stream) {
            while track.chunks.pop_front_if(|stored| stored.name == name).is_some() {}
            let first = track.chunks.iter().find(|stored| stored.kind == ChunkKind::Events);
            let first = first.map_or(u64::MAX, |stored| stored.number);
            while track
                .stretches
                .pop_front_if(|each| each.is_closed && each.start.chunk < first)
                .is_some()
            {}
            if track.chunks.is_empty() {
                index.tracks.remove(&name.stream);
            }
        }
        drop(index);
        fs::remove_file(name.path_in(self.tape.0.folder.path()))
    }
}

impl Head {
    /// Moves `here` past an item, and adds to `closed` a stretch that it ends.
    fn follow(&mut self, item: &Item, here: &mut Position, closed: &mut Vec<Stretch>) {
        let before = *here;
        let Item::Record(_, record) = item else {
            return self.close(before, false, closed);
        };
        here.records += 1;
        match record {
            Record::Op(op) => {
                if self.open.ops == 0 {
                    self.began = op.start;
                }
                self.open.ops += 1;
                self.open.duration_ns =
                    op.start.ns_since(self.began).saturating_add(op.duration_ns);
                if self.open.ops == MOST_OPS {
                    let step = self.open.step;
                    self.close(*here, true, closed);
                    self.open.step = step;
                }
            }
            Record::StepBegin(begin) => {
                self.close(before, true, closed);
                self.open.step = Some(begin.index);
            }
            Record::StepEnd(end) => {
                self.open.step.take_if(|_| end.cause == StepCause::Abandoned);
                self.close(*here, true, closed);
            }
            Record::Skipped(_) | Record::End(_) => {
                self.has_ended = matches!(record, Record::End(_));
                self.open.step = None;
                self.close(*here, false, closed);
            }
            other => self.live.follow(other),
        }
    }

    /// Ends the stretch under way. If it has no op, the next one starts where it did.
    fn close(&mut self, at: Position, adjoins: bool, closed: &mut Vec<Stretch>) {
        let has_ops = self.open.ops > 0;
        if !has_ops && adjoins {
            self.open.step = None;
            return;
        }
        closed.extend(has_ops.then_some(Stretch { is_closed: true, ..self.open }));
        let (number, live_bytes) = (self.open.number + usize::from(has_ops), self.live.0);
        self.open = Stretch { number, start: at, adjoins, live_bytes, ..Stretch::default() };
    }
}
