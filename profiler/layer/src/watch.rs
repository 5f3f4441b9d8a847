//! The layer itself: it hands events and spans to the translator.

use std::sync::{Arc, Mutex, PoisonError};

use dltop_record::{Recorder, Writer, thread_id};
use dltop_trace::{Range, RangeKind, StepBegin, Timestamp, events as target};
use tracing::span::Id;
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::fields::Fields;
use crate::translate::Translator;

const HIDDEN: &str = "A filter on the program's whole tracing subscriber hides its ops from dltop. \
                      Put that filter on the layer that logs, with `.with_filter(..)`.";

pub(crate) struct Watch {
    recorder: &'static Recorder,
    translator: Mutex<Translator>,
}

/// When a span was entered.
struct Entered(Timestamp);

impl Watch {
    pub fn new(recorder: &'static Recorder, sources: Vec<(String, Arc<str>)>) -> Self {
        let translator = Mutex::new(Translator::new(sources));
        let watch = Self { recorder, translator };
        // A program that dltop started is in its first step. One that it joins is in mid-step.
        watch.write(|translator, writer| {
            translator.begin_step(writer, StepBegin { index: 0, time: recorder.now() });
        });
        watch
    }

    fn write(&self, body: impl FnOnce(&mut Translator, &mut Writer)) {
        self.recorder.write(|writer| {
            let mut translator = self.translator.lock().unwrap_or_else(PoisonError::into_inner);
            translator.follow_epoch(writer.epoch());
            body(&mut translator, writer);
        });
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Watch {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        if crate::filter::hides_ops(subscriber) {
            self.recorder.blind_spot(HIDDEN);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let now = self.recorder.now();
        let mut fields = Fields::default();
        event.record(&mut fields);
        let target = event.metadata().target();
        let spans = context.event_scope(event).filter(|_| target == target::OP);
        let scope = spans
            .map(|spans| spans.from_root().map(|span| span.name()).collect::<Vec<_>>().join("."));
        self.write(|translator, writer| {
            match target {
                target::OP => translator.op(writer, &fields, scope.as_deref(), now),
                target::STEP => translator.step(writer, &fields, now),
                _ => translator.other(writer, target, &fields, now),
            }
            translator.charge(self.recorder.now().ns_since(now));
        });
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            span.extensions_mut().replace(Entered(self.recorder.now()));
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let Some(Entered(start)) = span.extensions_mut().remove() else { return };
        let duration_ns = self.recorder.now().ns_since(start);
        self.write(|_, writer| {
            let (name, thread) = (writer.name(span.name()), thread_id());
            writer.emit(Range { name, thread, kind: RangeKind::Named, start, duration_ns });
        });
    }
}
