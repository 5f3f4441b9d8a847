//! Follows a run in more than one way, while some of its steps are in doubt.
//!
//! Steps that may yet be joined are analysed as they stand, so that a live run shows them. Beside
//! that, a copy of the analysis from before the first of them takes them all for one interval. If
//! they are joined, the copy takes over, and nothing has to be undone.

use dltop_trace::StepCause;

use super::ProcessAnalysis;
use crate::resolve::{Context, Event, MAX_DOUBTS};

pub(crate) struct Readings {
    pub main: ProcessAnalysis,
    /// Each with the index of the first step that it joins.
    copies: Vec<(u64, ProcessAnalysis)>,
}

impl Readings {
    pub fn new(main: ProcessAnalysis) -> Self {
        Self { main, copies: Vec::new() }
    }

    #[inline]
    pub fn feed(&mut self, event: Event<'_>, context: &Context) {
        if !self.copies.is_empty()
            || matches!(event, Event::StepsInDoubt(_) | Event::StepsJoined(_))
        {
            self.feed_copies(event, context);
        }
        self.main.feed(event, context);
    }

    fn feed_copies(&mut self, event: Event<'_>, context: &Context) {
        match event {
            Event::StepsInDoubt(doubts) => {
                self.copies.retain(|(from, _)| doubts.from.contains(from));
                for &from in doubts.from.iter().take(MAX_DOUBTS) {
                    // A viewer that has joined late may have missed the first of those steps.
                    let is_ahead = self.main.next_index <= from;
                    if is_ahead && self.copies.iter().all(|(other, _)| *other != from) {
                        self.copies.push((from, self.main.clone()));
                    }
                }
            }
            Event::StepsJoined(from) => {
                match self.copies.iter().position(|(other, _)| *other == from) {
                    Some(at) => self.main = self.copies.remove(at).1,
                    None if self.main.next_index > from => {
                        self.main.feed(Event::StepsWithdrawn, context);
                    }
                    None => {}
                }
                self.main.resume_graphs();
                self.copies.retain(|(other, _)| *other < from);
            }
            Event::StepsWithdrawn | Event::Restarted => self.copies.clear(),
            // Most such loops are a whole epoch's, whose graph would be built for nothing.
            Event::StepEnded(step) if step.source.cause == StepCause::Optimizer => {
                self.copies.iter_mut().for_each(|(_, copy)| copy.suspend_graphs(context));
            }
            Event::StepBegan(_)
            | Event::StepEnded(_)
            | Event::StepAbandoned
            | Event::StepsCounted(_) => {}
            _ => {
                for (_, copy) in &mut self.copies {
                    let was_split = copy.splits;
                    copy.feed(event, context);
                    if copy.splits > was_split {
                        copy.suspend_graphs(context);
                    }
                }
            }
        }
    }
}
