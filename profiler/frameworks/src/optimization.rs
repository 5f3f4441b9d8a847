//! The optimisations of dltop's own runtime.

use serde::Serialize;

/// An optimisation of the runtime, which absorbs one kind of waste.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Optimization {
    /// Returns the earlier result of a repeated op.
    Cache,
    /// Reuses freed memory.
    Pool,
    /// Runs a chain of elementwise ops as one pass.
    Fusion,
    /// Builds each plan once.
    Plans,
    /// Loads each resource once in a process, on its first use.
    WarmUp,
}

impl Optimization {
    /// Its name in a sentence: `the plan cache`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cache => "the operation cache",
            Self::Pool => "the pool",
            Self::Fusion => "fusion",
            Self::Plans => "the plan cache",
            Self::WarmUp => "warm-up once",
        }
    }

    /// What turns it on: `` `plans` in DLTOP_OPTIMIZE ``.
    pub fn switch(self) -> String {
        let switch = match self {
            Self::Cache => "cache",
            Self::Pool => "pool",
            Self::Fusion => "fusion",
            Self::Plans => "plans",
            Self::WarmUp => "warm-up",
        };
        format!("`{switch}` in DLTOP_OPTIMIZE")
    }
}
