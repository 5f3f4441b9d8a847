//! Findings that a project has chosen to live with: by a comment, by path or by test.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dltop_analysis::{Finding, Place, Remedy, Rule, Summary};
use globset::GlobMatcher;

use crate::definition::Definition;
use crate::evidence::was_recorded_for;
use crate::{Budget, Project, Settings, TestPattern, rule_named};

/// A pattern from a configuration's `ignore`.
#[derive(Clone, Debug)]
pub(crate) struct PathIgnore {
    pub pattern: String,
    pub position: String,
    pub rule: Option<Rule>,
    pub glob: GlobMatcher,
}

/// One that names tests.
#[derive(Clone, Debug)]
pub(crate) struct TestIgnore {
    pub pattern: TestPattern,
    pub position: String,
    pub rule: Option<Rule>,
}

/// A suppression that does nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Warning {
    /// Where it is: `train.py:12`.
    pub position: String,
    /// What is wrong with it.
    pub message: String,
}

/// One rule of a `dltop: ignore[...]` comment.
struct Comment {
    line: u32,
    /// The statement that it covers: the one beside it, or the next if it stands alone.
    target: RangeInclusive<u32>,
    /// The function or class that starts there, which may be a test.
    definition: Option<Definition>,
    /// `None` for a comment that names no rule, and so ignores all.
    rule: Result<Option<Rule>, String>,
    used: Cell<bool>,
}

