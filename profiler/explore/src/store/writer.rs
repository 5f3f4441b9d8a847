//! Writes chunks to the store, indexes them, and removes the oldest past a size.

use std::collections::VecDeque;
use std::fs::{self, OpenOptions};
use std::io::{self, Seek};
use std::sync::Arc;

use dltop_analysis::Analysis;
use dltop_trace::format::{Chunk, ChunkKind, Decoder, Item, Piece};
use dltop_trace::spool::{PartName, Spool};
use dltop_trace::{Home, StreamId};
use foldhash::HashMap;

use super::cursor::{IndexChange, StreamCursor};
use super::{Position, Shared, StoredChunk, TraceStore};

/// What an entry of the index counts as against the cap, so that the cap bounds memory too.
const ENTRY_BYTES: u64 = 4096;

/// The one writer of a [`TraceStore`].
pub struct StoreWriter {
    store: TraceStore,
    cap_bytes: u64,
    stored_bytes: u64,
    chunks: u64,
    streams: HashMap<StreamId, OpenStream>,
    /// The segments that will get no more, the oldest first, each with its size.
    finished: VecDeque<(PartName, u64)>,
}

struct OpenStream {
    cursor: StreamCursor,
    segment: Option<u32>,
    segment_bytes: u64,
}

impl StoreWriter {
    /// Starts an empty store. Past `cap_bytes`, its oldest segments go.
    pub fn new(home: &Home, cap_bytes: u64) -> io::Result<Self> {
        let (index, readers) = Default::default();
        let store = TraceStore(Arc::new(Shared { folder: Spool::create(home)?, index, readers }));
        let (streams, finished) = Default::default();
        Ok(Self { store, cap_bytes, stored_bytes: 0, chunks: 0, streams, finished })
    }

    /// The store.
    pub fn store(&self) -> TraceStore {
        self.store.clone()
    }

    /// Decodes a piece for `analysis`, and stores it. The index follows the steps that the analysis
    /// sees. A failure to store shows in [`TraceStore::failure`].
    pub fn add(&mut self, piece: &Piece, decoder: &mut Decoder, analysis: &mut Analysis) {
        let (Piece::Chunk(chunk), None) = (piece, self.store.failure()) else {
            return decoder.decode(piece, |item| analysis.feed(item));
        };
        let mut here = Position { chunk: self.chunks, records: 0 };
        let new =
            || OpenStream { cursor: StreamCursor::new(here), segment: None, segment_bytes: 0 };
        let cursor = &mut self.streams.entry(chunk.header.stream).or_insert_with(new).cursor;
        decoder.decode(piece, |item| {
            here.records += usize::from(matches!(item, Item::Record(..)));
            analysis.feed_and_observe(item, &mut |_, event, context| {
                cursor.follow(event, context, here);
            });
        });
        let changes = cursor.take_changes();
        if here.records > 0
            && let Err(error) = self.keep(chunk, changes)
        {
            self.store.index().failure = Some(format!("later steps could not be kept: {error}"));
        }
    }

    fn keep(&mut self, chunk: &Chunk, changes: Vec<IndexChange>) -> io::Result<()> {
        let (stream, segment) = (chunk.header.stream, chunk.header.segment);
        let name = PartName { stream, number: segment };
        let path = name.path_in(self.store.0.folder.path());
        let mut file = OpenOptions::new().create(true).append(true).open(path)?;
        let (offset, size) = (file.seek(io::SeekFrom::End(0))?, chunk.size() as u64);
        chunk.write_to(&mut file)?;
        let weight = size + ENTRY_BYTES * changes.len().max(1) as u64;
        {
            let mut index = self.store.index();
            let indexed = index.streams.entry(stream).or_default();
            let kind = chunk.header.kind;
            indexed.chunks.push_back(StoredChunk { number: self.chunks, name, kind, offset, size });
            changes.into_iter().for_each(|change| indexed.apply(change));
        }
        if let Some(open) = self.streams.get_mut(&stream) {
            if let Some(before) = open.segment.replace(segment)
                && before != segment
            {
                let name = PartName { stream, number: before };
                self.finished.push_back((name, std::mem::take(&mut open.segment_bytes)));
            }
            open.segment_bytes += weight;
            if open.cursor.has_ended() {
                self.finished.push_back((name, open.segment_bytes));
                self.streams.remove(&stream);
            }
        }
        self.chunks += 1;
        self.stored_bytes += weight;
        while self.stored_bytes > self.cap_bytes
            && let Some((oldest, bytes)) = self.finished.pop_front()
        {
            self.stored_bytes -= bytes;
            self.remove(oldest)?;
        }
        Ok(())
    }

    fn remove(&mut self, name: PartName) -> io::Result<()> {
        let mut index = self.store.index();
        if let Some(indexed) = index.streams.get_mut(&name.stream) {
            while indexed.chunks.pop_front_if(|stored| stored.name == name).is_some() {}
            let first = indexed.chunks.iter().find(|stored| stored.kind == ChunkKind::Events);
            let first = first.map_or(u64::MAX, |stored| stored.number);
            while indexed
                .intervals
                .pop_front_if(|each| each.is_closed && each.start.chunk < first)
                .is_some()
            {}
            if indexed.chunks.is_empty() {
                index.streams.remove(&name.stream);
            }
        }
        drop(index);
        fs::remove_file(name.path_in(self.store.0.folder.path()))
    }
}
