//! Analyses a store again, up to any step.

use std::collections::BTreeMap;
use std::io;

use dltop_analysis::{Analysis, Options, Summary};
use dltop_trace::StreamId;
use dltop_trace::format::{Decoder, Item};

use super::{END, Position, StreamIndex, TraceStore};

/// The analysis as it stood at some point of a store. Going back starts it again.
pub struct Player {
    store: TraceStore,
    options: Options,
    analysis: Analysis,
    decoder: Decoder,
    /// How far each stream has been analysed, and how far it is to be.
    streams: BTreeMap<StreamId, (Position, Position)>,
}

impl Player {
    /// A player at the start of a store.
    pub fn new(store: TraceStore, options: Options) -> Self {
        let (decoder, streams) = Default::default();
        Self { store, options, analysis: Analysis::new(options), decoder, streams }
    }

    /// Sets the goal to the end of an interval. Other streams go to the same step, or to the same
    /// time if they have no steps.
    pub fn seek(&mut self, stream: StreamId, number: usize) {
        let goals: Vec<_> = {
            let index = self.store.index();
            let Some(lead) = index.streams.get(&stream) else { return };
            let so_far = lead.intervals.iter().rev().skip_while(|each| each.number > number);
            let step = so_far.filter_map(|each| each.step).next();
            let end = lead.interval(number).filter(|it| it.is_closed).map_or(END, |it| it.end);
            let goal = |(&id, indexed): (&StreamId, &StreamIndex)| {
                let later = indexed.intervals.iter().find(|each| each.step > step);
                let has_steps = indexed.intervals.iter().any(|each| each.step.is_some());
                match later {
                    _ if id == stream => (id, end),
                    Some(later) => (id, later.start),
                    None if has_steps => (id, END),
                    // The session's first chunk names the command.
                    None => (id, Position { chunk: end.chunk.max(1), records: 0 }),
                }
            };
            index.streams.iter().map(goal).collect()
        };
        let is_past = |(id, goal): &(StreamId, Position)| {
            self.streams.get(id).is_some_and(|(reached, _)| reached > goal)
        };
        if goals.iter().any(is_past) {
            *self = Self::new(self.store.clone(), self.options);
        }
        goals.into_iter().for_each(|(id, goal)| self.streams.entry(id).or_default().1 = goal);
    }

    /// Analyses one more chunk. Returns `false` once the goal is reached.
    pub fn advance(&mut self) -> io::Result<bool> {
        let Some((&stream, (reached, goal))) =
            self.streams.iter_mut().find(|(_, (reached, goal))| reached < goal)
        else {
            self.withdraw_set_up_steps();
            return Ok(false);
        };
        let next = self
            .store
            .index()
            .streams
            .get(&stream)
            .and_then(|indexed| indexed.chunks_from(reached.chunk).next().copied());
        let start = |chunk| Position { chunk, records: 0 };
        let Some(stored) = next.filter(|stored| start(stored.number) < *goal) else {
            *reached = *goal;
            return Ok(true);
        };
        // A decoder skips a chunk that it has seen.
        let (is_begun, mut fresh) = (*reached > start(stored.number), Decoder::default());
        let decoder = if is_begun { &mut fresh } else { &mut self.decoder };
        let mut here = start(stored.number);
        decoder.decode(&self.store.load(&stored)?, |item| {
            let is_record = matches!(item, Item::Record(..));
            if (*reached..*goal).contains(&here) && (is_record || !is_begun) {
                self.analysis.feed(item);
            }
            here.records += usize::from(is_record);
        });
        *reached = start(stored.number + 1).min(*goal);
        Ok(true)
    }

    fn withdraw_set_up_steps(&mut self) {
        let index = self.store.index();
        for (&stream, (reached, _)) in &self.streams {
            if index.streams.get(&stream).is_some_and(|it| *reached < it.last_withdrawal) {
                self.analysis.withdraw_steps(stream);
            }
        }
    }

    /// The progress towards the goal, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let index = self.store.index();
        let chunks = |stream: &StreamId, to: &Position| {
            let indexed = index.streams.get(stream);
            indexed
                .map_or(0, |indexed| indexed.chunks.partition_point(|each| each.number < to.chunk))
        };
        let done: usize = self.streams.iter().map(|(id, (reached, _))| chunks(id, reached)).sum();
        let all: usize = self.streams.iter().map(|(id, (_, goal))| chunks(id, goal)).sum();
        done as f64 / all.max(1) as f64
    }

    /// All that was known at this point.
    pub fn summary(&self) -> Summary {
        self.analysis.summary()
    }
}
