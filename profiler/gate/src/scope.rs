//! The parts of a process that are judged alone: each test, and all that lies outside its tests.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_analysis::{Activity, Finding, ProcessSummary, StepLoop};

/// One test, or the rest of a process.
pub(crate) struct Scope<'a> {
    pub process: &'a ProcessSummary,
    pub test: Option<&'a Arc<str>>,
    /// The activities whose steps the rules have judged.
    pub activities: Vec<&'a Activity>,
    pub findings: Vec<&'a Finding>,
    /// Whether the process has no tests, so that its own figures are this scope's.
    pub is_whole: bool,
}

impl<'a> Scope<'a> {
    /// A process's scopes, in the order of their names.
    pub fn all_of(process: &'a ProcessSummary) -> impl Iterator<Item = Self> {
        let is_whole = !runs_tests(process);
        let empty =
            |test| Self { process, test, activities: Vec::new(), findings: Vec::new(), is_whole };
        let mut scopes = BTreeMap::from_iter(is_whole.then(|| (None, empty(None))));
        for activity in process.activities.iter().filter(|activity| activity.is_judged) {
            let test = activity.test.as_ref();
            scopes.entry(test).or_insert_with(|| empty(test)).activities.push(activity);
        }
        for finding in &process.findings {
            let test = finding.tests.first();
            scopes.entry(test).or_insert_with(|| empty(test)).findings.push(finding);
        }
        scopes.into_values()
    }

    /// The steps that a finding's amounts are means over.
    pub fn steps_of(&self, finding: &Finding) -> StepLoop {
        if self.is_whole {
            return self.process.measured_of(finding.activity);
        }
        let is_its_own = |it: &&&Activity| finding.activity.is_none_or(|id| id == it.id);
        let mut sum = StepLoop::default();
        for activity in self.activities.iter().filter(is_its_own) {
            sum.steps += activity.measured.steps;
            sum.figures.add(&activity.measured.figures);
        }
        sum
    }
}

/// Whether a process is a test runner, or one of its workers.
pub(crate) fn runs_tests(process: &ProcessSummary) -> bool {
    process.activities.iter().any(|activity| activity.test.is_some())
}
