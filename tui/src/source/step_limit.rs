//! Ends a stream with its last wanted step.

use std::mem;
use std::time::{Duration, Instant};

use anyhow::Result;
use dltop_analysis::resolve::{Context, Event, Resolver};
use dltop_trace::Record;
use dltop_trace::format::{Batch, Decoder, Item, Packer, Piece};

/// How long to wait for steps that are likely to be joined into one. If the loop around them makes
/// only one pass, they never are.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct StepLimit {
    wanted: u64,
    steps: u64,
    /// The index of the first step that was seen.
    first_index: Option<u64>,
    is_in_doubt: bool,
    /// Once there are enough steps: what ends with the last of them, and when that came.
    last: Option<(Result<Piece>, Instant)>,
    /// The whole pieces from that one on, in case the steps are joined.
    held: Vec<Piece>,
    decoder: Decoder,
    resolver: Resolver,
}

impl StepLimit {
    pub fn new(wanted: u64) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// What is surely wanted of `piece` and of those before it.
    pub fn cut(&mut self, piece: Piece) -> Vec<Piece> {
        if self.last.is_some() && !self.is_in_doubt {
            return Vec::new();
        }
        let mut wanted = Batch::default();
        let (mut is_reached, mut was_revised) = (self.last.is_some(), false);
        let mut decoder = mem::take(&mut self.decoder);
        decoder.decode(&piece, |item| match item {
            Item::Record(_, record) if !is_reached || self.is_in_doubt => {
                let shortened = self.count(record);
                if is_reached && self.steps < self.wanted {
                    (is_reached, was_revised) = (false, true);
                }
                wanted.push(shortened.unwrap_or_else(|| record.clone()));
                if !is_reached && self.steps >= self.wanted {
                    is_reached = true;
                    was_revised |= self.last.is_some();
                    let Piece::Chunk(chunk) = &piece else { return };
                    let last = Packer::default().pack(chunk.header, &wanted);
                    self.last = Some((last.map(Piece::Chunk).map_err(Into::into), Instant::now()));
                }
            }
            Item::Gap(..) => self.resolver.gap(&mut |_, _| {}),
            _ => {}
        });
        self.decoder = decoder;
        let mut sure = if was_revised { mem::take(&mut self.held) } else { Vec::new() };
        if is_reached {
            self.held.push(piece);
        } else {
            self.last = None;
            sure.push(piece);
        }
        sure
    }

    /// The last piece, once the steps are known to stand, or no more will come.
    pub fn take_last(&mut self, is_over: bool) -> Option<Result<Piece>> {
        let stands = |(_, since): &mut (_, Instant)| {
            is_over || !self.is_in_doubt || since.elapsed() > PATIENCE
        };
        self.last.take_if(stands).map(|(piece, _)| piece)
    }

    /// Counts a record's steps. If they are too many, returns it with fewer.
    fn count(&mut self, record: &Record) -> Option<Record> {
        let left = self.wanted.saturating_sub(self.steps);
        let mut shortened = None;
        self.resolver.feed(record, &mut |event, _: &Context| match event {
            Event::StepEnded(step) => {
                self.first_index.get_or_insert(step.index);
                self.steps += 1;
            }
            Event::StepsCounted(counted) => {
                self.steps = self.steps.saturating_add(counted.steps);
                shortened = (1..counted.steps).contains(&left).then(|| counted.first(left).into());
            }
            Event::StepsWithdrawn => (self.steps, self.first_index) = (0, None),
            Event::StepsJoined(from) => {
                self.steps = from.saturating_sub(self.first_index.unwrap_or(from))
            }
            Event::StepsInDoubt(doubts) => self.is_in_doubt = doubts.likely.is_some(),
            _ => {}
        });
        shortened
    }
}

#[cfg(test)]
mod tests {
    use dltop_trace::Record;
    use dltop_trace::format::{ChunkHeader, ChunkKind};
    use dltop_trace::{StepBegin, StepCause, StepEnd, StreamId, Timestamp};

    use super::*;

    /// How many of these steps pass a limit, when each comes in a chunk of its own.
    fn passed(wanted: u64, causes: &[StepCause]) -> usize {
        let (mut limit, time) = (StepLimit::new(wanted), Timestamp(0));
        let pieces = causes.iter().zip(0..).map(|(&cause, index)| {
            let mut batch = Batch::default();
            batch.push(StepBegin { index, time }.into());
            batch.push(StepEnd::new(cause, time).into());
            let header = ChunkHeader {
                kind: ChunkKind::Events,
                stream: StreamId(1),
                segment: 0,
                events_before: 2 * index,
                steps_begun: index,
            };
            Piece::Chunk(Packer::default().pack(header, &batch).unwrap())
        });
        pieces.flat_map(|piece| limit.cut(piece)).count() + limit.take_last(false).iter().len()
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
