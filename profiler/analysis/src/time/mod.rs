//! Accounts for every moment of the steps, from samples of Python's stacks.
//!
//! `threads` gives each sample to the step that it fell in, `tally` adds those up for each activity,
//! and an [`Account`] is that sum scaled to the time on the clock.

mod account;
mod kinds;
mod tally;
mod threads;

pub(crate) use account::is_the_loaders;
pub use account::{Account, Entry, Excess, LineTime, SampledStack, SlowestStep};
pub use kinds::{KINDS, STATES, kind_key, kind_name, state_key, what};
pub(crate) use tally::Tallies;
pub(crate) use threads::{Slot, Threads};
