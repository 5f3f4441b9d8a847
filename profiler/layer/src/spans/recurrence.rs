//! Finds steps in a program that names none: each runs from an outermost span to its return.

use std::mem;

use dltop_record::Writer;
use dltop_trace::{StepCause, Timestamp};
use tracing::Metadata;
use tracing::callsite::Identifier;
use tracing::span::Id;

use super::steps::Count;

/// Later spans than these can mark no steps.
const MOST_SPANS: usize = 256;

#[derive(Default)]
pub(super) struct Recurrence {
    /// The outermost spans, in the order of their first entries.
    spans: Vec<Outermost>,
    marker: Option<Marker>,
    /// The latest entry, with its end once it has one.
    latest: Option<(Id, Option<Timestamp>)>,
    /// The entries in the pass under way, and in the one before it.
    entries: u64,
    entries_before: u64,
}

/// One span that the program keeps, or those that one line makes one after another.
struct Outermost {
    callsite: Identifier,
    id: Id,
    entries: u64,
    entered: Timestamp,
}

/// The span whose entries begin steps.
struct Marker {
    position: usize,
    /// How many spans were known at its last entry.
    known: usize,
    /// A span that came before it and has just returned, with the times of its last two entries.
    outer: Option<(usize, (Timestamp, Timestamp))>,
}

impl Recurrence {
    pub fn enter(
        &mut self,
        writer: &mut Writer,
        count: &mut Count,
        (id, metadata): (&Id, &'static Metadata<'static>),
        exists: impl Fn(&Id) -> bool,
        time: Timestamp,
    ) {
        if self.latest.replace((id.clone(), None)).is_none() {
            count.begin(writer, time);
        }
        // The layers of a model keep a span each, all from one line. None is another's return.
        let callsite = metadata.callsite();
        let of_line = || self.spans.iter().enumerate().filter(|(_, it)| it.callsite == callsite);
        let same = of_line().find(|(_, it)| it.id == *id);
        match same.or_else(|| of_line().find(|(_, it)| !exists(&it.id))) {
            Some((position, _)) => {
                let span = &mut self.spans[position];
                (span.id, span.entries) = (id.clone(), span.entries + 1);
                let before = mem::replace(&mut span.entered, time);
                self.recur(writer, count, position, (before, time));
            }
            None if self.spans.len() < MOST_SPANS => {
                self.spans.push(Outermost { callsite, id: id.clone(), entries: 1, entered: time });
            }
            None => {}
        }
        self.entries += 1;
    }

    pub fn exit(&mut self, id: &Id, time: Timestamp) {
        if let Some((_, end)) = self.latest.as_mut().filter(|(latest, _)| latest == id) {
            *end = Some(time);
        }
    }

    /// When the pass under way ended, if it has been through as many spans as the one before.
    pub fn end_of_whole_pass(&mut self) -> Option<Timestamp> {
        self.marker.take().filter(|_| self.entries == self.entries_before)?;
        self.latest.as_ref()?.1
    }

    fn recur(
        &mut self,
        writer: &mut Writer,
        count: &mut Count,
        mut position: usize,
        (before, time): (Timestamp, Timestamp),
    ) {
        let mut begin = time;
        match &mut self.marker {
            Some(marker) if position < marker.position => {
                let earliest = marker.outer.filter(|(other, _)| *other < position);
                marker.outer = earliest.or(Some((position, (before, time))));
                return;
            }
            // The marker goes on after an earlier span's return, so its loop is an inner one.
            Some(Marker { position: marker, outer: Some((outer, pass)), .. })
                if *marker == position =>
            {
                count.restart(writer, StepCause::Loop, *pass);
                (position, begin) = (*outer, pass.1);
            }
            Some(marker) if marker.position != position => {
                // A new span has outnumbered the marker since its last entry: that only set up.
                if position < marker.known || self.spans[position].entries <= count.finished + 1 {
                    return;
                }
                position -= self.spans.drain(..marker.known).len();
                count.restart(writer, StepCause::Loop, (before, time));
            }
            _ => count.end(writer, StepCause::Loop, time),
        }
        count.begin(writer, begin);
        self.marker = Some(Marker { position, known: self.spans.len(), outer: None });
        self.entries_before = mem::take(&mut self.entries);
    }
}
