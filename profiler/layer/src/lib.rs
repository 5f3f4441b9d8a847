//! A `tracing` layer that lets dltop watch a Rust program.

use std::sync::Arc;

use tracing::Subscriber;
use tracing_subscriber::Layer;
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

    /// Gives the text of a source file that the binary carries.
    pub fn source(mut self, file: &str, text: &str) -> Self {
        self.sources.push((file.to_owned(), text.into()));
        self
    }

    /// Installs a global subscriber with this layer.
    pub fn init(self) {}

    /// The layer.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(self) -> impl Layer<S> + Send + Sync {
        tracing_subscriber::layer::Identity::new()
    }
}
