//! One finding on the page, over its source.

use std::ops::Range;

use dltop_gate::Entry;
use maud::{Markup, html};

use super::labelled;
use super::words::{block, name, sentence};
use crate::{Mark, Report, UNTRIED, facts, marks, phrases, span};

/// The lines shown on each side of a marked one.
const CONTEXT: u32 = 2;
const MAX_MARKS: usize = 16;

impl Report<'_> {
    pub(super) fn html_finding(&self, entry: &Entry) -> Markup {
        let finding = &entry.finding;
        let advice = finding.advice();
        let mut marks = marks(finding, &advice);
        marks.retain(|mark| !mark.place.is_a_rank());
        marks.truncate(MAX_MARKS);
        let mut files: Vec<Vec<&Mark<'_>>> = Vec::new();
        for mark in &marks {
            match files.iter_mut().find(|file| file[0].place.file == mark.place.file) {
                Some(file) => file.push(mark),
                None => files.push(vec![mark]),
            }
        }
        let mut notes = Vec::from_iter(phrases::standing(entry).map(|it| ("status", it)));
        notes.extend(facts(finding, &advice));
        let is_grave = finding.rule.is_fault() || self.fails(entry);
        html! {
            article.card.failed[is_grave].deliberate[finding.is_deliberate()] {
                p.tags {
                    b title=(finding.rule.page().about) { (finding.rule.name()) }
                    @if finding.has_cost() { span { (phrases::share(finding)) } }
                }
                h3 { (sentence(&advice.title)) }
                @for file in &files {
                    div.source {
                        p { (name(&phrases::position(self.review, file[0].place))) }
                        div.scrolls { (listing(file)) }
                    }
                }
                (labelled(&notes))
                @if let Some(diff) = self.suggested_diff(finding) {
                    details { summary { "Patch" } p.dim { (sentence(UNTRIED)) } (block(&diff)) }
                }
            }
        }
    }
}

/// The marked lines of one file and those around them. Without its source, only their numbers.
fn listing(marks: &[&Mark<'_>]) -> Markup {
    let source = marks.iter().find_map(|mark| mark.place.source.as_deref());
    let lines = Vec::from_iter(source.unwrap_or_default().lines());
    let text = |number: u32| lines.get(number.checked_sub(1)? as usize).copied();
    let mut numbers = Vec::new();
    for line in marks.iter().map(|mark| mark.place.line) {
        let around = line.saturating_sub(CONTEXT)..=line.saturating_add(CONTEXT);
        numbers.extend(around.filter(|&number| number == line || text(number).is_some()));
    }
    numbers.sort_unstable();
    numbers.dedup();
    html! {
        table {
            @for run in numbers.chunk_by(|&a, &b| a + 1 == b) {
                tbody { @for &number in run { (row(number, text(number), marks)) } }
            }
        }
    }
}

fn row(number: u32, text: Option<&str>, marks: &[&Mark<'_>]) -> Markup {
    let marks = Vec::from_iter(marks.iter().filter(|mark| mark.place.line == number));
    let text = text.unwrap_or_default();
    let expression = marks.first().and_then(|mark| columns(mark));
    let parts = expression
        .and_then(|at| Some([text.get(..at.start)?, text.get(at.clone())?, text.get(at.end..)?]));
    html! {
        tr.marked[!marks.is_empty()].primary[marks.iter().any(|mark| mark.primary)] {
            th { (number) }
            td {
                @match parts {
                    Some([before, marked, after]) => { (name(before)) mark { (name(marked)) } (name(after)) }
                    None => (name(text)),
                }
                @for mark in marks.iter().filter(|mark| !mark.label.is_empty()) {
                    em { (sentence(&mark.label)) }
                }
            }
        }
    }
}

/// The bytes of its line that a mark points at.
fn columns(mark: &Mark<'_>) -> Option<Range<usize>> {
    let (source, span) = span(mark.place)?;
    let line_start = source[..span.start].rfind('\n').map_or(0, |at| at + 1);
    Some(span.start - line_start..span.end - line_start)
}