pub(crate) struct Suppressions<'a> {
    project: &'a Project,
    comments: BTreeMap<Arc<str>, Vec<Comment>>,
    paths: Vec<(&'a PathIgnore, Cell<bool>)>,
    tests: Vec<(&'a TestIgnore, Cell<bool>)>,
    settings_folder: Option<&'a Path>,
}

impl<'a> Suppressions<'a> {
    pub fn collect(summary: &Summary, settings: &'a Settings, project: &'a Project) -> Self {
        let marked = summary.sources.iter().filter(|(_, source)| source.contains("dltop"));
        Self {
            project,
            comments: marked
                .map(|(file, source)| (file.clone(), comments(project, file, source)))
                .collect(),
            paths: settings.ignores.iter().map(|ignore| (ignore, Cell::new(false))).collect(),
            tests: settings.ignored_tests.iter().map(|ignore| (ignore, Cell::new(false))).collect(),
            settings_folder: settings.file.as_deref().and_then(Path::parent),
        }
    }

    /// Whether a finding is left out of reports. One that is deliberate never is.
    pub fn hide(&self, finding: &Finding) -> bool {
        !finding.is_deliberate() && self.cover(finding)
    }

    /// Whether a comment stands at one of a finding's own lines or at each call that leads to it,
    /// all its lines are in ignored files, or its test is ignored. It must be one process's own.
    pub fn cover(&self, finding: &Finding) -> bool {
        let sites = || finding.sites.iter().map(|site| &site.place);
        let second_caller = match &finding.remedy {
            Remedy::Share { second, .. } => Some(second),
            _ => None,
        };
        // Counting visits every place, so that each suppression that applies is seen to be used.
        let commented = |place: &&Place| self.is_commented(place, finding.rule);
        let own = sites().chain(finding.the_loop()).chain(second_caller).filter(commented).count();
        let calls = finding.user_sites.iter().filter(commented).count();
        let ignored = sites().filter(|place| self.is_ignored(place, finding.rule)).count();
        let is_ignored =
            |test: &Arc<str>| self.cover_test(test, &finding.stack, Some(finding.rule));
        finding.tests.first().is_some_and(is_ignored)
            || own > 0
            || calls > 0 && calls == finding.user_sites.len()
            || ignored == finding.sites.len()
    }

    /// Whether a pattern, or a comment at its definition, suppresses a rule in a test, or with
    /// `None` all rules. `stack` has frames that the test has run.
    pub fn cover_test(&self, test: &str, stack: &[Place], rule: Option<Rule>) -> bool {
        let is_for = |only: Option<Rule>| only.is_none() || only == rule;
        let patterns =
            self.tests.iter().filter(|(it, _)| is_for(it.rule) && it.pattern.matches(test));
        let comments = self.comments.values().flatten().filter(|comment| {
            comment.rule.as_ref().is_ok_and(|&only| is_for(only))
                && comment.definition.as_ref().is_some_and(|it| it.defines(test, stack))
        });
        let marks = patterns.map(|(_, used)| used).chain(comments.map(|comment| &comment.used));
        marks.inspect(|used| used.set(true)).count() > 0
    }

    /// The suppressions that have covered nothing, of the rules that could have found something.
    pub fn unused(&self, summary: &Summary, budgets: &[Budget]) -> Vec<Warning> {
        let activities = summary.processes.iter().flat_map(|process| &process.activities);
        let tests: Vec<_> = activities.filter_map(|activity| activity.test.as_deref()).collect();
        // A test with no finding may be ignored for the memory that it takes.
        if budgets.iter().any(|budget| !budget.measure.is_of_findings()) {
            tests.iter().for_each(|test| _ = self.cover_test(test, &[], None));
        }
        let could_find =
            |rule: Option<Rule>| rule.is_none_or(|rule| was_recorded_for(rule, summary));
        let mut warnings = Vec::new();
        for (file, comments) in &self.comments {
            for comment in comments.iter().filter(|comment| !comment.used.get()) {
                let message = match &comment.rule {
                    Ok(rule) if !could_find(*rule) => continue,
                    Ok(Some(rule)) => {
                        format!("unused suppression: there is no {} finding here", rule.name())
                    }
                    Ok(None) => "unused suppression: there is no finding here".to_owned(),
                    Err(problem) => format!("unused suppression: {problem}"),
                };
                warnings.push(Warning {
                    position: format!("{}:{}", self.project.path(file), comment.line),
                    message,
                });
            }
        }
        for (ignore, used) in &self.paths {
            if !used.get() && could_find(ignore.rule) {
                warnings.push(Warning {
                    position: ignore.position.clone(),
                    message: format!("unused suppression: no finding is in `{}`", ignore.pattern),
                });
            }
        }
        for (TestIgnore { pattern, position, rule }, used) in &self.tests {
            if !used.get() && could_find(*rule) {
                let problem = match tests.iter().any(|test| pattern.matches(test)) {
                    true => "no finding is in",
                    false => "no test that ran an op matches",
                };
                let message = format!("unused suppression: {problem} `{}`", pattern.text());
                warnings.push(Warning { position: position.clone(), message });
            }
        }
        warnings
    }

    fn is_commented(&self, place: &Place, rule: Rule) -> bool {
        let applies = |comment: &&Comment| {
            comment.target.contains(&place.line)
                && comment.rule.as_ref().is_ok_and(|only| only.is_none_or(|only| only == rule))
        };
        let comments = self.comments.get(&place.file).into_iter().flatten();
        comments.filter(applies).inspect(|comment| comment.used.set(true)).count() > 0
    }

    fn is_ignored(&self, place: &Place, rule: Rule) -> bool {
        if self.paths.is_empty() {
            return false;
        }
        let own =
            self.settings_folder.and_then(|folder| self.project.path_from(folder, &place.file));
        let path = own.unwrap_or_else(|| PathBuf::from(self.project.path(&place.file)));
        let applies = |(ignore, _): &&(&PathIgnore, Cell<bool>)| {
            ignore.rule.is_none_or(|only| only == rule)
                && path.starts_with("..") == ignore.pattern.starts_with("..")
                && path.ancestors().any(|part| ignore.glob.is_match(part))
        };
        self.paths.iter().filter(applies).inspect(|(_, used)| used.set(true)).count() > 0
    }
}

/// Removes from a run the findings that a [`Review`](crate::Review) would call suppressed.
pub fn drop_suppressed(summary: &mut Arc<Summary>, settings: &Settings, project: &Project) {
    let suppressions = Suppressions::collect(summary, settings, project);
    let stands = |finding: &Finding| !suppressions.hide(finding);
    if summary.processes.iter().flat_map(|process| &process.findings).all(stands) {
        return;
    }
    let summary = Arc::make_mut(summary);
    summary.findings = summary.findings_where(stands);
    summary.processes.iter_mut().for_each(|process| process.findings.retain(stands));
}

fn comments(project: &Project, file: &Arc<str>, source: &Arc<str>) -> Vec<Comment> {
    let lines: Vec<&str> = source.lines().collect();
    let is_code = |line: &&str| {
        let line = line.trim_start();
        !(line.is_empty() || line.starts_with("//") || line.starts_with('#'))
    };
    let mut found = Vec::new();
    let outline = project.outline(file, source);
    for start in outline.comments() {
        let line = start.line;
        let index = line as usize - 1;
        let Some((code, comment)) =
            lines.get(index).and_then(|text| text.split_at_checked(start.column as usize - 1))
        else {
            continue;
        };
        let Some(rules) = directive(comment) else { continue };
        let ahead =
            if code.trim().is_empty() { lines[index..].iter().position(is_code) } else { None };
        let target = outline.statement_on(line + ahead.unwrap_or(0) as u32);
        let definition = Definition::at(file, &lines, (*target.start() as usize).saturating_sub(1));
        found.extend(rules.into_iter().map(|rule| Comment {
            line,
            target: target.clone(),
            definition: definition.clone(),
            rule,
            used: Cell::new(false),
        }));
    }
    found
}

/// The rules that a comment ignores. It may follow another tool's: `# noqa  # dltop: ignore[...]`.
fn directive(comment: &str) -> Option<Vec<Result<Option<Rule>, String>>> {
    let mut remarks = comment.split(['#', '/']);
    let rest = remarks.find_map(|remark| {
        remark.trim_start().strip_prefix("dltop:")?.trim_start().strip_prefix("ignore")
    })?;
    let rest = rest.trim();
    Some(match rest.strip_prefix('[').and_then(|list| list.split_once(']')) {
        Some((list, _)) => list
            .trim_end_matches([',', ' '])
            .split(',')
            .map(|name| rule_named(name.trim()).map(Some))
            .collect(),
        None if rest.is_empty() => vec![Ok(None)],
        None => vec![Err("write it as `dltop: ignore[RULE]`".to_owned())],
    })
}
