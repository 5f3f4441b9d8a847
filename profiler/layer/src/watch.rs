//! The layer itself: it hands events and spans to the translator.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, mpsc};
use std::{process, thread};

use dltop_record::{Recorder, Writer, lock};
use dltop_trace::debug::inspection::Operands;
use tracing::span::Id;
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::fields::EventKind;
use crate::inbox::{Arrival, Batch, Inbox, Subject};
use crate::inspect;
use crate::translate::{PendingOp, Translator};
use crate::{framework, spans};

const HIDDEN: &str = "A filter on the program's whole tracing subscriber hides its ops from dltop. \
                      Put that filter on the layer that logs, with `.with_filter(..)`.";

/// The translator's thread is woken each time that so much has arrived.
const BATCH_BYTES: usize = 256 << 10;
/// If it falls this far behind, the program's thread translates.
const MAX_WAITING_BYTES: usize = 8 << 20;

/// Each with the process that made it.
static LAYERS: RwLock<Vec<(u32, RecordingLayer)>> = RwLock::new(Vec::new());

#[derive(Clone)]
pub(crate) struct RecordingLayer {
    recorder: &'static Recorder,
    shared: Arc<Shared>,
    /// The thread that made the layer, whose outermost spans may mark steps.
    main_thread: thread::ThreadId,
    /// With one core, another thread's work would count as the program's.
    has_one_core: bool,
}

struct Shared {
    /// With the batch that it works on. It is locked after the recorder's writer.
    translator: Mutex<(Translator, Batch)>,
    /// It is locked last. For an event, the program's threads take no other lock.
    inbox: Mutex<Inbox>,
    /// Wakes the translator's thread, which starts with the first full batch.
    alarm: OnceLock<mpsc::SyncSender<()>>,
}

/// Translates what has arrived, so that the spool has it next.
pub(crate) fn translate_all() {
    write_all(|_, _| ());
}

fn write_all(body: fn(&mut Translator, &mut Writer)) {
    let Ok(layers) = LAYERS.try_read() else { return };
    // A forked child may have copied a lock that it can never take.
    for (_, layer) in layers.iter().filter(|(pid, _)| *pid == process::id()) {
        layer.write(body);
    }
}

impl RecordingLayer {
    pub fn new(recorder: &'static Recorder, sources: Vec<(String, Arc<str>)>) -> Self {
        let translator = Mutex::new((Translator::new(recorder, sources), Batch::default()));
        let shared = Shared { translator, inbox: Mutex::default(), alarm: OnceLock::new() };
        let has_one_core = thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
        let (shared, main_thread) = (Arc::new(shared), thread::current().id());
        let layer = Self { recorder, shared, main_thread, has_one_core };
        // A program that dltop started is in its first step. One that it joins is in mid-step.
        layer.write(|translator, writer| translator.begin_first_step(writer, recorder.now()));
        layer.flush_at_exit();
        layer
    }

    /// Records that wait must be written before the recorder finishes, whose own handler was
    /// registered earlier and so runs later.
    fn flush_at_exit(&self) {
        extern "C" fn flush_all() {
            crate::recorder().off_the_clock(|| write_all(Translator::finish));
        }
        LAYERS.write().unwrap_or_else(PoisonError::into_inner).push((process::id(), self.clone()));
        // SAFETY: `flush_all` takes no arguments, and its code stays loaded until the exit.
        unsafe { libc::atexit(flush_all) };
    }

    #[inline]
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        let mut inbox = lock(&self.shared.inbox);
        inbox.follow_epoch(self.recorder.epoch());
        inbox
    }

    /// Leaves an arrival to be translated. `bytes_before` is the inbox's size without its fields.
    #[inline]
    fn leave(&self, mut inbox: MutexGuard<'_, Inbox>, arrival: Arrival, bytes_before: usize) {
        inbox.push(arrival);
        let bytes = inbox.batch.bytes();
        drop(inbox);
        if self.has_one_core || bytes >= MAX_WAITING_BYTES {
            let start = self.recorder.now();
            self.write(|translator, _| translator.charge(self.recorder.now().ns_since(start)));
        } else if bytes / BATCH_BYTES > bytes_before / BATCH_BYTES {
            _ = self.shared.alarm.get_or_init(|| self.start_translating()).try_send(());
        }
    }

    #[cold]
    fn start_translating(&self) -> mpsc::SyncSender<()> {
        let (layer, (alarm, wakings)) = (self.clone(), mpsc::sync_channel(1));
        let translate = move || wakings.iter().for_each(|()| _ = layer.write(|_, _| ()));
        // Without that thread, the spool's and the program's own do its work.
        _ = dltop_record::spawn("dltop-translate", translate);
        alarm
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

    /// Runs `body` once all that has arrived is translated.
    fn write<T>(&self, body: impl FnOnce(&mut Translator, &mut Writer) -> T) -> Option<T> {
        self.recorder.write(|writer| {
            let (translator, batch) = &mut *lock(&self.shared.translator);
            lock(&self.shared.inbox).swap(batch);
            translator.follow_epoch(writer);
            translator.batch(writer, batch);
            body(translator, writer)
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
        let mut arrival = Arrival::new(event.metadata(), Subject::Event(event_kind), now);
        arrival.scope = scope;
        let mut inbox = self.inbox();
        let bytes_before = inbox.batch.bytes();
        let may_wait = inbox.copy(event, event_kind, &mut arrival);
        arrival.duration_ns = self.recorder.without_pauses(arrival.duration_ns);
        if may_wait {
            arrival.cost_ns = self.recorder.now().ns_since(now);
            return self.leave(inbox, arrival, bytes_before);
        }
        drop(inbox);
        self.write(|translator, writer| {
            if let Some(op) = translator.arrival(writer, arrival, |fields| event.record(fields)) {
                let layer = self.clone();
                inspect::await_tensors(move |operands| layer.examine(op, operands));
            }
            translator.charge(self.recorder.now().ns_since(now));
        });
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(metadata) = context.metadata(id) else { return };
        spans::enter(id, metadata, |is_outermost| {
            if framework::uses_runtime() {
                let seen = || (self.recorder.epoch(), self.recorder.now());
                return self.recorder.is_recording().then(seen);
            }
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
            if framework::uses_runtime() {
                let inbox = self.inbox();
                if inbox.batch.epoch == epoch {
                    let mut arrival = Arrival::new(ended.metadata, Subject::Span, end);
                    arrival.duration_ns = end.ns_since(start);
                    let bytes_before = inbox.batch.bytes();
                    self.leave(inbox, arrival, bytes_before);
                }
                return;
            }
            self.write(|translator, writer| {
                if writer.epoch() == epoch {
                    translator.span(writer, ended, enclosing, (start, end));
                }
            });
        });
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let is_step = context.metadata(&id).is_some_and(|metadata| metadata.name() == spans::STEP);
        if is_step && !framework::uses_runtime() {
            self.write(|translator, writer| {
                if let Some(steps) = translator.span_steps() {
                    steps.close_named(writer, &id, self.recorder.now());
                }
            });
        }
    }
}
