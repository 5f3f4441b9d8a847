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
                self.is_in_doubt = false;
                self.steps = from.saturating_sub(self.first_index.unwrap_or(from));
            }
            Event::StepsInDoubt(doubts) => self.is_in_doubt = doubts.likely.is_some(),
            _ => {}
        });
        shortened
    }
}

#[cfg(test)]
mod tests {
    use dltop_trace::format::{ChunkHeader, ChunkKind};
    use dltop_trace::{
        StepBegin, StepCause, StepDoubts, StepEnd, StepRevision, StreamId, Timestamp,
    };

    use super::*;

    /// A number begins that step.
    fn record(word: &str) -> Record {
        let time = Timestamp(0);
        match word {
            "bare" => StepEnd::new(StepCause::BareLoop, time).into(),
            "end" => StepEnd::new(StepCause::Loop, time).into(),
            "abandoned" => StepEnd::new(StepCause::Abandoned, time).into(),
            "doubt" => StepDoubts { from: vec![0], likely: Some(0) }.into(),
            "sure" => StepDoubts { from: Vec::new(), likely: None }.into(),
            "join" => StepRevision { from: 0, joins: true }.into(),
            index => StepBegin { index: index.parse().unwrap(), time }.into(),
        }
    }

    /// How many records pass a limit of two steps when they come in chunks of this size, and whether
    /// that is the end.
    fn passed(words: &str, chunk_size: usize) -> (usize, bool) {
        let (mut limit, mut pieces) = (StepLimit::new(2), Vec::new());
        for (words, number) in Vec::from_iter(words.split(' ')).chunks(chunk_size).zip(0..) {
            let mut batch = Batch::default();
            words.iter().for_each(|word| batch.push(record(word)));
            let header = ChunkHeader {
                kind: ChunkKind::Events,
                stream: StreamId(1),
                segment: 0,
                events_before: number * chunk_size as u64,
                steps_begun: 0,
            };
            pieces.extend(limit.cut(Piece::Chunk(Packer::default().pack(header, &batch).unwrap())));
        }
        let last = limit.take_last(false).map(Result::unwrap);
        let (mut decoder, mut records) = (Decoder::default(), 0);
        for piece in pieces.iter().chain(&last) {
            decoder.decode(piece, |item| records += usize::from(matches!(item, Item::Record(..))));
        }
        (records, last.is_some())
    }

    #[test]
    fn a_stream_ends_with_its_last_wanted_step_once_that_stands() {
        for (wanted, rest) in [
            ("0 end 1 end", "2 end"),
            ("0 bare 1 bare", "2 end"),
            ("0 bare 1 end 1 end", "2 end"),
            ("0 abandoned 0 end 1 end", "2 end"),
            ("0 doubt end 1 end", "2 end sure 3 end"),
            ("0 doubt end 1 end 2 end 3 join end 1 end", "2 end"),
        ] {
            for chunk_size in [1, 2, 3, 100] {
                let expected = (wanted.split(' ').count(), true);
                assert_eq!(passed(&format!("{wanted} {rest}"), chunk_size), expected, "{wanted}");
            }
        }
        assert_eq!(passed("0 doubt end 1 end 2 end", 1), (4, false));
    }
}
