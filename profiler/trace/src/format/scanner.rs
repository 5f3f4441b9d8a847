//! Finds whole chunks in a file that may be damaged, cut short or still growing.

use std::io::{self, Read};
use std::mem;

use super::FILE_HEADER;
use super::chunk::{Chunk, HEADER_BYTES, MARKER, StoredHeader};

const READ_BYTES: u64 = 256 << 10;

/// What a [`Scanner`] found next.
#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    /// A chunk whose checksums match.
    Chunk(Chunk),
    /// This many bytes were not part of any valid chunk.
    Damage(u64),
}

/// Reads the chunks that follow a trace's header.
#[derive(Debug)]
pub struct Scanner<R> {
    source: R,
    buffer: Vec<u8>,
    /// How much of `buffer` has been returned or skipped.
    consumed: usize,
    /// Bytes skipped and not yet reported.
    damaged: u64,
}

impl<R: Read> Scanner<R> {
    /// Scans `source` from its current position.
    pub fn new(source: R) -> Self {
        Self::after_damage(source, 0)
    }

    pub(super) fn after_damage(source: R, damaged: u64) -> Self {
        Self { source, buffer: Vec::new(), consumed: 0, damaged }
    }

    /// The next piece, or `None` when no whole chunk is left. If the file grows, call it again.
    pub fn next_piece(&mut self) -> io::Result<Option<Piece>> {
        while self.fill(HEADER_BYTES)? {
            let rest = &self.buffer[self.consumed..];
            // Traces joined with `cat` have a file header in the middle.
            if rest.starts_with(&FILE_HEADER) {
                self.consumed += FILE_HEADER.len();
                continue;
            }
            let Some(stored) = rest.first_chunk().and_then(StoredHeader::parse) else {
                self.skip_to_next_marker();
                continue;
            };
            let size = HEADER_BYTES + stored.stored_bytes;
            if !self.fill(size)? {
                break;
            }
            let payload = &self.buffer[self.consumed + HEADER_BYTES..self.consumed + size];
            if crc32fast::hash(payload) != stored.checksum {
                // Bytes may be missing, not only changed, so the next chunk can start inside this one.
                self.skip_to_next_marker();
            } else if self.damaged > 0 {
                return Ok(Some(Piece::Damage(mem::take(&mut self.damaged))));
            } else {
                let StoredHeader { header, records, raw_bytes, .. } = stored;
                let chunk = Chunk { header, records, raw_bytes, stored: payload.to_vec() };
                self.consumed += size;
                return Ok(Some(Piece::Chunk(chunk)));
            }
        }
        Ok(None)
    }

    /// The bytes after the last whole chunk. In a finished file, any at all mean a cut or damage.
    pub fn leftover_bytes(&self) -> u64 {
        self.damaged + (self.buffer.len() - self.consumed) as u64
    }

    fn skip_to_next_marker(&mut self) {
        let rest = &self.buffer[self.consumed + 1..];
        let skipped = 1 + rest.iter().position(|&byte| byte == MARKER[0]).unwrap_or(rest.len());
        self.consumed += skipped;
        self.damaged += skipped as u64;
    }

    /// Reads until `bytes` unconsumed bytes are buffered. Returns `false` if the source ends first.
    fn fill(&mut self, bytes: usize) -> io::Result<bool> {
        while self.buffer.len() - self.consumed < bytes {
            self.buffer.drain(..mem::take(&mut self.consumed));
            if (&mut self.source).take(READ_BYTES).read_to_end(&mut self.buffer)? == 0 {
                // A follower keeps a scanner for every process that has ever run.
                self.buffer.shrink_to_fit();
                return Ok(false);
            }
        }
        Ok(true)
    }
}
