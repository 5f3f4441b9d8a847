//! Presents an analysis: to people, to programs, and to CI services.

mod activities;
mod compiled;
pub mod device;
pub mod diagnosis;
pub mod diff;
pub mod explain;
mod finding;
mod github;
mod heading;
mod html;
mod json;
mod junit;
mod line_hash;
mod log;
mod markdown;
mod memory;
pub mod phrases;
pub mod ranks;
mod sarif;
mod spans;
mod table;
mod text;
mod time;

use dltop_analysis::Finding;
use dltop_gate::{Entry, Review, Standing, Verdict};
use dltop_patch::{Change, Patch};
use unicode_width::UnicodeWidthStr;

/// What is said of a patch that rests on a trace alone.
pub const UNTRIED: &str =
    "This change is untried. On PyTorch, `dltop fix` checks its results and measures its gain.";

pub use finding::{Mark, facts, finding, marks, span};
pub use memory::process_name;

/// What to present: a profile, or with a verdict, the result of a check.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Report<'a> {
    /// The run and its findings.
    pub review: &'a Review<'a>,
    /// What the gate decided.
    pub verdict: Option<&'a Verdict>,
    /// Whether to include the findings under 3% of a step, every op and every activity. A check includes them.
    pub all: bool,
}

impl<'a> Report<'a> {
    /// The profile of a run.
    pub fn profile(review: &'a Review<'a>, all: bool) -> Self {
        Self { review, verdict: None, all }
    }

    /// The result of a check.
    pub fn check(review: &'a Review<'a>, verdict: &'a Verdict) -> Self {
        Self { review, verdict: Some(verdict), all: true }
    }

    /// The findings to show in full, greatest first.
    fn shown(&self) -> impl Iterator<Item = &'a Entry> {
        let is_wanted = |entry: &&Entry| match self.verdict {
            Some(_) => entry.standing.counts(),
            None => entry.standing != Standing::Suppressed,
        };
        self.review.entries.iter().filter(is_wanted).filter(|entry| self.is_large_enough(entry))
    }

    /// The lines that open a profile. A check has its verdict in their place.
    fn diagnosis(&self) -> Vec<(&'static str, String)> {
        let process =
            activities::main_process(self.review.summary).filter(|_| self.verdict.is_none());
        let findings: Vec<_> = self.shown().map(|entry| &entry.finding).collect();
        process.map(|process| diagnosis::of(process, &findings)).unwrap_or_default()
    }

    /// The patch for a finding, if it only edits the project's files and holds no masked secret.
    fn suggested_change(&self, finding: &Finding) -> Option<(Patch, Vec<Change>)> {
        let is_plain = |change: &Change| {
            change.old.is_some()
                && self.review.project.own_path(&change.path).is_some()
                && change.replacements().iter().all(|(_, new)| !new.contains("****"))
        };
        dltop_patch::suggest(finding).ok().filter(|(_, changes)| changes.iter().all(is_plain))
    }

    /// The same as a unified diff.
    fn suggested_diff(&self, finding: &Finding) -> Option<String> {
        let diff = |change: &Change| change.diff(&self.review.project.path(&change.path));
        self.suggested_change(finding).map(|(_, changes)| changes.iter().map(diff).collect())
    }

    /// Says how many findings are too small to be shown, if any is.
    fn small_findings(&self) -> Option<String> {
        let listed = self.review.entries.iter().filter(|it| it.standing != Standing::Suppressed);
        let small = listed.filter(|entry| !self.is_large_enough(entry)).count() as u64;
        let count = dltop_analysis::text::plural(small, "finding");
        let has_one = self.review.summary.processes.iter().all(|it| it.activities.len() < 2);
        let whole = if has_one { "a step" } else { "the time in steps" };
        (small > 0).then(|| format!("{count} under 3% of {whole}: `dltop report --all` shows them"))
    }

    fn is_large_enough(&self, entry: &Entry) -> bool {
        self.all || entry.finding.is_worth_showing()
    }

    /// Why a check has no verdict, or why a profile is incomplete.
    fn objections(&self) -> &'a [String] {
        self.verdict.map_or(&self.review.summary.flaws, |verdict| &verdict.objections)
    }

    /// Whether a finding is among the causes of a failed check.
    fn fails(&self, entry: &Entry) -> bool {
        entry.standing.counts() && self.verdict.is_some_and(|it| it.is_failed_by(&entry.finding))
    }
}

/// How text is laid out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Style {
    /// Whether to colour it with ANSI escapes.
    pub colour: bool,
    /// The columns to fit source lines and sentences into.
    pub width: usize,
    /// Whether to give an installed library's files from the library's folder on.
    pub short_paths: bool,
}

impl Default for Style {
    fn default() -> Self {
        Self { colour: false, width: 120, short_paths: false }
    }
}

/// Breaks a sentence into lines of `width` columns, between words.
pub fn wrap(sentence: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in sentence.split(' ') {
        match lines.last_mut() {
            Some(line) if line.width() + 1 + word.width() <= width => line.extend([" ", word]),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}
