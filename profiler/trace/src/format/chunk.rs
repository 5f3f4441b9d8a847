//! A chunk: the unit that is compressed, checksummed, written and lost as a whole.

use std::io::{self, Write};

use super::codec::Batch;
use crate::StreamId;

/// The maximum size of a chunk, compressed or not. A header that claims more counts as damage.
pub const MAX_CHUNK_BYTES: usize = 16 << 20;

pub(super) const MARKER: [u8; 4] = *b"\xd1CHK";
pub(super) const HEADER_BYTES: usize = 56;

/// The fastest level that still does entropy coding, as this runs inside the watched process.
const COMPRESSION_LEVEL: i32 = 1;

/// What a chunk holds. Definitions have their own chunks, so that losing or skipping a chunk of
/// events loses no names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkKind {
    /// Names, stacks, layouts and source.
    Definitions,
    /// Events.
    Events,
    /// A kind from a later release, which readers skip.
    Unknown(u32),
}

/// A chunk's place in its stream, readable without unpacking it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkHeader {
    /// What it holds.
    pub kind: ChunkKind,
    /// The stream that its records belong to.
    pub stream: StreamId,
    /// The number of its segment in that stream.
    pub segment: u32,
    /// How many events the stream had before it. A jump shows exactly how many were lost.
    pub events_before: u64,
    /// How many steps had begun by its end.
    pub steps_begun: u64,
}

/// A chunk as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// Its place in its stream.
    pub header: ChunkHeader,
    pub(super) records: u32,
    pub(super) raw_bytes: usize,
    pub(super) stored: Vec<u8>,
}

/// The fixed-size part of a stored chunk, once its own checksum is verified.
pub(super) struct StoredHeader {
    pub header: ChunkHeader,
    pub records: u32,
    pub raw_bytes: usize,
    pub stored_bytes: usize,
    pub checksum: u32,
}

impl Chunk {
    /// The number of bytes that [`Chunk::write_to`] writes.
    pub fn size(&self) -> usize {
        HEADER_BYTES + self.stored.len()
    }

    /// Appends the chunk to a trace file, in one write.
    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        let kind = match self.header.kind {
            ChunkKind::Definitions => 0,
            ChunkKind::Events => 1,
            ChunkKind::Unknown(code) => code,
        };
        let mut bytes = Vec::with_capacity(self.size());
        bytes.extend(MARKER);
        bytes.extend(u32::to_le_bytes(kind));
        bytes.extend(self.header.stream.0.to_le_bytes());
        bytes.extend(self.header.segment.to_le_bytes());
        bytes.extend(self.records.to_le_bytes());
        bytes.extend(self.header.events_before.to_le_bytes());
        bytes.extend(self.header.steps_begun.to_le_bytes());
        bytes.extend((self.raw_bytes as u32).to_le_bytes());
        bytes.extend((self.stored.len() as u32).to_le_bytes());
        bytes.extend(crc32fast::hash(&self.stored).to_le_bytes());
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes.extend(&self.stored);
        out.write_all(&bytes)
    }
}

impl StoredHeader {
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let long = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        if !bytes.starts_with(&MARKER) || crc32fast::hash(&bytes[..52]) != word(52) {
            return None;
        }
        let header = ChunkHeader {
            kind: match word(4) {
                0 => ChunkKind::Definitions,
                1 => ChunkKind::Events,
                code => ChunkKind::Unknown(code),
            },
            stream: StreamId(long(8)),
            segment: word(16),
            events_before: long(24),
            steps_begun: long(32),
        };
        let (raw_bytes, stored_bytes) = (word(40) as usize, word(44) as usize);
        let stored =
            Self { header, records: word(20), raw_bytes, stored_bytes, checksum: word(48) };
        (raw_bytes.max(stored_bytes) <= MAX_CHUNK_BYTES).then_some(stored)
    }
}

/// Compresses batches of records into chunks, reusing its working memory.
#[derive(Default)]
pub struct Packer {
    compressor: Option<zstd::bulk::Compressor<'static>>,
}

impl Packer {
    /// Makes a chunk of `batch`. Fails if the batch is over [`MAX_CHUNK_BYTES`].
    pub fn pack(&mut self, header: ChunkHeader, batch: &Batch) -> io::Result<Chunk> {
        let compressor = match &mut self.compressor {
            Some(compressor) => compressor,
            empty => empty.insert(zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?),
        };
        let raw_bytes = batch.bytes().len();
        let stored = compressor.compress(batch.bytes())?;
        if raw_bytes.max(stored.len()) > MAX_CHUNK_BYTES {
            return Err(io::Error::other("a record is too large for the trace format"));
        }
        Ok(Chunk { header, records: batch.records(), raw_bytes, stored })
    }
}
