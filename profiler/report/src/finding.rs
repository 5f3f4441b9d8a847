//! One finding, laid out like a compiler's diagnostic.

use std::borrow::Cow;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use dltop_analysis::{Advice, Finding, Period, Place, text};
use dltop_gate::Entry;
use unicode_width::UnicodeWidthStr;

use crate::{Style, phrases, wrap};

/// Lines past this many are counted, not shown.
const MAX_LINES: usize = 8;
/// The columns that line numbers and margins take.
const GUTTER: usize = 8;

/// A line that a finding points at.
#[non_exhaustive]
pub struct Mark<'a> {
    /// The line.
    pub place: &'a Place,
    /// What to say there, which may be nothing.
    pub label: String,
    /// Whether it is the first site.
    pub primary: bool,
}

/// A finding with its source lines, its evidence and its suggestion.
pub fn finding(finding: &Finding, style: Style) -> String {
    render(finding, None, style)
}

/// The same, with how it stands against the baseline.
pub(crate) fn entry(entry: &Entry, style: Style) -> String {
    render(&entry.finding, phrases::standing(entry), style)
}

fn render(finding: &Finding, standing: Option<String>, style: Style) -> String {
    let level = if finding.is_deliberate() {
        Level::INFO
    } else if finding.rule.is_fault() {
        Level::ERROR
    } else {
        Level::WARNING
    };
    let advice = finding.advice();
    let title = level.with_name(finding.rule.name()).primary_title(&advice.title);
    let mut group = Group::with_title(title);

    let mut marks = marks(finding, &advice);
    marks.retain(|mark| !mark.place.is_a_rank());
    let mut files: Vec<&str> = Vec::new();
    for mark in &marks {
        if !files.contains(&&*mark.place.file) {
            files.push(&mark.place.file);
        }
    }
    let mut notes = Vec::new();
    for file in files {
        let mut snippet = None;
        for mark in marks.iter().filter(|mark| *mark.place.file == *file) {
            let Some((source, span)) = span(mark.place) else {
                notes.push((
                    "at",
                    format!("{}:{}: {}", path(file, style), mark.place.line, mark.label),
                ));
                continue;
            };
            let kind = if mark.primary { AnnotationKind::Primary } else { AnnotationKind::Context };
            let before = source[..span.end].rsplit('\n').next().unwrap_or_default();
            let fits = GUTTER + before.width() + mark.label.width() <= style.width;
            if !fits && !mark.label.is_empty() {
                notes.push(("at", format!("{}: {}", mark.place, mark.label)));
            }
            let label = (fits && !mark.label.is_empty()).then_some(&*mark.label);
            let so_far = snippet.unwrap_or_else(|| Snippet::source(source).path(path(file, style)));
            snippet = Some(so_far.annotation(kind.span(span).label(label)));
        }
        group = group.elements(snippet);
    }

    notes.extend(standing.map(|standing| ("status", standing)));
    notes.extend(facts(finding, &advice));
    for (name, sentence) in notes {
        let lines = wrap(&sentence, style.width.saturating_sub(name.len() + 10).max(20));
        group = group.element(Level::NOTE.with_name(name).message(lines.join("\n")));
    }
    let renderer = if style.colour { Renderer::styled() } else { Renderer::plain() };
    renderer.term_width(style.width).render(&[group])
}

/// The lines that a finding points at, its first site first.
pub fn marks<'a>(finding: &'a Finding, advice: &'a Advice) -> Vec<Mark<'a>> {
    let others = &advice.marks;
    let mut marks = Vec::new();
    for (rank, site) in finding.sites.iter().take(MAX_LINES).enumerate() {
        let label = if rank == 0 { advice.label.clone() } else { String::new() };
        if rank == 0 || !others.iter().any(|(place, _)| place.same_line(&site.place)) {
            marks.push(Mark { place: &site.place, label, primary: rank == 0 });
        }
    }
    marks.extend(others.iter().map(|(place, label)| Mark {
        place,
        label: label.clone(),
        primary: false,
    }));
    let is_named = |at: &Place| marks.iter().any(|mark| mark.place.same_line(at));
    if let Some(place) = finding.user_site.as_ref().filter(|at| !is_named(at)) {
        marks.push(Mark { place, label: "your call that leads there".to_owned(), primary: false });
    }
    marks
}

