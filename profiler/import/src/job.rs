//! Reads one trace, or an execution trace with the Kineto trace of its run.

use std::sync::atomic::Ordering::Relaxed;

use dltop_trace::format::{Chunks, Decoder, Item, Piece};
use dltop_trace::{Flaw, Outcome, Record, SessionBegin, SessionEnd, StreamId};

use crate::error::Cause;
use crate::input::{Format, Input, Opened};
use crate::{Error, Progress, convert, flight, is_partial};

/// The files that make one trace.
pub struct Job {
    pub(crate) number: u32,
    pub(crate) title: String,
    pub(crate) input: Input,
    /// An execution trace that may belong with it.
    pub(crate) nodes: Option<Input>,
    /// Files of its plan that could not be opened, a clause each.
    pub(crate) left_out: Vec<String>,
}

impl Job {
    /// Calls `each` with every record of the trace.
    pub fn items(self, progress: &Progress, each: &mut dyn FnMut(Item)) -> Result<(), Error> {
        if self.input.format == Format::Native {
            let mut decoder = Decoder::default();
            return self.pieces(progress, &mut |piece| decoder.decode(&piece, &mut *each));
        }
        self.import(progress, &mut |stream, record| each(Item::Record(stream, &record)))
    }

    /// Calls `each` with every chunk of the trace, in dltop's own format.
    pub fn pieces(mut self, progress: &Progress, each: &mut dyn FnMut(Piece)) -> Result<(), Error> {
        let path = self.input.path.clone();
        let named = |cause: Cause| Error::new(&path, cause);
        let opened =
            (self.input.format == Format::Native).then(|| self.input.open()).transpose()?;
        if let Some(Opened::Native(scanner, stored_bytes)) = &mut { opened } {
            let mut counted = 0;
            while let Some(piece) = scanner.next_piece().map_err(|error| named(error.into()))? {
                progress.check().map_err(named)?;
                let stored = stored_bytes.load(Relaxed);
                progress.read(stored - std::mem::replace(&mut counted, stored), false);
                each(piece);
            }
            // A chunk may be half written just now.
            if scanner.leftover_bytes() > 0 && !is_partial(&path) {
                each(Piece::Damage(scanner.leftover_bytes()));
            }
        }
        let mut chunks = Chunks::new(each);
        match self.input.format {
            Format::Native => {
                self.report_left_out_files(&mut |stream, record| chunks.push(stream, record));
            }
            _ => self.import(progress, &mut |stream, record| chunks.push(stream, record))?,
        }
        chunks.finish().map_err(|error| named(error.into()))
    }

    /// Whether its file can be read a second time, as a pipe cannot.
    pub fn can_be_read_again(&self) -> bool {
        self.input.size.is_some() && self.nodes.as_ref().is_none_or(|nodes| nodes.size.is_some())
    }

    fn import(
        mut self,
        progress: &Progress,
        sink: &mut dyn FnMut(StreamId, Record),
    ) -> Result<(), Error> {
        let command = vec![self.title.clone()];
        sink(StreamId::SESSION, SessionBegin { command, attached: false }.into());
        self.report_left_out_files(sink);
        // The same files give the same ids, which are unlikely to collide with a recorder's random
        // id.
        let first_stream = 1 << 63 | u64::from(self.number) << 1;
        match self.input.format {
            Format::Flight => {
                flight::convert(&mut self.input, StreamId(first_stream), progress, sink)?;
            }
            _ => convert::convert(
                &mut self.input,
                self.nodes.as_mut(),
                first_stream,
                progress,
                sink,
            )?,
        }
        sink(StreamId::SESSION, SessionEnd { outcome: Outcome::Gone, code: 0 }.into());
        Ok(())
    }

    fn report_left_out_files(&mut self, sink: &mut dyn FnMut(StreamId, Record)) {
        for text in self.left_out.drain(..) {
            sink(StreamId::SESSION, Flaw { text, lost_events: 0 }.into());
        }
    }
}
