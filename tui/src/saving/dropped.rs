//! The facts that must outlast the events that a cap drops.

use std::collections::HashMap;

use anyhow::Result;
use dltop_analysis::resolve::{Context, Event, Resolver};
use dltop_trace::format::{Batch, Chunk, ChunkHeader, Decoder, Item, Packer, Piece};
use dltop_trace::{Gauges, StreamId, Timestamp};

/// Reads the chunks that one trim drops.
#[derive(Default)]
pub struct Dropped {
    decoder: Decoder,
    streams: HashMap<StreamId, LastState>,
    /// The step of the first NaN among them.
    pub first_nan: Option<u64>,
}

/// Where a process stood after its last dropped event.
struct LastState {
    header: ChunkHeader,
    resolver: Resolver,
    time: Timestamp,
}

impl Dropped {
    pub fn add(&mut self, chunk: Chunk) {
        let header = chunk.header;
        let new = || LastState { header, resolver: Resolver::default(), time: Timestamp(0) };
        let state = self.streams.entry(header.stream).or_insert_with(new);
        state.header = header;
        // A chunk may start in mid-step, so a NaN's step is worked out from the next step to begin.
        let (mut has_nan, mut next_step) = (false, None);
        self.decoder.decode(&Piece::Chunk(chunk), |item| {
            let Item::Record(_, record) = item else { return };
            state.header.events_before += 1;
            state.resolver.feed(record, &mut |event, context: &Context| match event {
                Event::Op(op) => {
                    state.time = op.start;
                    has_nan |= op.measured.as_ref().is_some_and(|measured| measured.begins_nan());
                }
                Event::StepBegan(_) if has_nan => next_step = next_step.or(context.step),
                _ => {}
            });
        });
        let step = next_step.unwrap_or(header.steps_begun).saturating_sub(1);
        self.first_nan = self.first_nan.or(has_nan.then_some(step));
    }

    /// A chunk that takes the place of a stream's last dropped event, and gives its live memory.
    /// Without it, frees of earlier blocks would be taken off later ones.
    pub fn placeholder(&mut self, stream: StreamId) -> Result<Option<Chunk>> {
        let Some(LastState { mut header, resolver, time }) = self.streams.remove(&stream) else {
            return Ok(None);
        };
        header.events_before = header.events_before.saturating_sub(1);
        let mut batch = Batch::default();
        let live_bytes = resolver.context().live_bytes;
        batch.push(Gauges { live_bytes, pool_bytes: 0, cache_bytes: 0, time }.into());
        Ok(Some(Packer::default().pack(header, &batch)?))
    }

    /// The streams that have had no placeholder yet.
    pub fn streams(&self) -> Vec<StreamId> {
        self.streams.keys().copied().collect()
    }
}
