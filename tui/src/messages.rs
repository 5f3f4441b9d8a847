//! dltop's own messages on standard error.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The messages that are held back while a screen is open.
static BUFFERED: Mutex<Option<Vec<String>>> = Mutex::new(None);

/// Writes one line. Control characters are neutralised, and a closed stream is ignored.
pub fn say(message: impl std::fmt::Display) {
    let message = dltop_analysis::text::harmless(&message.to_string());
    match &mut *buffered() {
        Some(lines) => lines.push(message),
        None => _ = writeln!(io::stderr(), "dltop: {message}"),
    }
}

/// Buffers every thread's messages until `show` returns, and then writes them.
pub fn buffered_during<T>(show: impl FnOnce() -> T) -> T {
    *buffered() = Some(Vec::new());
    let shown = show();
    let lines = buffered().take();
    lines.into_iter().flatten().for_each(say);
    shown
}

fn buffered() -> MutexGuard<'static, Option<Vec<String>>> {
    BUFFERED.lock().unwrap_or_else(PoisonError::into_inner)
}
