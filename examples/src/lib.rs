//! Training programs on the dltop runtime, each in a wasteful and a fixed version.

mod attention;
mod batched_inverse;
mod beam_search;
mod elementwise;
mod nan;
mod progress;
mod softmax;
mod transformer;
mod warm_up;

use std::error::Error;
use std::path::PathBuf;

/// How to run a [`Demo`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// How many steps to train for. With none, it trains until it is killed.
    pub steps: Option<u64>,
    /// Runs the fixed version, which does no redundant work.
    pub fixed: bool,
    /// The file that `transformer` learns from, in place of its own few lines.
    pub text: Option<PathBuf>,
    /// Gives `warm-up` worker processes in place of threads.
    pub processes: bool,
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
    /// Trains, printing its progress. The last line holds the final loss or checksum.
    pub train: fn(&Options) -> Result<(), Failure>,
}

macro_rules! demo {
    ($name:literal, $module:ident, $about:literal) => {
        Demo {
            name: $name,
            about: $about,
            file: $module::FILE,
            source: include_str!(concat!(stringify!($module), ".rs")),
            train: $module::train,
        }
    };
}

/// Every example. The first is the default.
pub static DEMOS: &[Demo] = &[
    demo!(
        "attention",
        attention,
        "An encoder-decoder learns to sort, and projects its keys anew for every output token"
    ),
    demo!("beam-search", beam_search, "A beam search replays every prefix from its start"),
    demo!(
        "batched-inverse",
        batched_inverse,
        "Matrices are inverted one by one, each with a workspace of its own"
    ),
    demo!(
        "elementwise",
        elementwise,
        "`a = a * b + c` in a loop allocates new memory for every op"
    ),
    demo!("softmax", softmax, "Many small softmaxes of one shape are each planned anew"),
    demo!("warm-up", warm_up, "A data pipeline loads its vocabulary again in every epoch"),
    demo!(
        "transformer",
        transformer,
        "A character model learns a text, and encodes its positions anew in every step"
    ),
    demo!("nan", nan, "A softmax written by hand overflows as its temperature falls"),
];
