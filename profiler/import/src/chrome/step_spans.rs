//! Where the steps of a plain trace lie, so that a span around them is not mistaken for one op.

use std::collections::BTreeMap;

use crate::event::{Event, Kind};
use crate::names::Role;

/// Later steps are not recorded, so a span that holds only those counts as an op and hides them.
const MAX_STEP_SPANS: usize = 1 << 20;

/// The duration of each step, by its thread and its start.
#[derive(Default)]
pub(crate) struct StepSpans(BTreeMap<(u32, i64), u64>);

impl StepSpans {
    pub fn note(&mut self, span: &Event, name: &str) {
        let is_numbered = matches!(span.kind, Kind::Span { step: Some(_), .. });
        if (is_numbered || Role::of_span(name) != Role::Op) && self.0.len() < MAX_STEP_SPANS {
            self.0.insert((span.thread, span.start), span.duration);
        }
    }

    pub fn any_within(&self, span: &Event) -> bool {
        let end = span.start.saturating_add_unsigned(span.duration);
        let begun = self.0.range((span.thread, span.start)..(span.thread, end));
        begun.take(1).any(|(&(_, start), &duration)| {
            duration < span.duration && start.saturating_add_unsigned(duration / 2) <= end
        })
    }
}
