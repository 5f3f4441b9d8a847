//! The chunks of processes that have no event left in a capped file, kept in case they go on.

use std::collections::VecDeque;

use dltop_trace::format::{Chunk, ChunkHeader, ChunkKind};

/// Processes that have ended cannot be told from quiet ones, so the oldest are forgotten past this.
const MAX_BYTES: usize = 16 << 20;

/// Their last segment's definitions, and the [placeholder](super::dropped::Dropped::placeholder) for
/// their events.
#[derive(Default)]
pub struct ParkedChunks {
    chunks: VecDeque<Chunk>,
    bytes: usize,
}

impl ParkedChunks {
    pub fn park(&mut self, chunk: Chunk) {
        self.bytes += chunk.size();
        self.chunks.push_back(chunk);
    }

    /// Forgets whole processes until the rest fit.
    pub fn trim(&mut self) {
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.chunks.front().map(|chunk| chunk.header)
        {
            self.unpark(&oldest);
        }
    }

    /// Removes the chunks of the process that goes on with `next`. Returns those to write before it.
    /// A new segment brings its own definitions, but not the count of live bytes.
    pub fn unpark(&mut self, next: &ChunkHeader) -> Vec<Chunk> {
        let mut needed = Vec::new();
        self.chunks.retain(|chunk| {
            let ChunkHeader { stream, segment, kind, .. } = chunk.header;
            if stream == next.stream {
                self.bytes -= chunk.size();
                let is_needed = segment == next.segment || kind != ChunkKind::Definitions;
                if is_needed {
                    needed.push(chunk.clone());
                }
            }
            stream != next.stream
        });
        needed
    }
}
