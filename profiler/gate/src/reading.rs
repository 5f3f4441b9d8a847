//! Measures each test and each process against the budgets.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_analysis::{Finding, Place};

use crate::evidence::checked_processes;
use crate::scope::Scope;
use crate::{Budget, Measure, Review, memory};

const MAX_BLAMED: usize = 5;
/// Finding the lines that use a test's memory takes time in proportion to the whole suite. So past
/// this many tests for one budget, a test's own line stands for them.
const MAX_TESTS_BLAMED_BY_LINE: usize = 20;

/// A line's part in a [`Reading`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Blame {
    /// The line.
    pub place: Place,
    /// Its part. For peak memory, what all tensors held while it ran.
    pub value: f64,
}

/// A budget against one process, or one test.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reading {
    /// The budget.
    pub budget: Budget,
    /// What was measured.
    pub value: f64,
    /// The baseline's figure, where that is above the limit and so takes its place.
    pub known: Option<f64>,
    /// The process.
    pub pid: u32,
    /// Its rank.
    pub rank: Option<u32>,
    /// The test. A reading that passes is that of the worst one.
    pub test: Option<Arc<str>>,
    /// The lines with the greatest parts, greatest first.
    pub blame: Vec<Blame>,
    /// If a test fails, its findings that count against the budget, with its own figures.
    pub findings: Vec<Finding>,
}

impl Reading {
    /// Whether the process keeps to the budget.
    pub fn passes(&self) -> bool {
        // Sums of means are off in their last bits, which must not fail a run that is at its limit.
        self.value <= self.known.unwrap_or(self.budget.limit) * (1.0 + 1e-12)
    }
}

/// For each budget and rank, the readings that fail, the worst first, or else the worst that passes.
pub(crate) fn readings(review: &Review<'_>, budgets: &[Budget]) -> Vec<Reading> {
    let summary = review.summary;
    let checked: Vec<_> = checked_processes(summary).map(|process| process.stream).collect();
    let scopes: Vec<_> = summary.processes.iter().flat_map(Scope::all_of).collect();
    let mut worst = BTreeMap::<_, BTreeMap<_, (Reading, &Scope<'_>)>>::new();
    for scope in &scopes {
        let process = scope.process;
        let is_checked = checked.contains(&process.stream);
        let counted = review.counted(scope);
        // A denied rule is denied in a data loader's workers too.
        let applies = |budget: &Budget| match budget.measure {
            Measure::Findings => is_checked || !counted.is_empty(),
            // A worker with no steps would have its whole life's allocations count as one step's.
            Measure::Allocations | Measure::AllocatedBytes if process.role.is_worker() => {
                is_checked && (process.steps > 0 || summary.steps() == 0)
            }
            _ => is_checked,
        };
        for (position, &budget) in budgets.iter().enumerate().filter(|(_, budget)| applies(budget))
        {
            let reading = read(review, scope, budget, &counted);
            let by_test = worst.entry((position, process.rank)).or_default();
            if by_test.get(&scope.test).is_none_or(|(other, _)| other.value < reading.value) {
                by_test.insert(scope.test, (reading, scope));
            }
        }
    }
    worst.into_values().flat_map(|by_test| select(by_test.into_values().collect())).collect()
}

/// Picks from one budget's readings, and gives those their lines.
fn select(mut readings: Vec<(Reading, &Scope<'_>)>) -> Vec<Reading> {
    readings.sort_by(|(a, _), (b, _)| b.value.total_cmp(&a.value));
    let failed = readings.iter().take_while(|(reading, _)| !reading.passes()).count();
    readings.truncate(failed.max(1));
    let finish = |(place, (mut reading, scope)): (usize, (Reading, &Scope<'_>))| {
        let measure = reading.budget.measure;
        if reading.value == 0.0 {
            reading.test = None;
        } else if !measure.is_of_findings() {
            reading.blame = memory::blame(scope, measure, place < MAX_TESTS_BLAMED_BY_LINE);
        }
        reading.blame.retain(|each| each.value > 0.0);
        reading.blame.sort_by(|a, b| {
            b.value.total_cmp(&a.value).then_with(|| line(&a.place).cmp(&line(&b.place)))
        });
        reading.blame.truncate(MAX_BLAMED);
        reading
    };
    readings.into_iter().enumerate().map(finish).collect()
}

fn read(
    review: &Review<'_>,
    scope: &Scope<'_>,
    budget: Budget,
    counted: &[(&Finding, f64)],
) -> Reading {
    let (value, blame) = match budget.measure.is_of_findings() {
        true => of_findings(scope, budget, counted),
        false if review.is_exempt(scope) => Default::default(),
        false => (memory::figure(scope, budget.measure), Vec::new()),
    };
    let known = review.baseline.and_then(|baseline| baseline.memory.get(&budget.measure)).copied();
    let mut reading = Reading {
        budget,
        value,
        known: known.filter(|known| *known > budget.limit),
        pid: scope.process.pid,
        rank: scope.process.rank,
        test: scope.test.cloned(),
        blame,
        findings: Vec::new(),
    };
    if reading.test.is_some() && !reading.passes() {
        let causes = counted.iter().filter(|(finding, _)| budget.counts_finding(finding));
        reading.findings = causes.map(|&(finding, _)| finding.clone()).collect();
    }
    reading
}

fn of_findings(
    scope: &Scope<'_>,
    budget: Budget,
    counted: &[(&Finding, f64)],
) -> (f64, Vec<Blame>) {
    let blame = |&(finding, share): &(&Finding, f64)| {
        let steps = scope.steps_of(finding);
        let of_all = |part: f64, total: u64| part / steps.per_step(total.max(1));
        let value = match budget.measure {
            Measure::RedundantRatio => {
                of_all(finding.redundant_ops * share, steps.figures.working_ops)
            }
            Measure::RedundantBytesRatio => {
                of_all(finding.redundant_bytes * share, steps.figures.result_bytes)
            }
            Measure::WastedShare => finding.share * share,
            Measure::Findings => 1.0,
            _ => finding.redundant_ops * share,
        };
        // By count and not by time, so that every run blames the same line.
        let sites = finding.sites.iter();
        let worst = sites.max_by(|a, b| {
            a.max_redundant_ops.cmp(&b.max_redundant_ops).then(line(&b.place).cmp(&line(&a.place)))
        });
        Blame { place: worst.unwrap_or(finding.site()).place.clone(), value }
    };
    let of_rule = counted.iter().filter(|(finding, _)| budget.counts_finding(finding));
    // Each step loop is checked alone, or a long validation loop would water a training step down.
    let is_per_step = !matches!(budget.measure, Measure::Findings | Measure::WastedShare);
    let mut by_loop = BTreeMap::<_, Vec<Blame>>::new();
    for each in of_rule {
        by_loop.entry(each.0.activity.filter(|_| is_per_step)).or_default().push(blame(each));
    }
    let sums =
        by_loop.into_values().map(|all| (all.iter().map(|each| each.value).sum::<f64>(), all));
    sums.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
}

pub(crate) fn line(place: &Place) -> (&str, u32) {
    (&place.file, place.line)
}
