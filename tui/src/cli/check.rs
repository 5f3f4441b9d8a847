//! The arguments of `dltop check`.

use std::path::PathBuf;

use clap::Args;
use dltop_gate::{Budget, Measure, TestPattern};

use super::{Configuration, Format, Input, Recording};

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub recording: Recording,
    /// Fail only on waste that is new, or worse than in this baseline
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Accept this run's waste, by writing it to this file
    #[arg(long, value_name = "FILE", conflicts_with = "baseline")]
    pub write_baseline: Option<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    #[command(flatten)]
    pub configuration: Configuration,
    #[command(flatten)]
    pub ignored: IgnoredTests,
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub thresholds: Thresholds,
}

#[derive(Args)]
pub struct IgnoredTests {
    /// Leave out the tests of this name, such as `test_model.py::test_twice` or `::test_det*`
    #[arg(long = "ignore-test", value_name = "PATTERN", value_parser = TestPattern::parse)]
    pub patterns: Vec<TestPattern>,
}

#[derive(Args)]
#[command(next_help_heading = "Thresholds")]
pub struct Thresholds {
    /// Redundant ops per step
    #[arg(long, value_name = "[RULE=]N", value_parser = budget(Measure::RedundantOps), allow_hyphen_values = true)]
    max_redundant_ops: Vec<Budget>,
    /// The share of ops that are redundant, from 0 to 1
    #[arg(long, value_name = "[RULE=]R", value_parser = budget(Measure::RedundantRatio), allow_hyphen_values = true)]
    max_redundant_ratio: Vec<Budget>,
    /// The share of all output bytes that redundant ops produce
    #[arg(long, value_name = "[RULE=]R", value_parser = budget(Measure::RedundantBytesRatio), allow_hyphen_values = true)]
    max_redundant_bytes_ratio: Vec<Budget>,
    /// The share of a step's time that is wasted, which varies from run to run
    #[arg(long, value_name = "[RULE=]R", value_parser = budget(Measure::WastedShare), allow_hyphen_values = true)]
    max_wasted_share: Vec<Budget>,
    /// Blocks of tensor memory allocated from the system per step
    #[arg(long, value_name = "N", value_parser = budget(Measure::Allocations), allow_hyphen_values = true)]
    max_allocations: Vec<Budget>,
    /// Bytes allocated from the system per step, such as 512MiB
    #[arg(long, value_name = "SIZE", value_parser = budget(Measure::AllocatedBytes), allow_hyphen_values = true)]
    max_allocated_bytes: Vec<Budget>,
    /// The peak memory that tensors hold
    #[arg(long, value_name = "SIZE", value_parser = budget(Measure::PeakBytes), allow_hyphen_values = true)]
    max_peak_bytes: Vec<Budget>,
    /// Fail on any finding of this rule
    #[arg(long, value_name = "RULE", value_parser = budget(Measure::Findings), value_delimiter = ',')]
    deny: Vec<Budget>,
}

impl Thresholds {
    pub fn budgets(&self) -> impl Iterator<Item = Budget> {
        let finding_budgets = [
            &self.max_redundant_ops,
            &self.max_redundant_ratio,
            &self.max_redundant_bytes_ratio,
            &self.max_wasted_share,
            &self.deny,
        ];
        let memory_budgets =
            [&self.max_allocations, &self.max_allocated_bytes, &self.max_peak_bytes];
        finding_budgets.into_iter().chain(memory_budgets).flatten().copied()
    }
}

fn budget(measure: Measure) -> impl Fn(&str) -> Result<Budget, String> + Clone {
    move |text| Budget::parse(measure, text)
}
