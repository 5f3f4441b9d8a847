//! The report as one page to share. It has no script and loads nothing.
//!
//! `maud` escapes all that is spliced into markup, and only the style sheet is exempt.

mod chart;
mod finding;
mod flame;
mod over_time;
mod words;

use dltop_analysis::{Summary, text};
use dltop_explore::phase_name;
use dltop_trace::TimeKind;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::words::{name, sentence};
use crate::activities::{self, Activities};
use crate::heading::{self, basis, heading};
use crate::table::Table;
use crate::{Report, log, phrases, ranks};

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

const MAX_FINDINGS: usize = 50;
const MAX_ROWS: usize = 200;
const MAX_NOTES: usize = 50;

impl Report<'_> {
    /// The report as a whole HTML document. Its flame graphs of ops need a profile of
    /// [`Granularity::Full`](dltop_analysis::profile::Granularity::Full).
    pub fn html(&self) -> String {
        let summary = self.review.summary;
        let mut about = heading(summary);
        let run = Some(about.remove(0)).filter(|it| !it.is_empty()).unwrap_or("a run".to_owned());
        let sections = [
            ("verdict", "Verdict", self.html_verdict()),
            ("findings", "Findings", self.html_findings()),
            ("charts", "Over the run", over_time::charts(summary)),
            ("flames", "Flame graphs", flame::graphs(summary)),
            ("tables", "Tables", self.html_tables()),
            ("notes", "Notes", self.html_notes()),
        ];
        let sections = Vec::from_iter(sections.iter().filter(|(.., body)| !body.0.is_empty()));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta name="generator" content={ "dltop " (env!("CARGO_PKG_VERSION")) };
                    title { "dltop: " (name(&run)) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    header {
                        nav {
                            b { "dltop" }
                            @for (id, title, _) in &sections { a href={ "#" (id) } { (title) } }
                        }
                        h1 { (name(&run)) }
                        @for line in &about { p.dim { (sentence(line)) } }
                    }
                    main {
                        @for (id, title, body) in sections {
                            section id=(id) { h2 { (title) } (body) }
                        }
                    }
                }
            }
        };
        log::inert(&page.0) + "\n"
    }

    fn html_verdict(&self) -> Markup {
        let summary = self.review.summary;
        let mut lines = self.diagnosis();
        if self.verdict.is_none() && !summary.is_complete() {
            lines.push(("incomplete", summary.flaws.join("; ")));
        }
        let standstill = summary.standstill.as_ref().map(|it| ranks::standstill_text(it, self.all));
        html! {
            @if let Some(verdict) = self.verdict {
                p.conclusion.failed[verdict.status() != 0] { (sentence(&phrases::conclusion(verdict))) }
                @if !verdict.readings.is_empty() {
                    (table(&self.budgets(verdict)))
                    p.dim { (sentence(&basis(summary))) }
                }
            }
            @if !lines.is_empty() { div.card { (labelled(&lines)) } }
            @if let Some(stacks) = standstill.filter(|it| !it.is_empty()) { (words::block(&stacks)) }
            (division(summary))
        }
    }

    fn html_findings(&self) -> Markup {
        let summary = self.review.summary;
        let shown: Vec<_> = self.shown().collect();
        html! {
            @for entry in shown.iter().take(MAX_FINDINGS) { (self.html_finding(entry)) }
            @if let Some(more @ 1..) = shown.len().checked_sub(MAX_FINDINGS) {
                p.dim { "And " (more) " more, which the text and JSON formats have." }
            }
            @if shown.is_empty() && summary.totals.ops == 0 {
                p { (phrases::no_ops(summary)) }
            } @else if shown.is_empty() && self.verdict.is_none() {
                p { (phrases::no_findings(summary)) "." }
            }
            @if let Some(small) = self.small_findings() { p.dim { (sentence(&small)) "." } }
        }
    }

    fn html_tables(&self) -> Markup {
        let summary = self.review.summary;
        let first = [
            ("Activities", Activities::of_run(summary).table(self.all)),
            ("Lines", crate::time::table(summary, self.all)),
        ];
        let first = first.into_iter().filter_map(|(title, table)| Some((title, table?)));
        html! {
            @for (title, rows) in first.chain(self.tables_of_costs()) {
                details open { summary { (title) } (table(&rows)) }
            }
            @if !self.all && summary.totals.ops > 0 {
                p.dim { "A page that is written with " code { "--all" } " has longer tables." }
            }
        }
    }

    fn html_notes(&self) -> Markup {
        let notes = phrases::notes(self.review);
        html! { @if !notes.is_empty() { (labelled(&notes)) } }
    }
}

/// One bar that divides a step of the main activity.
fn division(summary: &Summary) -> Markup {
    let activity = Activities::of_run(summary).main().map(|main| main.activity);
    let process = activities::main_process(summary).filter(|_| summary.totals.ops > 0);
    let parts = process.and_then(|process| heading::parts(process, activity));
    let Some((whose, parts)) = parts.filter(|(_, parts)| !parts.is_empty()) else {
        return html! {};
    };
    let colour = |part: &phrases::Part| match part.phase {
        Some(phase) => phase_name(phase),
        None if part.kind == TimeKind::Ops && parts[0].phase.is_some() => "gaps",
        None => colour_of(part.kind),
    };
    let label = |part: &phrases::Part| format!("{} {}", part.name, text::percent(part.share));
    html! {
        figure.card {
            figcaption {
                b { "Where " (if activity.is_some() { "a step" } else { "the run" }) " goes" }
                span.dim { (whose.trim_end_matches([':', ' '])) }
            }
            div.division {
                @for part in &parts {
                    span class=(colour(part)) title=(label(part)) style=(width(part.share)) {}
                }
            }
            (legend(parts.iter().map(|part| (colour(part), label(part)))))
        }
    }
}

/// The style sheet's class for a kind of time.
fn colour_of(kind: TimeKind) -> &'static str {
    match kind {
        TimeKind::Ops => "ops",
        TimeKind::Python => "python",
        TimeKind::Collector => "collector",
        TimeKind::Compile => "compile",
        TimeKind::Input => "input",
        TimeKind::Communication => "communication",
        TimeKind::Checkpoint => "checkpoint",
        _ => "other",
    }
}

fn width(share: f64) -> String {
    format!("width:{:.2}%", share.clamp(0.0, 1.0) * 100.0)
}

/// What each colour stands for.
fn legend(keys: impl IntoIterator<Item = (&'static str, impl AsRef<str>)>) -> Markup {
    html! {
        ul.legend { @for (colour, text) in keys { li { i class=(colour) {} (name(text.as_ref())) } } }
    }
}

/// Sentences, each beside its label.
fn labelled(lines: &[(&str, String)]) -> Markup {
    html! {
        dl {
            @for (label, line) in lines.iter().take(MAX_NOTES) {
                div data-label=(label) { dt { (label) } dd { (sentence(line)) } }
            }
        }
        @if lines.len() > MAX_NOTES { p.dim { "And more, which the text format has." } }
    }
}

fn table(Table(rows, names): &Table) -> Markup {
    html! {
        div.scrolls {
            table {
                tr { @for (at, cell) in rows[0].iter().enumerate() { th.name[at < *names] { (name(cell)) } } }
                @for row in rows[1..].iter().take(MAX_ROWS) {
                    tr { @for (at, cell) in row.iter().enumerate() { td.name[at < *names] { (name(cell)) } } }
                }
                @if rows.len() > MAX_ROWS + 1 {
                    tr { td.name colspan=(rows[0].len()) { "and more, which the text format has" } }
                }
            }
        }
    }
}
