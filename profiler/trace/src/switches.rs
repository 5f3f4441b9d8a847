//! How a viewer reaches a runtime's optimisations. Events only flow out of the runtime, so this is
//! the channel back in.

use std::sync::OnceLock;

/// Optimisations that can be switched while their program runs.
pub trait Switches: Sync {
    /// The name of each, and whether it is on.
    fn states(&self) -> Vec<(&'static str, bool)>;

    /// Applies a setting, written as for `DLTOP_OPTIMIZE`. The error is a sentence for the user.
    fn apply(&self, setting: &str) -> Result<(), String>;
}

static OFFERED: OnceLock<&'static dyn Switches> = OnceLock::new();

/// Registers the optimisations that viewers can switch. Only the first call has an effect.
pub fn offer(switches: &'static dyn Switches) {
    OFFERED.get_or_init(|| switches);
}

/// The optimisations that [`offer`] registered.
pub fn offered() -> Option<&'static dyn Switches> {
    OFFERED.get().copied()
}
