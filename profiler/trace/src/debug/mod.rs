//! The protocol between a debugger and a watched process. See `docs/debugger.md`.

mod breakpoint;
mod hits;
pub mod inspection;
mod messages;

pub use breakpoint::{Breakpoint, OpFacts, ParseBreakpointError};
pub use hits::BreakpointTracker;
pub use messages::*;

/// Holds the breakpoints of a program that dltop starts, one to a line.
pub const BREAK_VARIABLE: &str = "DLTOP_BREAK";

/// When set to `nan`, a program that dltop starts records the statistics of its tensors.
pub const WATCH_VARIABLE: &str = "DLTOP_WATCH";
