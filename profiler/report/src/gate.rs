//! The CI gate: budgets, and whether a run keeps to them.

use dltop_analysis::{ProcessSummary, Summary, text};
use dltop_trace::{Outcome, Role, Sees};

/// Something that a budget can limit. None depends on a clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Measure {
    /// Redundant ops per step.
    RedundantOps,
    /// The share of ops that are redundant.
    RedundantRatio,
}

impl Measure {
    /// The name of its threshold, as the flag has it.
    pub fn threshold(self) -> &'static str {
        match self {
            Self::RedundantOps => "max-redundant-ops",
            Self::RedundantRatio => "max-redundant-ratio",
        }
    }

    /// A value of it, with its unit.
    pub fn describe(self, value: f64) -> String {
        match self {
            Self::RedundantOps => format!("{} redundant ops per step", text::count(value)),
            Self::RedundantRatio => format!("{} of ops are redundant", text::percent(value)),
        }
    }

    fn of(self, process: &ProcessSummary) -> f64 {
        match self {
            Self::RedundantOps => process.per_step(process.measured.redundant_ops),
            Self::RedundantRatio => process.redundant_ratio(),
        }
    }
}

/// The most that a run may have of a [`Measure`].
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// What is limited.
    pub measure: Measure,
    /// The greatest value that passes.
    pub limit: f64,
}

impl Budget {
    /// What applies when no budget is given.
    pub const DEFAULTS: &[Self] = &[Self { measure: Measure::RedundantRatio, limit: 0.05 }];
}

/// A budget against the process that does worst by it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Reading {
    /// The budget.
    pub budget: Budget,
    /// What was measured.
    pub value: f64,
    /// The process that it was measured in.
    pub pid: u32,
    /// That process's rank.
    pub rank: Option<u32>,
}

impl Reading {
    /// Whether the run keeps to the budget.
    pub fn passes(&self) -> bool {
        self.value <= self.budget.limit
    }
}

/// What the gate decides.
#[derive(Clone, Debug)]
pub enum Verdict {
    /// There is a reading for every budget.
    Reached(Vec<Reading>),
    /// The evidence allows none, for these reasons.
    None(Vec<String>),
}

impl Verdict {
    /// The exit status of `dltop check`.
    pub fn status(&self) -> u8 {
        match self {
            Self::Reached(readings) => u8::from(!readings.iter().all(Reading::passes)),
            Self::None(_) => 3,
        }
    }
}

/// Holds each process that runs the model to each budget.
pub fn judge(summary: &Summary, budgets: &[Budget]) -> Verdict {
    let is_judged =
        |process: &&ProcessSummary| process.role == Role::Main && process.measured.working_ops > 0;
    let judged: Vec<_> = summary.processes.iter().filter(is_judged).collect();
    let mut reasons = summary.flaws.clone();
    match summary.end.as_ref().map(|end| (end.outcome, end.code)) {
        Some((Outcome::Exited, code)) if code != 0 => {
            reasons.push(format!("the command exited with status {code}"))
        }
        Some((Outcome::Signalled, code)) => {
            reasons.push(format!("signal {code} ended the command"))
        }
        _ => {}
    }
    if judged.is_empty() {
        reasons.push("no ops were seen".to_owned());
    } else if judged.iter().any(|process| !process.sees.contains(Sees::IDENTITY)) {
        reasons.push("the trace does not say which tensors are equal".to_owned());
    }
    if !reasons.is_empty() {
        return Verdict::None(reasons);
    }
    let worst = |&budget: &Budget| {
        let read = |process: &&ProcessSummary| Reading {
            budget,
            value: budget.measure.of(process),
            pid: process.pid,
            rank: process.rank,
        };
        judged.iter().map(read).max_by(|a, b| a.value.total_cmp(&b.value))
    };
    Verdict::Reached(budgets.iter().filter_map(worst).collect())
}
