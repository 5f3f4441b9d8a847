//! What a cap keeps of processes that have no event left in the file, in case they go on.

use std::collections::VecDeque;

use dltop_trace::format::{Chunk, ChunkHeader, ChunkKind};

/// Processes that have ended cannot be told from quiet ones, so the oldest are forgotten past this.
const MOST_BYTES: usize = 16 << 20;

/// Their last segment's definitions, and the [stand-in](super::dropped::Dropped::stand_in) for
/// their events.
#[derive(Default)]
pub struct Shelf {
    chunks: VecDeque<Chunk>,
    bytes: usize,
}

impl Shelf {
    pub fn put(&mut self, chunk: Chunk) {
        self.bytes += chunk.size();
        self.chunks.push_back(chunk);
    }

    /// Forgets whole processes until the rest fit.
    pub fn bound(&mut self) {
        while self.bytes > MOST_BYTES
            && let Some(oldest) = self.chunks.front().map(|chunk| chunk.header)
        {
            self.recall(&oldest);
        }
    }

    /// Takes off all of a process that goes on with `next`, and gives what must be written first.
    /// A new segment brings its own definitions, but not the memory that is live.
    pub fn recall(&mut self, next: &ChunkHeader) -> Vec<Chunk> {
        let mut needed = Vec::new();
        self.chunks.retain(|chunk| {
            let ChunkHeader { stream, segment, kind, .. } = chunk.header;
            if stream == next.stream {
                self.bytes -= chunk.size();
                let is_needed = segment == next.segment || kind != ChunkKind::Definitions;
                needed.extend(is_needed.then(|| chunk.clone()));
            }
            stream != next.stream
        });
        needed
    }
}
