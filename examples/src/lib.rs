//! Training programs on the dltop runtime, each in a wasteful and a mended form.

mod attention;

use std::error::Error;

/// How to run a [`Demo`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// How many steps to train for. With none, it trains until it is killed.
    pub steps: Option<u64>,
    /// Runs the mended form, which does no redundant work.
    pub fixed: bool,
}

/// Why a [`Demo`] stopped early.
pub type Failure = Box<dyn Error + Send + Sync>;

/// One example program.
#[derive(Clone, Copy, Debug)]
pub struct Demo {
    /// Its name on the command line.
    pub name: &'static str,
    /// One line on what it does and what it wastes.
    pub about: &'static str,
    /// The path of its source, as `Location::caller` gives it.
    pub file: &'static str,
    /// The text of that file.
    pub source: &'static str,
    /// Trains, printing its progress. The last line holds the final loss.
    pub train: fn(&Options) -> Result<(), Failure>,
}

/// Every example. The first is the default.
pub static DEMOS: &[Demo] = &[Demo {
    name: "attention",
    about: "An encoder-decoder learns to sort, and projects its keys anew for every output token",
    file: attention::FILE,
    source: include_str!("attention.rs"),
    train: attention::train,
}];
