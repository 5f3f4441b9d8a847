//! Ends a stream with its last wanted step.

use std::mem;

use anyhow::Result;
use dltop_trace::format::{Batch, Decoder, Item, Packer, Piece};
use dltop_trace::{Record, StepCause};

#[derive(Default)]
pub struct StepLimit {
    wanted: u64,
    left: u64,
    /// Passes of a bare loop count as steps only until a model's follows them.
    was_bare: bool,
    in_step: bool,
    /// Steps that were skipped before this viewer's first are another viewer's.
    has_begun: bool,
    decoder: Decoder,
}

impl StepLimit {
    pub fn new(wanted: u64) -> Self {
        Self { wanted, left: wanted, ..Self::default() }
    }

    pub fn is_reached(&self) -> bool {
        self.left == 0
    }

    /// What is wanted of `piece`.
    pub fn cut(&mut self, piece: Piece) -> Option<Result<Piece>> {
        if self.is_reached() {
            return None;
        }
        let mut wanted = Batch::default();
        self.decoder.decode(&piece, |item| match item {
            Item::Record(_, mut record) if self.left > 0 => {
                match &mut record {
                    Record::StepBegin(_) => (self.in_step, self.has_begun) = (true, true),
                    Record::StepEnd(end)
                        if mem::take(&mut self.in_step) && end.cause != StepCause::Abandoned =>
                    {
                        let is_bare = end.cause == StepCause::BareLoop;
                        if mem::replace(&mut self.was_bare, is_bare) && !is_bare {
                            self.left = self.wanted;
                        }
                        self.left -= 1;
                    }
                    Record::Skipped(skipped) if self.has_begun => {
                        if skipped.steps > self.left {
                            (skipped.steps, skipped.duration_ns) =
                                (self.left, skipped.duration_ns / skipped.steps * self.left);
                        }
                        self.left -= skipped.steps;
                    }
                    _ => {}
                }
                wanted.push(record);
            }
            Item::Gap(..) => self.in_step = false,
            _ => {}
        });
        Some(match piece {
            Piece::Chunk(chunk) if self.is_reached() => {
                Packer::default().pack(chunk.header, &wanted).map(Piece::Chunk).map_err(Into::into)
            }
            whole => Ok(whole),
        })
    }
}

#[cfg(test)]
mod tests {
    use dltop_trace::format::{ChunkHeader, ChunkKind};
    use dltop_trace::{StepBegin, StepEnd, StreamId, Timestamp};

    use super::*;

    /// How many of these steps pass a limit, when each comes in a chunk of its own.
    fn passed(wanted: u64, causes: &[StepCause]) -> usize {
        let (mut limit, time) = (StepLimit::new(wanted), Timestamp(0));
        let pieces = causes.iter().zip(0..).map(|(&cause, index)| {
            let mut batch = Batch::default();
            batch.push(StepBegin { index, time }.into());
            batch
                .push(StepEnd { cause, stack: None, loop_line: None, overhead_ns: 0, time }.into());
            let header = ChunkHeader {
                kind: ChunkKind::Events,
                stream: StreamId(1),
                segment: 0,
                events_before: 2 * index,
                steps_begun: index,
            };
            Piece::Chunk(Packer::default().pack(header, &batch).unwrap())
        });
        pieces.filter_map(|piece| limit.cut(piece)).map(Result::unwrap).count()
    }

    #[test]
    fn passes_of_a_bare_loop_count_only_until_a_model_s_steps_follow() {
        let (bare, trained) = ([StepCause::BareLoop; 6], [StepCause::Optimizer; 6]);
        assert_eq!(passed(4, &trained), 4);
        assert_eq!(passed(4, &bare), 4);
        assert_eq!(passed(4, &[&bare[..2], &trained].concat()), 2 + 4);
        assert_eq!(passed(4, &[&[StepCause::Abandoned][..], &trained].concat()), 1 + 4);
    }
}
