//! What the ops on a thread inherit from the code around them.

use std::cell::Cell;
use std::panic::Location;

use dltop_trace::Phase;

pub(crate) type Site = &'static Location<'static>;

#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub records_gradients: bool,
    pub phase: Phase,
    /// The line to blame in place of the caller's, for work that the runtime does on its behalf.
    pub site: Option<Site>,
    /// The call whose gradient is being computed.
    pub forward: Option<u64>,
}

thread_local! {
    static CURRENT: Cell<Context> = const {
        Cell::new(Context {
            records_gradients: true,
            phase: Phase::Forward,
            site: None,
            forward: None,
        })
    };
}

impl Context {
    #[inline]
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Runs `body` in this context, and restores the former one even after a panic.
    #[inline]
    pub fn run<T>(self, body: impl FnOnce() -> T) -> T {
        struct Restore(Context);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        body()
    }
}

/// The line of the program that the current work belongs to.
#[inline]
#[track_caller]
pub(crate) fn site() -> Site {
    CURRENT.get().site.unwrap_or(Location::caller())
}

/// Runs `body` with all its work charged to `site`.
#[inline]
pub(crate) fn at<T>(site: Site, body: impl FnOnce() -> T) -> T {
    Context { site: Some(site), ..Context::current() }.run(body)
}

/// Runs `body` as a part of the step that records no gradients, charged to `site`.
pub(crate) fn in_phase<T>(phase: Phase, site: Site, body: impl FnOnce() -> T) -> T {
    Context { records_gradients: false, phase, site: Some(site), forward: None }.run(body)
}

/// Runs `body` without recording gradients on this thread, for inference.
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    Context { records_gradients: false, ..Context::current() }.run(body)
}
