//! One finding, laid out like a compiler's diagnostic.

use std::borrow::Cow;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use dltop_analysis::{Evidence, Finding, Origin, Place, Remedy, Rule, text};

use dltop_gate::Entry;
use unicode_width::UnicodeWidthStr;

use crate::{Style, phrases, wrap};

/// Lines past this many are counted, not shown.
const MOST_LINES: usize = 8;
/// The columns that line numbers and margins take.
const GUTTER: usize = 8;

struct Mark<'a> {
    place: &'a Place,
    label: String,
    primary: bool,
}

/// A finding with its source lines, its evidence and its suggestion.
pub fn finding(finding: &Finding, style: Style) -> String {
    render(finding, None, style)
}

/// The same, with how it stands against the baseline.
pub(crate) fn entry(entry: &Entry<'_>, style: Style) -> String {
    render(entry.finding, phrases::standing(entry), style)
}

fn render(finding: &Finding, standing: Option<String>, style: Style) -> String {
    let level = if finding.is_deliberate() { Level::INFO } else { Level::WARNING };
    let title = level.with_name(finding.rule.name()).primary_title(finding.title());
    let mut group = Group::with_title(title);

    let marks = marks(finding);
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
            let mut label = Some(mark.label.clone()).filter(|label| !label.is_empty());
            let overflows =
                |label: &mut String| GUTTER + before.width() + label.width() > style.width;
            notes.extend(
                label.take_if(overflows).map(|label| ("at", format!("{}: {label}", mark.place))),
            );
            let so_far = snippet.unwrap_or_else(|| Snippet::source(source).path(path(file, style)));
            snippet = Some(so_far.annotation(kind.span(span).label(label)));
        }
        group = group.elements(snippet);
    }

    notes.extend(standing.map(|standing| ("status", standing)));
    notes.extend(facts(finding));
    for (name, sentence) in notes {
        let lines = wrap(&sentence, style.width.saturating_sub(name.len() + 10).max(20));
        group = group.element(Level::NOTE.with_name(name).message(lines.join("\n")));
    }
    let renderer = if style.colour { Renderer::styled() } else { Renderer::plain() };
    renderer.term_width(style.width).render(&[group])
}

fn marks(finding: &Finding) -> Vec<Mark<'_>> {
    let mut marks = Vec::new();
    for (rank, site) in finding.sites.iter().take(MOST_LINES).enumerate() {
        let label = if rank == 0 { site_label(finding) } else { String::new() };
        marks.push(Mark { place: &site.place, label, primary: rank == 0 });
    }
    let mut add =
        |place, label: &str| marks.push(Mark { place, label: label.into(), primary: false });
    let mut is_named = finding.sites.iter().map(|site| &site.place).collect::<Vec<_>>();
    match &finding.remedy {
        Remedy::Hoist(the_loop) if finding.has_several_results() => {
            add(the_loop, "every pass of this loop computes the same results again");
        }
        Remedy::Hoist(the_loop) => add(the_loop, "nothing that it reads changes in this loop"),
        Remedy::KeepUntilChanged(the_loop) => {
            add(the_loop, "what it reads seldom changes in this loop");
        }
        Remedy::Share { first, second } => {
            add(first, "first computed here");
            if !second.same_line(&finding.site().place) {
                add(second, "computed again here");
            }
            is_named.push(second);
        }
        _ => {}
    }
    if let Some(call) =
        finding.user_site.as_ref().filter(|at| !is_named.iter().any(|named| named.same_line(at)))
    {
        add(call, "your call that leads there");
    }
    marks
}

fn site_label(finding: &Finding) -> String {
    let site = finding.site();
    let (redundant, calls) = (text::count(site.redundant), text::count(site.calls));
    let label = match (&finding.remedy, finding.rule) {
        (Remedy::Deliberate, _) => return "runs again in the backward pass".to_owned(),
        (Remedy::Share { .. }, _) => "repeats the other call".to_owned(),
        (_, Rule::StepInvariant) if site.calls < 1.5 => "repeats the step before".to_owned(),
        (_, Rule::StepInvariant) => format!("{redundant} of {calls} calls repeat the step before"),
        _ if site.calls - site.redundant < 1.5 => {
            format!("{redundant} of {calls} calls repeat the first")
        }
        _ => format!("{redundant} of {calls} calls repeat an earlier one"),
    };
    if finding.includes_backward { label + ", forward and backward" } else { label }
}

