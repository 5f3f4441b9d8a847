//! Marks steps: those that the trace names, or else from one optimiser's step to the next.

use dltop_trace::{StepBegin, StepCause, StepEnd};

use super::out::RecordWriter;

#[derive(Default)]
pub(super) struct Steps {
    /// `Some` while a step is open, holding whether it has done any work.
    open: Option<bool>,
    next_index: u64,
    /// The optimiser whose steps count.
    optimizer: Option<u32>,
    pub uses_optimizer_steps: bool,
}

impl Steps {
    /// Begins a step. Returns `false` if one is open already.
    pub fn begin(&mut self, index: Option<u64>, time: u64, out: &mut RecordWriter<'_>) -> bool {
        if self.open.is_some() {
            return false;
        }
        // Ranks are lined up by the profiler's own numbers.
        self.next_index = self.next_index.max(index.unwrap_or(0).min(u32::MAX.into()));
        self.open = Some(false);
        out.emit(StepBegin { index: self.next_index, time: out.time(time) });
        true
    }

    pub fn note_work(&mut self) {
        self.open = self.open.and(Some(true));
    }

    /// Ends the open step, abandoning it if it did no work: after the last real step, the profiler
    /// begins one more that stays empty.
    pub fn end(&mut self, cause: StepCause, time: u64, out: &mut RecordWriter<'_>) {
        let Some(has_worked) = self.open.take() else { return };
        let cause = if has_worked { cause } else { StepCause::Abandoned };
        self.next_index += u64::from(cause != StepCause::Abandoned);
        out.emit(StepEnd::new(cause, out.time(time)));
    }

    pub fn optimizer_stepped(&mut self, name: u32, time: u64, out: &mut RecordWriter<'_>) {
        if self.uses_optimizer_steps && *self.optimizer.get_or_insert(name) == name {
            self.end(StepCause::Optimizer, time, out);
            self.begin(None, time, out);
        }
    }
}
