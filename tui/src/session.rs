//! Carries a run from its source to the analysis and to a file.

use std::process::ExitStatus;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use dltop_analysis::{Analysis, Options, Summary};
use dltop_explore::StoreWriter;
use dltop_trace::StreamId;
use dltop_trace::format::{Decoder, Piece};

use crate::saving::Saved;
use crate::source::{Redaction, Source, was_stopped};

/// The wait after a poll that found nothing.
const IDLE_SLEEP: Duration = Duration::from_millis(25);

pub struct Session {
    source: Box<dyn Source>,
    redaction: Redaction,
    saved: Option<Saved>,
    analysis: Option<(Decoder, Analysis)>,
    /// A failure to save, which does not end the watching.
    failure: Option<anyhow::Error>,
    has_seen_a_process: bool,
    writer: Option<StoreWriter>,
    pieces: u64,
}

impl Session {
    pub fn new(source: impl Source + 'static, saved: Option<Saved>) -> Self {
        let analysis = Some(Default::default());
        Self {
            source: Box::new(source),
            redaction: Redaction::default(),
            saved,
            analysis,
            failure: None,
            has_seen_a_process: false,
            writer: None,
            pieces: 0,
        }
    }

    /// Sets the analysis options. With `None` the session only saves, which uses almost no CPU.
    pub fn analysed(self, options: Option<Options>) -> Self {
        Self {
            analysis: options.map(|options| (Decoder::default(), Analysis::new(options))),
            ..self
        }
    }

    /// Keeps the source out of all that it analyses, stores and saves, if `wanted`.
    pub fn without_source(mut self, wanted: bool) -> Self {
        self.redaction.drops_source = wanted;
        self
    }

    /// Also keeps what it analyses in a store.
    pub fn storing(self, writer: Option<StoreWriter>) -> Self {
        Self { writer, ..self }
    }

    /// Processes the pieces that are ready, or sleeps briefly. Returns `false` once the run is
    /// over.
    pub fn advance(&mut self) -> Result<bool> {
        let Some(pieces) = self.source.poll()? else {
            if let Some((_, analysis)) = &mut self.analysis {
                analysis.finish();
            }
            self.finish_saving()?;
            return self.failure.take().map_or(Ok(false), Err);
        };
        if pieces.is_empty() {
            thread::sleep(IDLE_SLEEP);
        }
        let pieces: Vec<_> =
            pieces.into_iter().map(|piece| self.redaction.apply(piece)).collect::<Result<_>>()?;
        for piece in &pieces {
            self.has_seen_a_process |=
                matches!(piece, Piece::Chunk(chunk) if chunk.header.stream != StreamId::SESSION);
            if let Some(Err(failure)) = self.saved.as_mut().map(|saved| saved.write(piece)) {
                self.saved = None;
                self.failure = Some(failure);
            }
            if let Some((decoder, analysis)) = &mut self.analysis {
                match &mut self.writer {
                    Some(writer) => writer.add(piece, decoder, analysis),
                    None => decoder.decode(piece, |item| analysis.feed(item)),
                }
            }
        }
        self.pieces += pieces.len() as u64;
        Ok(true)
    }

    fn finish_saving(&mut self) -> Result<()> {
        let Some(saved) = self.saved.take() else { return Ok(()) };
        let is_good = |status: ExitStatus| status.success() || was_stopped(status);
        match self.has_seen_a_process && self.source.status().is_none_or(is_good) {
            true => saved.finish(),
            false => saved.finish_without_replacing(self.has_seen_a_process),
        }
    }

    pub fn leave(&mut self) {
        self.source.leave();
    }

    pub fn progress(&self) -> Option<f64> {
        self.source.progress()
    }

    /// Counts the pieces processed, so it changes whenever the summary may have.
    pub fn pieces(&self) -> u64 {
        self.pieces
    }

    pub fn has_seen_a_process(&self) -> bool {
        self.has_seen_a_process
    }

    pub fn summary(&self) -> Summary {
        self.analysis.as_ref().map(|(_, analysis)| analysis.summary()).unwrap_or_default()
    }
}
