//! What dltop says on standard error.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The lines that wait, while a screen is up.
static HELD: Mutex<Option<Vec<String>>> = Mutex::new(None);

/// Writes one line. It may hold a user's text, and the stream may be closed.
pub fn say(message: impl std::fmt::Display) {
    let message = dltop_analysis::text::harmless(&message.to_string());
    match &mut *held() {
        Some(lines) => lines.push(message),
        None => _ = writeln!(io::stderr(), "dltop: {message}"),
    }
}

/// Keeps what any thread says until `show` has given the terminal back.
pub fn held_during<T>(show: impl FnOnce() -> T) -> T {
    *held() = Some(Vec::new());
    let shown = show();
    let lines = held().take();
    lines.into_iter().flatten().for_each(say);
    shown
}

fn held() -> MutexGuard<'static, Option<Vec<String>>> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}
