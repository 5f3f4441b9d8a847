//! Which of a process's steps count in the end.
//!
//! An export writes an op's step at once, but a step can be abandoned or withdrawn later. The first
//! reading learns that, and the second looks it up. Both count steps as they begin, from 1.

use dltop_analysis::resolve::{Context, Event};

#[derive(Default)]
pub(crate) struct FinalSteps {
    begun: u64,
    is_open: bool,
    /// The steps that began before this one are withdrawn, and it is step 0.
    restart: Option<u64>,
    /// In rising order.
    abandoned: Vec<u64>,
}

impl FinalSteps {
    pub fn note(&mut self, event: &Event, context: &Context) {
        match event {
            Event::StepBegan(_) => self.begun += 1,
            Event::StepAbandoned if self.is_open => self.abandoned.push(self.begun),
            Event::StepsWithdrawn => {
                self.restart = Some(self.begun + u64::from(!self.is_open));
                self.abandoned.clear();
            }
            _ => {}
        }
        self.is_open = context.step.is_some();
    }

    /// The final index of the `nth` step to begin, which began as step `index`.
    pub fn index(&self, nth: u64, index: u64) -> Option<u64> {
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
}
