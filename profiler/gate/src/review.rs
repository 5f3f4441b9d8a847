//! Compares a run's findings with a project's suppressions and its baseline.

use std::collections::HashMap;

use dltop_analysis::{Finding, Needs, Rule, Summary};
use twox_hash::XxHash3_64;

use crate::baseline::{Lines, round_up};
use crate::evidence::{objections, shows_invariants, was_recorded_for};
use crate::scope::Scope;
use crate::suppression::Suppressions;
use crate::{Baseline, LineKey, Project, Settings, Warning};

/// How a finding counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// It counts, and there is no baseline.
    Open,
    /// It counts: the baseline has none of its lines.
    New,
    /// What it has beyond the baseline counts.
    Worse,
    /// The baseline has all of it.
    Known,
    /// A comment or a pattern covers it.
    Suppressed,
    /// It recomputes on purpose.
    Deliberate,
}

impl Standing {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::New => "new",
            Self::Worse => "worse",
            Self::Known => "known",
            Self::Suppressed => "suppressed",
            Self::Deliberate => "deliberate",
        }
    }

    /// Whether any of it counts against a budget.
    pub fn counts(self) -> bool {
        matches!(self, Self::Open | Self::New | Self::Worse)
    }
}

/// A finding with its standing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The finding. One that is suppressed in only some tests or processes has two entries.
    pub finding: Finding,
    /// How it counts.
    pub standing: Standing,
    /// The redundant ops that the baseline has for its lines.
    pub known_ops: f64,
    /// Names it in any checkout, wherever its lines move. It never depends on a clock.
    pub fingerprint: String,
}

/// A line of the baseline that wastes less now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fixed {
    /// The line.
    pub line: LineKey,
    /// Its rule.
    pub rule: Rule,
    /// Its redundant ops in the baseline.
    pub before: f64,
    /// And now.
    pub now: f64,
}

/// A run's findings, as a project sees them.
#[non_exhaustive]
pub struct Review<'a> {
    /// The run.
    pub summary: &'a Summary,
    /// The project.
    pub project: &'a Project,
    /// Every finding, the greatest first.
    pub entries: Vec<Entry>,
    /// What has got better since the baseline.
    pub fixed: Vec<Fixed>,
    /// The suppressions that do nothing.
    pub warnings: Vec<Warning>,
    /// The baseline.
    pub baseline: Option<&'a Baseline>,
    suppressions: Suppressions<'a>,
    /// Each line's redundant ops: the maximum over the processes and tests.
    worst: Lines,
}

impl<'a> Review<'a> {
    /// Reviews a run.
    pub fn new(
        summary: &'a Summary,
        settings: &'a Settings,
        project: &'a Project,
        baseline: Option<&'a Baseline>,
    ) -> Self {
        let mut review = Self {
            summary,
            project,
            entries: Vec::new(),
            fixed: Vec::new(),
            warnings: Vec::new(),
            baseline,
            suppressions: Suppressions::collect(summary, settings, project),
            worst: Lines::new(),
        };
        for scope in summary.processes.iter().flat_map(Scope::all_of) {
            for (line, ops) in review.lines(&scope) {
                let worst = review.worst.entry(line).or_default();
                *worst = worst.max(ops);
            }
        }
        for is_suppressed in [false, true] {
            let hides = |finding: &Finding| review.suppressions.hide(finding);
            for finding in summary.findings_where(|finding| hides(finding) == is_suppressed) {
                review.entries.push(review.entry(finding, is_suppressed));
            }
        }
        review.entries.sort_by(|a, b| b.finding.weight().total_cmp(&a.finding.weight()));
        number_fingerprints(&mut review.entries);
        // A run that was not seen whole says nothing of what is absent.
        if objections(summary).is_empty() {
            review.fixed = review.improvements();
            review.warnings = review.suppressions.unused(summary, &settings.budgets);
        }
        review
    }

    /// A baseline that this run passes.
    pub fn as_baseline(&self) -> Baseline {
        Baseline { lines: self.worst.clone(), memory: crate::memory::worst_figures(self) }
    }

