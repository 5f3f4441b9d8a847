//! Checks a run against its budgets.

use std::collections::BTreeSet;
use std::sync::Arc;

use dltop_analysis::{Finding, Needs, Rule};

use crate::evidence::{is_found, objections_to, was_recorded_for};
use crate::reading::readings;
use crate::{Budget, Measure, Reading, Review};

/// What the gate decides.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verdict {
    /// The budgets that applied.
    pub budgets: Vec<Budget>,
    /// Whether they are the defaults.
    pub by_default: bool,
    /// Each budget for each rank: in every test that fails it, or else where it is worst. There are
    /// none if there is an objection.
    pub readings: Vec<Reading>,
    /// Why the evidence allows no verdict, a clause each.
    pub objections: Vec<String>,
    /// The rules whose findings count against a failed budget, each with the test.
    failed: BTreeSet<(Rule, Option<Arc<str>>)>,
}

impl Verdict {
    /// The exit status of `dltop check`.
    pub fn status(&self) -> u8 {
        if self.objections.is_empty() {
            u8::from(!self.readings.iter().all(Reading::passes))
        } else {
            3
        }
    }

    /// Whether a finding counts against a budget that has failed, in one of its tests if it has any.
    pub fn is_failed_by(&self, finding: &Finding) -> bool {
        let tests = finding.tests.iter().cloned().map(Some);
        let mut scopes = tests.chain(finding.tests.is_empty().then_some(None));
        !(self.by_default && finding.is_inside_the_framework)
            && scopes.any(|test| self.failed.contains(&(finding.rule, test)))
    }

    /// The tests that fail any budget.
    pub fn failed_tests(&self) -> BTreeSet<&str> {
        let failed = self.readings.iter().filter(|reading| !reading.passes());
        failed.filter_map(|reading| reading.test.as_deref()).collect()
    }
}

/// Checks each rank and each test of a run against each budget. The run's analysis must have kept its
/// full profile for the budgets on memory to blame any line.
pub fn evaluate(review: &Review<'_>, budgets: &[Budget]) -> Verdict {
    let mut verdict = Verdict { budgets: budgets.to_vec(), ..Verdict::default() };
    if review.baseline.is_some() && !budgets.iter().any(|budget| budget.measure.is_of_findings()) {
        verdict.budgets.push(Budget::new(Measure::RedundantOps, None, 0.0));
        let is_found = |rule: &Rule| review.entries.iter().any(|entry| entry.finding.rule == *rule);
        let others = Rule::all().filter(|rule| !rule.finds_repeats() && !rule.needs(Needs::CLOCK));
        verdict.budgets.extend(others.filter(is_found).map(Budget::deny));
    } else if budgets.is_empty() {
        verdict.budgets = Budget::DEFAULTS.to_vec();
        verdict.by_default = true;
        let faults = Rule::all().filter(|&it| {
            let was_asked_for = it.needs(Needs::STATISTICS) && was_recorded_for(it, review.summary);
            it.is_fault()
                && !it.needs(Needs::CLOCK)
                && (was_asked_for || is_found(it, review.summary))
        });
        verdict.budgets.extend(faults.map(Budget::deny));
    }
    verdict.budgets.sort_by_key(|budget| (budget.measure, budget.rule));
    verdict.objections = objections_to(review, &verdict.budgets);
    if verdict.objections.is_empty() {
        verdict.readings = readings(review, &verdict.budgets);
    } else {
        // A job that hangs is killed or fails, so its hang must be evidence enough.
        let is_of_hangs = |it: &Budget| it.rule.is_some_and(|rule| rule.name() == "hang");
        let of_hangs = Vec::from_iter(verdict.budgets.iter().copied().filter(is_of_hangs));
        let found = readings(review, &of_hangs);
        if !found.iter().all(Reading::passes) {
            verdict = Verdict { budgets: of_hangs, readings: found, ..Verdict::default() };
        }
    }
    for reading in verdict.readings.iter().filter(|reading| !reading.passes()) {
        let rules = Rule::all().filter(|&rule| reading.budget.counts(rule));
        verdict.failed.extend(rules.map(|rule| (rule, reading.test.clone())));
    }
    verdict
}
