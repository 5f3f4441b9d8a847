//! Marks steps by spans. `docs/runtime-events.md` gives the rule.

use dltop_record::Writer;
use dltop_trace::{StepBegin, StepCause, StepEnd, Timestamp};
use tracing::Metadata;
use tracing::span::Id;

use super::recurrence::Recurrence;

/// The name of a span that is a step.
pub(crate) const STEP: &str = "step";

#[derive(Default)]
pub(crate) struct Steps {
    count: Count,
    recurrence: Recurrence,
    /// Present once a span named [`STEP`] has been entered, which ends the search for recurrence.
    named: Option<Named>,
}

/// Writes the marks, and numbers the steps.
#[derive(Default)]
pub(super) struct Count {
    pub finished: u64,
}

/// The latest span that began a step.
struct Named {
    id: Id,
    first_entered: Timestamp,
    is_under_way: bool,
    was_resumed: bool,
    closed: Option<Timestamp>,
    /// Whether a step lasts until its span closes, as a future's does, and not only until its exit.
    lasts_until_closed: bool,
}

impl Steps {
    /// Takes an entry into a span named [`STEP`]. One step is under way at a time.
    pub fn enter_named(&mut self, writer: &mut Writer, id: &Id, time: Timestamp) {
        let mut lasts_until_closed = false;
        match &mut self.named {
            None => self.count.finished = 0,
            Some(last) if last.is_under_way => return,
            Some(last) if last.id == *id && last.closed.is_none() => {
                (last.is_under_way, last.was_resumed) = (true, true);
                return self.count.begin(writer, time);
            }
            Some(last) if last.lasts_until_closed => lasts_until_closed = true,
            // Only a second span tells a future that was polled from a span kept for every step.
            Some(Named { was_resumed: true, closed: Some(closed), first_entered, .. }) => {
                self.count.restart(writer, StepCause::Explicit, (*first_entered, *closed));
                lasts_until_closed = true;
            }
            Some(_) => {}
        }
        self.count.begin(writer, time);
        self.named = Some(Named {
            id: id.clone(),
            first_entered: time,
            is_under_way: true,
            was_resumed: false,
            closed: None,
            lasts_until_closed,
        });
    }

    /// Takes an entry into any other span that is the outermost of the layer's own thread.
    pub fn enter_outermost(
        &mut self,
        writer: &mut Writer,
        span: (&Id, &'static Metadata<'static>),
        exists: impl Fn(&Id) -> bool,
        time: Timestamp,
    ) {
        if self.named.is_none() {
            self.recurrence.enter(writer, &mut self.count, span, exists, time);
        }
    }

    pub fn exit(&mut self, writer: &mut Writer, id: &Id, time: Timestamp) {
        match &mut self.named {
            Some(last) if last.id == *id && last.is_under_way && !last.lasts_until_closed => {
                last.is_under_way = false;
                self.count.end(writer, StepCause::Explicit, time);
            }
            Some(_) => {}
            None => self.recurrence.exit(id, time),
        }
    }

    pub fn close_named(&mut self, writer: &mut Writer, id: &Id, time: Timestamp) {
        if let Some(last) = self.named.as_mut().filter(|last| last.id == *id) {
            last.closed = Some(time);
            if std::mem::take(&mut last.is_under_way) {
                self.count.end(writer, StepCause::Explicit, time);
            }
        }
    }

    /// The program ends, so nothing will recur to end its last step.
    pub fn finish(&mut self, writer: &mut Writer) {
        if let Some(end) = self.recurrence.end_of_whole_pass().filter(|_| self.named.is_none()) {
            self.count.end(writer, StepCause::Loop, end);
        }
    }
}

impl Count {
    pub fn begin(&self, writer: &mut Writer, time: Timestamp) {
        writer.emit(StepBegin { index: self.finished, time });
    }

    pub fn end(&mut self, writer: &mut Writer, cause: StepCause, time: Timestamp) {
        self.finished += 1;
        writer.emit(StepEnd { cause, stack: None, loop_line: None, overhead_ns: 0, time });
    }

    /// The steps so far were none, or were parts of a first one that has gone by.
    pub fn restart(
        &mut self,
        writer: &mut Writer,
        cause: StepCause,
        (began, ended): (Timestamp, Timestamp),
    ) {
        self.finished = 0;
        self.begin(writer, began);
        self.end(writer, cause, ended);
    }
}
