//! Which events the layer asks for, and whether the program's own filters let them through.

use dltop_record::Recorder;
use dltop_trace::events as target;
use tracing::callsite::{DefaultCallsite, Identifier};
use tracing::field::FieldSet;
use tracing::metadata::Kind;
use tracing::subscriber::Interest;
use tracing::{Dispatch, Level, Metadata};
use tracing_subscriber::layer::{Context, Filter};

use crate::fields::EventKind;
use crate::framework::uses_runtime;

/// Asks for the runtime's events and for spans while somebody watches.
///
/// Off the runtime it asks for spans at all times. A span that nobody wanted as it was made stays
/// disabled, and a model that makes its spans as it loads would show none to a viewer who attaches.
pub(crate) struct WhileWatched(pub &'static Recorder);

impl WhileWatched {
    fn wants(&self, metadata: &Metadata<'_>) -> bool {
        if metadata.is_span() {
            self.0.is_recording() || !uses_runtime()
        } else {
            self.0.is_recording() && EventKind::of(metadata).is_some()
        }
    }
}

impl<S> Filter<S> for WhileWatched {
    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        self.wants(metadata)
    }

    /// The recorder has this asked again whenever it starts or stops.
    ///
    /// It never answers "always". That skips the filters, so one of another layer could act on a
    /// verdict left over from a query such as `event_enabled!`, and drop the program's own event.
    fn callsite_enabled(&self, metadata: &'static Metadata<'static>) -> Interest {
        if self.wants(metadata) { Interest::sometimes() } else { Interest::never() }
    }
}

/// Whether a filter on the whole subscriber keeps ops from every layer.
pub(crate) fn hides_ops(subscriber: &Dispatch) -> bool {
    static CALLSITE: DefaultCallsite = DefaultCallsite::new(&OP);
    static OP: Metadata<'static> = Metadata::new(
        "op",
        target::OP,
        Level::TRACE,
        None,
        None,
        None,
        FieldSet::new(&[], Identifier(&CALLSITE)),
        Kind::EVENT,
    );
    !subscriber.enabled(&OP)
}
