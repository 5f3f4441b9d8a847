//! The report for a job summary or a pull request's comment.

use dltop_gate::Entry;

use crate::activities::Activities;
use crate::heading::{basis, heading};
use crate::{Report, Style, UNTRIED, log, phrases};

/// GitHub takes a summary of 1 MiB, and a comment of 64 KiB.
const MAX_FINDINGS: usize = 20;

impl Report<'_> {
    /// The report as GitHub-flavoured Markdown.
    pub fn markdown(&self) -> String {
        let summary = self.review.summary;
        let title = self.verdict.map_or("profile".to_owned(), phrases::conclusion);
        let mut blocks = vec![format!("## dltop: {}", escape(&title))];
        let diagnosis = self.diagnosis().into_iter();
        blocks.extend(diagnosis.map(|(label, sentence)| format!("{label}: {}", escape(&sentence))));
        blocks.push(bullets(heading(summary)));
        if let Some(verdict) = self.verdict
            && !verdict.readings.is_empty()
        {
            blocks.extend([self.budgets(verdict).markdown(), bullets([basis(summary)])]);
        }
        if self.verdict.is_none() {
            let table = Activities::of_run(summary).table(self.all);
            blocks.extend(table.map(|table| format!("### Activities\n\n{}", table.markdown())));
            let lines = crate::time::table(summary, self.all);
            blocks.extend(lines.map(|table| format!("### Lines\n\n{}", table.markdown())));
        }
        let shown: Vec<_> = self.shown().collect();
        blocks.extend(shown.iter().take(MAX_FINDINGS).map(|entry| self.section(entry)));
        match shown.len() {
            0 if summary.totals.ops == 0 => blocks.push(escape(phrases::no_ops(summary))),
            0 if self.verdict.is_none() => {
                blocks.push(format!("{}.", phrases::no_findings(summary)));
            }
            count if count > MAX_FINDINGS => {
                blocks.push(format!("And {} more.", count - MAX_FINDINGS));
            }
            _ => {}
        }
        if self.verdict.is_none() {
            let tables = self.tables_of_costs().into_iter();
            blocks.extend(
                tables.map(|(title, table)| format!("### {title}\n\n{}", table.markdown())),
            );
        }
        let flaws = summary.flaws.iter().map(|flaw| ("incomplete", flaw.clone()));
        let notes = bullets(
            phrases::notes(self.review)
                .into_iter()
                .chain(flaws)
                .map(|(kind, note)| format!("{kind}: {note}")),
        );
        if !notes.is_empty() {
            blocks.push(format!("### Notes\n\n{notes}"));
        }
        log::inert(&blocks.join("\n\n")) + "\n"
    }

    fn section(&self, entry: &Entry) -> String {
        let finding = &entry.finding;
        let at = phrases::position(self.review, &finding.site().place);
        let mut heading = format!("{} at {at}", finding.rule.name());
        if finding.has_cost() {
            heading += &format!(": {}", phrases::share(finding));
        }
        let detail = crate::finding::entry(entry, Style { short_paths: true, ..Style::default() });
        let mut section = format!("### {}\n\n{}", escape(&heading), fenced("text", &detail));
        if let Some(diff) = self.suggested_diff(finding) {
            section += &format!("\n\n{UNTRIED}\n\n{}", fenced("diff", diff.trim_end()));
        }
        section
    }
}

fn fenced(language: &str, text: &str) -> String {
    let longest_run = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}{language}\n{text}\n{fence}")
}

pub(crate) fn bullets(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| format!("- {}", escape(&line))).collect::<Vec<_>>().join("\n")
}

/// Makes text stay text: no markup, HTML, table cell, link, mention or formula.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    let text = text.trim_start();
    let mut previous = ' ';
    for (at, character) in text.char_indices() {
        let before = &text[..at];
        let after = &text[at + character.len_utf8()..];
        let next = after.chars().next().unwrap_or(' ');
        let is_markup = match character {
            '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '|' | '~' | '&' | '$' | '#' | '!' => true,
            '_' => !(previous.is_alphanumeric() && next.is_alphanumeric()),
            '-' | '+' | '=' => at == 0,
            '.' | ')' => at > 0 && next == ' ' && before.bytes().all(|byte| byte.is_ascii_digit()),
            _ => false,
        };
        if is_markup {
            escaped.push('\\');
        }
        escaped.push(character);
        // GitHub makes links and mentions after it has read escapes, so these need a word joiner.
        let would_link = character == '@'
            || character == ':' && after.starts_with("//")
            || character == '.' && before.ends_with("www");
        if would_link {
            escaped.push('\u{2060}');
        }
        previous = character;
    }
    escaped
}
