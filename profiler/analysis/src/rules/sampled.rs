//! What the rules that read samples of Python's stacks have in common.

use dltop_trace::Capabilities;

use super::{FindingBuilder, Rule, TOO_FEW_STEPS};
use crate::finding::Details;
use crate::time::{Account, Entry, LineTime, SampledStack};
use crate::{Activity, Evidence, Finding, Place, Site};

/// A finding names this many lines at most, each with a tenth of the time of its first.
const MAX_SITES: usize = 4;
/// With fewer effective samples, a share is too rough to make a finding of.
const MIN_SAMPLES: f64 = 6.0;

/// Some of an activity's time, which may become a finding.
pub(super) struct Suspect<'a> {
    pub account: &'a Account,
    /// The longest first.
    pub entries: Vec<&'a Entry>,
}

impl<'a> Suspect<'a> {
    pub fn new(account: &'a Account, is_wanted: impl Fn(&Entry) -> bool) -> Self {
        Self { account, entries: account.entries.iter().filter(|it| is_wanted(it)).collect() }
    }

    pub fn time_ns(&self) -> f64 {
        self.entries.iter().fold(0.0, |sum, entry| sum + entry.time_ns)
    }

    pub fn share(&self) -> f64 {
        self.account.share(self.time_ns())
    }

    pub fn samples(&self) -> u64 {
        self.entries.iter().map(|entry| entry.samples).sum()
    }

    pub fn is_seen_well(&self) -> bool {
        Entry::effective_samples(self.entries.iter().copied()) >= MIN_SAMPLES
    }

    /// Whether it was seen often, and in steps that lie apart. One stall is no habit.
    pub fn recurs(&self) -> bool {
        let first = self.entries.iter().map(|entry| entry.steps[0]).min();
        let last = self.entries.iter().map(|entry| entry.steps[1]).max();
        self.is_seen_well() && first.zip(last).is_some_and(|(first, last)| last - first >= 2)
    }

    /// Its innermost lines outside the framework, the longest first.
    pub fn lines(&self) -> Vec<LineTime<'a>> {
        LineTime::group(self.entries.iter().copied(), SampledStack::line)
    }
}

impl<'a> FindingBuilder<'a> {
    /// The findings of each activity that has samples. One that several have is listed once.
    pub(super) fn of_each_account(
        &mut self,
        rule: Rule,
        find: impl Fn(&Self, &'a Activity, &'a Account) -> Vec<Finding>,
    ) -> Vec<Finding> {
        let accounts = self.activities.iter().filter_map(|it| Some((it, it.time.as_deref()?)));
        if !self.scale.capabilities.contains(Capabilities::SAMPLES) {
            self.unchecked.push((rule, "the trace has no samples of Python's stacks"));
        } else if accounts.clone().all(|(_, account)| account.steps < 3) {
            self.unchecked.push((rule, TOO_FEW_STEPS));
        }
        let mut all: Vec<_> = accounts.flat_map(|(it, account)| find(self, it, account)).collect();
        all.sort_by(|a, b| b.share.total_cmp(&a.share));
        let mut findings = Vec::<Finding>::new();
        for finding in all {
            let is_elsewhere =
                |it: &&mut Finding| it.is_like(&finding) && it.activity != finding.activity;
            match findings.iter_mut().find(is_elsewhere) {
                Some(known) => {
                    known.share += finding.share;
                    known.activities.extend(finding.activity);
                }
                None => findings.push(finding),
            }
        }
        findings
    }

    /// A finding at a suspect's costliest lines, with all its time.
    pub(super) fn sampled_finding(
        &self,
        rule: Rule,
        activity: &Activity,
        suspect: &Suspect<'_>,
        details: impl Details,
    ) -> Option<Finding> {
        let lines = suspect.lines();
        let first = lines.first()?;
        let named = lines.iter().take(MAX_SITES).filter(|it| it.time_ns * 10.0 >= first.time_ns);
        let sites = named.map(|line| site(line.place.clone())).collect();
        let stack = first.entries[0].stack.frames.clone();
        let evidence = Evidence::new(suspect.account.steps, details);
        let finding =
            Finding::new(rule, evidence, sites, stack, self.scale.pid, self.scale.capabilities);
        Some(self.with_time(finding, activity, suspect))
    }

    /// Gives a finding the time of a suspect.
    pub(super) fn with_time(
        &self,
        finding: Finding,
        activity: &Activity,
        suspect: &Suspect<'_>,
    ) -> Finding {
        let accounts = self.activities.iter().filter_map(|activity| activity.time.as_deref());
        let whole_ns: f64 = accounts.map(|account| account.wall_ns).sum();
        Finding {
            activity: Some(activity.id),
            activities: vec![activity.id],
            share: (suspect.time_ns() / whole_ns.max(1.0)).min(1.0),
            activity_share: suspect.share(),
            paid_ns: suspect.account.per_step(suspect.time_ns()),
            is_of_all_steps: true,
            ..finding
        }
    }
}

/// A line that takes time, and repeats no op.
pub(super) fn site(place: Place) -> Site {
    Site { place, op: None, calls: 0.0, redundant: 0.0, max_redundant_ops: 0 }
}
