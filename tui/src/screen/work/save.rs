//! Saves what a store holds as a trace.

use std::path::Path;

use anyhow::Result;
use dltop_analysis::resolve::RunEvent;
use dltop_explore::TraceStore;
use dltop_trace::format::{Decoder, Item, Piece};
use dltop_trace::{Outcome, SessionEnd, StreamId};

use crate::saving::Saved;
use crate::source::session_chunk;

pub fn save(store: &TraceStore, path: &Path) -> Result<()> {
    let (mut saved, mut open_sessions) = (Saved::create(path)?, 0_i64);
    store.copy(|piece| {
        if matches!(piece, Piece::Chunk(chunk) if chunk.header.stream == StreamId::SESSION) {
            Decoder::default().decode(piece, |item| {
                let Item::Record(_, record) = item else { return };
                match RunEvent::of(record) {
                    Some(RunEvent::SessionBegan(_)) => open_sessions += 1,
                    Some(RunEvent::SessionEnded(_)) => open_sessions -= 1,
                    _ => {}
                }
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
