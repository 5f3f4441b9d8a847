//! Marks steps by spans. `docs/runtime-events.md` gives the rule.

use dltop_record::Writer;
use dltop_trace::{StepCause, Timestamp};
use tracing::Metadata;
use tracing::span::Id;

use super::counter::StepCounter;
use super::recurrence::Recurrence;

/// The name of a span that is a step.
pub(crate) const STEP: &str = "step";

#[derive(Default)]
pub(crate) struct Steps {
    counter: StepCounter,
    recurrence: Recurrence,
    /// Present once a span named [`STEP`] has been entered, which ends the search for recurrence.
    named: Option<Named>,
}

/// The latest span that began a step.
struct Named {
    id: Id,
    first_entered: Timestamp,
    is_open: bool,
    was_resumed: bool,
    closed: Option<Timestamp>,
    /// Whether a step lasts until its span closes, as a future's does, and not only until its exit.
    lasts_until_closed: bool,
}

impl Steps {
    /// Notes an entry into a span named [`STEP`]. One step is open at a time.
    pub fn enter_named(&mut self, writer: &mut Writer, id: &Id, time: Timestamp) {
        let mut lasts_until_closed = false;
        match &mut self.named {
            None => self.counter.finished = 0,
            Some(last) if last.is_open => return,
            Some(last) if last.id == *id && last.closed.is_none() => {
                last.is_open = true;
                last.was_resumed = true;
                return self.counter.begin(writer, time);
            }
            Some(last) if last.lasts_until_closed => lasts_until_closed = true,
            // Only a second span tells a future that was polled from a span kept for every step.
            Some(Named { was_resumed: true, closed: Some(closed), first_entered, .. }) => {
                self.counter.restart(writer, StepCause::Explicit, (*first_entered, *closed));
                lasts_until_closed = true;
            }
            Some(_) => {}
        }
        self.counter.begin(writer, time);
        self.named = Some(Named {
            id: id.clone(),
            first_entered: time,
            is_open: true,
            was_resumed: false,
            closed: None,
            lasts_until_closed,
        });
    }

    /// Notes an entry into any other span that is the outermost of the layer's own thread.
    pub fn enter_outermost(
        &mut self,
        writer: &mut Writer,
        span: (&Id, &'static Metadata<'static>),
        exists: impl Fn(&Id) -> bool,
        time: Timestamp,
    ) {
        if self.named.is_none() {
            self.recurrence.enter(writer, &mut self.counter, span, exists, time);
        }
    }

    pub fn exit(&mut self, writer: &mut Writer, id: &Id, time: Timestamp) {
        match &mut self.named {
            Some(last) if last.id == *id && last.is_open && !last.lasts_until_closed => {
                last.is_open = false;
                self.counter.end(writer, StepCause::Explicit, time);
            }
            Some(_) => {}
            None => self.recurrence.exit(id, time),
        }
    }

    pub fn close_named(&mut self, writer: &mut Writer, id: &Id, time: Timestamp) {
        if let Some(last) = self.named.as_mut().filter(|last| last.id == *id) {
            last.closed = Some(time);
            if std::mem::take(&mut last.is_open) {
                self.counter.end(writer, StepCause::Explicit, time);
            }
        }
    }

    /// The program ends, so nothing will recur to end its last step.
    pub fn finish(&mut self, writer: &mut Writer) {
        if self.named.is_none()
            && let Some(end) = self.recurrence.end_of_whole_pass()
        {
            self.counter.end(writer, StepCause::Loop, end);
        }
    }
}
