//! Ends a stream with its last wanted step.

use anyhow::Result;
use dltop_analysis::resolve::{Context, Event, Resolver, SkippedSteps};
use dltop_trace::Skipped;
use dltop_trace::format::{Batch, Decoder, Item, Packer, Piece};

#[derive(Default)]
pub struct StepLimit {
    wanted: u64,
    left: u64,
    decoder: Decoder,
    resolver: Resolver,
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
            Item::Record(_, record) if self.left > 0 => {
                let mut shortened = None;
                self.resolver.feed(record, &mut |event, _: &Context| match event {
                    Event::StepEnded(_) => self.left -= 1,
                    Event::StepsWithdrawn => self.left = self.wanted,
                    Event::Skipped(SkippedSteps { counted: Some(skipped), .. }) => {
                        if skipped.steps > self.left {
                            let duration_ns = skipped.duration_ns / skipped.steps * self.left;
                            shortened = Some(Skipped { steps: self.left, duration_ns, ..skipped });
                        }
                        self.left = self.left.saturating_sub(skipped.steps);
                    }
                    _ => {}
                });
                wanted.push(shortened.map_or_else(|| record.clone(), Into::into));
            }
            Item::Gap(..) => self.resolver.gap(&mut |_, _| {}),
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
    use dltop_trace::{StepBegin, StepCause, StepEnd, StreamId, Timestamp};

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