fn facts(finding: &Finding) -> Vec<(&'static str, String)> {
    let mut facts = vec![("cost", cost(finding))];
    if let Some(hidden @ 1..) = finding.sites.len().checked_sub(MOST_LINES) {
        facts.push(("also", format!("{} more", text::plural(hidden as u64, "line"))));
    }
    let reads = finding.reads.iter().map(|read| match &read.origin {
        Origin::Line(place) => format!("{} from {place}", read.tensor),
        Origin::Optimizer => format!("{} written by the optimiser", read.tensor),
        _ => format!("{} not computed in this step", read.tensor),
    });
    let reads = reads.collect::<Vec<_>>().join("; ");
    if !finding.is_deliberate() {
        facts.extend((!reads.is_empty()).then_some(("reads", reads)));
        facts.push(("evidence", evidence(finding.evidence)));
    }
    if finding.pids.len() > 1 {
        facts.push(("seen in", format!("{} processes", finding.pids.len())));
    }
    if finding.rule == Rule::StepInvariant {
        facts.push((
            "assumes",
            "its inputs, shapes and settings stay as they were in this run".to_owned(),
        ));
    }
    if matches!(finding.remedy, Remedy::Share { .. }) && finding.includes_backward {
        facts.push(("assumes", "neither result has a gradient hook".to_owned()));
    }
    facts.push(("help", finding.suggestion()));
    facts
}

pub(crate) fn cost(finding: &Finding) -> String {
    let cost = format!(
        "{} of a step: {}, {} op{}, {}",
        text::percent(finding.share),
        text::duration(finding.paid_ns + finding.absorbed_ns),
        text::count(finding.redundant_ops),
        if finding.redundant_ops == 1.0 { "" } else { "s" },
        text::bytes(finding.redundant_bytes),
    );
    if finding.absorbed_ns == 0.0 {
        return cost;
    }
    format!("{cost}; the operation cache absorbs {} of that", text::duration(finding.absorbed_ns))
}

fn evidence(evidence: Evidence) -> String {
    let steps = text::plural(evidence.steps, "step");
    match evidence.confirmed_steps {
        _ if evidence.lineage_is_proof => format!("lineage, which no write can escape, in {steps}"),
        0 => format!("lineage alone, in {steps}; bytes were not compared"),
        confirmed => format!("lineage in {steps}, confirmed by bytes in {confirmed} of them"),
    }
}

/// The source of a place, and the bytes to underline: its expression, or else its whole line.
fn span(place: &Place) -> Option<(&str, Range<usize>)> {
    let (source, line) = (place.source.as_deref()?, place.text()?);
    let start_of_line = line.as_ptr().addr() - source.as_ptr().addr();
    let whole = line.len() - line.trim_start().len()..line.trim_end().len();
    let column = |column: u32| (column as usize).checked_sub(1);
    // An expression that goes on below has no end here. A Rust site points at a method's name.
    let runs_on = (!place.file.ends_with(".rs")).then_some(whole.end);
    let exact = column(place.column)
        .zip(column(place.end_column).or(runs_on))
        .map(|(start, end)| start..end);
    let span = exact.filter(|span| line.get(span.clone()).is_some_and(|text| !text.is_empty()));
    let span = span.unwrap_or(whole);
    (!span.is_empty()).then(|| (source, start_of_line + span.start..start_of_line + span.end))
}

fn path(file: &str, style: Style) -> Cow<'_, str> {
    let in_library = file.rsplit_once("-packages/").filter(|_| style.short_paths);
    if let Some((_, inner)) = in_library {
        return inner.into();
    }
    let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
    let relative = here.and_then(|here| std::path::Path::new(file).strip_prefix(here).ok());
    relative.map_or(file.into(), |relative| relative.to_string_lossy())
}
