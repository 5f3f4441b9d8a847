//! Finds steps in a program that names none: each runs from one entry into an outermost span to
//! the next.

use std::mem;

use dltop_record::Writer;
use dltop_trace::{StepCause, Timestamp};
use tracing::Metadata;
use tracing::callsite::Identifier;
use tracing::span::Id;

use super::counter::StepCounter;

/// Only the first so many outermost spans can mark steps.
const MAX_SPANS: usize = 256;

#[derive(Default)]
pub(super) struct Recurrence {
    /// The outermost spans, in the order of their first entries.
    spans: Vec<Outermost>,
    marker: Option<Marker>,
    /// The latest entry, with its end once it has one.
    latest: Option<(Id, Option<Timestamp>)>,
    /// The entries in the current pass, and in the one before it.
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
    /// A span that came before it and has just been entered again, with the times of its last two entries.
    outer: Option<(usize, (Timestamp, Timestamp))>,
}

impl Recurrence {
    pub fn enter(
        &mut self,
        writer: &mut Writer,
        counter: &mut StepCounter,
        (id, metadata): (&Id, &'static Metadata<'static>),
        exists: impl Fn(&Id) -> bool,
        time: Timestamp,
    ) {
        if self.latest.replace((id.clone(), None)).is_none() {
            counter.begin(writer, time);
        }
        // The layers of a model keep a span each, all from one line. Entering one does not repeat another.
        let callsite = metadata.callsite();
        let of_line = || self.spans.iter().enumerate().filter(|(_, it)| it.callsite == callsite);
        let same = of_line().find(|(_, it)| it.id == *id);
        match same.or_else(|| of_line().find(|(_, it)| !exists(&it.id))) {
            Some((position, _)) => {
                let span = &mut self.spans[position];
                span.id = id.clone();
                span.entries += 1;
                let before = mem::replace(&mut span.entered, time);
                self.recur(writer, counter, position, (before, time));
            }
            None if self.spans.len() < MAX_SPANS => {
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

    /// When the current pass ended, if it has been through as many spans as the one before.
    pub fn end_of_whole_pass(&mut self) -> Option<Timestamp> {
        self.marker.take()?;
        if self.entries != self.entries_before {
            return None;
        }
        self.latest.as_ref()?.1
    }

    fn recur(
        &mut self,
        writer: &mut Writer,
        counter: &mut StepCounter,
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
            // The marker recurs after an earlier span has recurred, so its loop is an inner one.
            Some(Marker { position: marker, outer: Some((outer, pass)), .. })
                if *marker == position =>
            {
                counter.restart(writer, StepCause::Loop, *pass);
                position = *outer;
                begin = pass.1;
            }
            Some(marker) if marker.position != position => {
                // A new span has outnumbered the marker since its last entry, so the marker was only set-up.
                if position < marker.known || self.spans[position].entries <= counter.finished + 1 {
                    return;
                }
                position -= self.spans.drain(..marker.known).len();
                counter.restart(writer, StepCause::Loop, (before, time));
            }
            _ => counter.end(writer, StepCause::Loop, time),
        }
        counter.begin(writer, begin);
        self.marker = Some(Marker { position, known: self.spans.len(), outer: None });
        self.entries_before = mem::take(&mut self.entries);
    }
}
