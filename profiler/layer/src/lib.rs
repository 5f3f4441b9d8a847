//! A `tracing` layer that lets dltop watch a Rust program.
//!
//! One line makes a program watchable. It lies dormant until dltop starts the program or attaches.
//! A program on dltop's runtime is recorded op by op; any other gets a time profile of its spans.
//!
//! ```no_run
//! dltop_layer::init();
//! ```
//!
//! A program with a subscriber of its own adds [`layer`] to it. A log filter belongs on the layer
//! that logs: one on the whole subscriber would hide the runtime's events from dltop too.
//!
//! ```no_run
//! use tracing_subscriber::{filter::LevelFilter, prelude::*};
//! # let logs = tracing_subscriber::layer::Identity::new();
//!
//! tracing_subscriber::registry()
//!     .with(logs.with_filter(LevelFilter::INFO))
//!     .with(dltop_layer::layer())
//!     .init();
//! ```

mod backlog;
mod backtraces;
mod bare_op;
mod fields;
mod filter;
mod framework;
mod gpu;
mod inbox;
mod inspect;
mod launches;
mod spans;
mod stacks;
mod translate;
mod watch;

use std::sync::{Arc, OnceLock};

use dltop_record::{Config, Recorder};
use dltop_trace::debug::inspection;
use dltop_trace::events::WORKER_VARIABLE;
use dltop_trace::{Capabilities, Role};
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

/// Makes this program watchable, by installing a global subscriber.
pub fn init() {
    Builder::new().init();
}

/// The layer, for a program that builds its own subscriber.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> + Send + Sync {
    Builder::new().layer()
}

/// Sets the layer up.
#[derive(Debug, Default)]
pub struct Builder {
    sources: Vec<(String, Arc<str>)>,
}

impl Builder {
    /// The usual set-up.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the text of a source file that is embedded in the binary, under the name that `file!()`
    /// has there. Other files are read from disk.
    pub fn source(mut self, file: &str, text: &str) -> Self {
        self.sources.push((file.to_owned(), text.into()));
        self
    }

    /// Installs a global subscriber with this layer. If there is one already, it says so.
    pub fn init(self) {
        let subscriber = tracing_subscriber::registry().with(self.layer());
        if tracing::subscriber::set_global_default(subscriber).is_err() {
            let advice = "the program has a tracing subscriber: add dltop_layer::layer() to it";
            dltop_record::warn(advice);
            recorder().give_up("the layer was not installed");
        }
    }

    /// The layer.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(self) -> impl Layer<S> + Send + Sync {
        watch::RecordingLayer::new(recorder(), self.sources)
            .with_filter(filter::WhileWatched(recorder()))
    }
}

/// The process's one recorder.
fn recorder() -> &'static Recorder {
    static RECORDER: OnceLock<Recorder> = OnceLock::new();
    extern "C" fn in_child() {
        RECORDER.get().inspect(|recorder| recorder.stop_in_child());
    }
    RECORDER.get_or_init(|| {
        let mut config = Config::new("tracing spans", Capabilities::SPANS);
        config.revise = framework::revise;
        if std::env::var_os(WORKER_VARIABLE).is_some() {
            config.role = Role::Worker;
        }
        config.on_switch = Some(Box::new(|_| tracing::callsite::rebuild_interest_cache()));
        config.on_flush = Some(Box::new(watch::translate_all));
        inspection::install(&inspect::Inspect);
        config.on_debug = Some(Box::new(inspection::want));
        let recorder = Recorder::start(config);
        recorder.finish_at_exit();
        // SAFETY: `in_child` takes no arguments and no lock, and its code stays loaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        recorder
    })
}
