//! All that may be slow, kept off the thread that draws.

mod control;
mod derived;
mod reader;
mod save;

pub use control::{Control, Reply, Request, Targets};
pub use derived::Derived;
pub use reader::{Reader, State, Update};
pub use save::save;

/// Waits for a thread, and passes its panic on.
fn join<T>(thread: std::thread::JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
