//! The layer itself: it hands events and spans to the translator.

use std::sync::{Arc, Mutex, PoisonError};
use std::{process, thread};

use dltop_record::{Recorder, Writer};
use dltop_trace::debug::inspection::Operands;
use tracing::span::Id;
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::fields::EventKind;
use crate::inspect;
use crate::translate::{PendingOp, Translator};
use crate::{framework, spans};

const HIDDEN: &str = "A filter on the program's whole tracing subscriber hides its ops from dltop. \
                      Put that filter on the layer that logs, with `.with_filter(..)`.";

#[derive(Clone)]
pub(crate) struct RecordingLayer {
    recorder: &'static Recorder,
    translator: Arc<Mutex<Translator>>,
    /// The thread that made the layer, whose outermost spans may mark steps.
    main_thread: thread::ThreadId,
}

impl RecordingLayer {
    pub fn new(recorder: &'static Recorder, sources: Vec<(String, Arc<str>)>) -> Self {
        let translator = Arc::new(Mutex::new(Translator::new(recorder, sources)));
        let layer = Self { recorder, translator, main_thread: thread::current().id() };
        // A program that dltop started is in its first step. One that it joins is in mid-step.
        layer.write(|translator, writer| translator.begin_first_step(writer, recorder.now()));
        layer.flush_at_exit();
        layer
    }

    /// Records that wait for a deferred op must be written before the recorder finishes, whose own
    /// handler was registered earlier and so runs later.
    fn flush_at_exit(&self) {
        static LAYERS: Mutex<Vec<(u32, RecordingLayer)>> = Mutex::new(Vec::new());
        extern "C" fn flush_all() {
            let Ok(layers) = LAYERS.try_lock() else { return };
            // A forked child may have copied a lock that it can never take.
            for (_, layer) in layers.iter().filter(|(pid, _)| *pid == process::id()) {
                layer.write(Translator::finish);
            }
        }
        LAYERS.lock().unwrap_or_else(PoisonError::into_inner).push((process::id(), self.clone()));
        // SAFETY: `flush_all` takes no arguments, and its code stays loaded until the exit.
        unsafe { libc::atexit(flush_all) };
    }

    /// Writes an op whose tensors can be read now. The program may pause here.
    fn examine(&self, op: PendingOp, operands: &dyn Operands) {
        let now = self.recorder.now();
        let stop = self.write(|translator, writer| {
            let stop = translator.examine(writer, op, operands);
            translator.charge(self.recorder.now().ns_since(now));
            stop
        });
        self.recorder.pause_at(stop.flatten(), operands);
    }

    fn write<T>(&self, body: impl FnOnce(&mut Translator, &mut Writer) -> T) -> Option<T> {
        self.recorder.write(|writer| {
            let mut translator = self.translator.lock().unwrap_or_else(PoisonError::into_inner);
            translator.follow_epoch(writer);
            body(&mut translator, writer)
        })
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for RecordingLayer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        if crate::filter::hides_ops(subscriber) {
            self.recorder.blind_spot(HIDDEN);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let Some(event_kind) = EventKind::of(event.metadata()) else { return };
        // A program on another framework may still report its loss.
        if event_kind != EventKind::Metric {
            framework::note_runtime();
        }
        let now = self.recorder.now();
        let spans = if event_kind == EventKind::Op { context.event_scope(event) } else { None };
        let scope = spans
            .map(|spans| spans.from_root().map(|span| span.name()).collect::<Vec<_>>().join("."));
        self.write(|translator, writer| {
            if let Some(op) = translator.event(writer, event_kind, event, scope, now) {
                let layer = self.clone();
                inspect::await_tensors(move |operands| layer.examine(op, operands));
            }
            translator.charge(self.recorder.now().ns_since(now));
        });
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(metadata) = context.metadata(id) else { return };
        spans::enter(id, metadata, |is_outermost| {
            self.write(|translator, writer| {
                let now = self.recorder.now();
                match translator.span_steps() {
                    Some(steps) if metadata.name() == spans::STEP => {
                        steps.enter_named(writer, id, now);
                    }
                    Some(steps) if is_outermost && thread::current().id() == self.main_thread => {
                        steps.enter_outermost(writer, (id, metadata), |id| context.exists(id), now);
                    }
                    _ => {}
                }
                (writer.epoch(), now)
            })
        });
    }

    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        spans::exit(id, |ended, enclosing| {
            let Some((epoch, start)) = ended.seen else { return };
            let end = self.recorder.now();
            self.write(|translator, writer| {
                if writer.epoch() == epoch {
                    translator.span(writer, ended, enclosing, (start, end));
                }
            });
        });
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if context.metadata(&id).is_some_and(|metadata| metadata.name() == spans::STEP) {
            self.write(|translator, writer| {
                if let Some(steps) = translator.span_steps() {
                    steps.close_named(writer, &id, self.recorder.now());
                }
            });
        }
    }
}