/// What there is to say of a finding, each under a heading: its cost first, and the help last.
pub fn facts(finding: &Finding, advice: &Advice) -> Vec<(&'static str, String)> {
    let mut facts = Vec::from_iter(cost(finding).map(|cost| ("cost", cost)));
    // What is left is too small a part of the host's time to go unexplained.
    if let Some(host_ns) =
        finding.host_ns.filter(|&it| finding.has_cost() && it * 0.8 > finding.paid_ns)
    {
        let note = format!(
            "it takes the host {} a step, but the GPU works on meanwhile",
            text::duration(host_ns)
        );
        facts.push(("hidden", note));
    }
    if let Some(hidden @ 1..) = finding.sites.len().checked_sub(MAX_LINES) {
        facts.push(("also", format!("{} more", text::plural(hidden as u64, "line"))));
    }
    facts.extend(advice.notes.iter().cloned());
    let heading = if finding.tests.len() == 1 { "test" } else { "tests" };
    facts.extend(phrases::tests(finding).map(|tests| (heading, tests)));
    if finding.pids.len() > 1 {
        facts.push(("seen in", format!("{} processes", finding.pids.len())));
    }
    facts.push(("help", advice.suggestion.clone()));
    facts
}

/// What a finding costs, in one clause. A fault has none.
pub(crate) fn cost(finding: &Finding) -> Option<String> {
    let &Finding { rule, period, absorbed_ns, .. } = finding;
    if !finding.has_cost() {
        return None;
    }
    let time_ns = finding.paid_ns + absorbed_ns;
    let bytes = text::bytes(finding.redundant_bytes);
    let memory_share = text::percent(finding.memory_share);
    let mut cost = phrases::share(finding);
    if phrases::costs_only_memory(finding) {
        return Some(format!("{cost}: {bytes} a {period}"));
    }
    if period != Period::Step {
        cost += &format!("; per {period}");
    }
    cost += &format!(": {}", text::duration(time_ns));
    if rule.counts_calls() {
        cost += &format!(", {}", text::counted(finding.redundant_ops, rule.subject()));
    }
    if finding.redundant_bytes > 0.0 {
        cost += &format!(", {bytes}");
    }
    if finding.memory_share > 0.0 {
        cost += &format!(" ({memory_share} of the memory that it allocates)");
    }
    if let Some(absorber) = rule.absorber()
        && absorbed_ns > 0.0
    {
        cost += &format!("; {} absorbs {} of that", absorber.name(), text::duration(absorbed_ns));
    }
    Some(cost)
}

/// The source of a place, and the bytes to underline: its expression, or else its whole line.
pub fn span(place: &Place) -> Option<(&str, Range<usize>)> {
    let source = place.source.as_deref()?;
    let line = place.text()?;
    let start_of_line = line.as_ptr().addr() - source.as_ptr().addr();
    let whole = line.len() - line.trim_start().len()..line.trim_end().len();
    let column = |column: u32| (column as usize).checked_sub(1);
    // An expression that continues on the next line has no end column. A Rust site points at a method's name.
    let runs_on = (!place.file.ends_with(".rs")).then_some(whole.end);
    let exact = column(place.column)
        .zip(column(place.end_column).or(runs_on))
        .map(|(start, end)| start..end);
    let span = exact.filter(|span| line.get(span.clone()).is_some_and(|text| !text.is_empty()));
    let span = span.unwrap_or(whole);
    (!span.is_empty()).then(|| (source, start_of_line + span.start..start_of_line + span.end))
}

fn path(file: &str, style: Style) -> Cow<'_, str> {
    if style.short_paths
        && let Some((_, inner)) = file.rsplit_once("-packages/")
    {
        return inner.into();
    }
    let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
    let relative = here.and_then(|here| std::path::Path::new(file).strip_prefix(here).ok());
    relative.map_or(file.into(), |relative| relative.to_string_lossy())
}