    /// Each of a scope's findings that counts, with the share of it that does.
    pub(crate) fn counted<'s>(&self, scope: &Scope<'s>) -> Vec<(&'s Finding, f64)> {
        let lines = if self.baseline.is_some() { self.lines(scope) } else { Lines::new() };
        let open = scope.findings.iter().copied().filter(|finding| self.is_open(finding));
        open.map(|finding| (finding, self.excess(finding, &lines)))
            .filter(|(_, share)| *share > 0.0)
            .collect()
    }

    /// Whether a test is suppressed for all rules, which frees it from the budgets on memory too.
    pub(crate) fn is_exempt(&self, scope: &Scope<'_>) -> bool {
        scope.test.is_some_and(|test| self.suppressions.cover_test(test, &[], None))
    }

    fn is_open(&self, finding: &Finding) -> bool {
        !finding.is_deliberate() && !self.suppressions.cover(finding)
    }

    fn lines(&self, scope: &Scope<'_>) -> Lines {
        let mut lines = Lines::new();
        let is_steady = |finding: &&Finding| !finding.rule.needs(Needs::CLOCK);
        for finding in
            scope.findings.iter().copied().filter(is_steady).filter(|finding| self.is_open(finding))
        {
            for site in &finding.sites {
                *lines.entry((self.project.key(&site.place), finding.rule)).or_default() +=
                    site.max_redundant_ops as f64;
            }
        }
        lines
    }

    /// The share of a finding's ops that is beyond the baseline. `lines` has each line's total.
    fn excess(&self, finding: &Finding, lines: &Lines) -> f64 {
        let Some(baseline) = self.baseline else { return 1.0 };
        let mut beyond = 0.0;
        let mut all = 0.0;
        for site in &finding.sites {
            let line = (self.project.key(&site.place), finding.rule);
            let now = lines.get(&line).copied().unwrap_or(site.max_redundant_ops as f64);
            beyond += site.max_redundant_ops as f64
                * ((now - look_up(&baseline.lines, &line)) / now).max(0.0);
            all += site.max_redundant_ops as f64;
        }
        if beyond > 0.0 { beyond / all } else { 0.0 }
    }

    fn entry(&self, finding: Finding, is_suppressed: bool) -> Entry {
        let mut lines: Vec<_> = finding
            .sites
            .iter()
            .map(|site| (self.project.key(&site.place), finding.rule))
            .collect();
        lines.sort();
        lines.dedup();
        let known =
            |baseline: &Baseline| lines.iter().map(|line| look_up(&baseline.lines, line)).sum();
        let known_ops = self.baseline.map_or(0.0, known);
        let standing = match self.baseline {
            _ if finding.is_deliberate() => Standing::Deliberate,
            _ if is_suppressed => Standing::Suppressed,
            None => Standing::Open,
            Some(_) if self.excess(&finding, &self.worst) == 0.0 => Standing::Known,
            Some(_) if known_ops > 0.0 => Standing::Worse,
            Some(_) => Standing::New,
        };
        let (LineKey { file, function, code }, rule) = &lines[0];
        let name = [rule.name(), file, function, &code.replace(' ', "")].join("\n");
        let fingerprint = format!("{:016x}", XxHash3_64::oneshot(name.as_bytes()));
        Entry { finding, standing, known_ops, fingerprint }
    }

    fn improvements(&self) -> Vec<Fixed> {
        let known = self.baseline.iter().flat_map(|baseline| &baseline.lines);
        let compare = |(line, &before): (&(LineKey, Rule), &f64)| {
            let now = look_up(&self.worst, line);
            (round_up(now) < before).then(|| Fixed {
                line: line.0.clone(),
                rule: line.1,
                before,
                now,
            })
        };
        let shows_invariants = shows_invariants(self.summary);
        known
            .filter(|((_, rule), _)| shows_invariants || !rule.needs(Needs::CONSECUTIVE_STEPS))
            .filter(|((_, rule), _)| was_recorded_for(*rule, self.summary))
            .filter_map(compare)
            .collect()
    }
}

fn look_up(lines: &Lines, wanted: &(LineKey, Rule)) -> f64 {
    let alike =
        || lines.iter().find(|((line, rule), _)| *rule == wanted.1 && line.matches(&wanted.0));
    lines.get_key_value(wanted).or_else(alike).map_or(0.0, |(_, ops)| *ops)
}

/// Numbers the findings that share a fingerprint, in the order of their lines and loops.
fn number_fingerprints(entries: &mut [Entry]) {
    let mut in_order: Vec<_> = entries.iter_mut().collect();
    in_order.sort_by_key(|Entry { finding, standing, .. }| {
        let first_line = finding.sites.iter().map(|site| site.place.line).min();
        (
            first_line,
            finding.the_loop().map(|at| at.line),
            // Suppressing one of its tests must not rename it in the others.
            (!finding.tests.is_empty()).then_some(*standing == Standing::Suppressed),
            finding.user_sites.first().map(|at| at.line),
        )
    });
    let mut seen = HashMap::<String, u32>::new();
    for entry in in_order {
        let number = seen.entry(entry.fingerprint.clone()).or_default();
        *number += 1;
        entry.fingerprint += &format!(":{number}");
    }
}
