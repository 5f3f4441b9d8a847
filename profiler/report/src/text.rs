//! The report for people.

use dltop_gate::Verdict;

use crate::activities::Activities;
use crate::heading::{basis, heading};
use crate::table::Table;
use crate::{Report, Style, device, log, phrases, wrap};

impl Report<'_> {
    /// The report for a terminal or a log.
    pub fn text(&self, style: Style) -> String {
        let summary = self.review.summary;
        let mut sections = Vec::new();
        if self.verdict.is_none() {
            sections.push(labelled(self.diagnosis(), style));
            sections.push(heading(summary).join("\n"));
            let standstill = summary.standstill.as_ref();
            sections.extend(standstill.map(|it| crate::ranks::standstill_text(it, self.all)));
            sections.extend(Activities::of_run(summary).table(self.all).map(|table| table.text()));
            sections.extend(crate::time::table(summary, self.all).map(|table| table.text()));
            if summary.totals.ops > 0 {
                sections.push(Table::of_ops(summary, self.all).text());
            }
            sections.extend(crate::ranks::table(summary, self.all).map(|table| table.text()));
            sections.extend(crate::compiled::table(summary, self.all).map(|table| table.text()));
            sections.extend(crate::spans::table(summary, self.all, "  ").map(|table| table.text()));
            sections
                .extend(device::tables(summary, self.all).iter().map(|(_, table)| table.text()));
            let memory = crate::memory::tables(summary, self.all);
            sections.extend(memory.iter().map(|(_, table)| table.text()));
        }
        sections.push(self.findings_text(style));
        let mut notes = phrases::notes(self.review);
        if self.verdict.is_none() && !summary.is_complete() {
            notes.push(("incomplete", summary.flaws.join("; ")));
        }
        sections.push(labelled(notes, style));
        sections.extend(self.verdict.map(|verdict| self.verdict_text(verdict)));
        sections.retain(|section| !section.is_empty());
        log::inert(&sections.join("\n\n")) + "\n"
    }

    /// The findings alone, or a line that says why there are none.
    pub fn findings_text(&self, style: Style) -> String {
        let mut sections: Vec<_> =
            self.shown().map(|entry| crate::finding::entry(entry, style)).collect();
        if self.review.summary.totals.ops == 0
            && (sections.is_empty() || !self.review.summary.has_only_stalls())
        {
            sections.push(wrap(phrases::no_ops(self.review.summary), style.width).join("\n"));
        } else if sections.is_empty() && self.verdict.is_none() {
            sections.push({
                let sentence = phrases::no_findings(self.review.summary);
                sentence[..1].to_lowercase() + &sentence[1..]
            });
        }
        sections.extend(self.small_findings());
        log::inert(&sections.join("\n\n"))
    }

    fn verdict_text(&self, verdict: &Verdict) -> String {
        let origin = if verdict.by_default { "by default " } else { "" };
        let mut lines = Vec::new();
        for reading in &verdict.readings {
            let mark = if reading.passes() { "ok  " } else { "FAIL" };
            let [value, limit] = phrases::figures(reading);
            let subject = phrases::subject(self.review, reading);
            lines.push(format!(
                "{mark}  {subject}: {value}, limit {limit}  ({origin}--{})",
                reading.budget
            ));
            lines.extend(
                phrases::blame(self.review, reading).iter().map(|line| format!("        {line}")),
            );
        }
        if verdict.readings.is_empty() {
            lines.extend(
                verdict
                    .budgets
                    .iter()
                    .map(|budget| format!("?     not measured  ({origin}--{budget})")),
            );
        } else {
            lines.push(basis(self.review.summary));
        }
        lines.push(phrases::conclusion(verdict));
        lines.join("\n")
    }
}

/// Sentences, each after its label.
fn labelled(sentences: Vec<(&str, String)>, style: Style) -> String {
    let lines = |(label, sentence)| {
        wrap(&format!("{label}: {sentence}"), style.width.saturating_sub(2)).join("\n  ")
    };
    sentences.into_iter().map(lines).collect::<Vec<_>>().join("\n")
}
