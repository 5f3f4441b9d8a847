//! What can be limited.

use std::fmt;

use dltop_analysis::{Finding, Needs, Rule, text};
use dltop_trace::quantity;

use crate::rule_named;

/// Something that a budget can limit. Only [`Measure::WastedShare`] depends on a clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Measure {
    /// Redundant ops per step.
    RedundantOps,
    /// The share of ops that are redundant.
    RedundantRatio,
    /// The share of the bytes of all results that redundant ops make.
    RedundantBytesRatio,
    /// The share of a step's time that findings account for.
    WastedShare,
    /// Blocks allocated from the system per step.
    Allocations,
    /// The size of those blocks.
    AllocatedBytes,
    /// The peak memory of tensors.
    PeakBytes,
    /// The number of findings, which `deny` limits to none.
    Findings,
}

impl Measure {
    /// Those that have a threshold of their own.
    pub const LIMITED: &[Self] = &[
        Self::RedundantOps,
        Self::RedundantRatio,
        Self::RedundantBytesRatio,
        Self::WastedShare,
        Self::Allocations,
        Self::AllocatedBytes,
        Self::PeakBytes,
    ];

    /// The name of its flag, and of its key in a configuration.
    pub fn threshold(self) -> &'static str {
        match self {
            Self::RedundantOps => "max-redundant-ops",
            Self::RedundantRatio => "max-redundant-ratio",
            Self::RedundantBytesRatio => "max-redundant-bytes-ratio",
            Self::WastedShare => "max-wasted-share",
            Self::Allocations => "max-allocations",
            Self::AllocatedBytes => "max-allocated-bytes",
            Self::PeakBytes => "max-peak-bytes",
            Self::Findings => "deny",
        }
    }

    /// Whether it is made up of findings, so that it can be limited for one rule.
    pub fn is_of_findings(self) -> bool {
        !matches!(self, Self::Allocations | Self::AllocatedBytes | Self::PeakBytes)
    }

    /// A value of it: `11`, `2.1 MiB`, `4.0%`.
    pub fn amount(self, value: f64) -> String {
        match self {
            Self::RedundantOps | Self::Allocations | Self::Findings => text::count(value),
            Self::AllocatedBytes | Self::PeakBytes => text::bytes(value),
            _ => text::percent(value),
        }
    }

    /// What it counts.
    pub fn name(self) -> &'static str {
        match self {
            Self::RedundantOps => "redundant ops per step",
            Self::RedundantRatio => "redundant share of ops",
            Self::RedundantBytesRatio => "redundant share of result bytes",
            Self::WastedShare => "wasted share of time",
            Self::Allocations => "allocations per step",
            Self::AllocatedBytes => "bytes allocated per step",
            Self::PeakBytes => "peak memory",
            Self::Findings => "findings",
        }
    }

    /// Reads a limit for it.
    pub fn limit(self, text: &str) -> Result<f64, String> {
        match self {
            Self::RedundantOps | Self::Allocations | Self::Findings => quantity::count(text),
            Self::AllocatedBytes | Self::PeakBytes => quantity::size(text),
            _ => quantity::share(text),
        }
    }
}

/// The maximum of a [`Measure`] that a run may have.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Budget {
    /// What is limited.
    pub measure: Measure,
    /// The one rule whose findings count, if not all do.
    pub rule: Option<Rule>,
    /// The greatest value that passes.
    pub limit: f64,
    /// Whether it applies only because no other was given.
    is_default: bool,
}

impl Budget {
    /// What applies when there is neither a budget nor a baseline.
    pub const DEFAULTS: &[Self] = &[
        Self { is_default: true, ..Self::new(Measure::RedundantRatio, None, 0.1) },
        Self { is_default: true, ..Self::new(Measure::RedundantBytesRatio, None, 0.02) },
    ];

    /// A budget.
    pub const fn new(measure: Measure, rule: Option<Rule>, limit: f64) -> Self {
        Self { measure, rule, limit, is_default: false }
    }

    /// A budget that allows no finding of a rule.
    pub const fn deny(rule: Rule) -> Self {
        Self::new(Measure::Findings, Some(rule), 0.0)
    }

    /// Whether findings of `rule` count against it.
    pub fn counts(&self, rule: Rule) -> bool {
        match self.rule {
            Some(only) => only == rule,
            None if self.measure == Measure::WastedShare => rule.claims_a_saving(),
            None => self.measure.is_of_findings() && rule.finds_repeats(),
        }
    }

    /// Whether a finding counts against it. By default, what the user cannot change does not.
    pub fn counts_finding(&self, finding: &Finding) -> bool {
        self.counts(finding.rule) && !(self.is_default && finding.is_inside_the_framework)
    }

    /// Whether it is for one rule, and that rule needs this of a run.
    pub fn needs(&self, needs: Needs) -> bool {
        self.rule.is_some_and(|rule| rule.needs(needs))
    }

    /// Reads a flag's value: a limit, `RULE=LIMIT`, or for `deny` a rule.
    pub fn parse(measure: Measure, text: &str) -> Result<Self, String> {
        match text.split_once('=') {
            _ if measure == Measure::Findings => Ok(Self::deny(rule_named(text.trim())?)),
            Some((rule, limit)) if measure.is_of_findings() => {
                Ok(Self::new(measure, Some(rule_named(rule.trim())?), measure.limit(limit)?))
            }
            _ => Ok(Self::new(measure, None, measure.limit(text)?)),
        }
    }
}

/// As the flag that sets it, without the dashes.
impl fmt::Display for Budget {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threshold = self.measure.threshold();
        let limit = self.limit;
        match self.rule.map(Rule::name) {
            Some(rule) if self.measure == Measure::Findings => write!(out, "{threshold} {rule}"),
            Some(rule) => write!(out, "{threshold} {rule}={limit}"),
            None => write!(out, "{threshold} {limit}"),
        }
    }
}
