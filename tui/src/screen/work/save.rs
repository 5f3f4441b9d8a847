//! Saves what a tape holds as a trace.

use std::path::Path;

use anyhow::Result;
use dltop_explore::Tape;
use dltop_trace::format::{Decoder, Item, Piece};
use dltop_trace::{Outcome, Record, SessionEnd, StreamId};

use crate::saving::Saved;
use crate::source::session_chunk;

pub fn save(tape: &Tape, path: &Path) -> Result<()> {
    let (mut saved, mut open_sessions) = (Saved::create(path)?, 0_i64);
    tape.copy(|piece| {
        if matches!(piece, Piece::Chunk(chunk) if chunk.header.stream == StreamId::SESSION) {
            Decoder::default().decode(piece, |item| match item {
                Item::Record(_, Record::SessionBegin(_)) => open_sessions += 1,
                Item::Record(_, Record::SessionEnd(_)) => open_sessions -= 1,
                _ => {}
            });
        }
        saved.write(piece)
    })?;
    if open_sessions > 0 {
        saved.write(&Piece::Chunk(session_chunk(SessionEnd {
            outcome: Outcome::Detached,
            code: 0,
        })?))?;
    }
    saved.finish()
}
