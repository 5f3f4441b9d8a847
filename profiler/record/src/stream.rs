//! One recording: records gathered into batches that wait for the spooler.

use std::mem;

use dltop_trace::format::{Batch, ChunkHeader, ChunkKind};
use dltop_trace::{Record, StreamId};

use crate::Limits;

/// A batch that is ready to be compressed and written.
pub(crate) struct Sealed {
    pub header: ChunkHeader,
    pub batch: Batch,
}

pub(crate) struct Stream {
    pub id: StreamId,
    pub segment: u32,
    /// Definitions not yet sealed. They always reach the disk before the events that use them.
    pub definitions: Batch,
    /// Most of the definitions' bytes. In chunks of their own, damage to them costs no name.
    pub sources: Batch,
    events: Batch,
    events_before: u64,
    steps_begun: u64,
    segment_bytes: usize,
    queue: Vec<Sealed>,
    queued_bytes: usize,
    limits: Limits,
}

impl Stream {
    pub fn new(limits: Limits) -> Self {
        Self {
            id: StreamId::random(),
            segment: 0,
            definitions: Batch::default(),
            sources: Batch::default(),
            events: Batch::default(),
            events_before: 0,
            steps_begun: 0,
            segment_bytes: 0,
            queue: Vec::new(),
            queued_bytes: 0,
            limits,
        }
    }

    pub fn push(&mut self, event: &Record) {
        match event {
            Record::StepBegin(begin) => self.steps_begun = begin.index + 1,
            // The end says that the trace is whole, so it is never dropped with a full batch.
            Record::End(_) => {
                self.seal();
                self.queued_bytes = 0;
            }
            _ => {}
        }
        self.append(|events| events.push_ref(event));
    }

    /// Has `push` add an event that says nothing of steps or of the end.
    #[inline]
    pub fn append(&mut self, push: impl FnOnce(&mut Batch)) {
        push(&mut self.events);
        let defined = self.definitions.bytes().len() + self.sources.bytes().len();
        if self.events.bytes().len() + defined >= self.limits.chunk_bytes {
            self.seal();
        }
    }

    /// Whether the segment is full. Not while the disk lags, as each segment adds definitions.
    #[inline]
    pub fn wants_new_segment(&self, layouts: usize) -> bool {
        (self.segment_bytes >= self.limits.segment_bytes || layouts >= self.limits.segment_layouts)
            && !self.is_congested()
    }

    pub fn begin_segment(&mut self) {
        self.seal();
        self.segment += 1;
        self.segment_bytes = 0;
    }

    /// Everything recorded since the last call.
    pub fn drain(&mut self) -> Vec<Sealed> {
        self.seal();
        self.queued_bytes = 0;
        mem::take(&mut self.queue)
    }

    fn is_congested(&self) -> bool {
        self.queued_bytes >= self.limits.queued_bytes
    }

    #[cold]
    fn seal(&mut self) {
        let (definitions, events) = (mem::take(&mut self.definitions), mem::take(&mut self.events));
        let count = events.records();
        let sources = mem::take(&mut self.sources);
        self.enqueue(ChunkKind::Definitions, definitions);
        self.enqueue(ChunkKind::Definitions, sources);
        // Dropped events keep their numbers, which is how a reader counts them.
        if !self.is_congested() {
            self.queued_bytes += events.bytes().len();
            self.enqueue(ChunkKind::Events, events);
        }
        self.events_before += u64::from(count);
    }

    fn enqueue(&mut self, kind: ChunkKind, batch: Batch) {
        if batch.records() == 0 {
            return;
        }
        self.segment_bytes += batch.bytes().len();
        let Self { id: stream, segment, events_before, steps_begun, .. } = *self;
        let header = ChunkHeader { kind, stream, segment, events_before, steps_begun };
        self.queue.push(Sealed { header, batch });
    }
}
