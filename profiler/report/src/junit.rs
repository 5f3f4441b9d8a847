//! The report as JUnit XML, which GitLab, Jenkins and others show as test results.

use dltop_gate::Entry;

use crate::heading::heading;
use crate::{Report, Style, phrases};

struct Case {
    class: &'static str,
    name: String,
    /// `failure`, `error` or `skipped`.
    outcome: Option<&'static str>,
    message: String,
    detail: String,
}

impl Report<'_> {
    /// In a check, a case for each budget, or for each test that fails it; in a profile, one for each finding, which fails.
    pub fn junit(&self) -> String {
        let cases = self.cases();
        let count = |outcome| cases.iter().filter(|case| case.outcome == Some(outcome)).count();
        let counts = format!(
            r#"tests="{}" failures="{}" errors="{}""#,
            cases.len(),
            count("failure"),
            count("error")
        );
        let mut lines = vec![
            r#"<?xml version="1.0" encoding="UTF-8"?>"#.to_owned(),
            format!(r#"<testsuites name="dltop" {counts}>"#),
            format!(r#"  <testsuite name="dltop" {counts} skipped="{}">"#, count("skipped")),
        ];
        for Case { class, name, outcome, message, detail } in &cases {
            lines.push(format!(
                r#"    <testcase classname="dltop.{class}" name="{}">"#,
                escape(name)
            ));
            lines.push(match outcome {
                Some(tag) => format!(
                    r#"      <{tag} message="{}">{}</{tag}>"#,
                    escape(message),
                    escape(detail)
                ),
                None => format!("      <system-out>{}</system-out>", escape(message)),
            });
            lines.push("    </testcase>".to_owned());
        }
        let notes =
            phrases::notes(self.review).into_iter().map(|(kind, note)| format!("{kind}: {note}\n"));
        lines.push(format!("    <system-out>{}</system-out>", escape(&notes.collect::<String>())));
        lines.join("\n") + "\n  </testsuite>\n</testsuites>\n"
    }

    fn cases(&self) -> Vec<Case> {
        let style = Style { short_paths: true, ..Style::default() };
        let detail = |entry: &Entry| crate::finding::entry(entry, style);
        let summary = self.review.summary;
        let mut objections = self.objections().to_vec();
        if objections.is_empty() && summary.totals.ops == 0 {
            objections.push("no ops were seen".to_owned());
        }
        let mut cases = vec![Case {
            class: "run",
            name: "the run was seen whole".to_owned(),
            outcome: (!objections.is_empty()).then_some("error"),
            message: objections.join("; "),
            detail: heading(summary).join("\n"),
        }];
        let Some(verdict) = self.verdict else {
            cases.extend(self.shown().map(|entry| Case {
                class: entry.finding.rule.name(),
                name: format!("{} {}", phrases::anchor(self.review, entry).0, entry.fingerprint),
                outcome: Some(if entry.finding.is_deliberate() { "skipped" } else { "failure" }),
                message: phrases::message(self.review, entry),
                detail: detail(entry),
            }));
            return cases;
        };
        cases.extend(verdict.readings.iter().map(|reading| {
            let budget = reading.budget;
            let message = phrases::reading(self.review, reading);
            let is_cause = |entry: &&Entry| {
                budget.counts(entry.finding.rule) && entry.finding.tests.is_empty()
            };
            let causes: Vec<_> = match reading.test {
                Some(_) => reading.findings.iter().map(|it| crate::finding(it, style)).collect(),
                None => self.shown().filter(is_cause).map(detail).collect(),
            };
            Case {
                class: "budget",
                name: phrases::subject(self.review, reading),
                outcome: (!reading.passes()).then_some("failure"),
                detail: [message.clone()]
                    .into_iter()
                    .chain(causes)
                    .collect::<Vec<_>>()
                    .join("\n\n"),
                message,
            }
        }));
        cases
    }
}

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '"' => escaped += "&quot;",
            '\n' | '\t' => escaped.push(character),
            // XML 1.0 cannot hold these in any form.
            '\0'..='\x1f' | '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(character),
        }
    }
    escaped
}
