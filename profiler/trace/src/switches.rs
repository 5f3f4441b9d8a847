//! How a viewer reaches a runtime's optimisations. Events go one way, so this is the way back.

use std::sync::OnceLock;

/// Optimisations that can be switched while their program runs.
pub trait Switches: Sync {
    /// The name of each, and whether it is on.
    fn states(&self) -> Vec<(&'static str, bool)>;

    /// Applies a setting, written as for `DLTOP_OPTIMIZE`. The error is a sentence for the user.
    fn apply(&self, setting: &str) -> Result<(), String>;
}

static OFFERED: OnceLock<&'static dyn Switches> = OnceLock::new();

/// Lets viewers switch these. A process has one set: the first that is offered.
pub fn offer(switches: &'static dyn Switches) {
    OFFERED.get_or_init(|| switches);
}

/// What this process offers.
pub fn offered() -> Option<&'static dyn Switches> {
    OFFERED.get().copied()
}
