//! Numbers the steps that spans mark, and writes their beginnings and ends.

use dltop_record::Writer;
use dltop_trace::{StepBegin, StepCause, StepEnd, Timestamp};

#[derive(Default)]
pub(super) struct StepCounter {
    pub finished: u64,
}

impl StepCounter {
    pub fn begin(&self, writer: &mut Writer, time: Timestamp) {
        writer.emit(StepBegin { index: self.finished, time });
    }

    pub fn end(&mut self, writer: &mut Writer, cause: StepCause, time: Timestamp) {
        self.finished += 1;
        writer.emit(StepEnd::new(cause, time));
    }

    /// Starts the count anew: the steps so far were set-up, or parts of a first step that is over.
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
