//! Which of a process's steps count in the end.
//!
//! An export writes an op's step at once, but a step can be abandoned, withdrawn or joined with
//! others later. The first reading learns that, and the second looks it up. Both count steps as they
//! begin, from 1.

use std::ops::RangeInclusive;

use dltop_analysis::resolve::{Context, Event, MAX_DOUBTS};

#[derive(Default)]
pub(crate) struct FinalSteps {
    begun: u64,
    is_open: bool,
    /// The steps that began before this one are withdrawn, and it is step 0.
    restart: Option<u64>,
    /// In rising order.
    abandoned: Vec<u64>,
    /// Each index that is in doubt, with the first step that it is about.
    doubts: Vec<(u64, u64)>,
    /// The steps that have become one, with its index if it was a step then. In rising order.
    joined: Vec<(RangeInclusive<u64>, Option<u64>)>,
}

impl FinalSteps {
    pub fn note(&mut self, event: &Event, context: &Context) {
        let current = self.begun + u64::from(!self.is_open);
        match event {
            Event::StepBegan(_) => self.begun += 1,
            Event::StepAbandoned if self.is_open => self.abandoned.push(self.begun),
            Event::StepsWithdrawn => {
                self.restart = Some(current);
                self.abandoned.clear();
                self.joined.clear();
            }
            Event::StepsInDoubt(doubts) => {
                self.doubts.retain(|(from, _)| doubts.from.contains(from));
                for &from in doubts.from.iter().take(MAX_DOUBTS) {
                    if self.doubts.iter().all(|(other, _)| *other != from) {
                        self.doubts.push((from, current));
                    }
                }
            }
            Event::StepsJoined(from) => {
                let doubt = self.doubts.iter().find(|(other, _)| other == from);
                let mut first = doubt.map_or(current, |&(_, first)| first);
                while let Some((inner, _)) = self.joined.pop_if(|(steps, _)| *steps.end() >= first)
                {
                    first = first.min(*inner.start());
                }
                self.joined.push((first..=self.begun, context.step));
                self.doubts.retain(|(other, _)| other < from);
            }
            _ => {}
        }
        self.is_open = context.step.is_some();
    }

    /// The final index of the `nth` step to begin, which began as step `index`.
    pub fn index(&self, nth: u64, index: u64) -> Option<u64> {
        let (nth, index) = match self.join_of(nth) {
            Some((steps, index)) => (*steps.end(), (*index)?),
            None => (nth, index),
        };
        let never_ended = self.is_open && nth == self.begun;
        if never_ended || self.abandoned.binary_search(&nth).is_ok() {
            return None;
        }
        match self.restart {
            Some(first) if nth < first => None,
            Some(first) if nth == first => Some(0),
            _ => Some(index),
        }
    }

    /// Whether the `nth` step is only a part of one that goes on after it.
    pub fn goes_on(&self, nth: u64) -> bool {
        self.join_of(nth).is_some_and(|(steps, _)| nth < *steps.end())
    }

    fn join_of(&self, nth: u64) -> Option<&(RangeInclusive<u64>, Option<u64>)> {
        let at = self.joined.partition_point(|(steps, _)| *steps.end() < nth);
        self.joined.get(at).filter(|(steps, _)| steps.contains(&nth))
    }
}
