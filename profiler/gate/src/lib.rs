//! The CI gate: which findings count, and whether a run keeps to its budgets.
//!
//! [`Settings`] come from a file and from flags. A [`Review`] compares a run's findings with its
//! suppressions and its [`Baseline`], and [`evaluate`] turns that into a [`Verdict`].

mod baseline;
mod budget;
mod definition;
mod document;
mod evidence;
mod memory;
mod project;
mod reading;
mod review;
mod scope;
mod settings;
mod sites;
mod spelling;
mod suppression;
mod test_pattern;
mod verdict;

pub use baseline::Baseline;
pub use budget::{Budget, Measure};
pub use document::Error;
pub use project::{LineKey, Project};
pub use reading::{Blame, Reading};
pub use review::{Entry, Fixed, Review, Standing};
pub use settings::Settings;
pub use sites::measured_sites;
pub use spelling::rule_named;
pub use suppression::{Warning, drop_suppressed};
pub use test_pattern::TestPattern;
pub use verdict::{Verdict, evaluate};
