//! A value that another thread works out whenever what it depends on has changed.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

/// The old value stays on show until the new one is ready. One is worked out at a time.
pub struct Derived<K, T> {
    latest: Option<(K, Arc<T>)>,
    coming: Option<(K, JoinHandle<T>)>,
}

impl<K, T> Default for Derived<K, T> {
    fn default() -> Self {
        Self { latest: None, coming: None }
    }
}

impl<K: PartialEq, T: Send + Sync + 'static> Derived<K, T> {
    /// Starts on the value for `key`, unless that is at hand or another is under way.
    pub fn want<F: FnOnce() -> T + Send + 'static>(&mut self, key: K, work: impl FnOnce() -> F) {
        if self.coming.is_none() && self.latest.as_ref().is_none_or(|(latest, _)| *latest != key) {
            self.coming = Some((key, thread::spawn(work())));
        }
    }

    /// Whether a new value has come.
    pub fn poll(&mut self) -> bool {
        let Some((key, thread)) = self.coming.take_if(|(_, thread)| thread.is_finished()) else {
            return false;
        };
        if let Some((_, old)) = self.latest.replace((key, Arc::new(super::join(thread)))) {
            // Freeing a long step takes longer than a frame.
            thread::spawn(move || drop(old));
        }
        true
    }

    pub fn get(&self) -> Option<(&K, &Arc<T>)> {
        self.latest.as_ref().map(|(key, value)| (key, value))
    }

    pub fn is_busy(&self) -> bool {
        self.coming.is_some()
    }
}

/// Work may hold the store, whose files go only with its last holder, or be writing a file.
impl<K, T> Drop for Derived<K, T> {
    fn drop(&mut self) {
        self.coming.take().into_iter().for_each(|(_, thread)| _ = thread.join());
    }
}
