//! One finding in full: what it costs and what to do, its source, and what it rests on.

use std::collections::BTreeSet;

use dltop_analysis::{Finding, Place};
use dltop_report::{Mark, wrap};
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use crate::screen::theme;
use crate::screen::widgets::{Listing, Listings};

/// The columns of a heading, and of a line's number with its margin.
const MARGIN: usize = 10;

pub fn lines(finding: &Finding, area: Rect, listings: &mut Listings) -> Vec<Line<'static>> {
    let width = usize::from(area.width);
    let note = |(heading, sentence): &(&str, String)| {
        let headings = [*heading].into_iter().chain(std::iter::repeat(""));
        let line = |(text, heading): (String, &str)| {
            let text = if heading == "help" { text.fg(theme::GOOD) } else { text.into() };
            Line::from(vec![format!("{heading:<MARGIN$}").bold(), text])
        };
        wrap(sentence, width.saturating_sub(MARGIN))
            .into_iter()
            .zip(headings)
            .map(line)
            .collect::<Vec<_>>()
    };
    let advice = finding.advice();
    let (first, rest): (Vec<_>, Vec<_>) = dltop_report::facts(finding, &advice)
        .into_iter()
        .partition(|(heading, _)| ["cost", "help"].contains(heading));
    let mut lines: Vec<Line<'_>> =
        wrap(&advice.title, width).into_iter().map(|it| it.bold().into()).collect();
    lines.extend(first.iter().flat_map(note));

    let (mut marks, others): (Vec<_>, Vec<_>) = dltop_report::marks(finding, &advice)
        .into_iter()
        .partition(|mark| mark.primary || !mark.label.is_empty());
    while let Some(file) = marks.first().map(|mark| mark.place.file.clone()) {
        let own: Vec<_> = marks.extract_if(.., |mark| mark.place.file == file).collect();
        let place = own[0].place;
        let function = place.function.as_deref().unwrap_or_default();
        lines.extend([
            Line::default(),
            vec![place.to_string().fg(theme::ACCENT), format!("  {function}").dim()].into(),
        ]);
        let the_loop = finding.the_loop().filter(|the_loop| the_loop.file == file);
        match listings.of(place) {
            Some(listing) => lines.extend(excerpt(listing, &own, the_loop, area)),
            None => {
                let as_note = |mark: &Mark<'_>| ("at", format!("{}: {}", mark.place, mark.label));
                lines.extend(own.iter().flat_map(|mark| note(&as_note(mark))));
                lines.push("The trace does not hold this file's text.".dim().into());
            }
        }
    }
    lines.push(Line::default());
    for (mark, heading) in others.iter().zip(["with"].into_iter().chain(std::iter::repeat(""))) {
        let code = listings.of(mark.place).map(|listing| listing.statement(mark.place.line));
        let lead = vec![
            format!("{heading:<MARGIN$}").bold(),
            format!("{}  ", mark.place).fg(theme::ACCENT),
        ];
        lines.push([lead, code.unwrap_or_default().spans].concat().into());
    }
    lines.extend(rest.iter().flat_map(note));
    let frame = |(at, place): (usize, &Place)| {
        let function = place.function.as_deref().unwrap_or_default();
        note(&(if at == 0 { "stack" } else { "" }, format!("{place}  {function}")))
    };
    lines.extend(
        finding
            .stack
            .iter()
            .rev()
            .filter(|place| !place.only_forwards())
            .enumerate()
            .flat_map(frame),
    );
    lines
}

/// The marked lines of a file and those near them, with a bracket beside the loop.
fn excerpt(
    listing: &Listing,
    marks: &[Mark<'_>],
    the_loop: Option<&Place>,
    area: Rect,
) -> Vec<Line<'static>> {
    let body = the_loop.and_then(|place| Some(place.line..=listing.end_of_loop(place.line)?));
    let context = u32::from(area.height / 16).min(3);
    let mut shown = BTreeSet::new();
    for line in marks.iter().map(|mark| mark.place.line) {
        shown.extend(
            line.saturating_sub(context).max(1)
                ..=line.saturating_add(context).min(listing.line_count()),
        );
    }
    if let Some(body) = &body
        && body.clone().count() <= usize::from(area.height / 2)
    {
        shown.extend(body.clone());
    }
    let indent_of = |&number: &u32| listing.text(number).find(|it: char| !it.is_whitespace());
    let indent = shown.iter().filter_map(indent_of).min().unwrap_or(0);
    let bracket = |number: u32, is_below: bool| match &body {
        Some(body) if number == *body.start() && !is_below => "╭",
        Some(body) if number == *body.end() && is_below => " ",
        Some(body) if number == *body.end() => "╰",
        Some(body) if body.contains(&number) => "│",
        _ => " ",
    };

    let mut lines = Vec::new();
    for &number in &shown {
        let margin = |text: String, bracket: &str| {
            vec![format!("{text:>6} ").dim(), format!("{bracket}  ").fg(theme::ACCENT)]
        };
        if !lines.is_empty() && !shown.contains(&(number - 1)) {
            lines.push(margin("…".to_owned(), bracket(number - 1, true)).into());
        }
        let mut here = marks.iter().filter(|mark| mark.place.line == number);
        let marked =
            here.clone().find(|mark| mark.primary).and_then(|mark| dltop_report::span(mark.place));
        let code = listing.line(number, indent, marked.map(|(_, bytes)| bytes));
        let mark = here.find(|mark| !mark.label.is_empty());
        let room = mark.map_or(usize::MAX, |_| usize::from(area.width).saturating_sub(MARGIN));
        for (at, code) in fold(code, room).into_iter().enumerate() {
            let label = if at == 0 { number.to_string() } else { String::new() };
            lines.push([margin(label, bracket(number, at > 0)), code].concat().into());
        }
        let Some(mark) = mark else { continue };
        let colour = if mark.primary { theme::WASTED } else { theme::ACCENT };
        let start =
            (mark.place.column as usize).saturating_sub(1).max(indent_of(&number).unwrap_or(0));
        let before =
            listing.text(number).get(indent..start).unwrap_or_default().replace('\t', "    ");
        let lead = Span::from(before).width().min(usize::from(area.width / 3));
        let room = usize::from(area.width).saturating_sub(MARGIN + lead + 2);
        for (at, words) in wrap(&mark.label, room).into_iter().enumerate() {
            let label =
                Span::from(format!("{:lead$}{} {words}", "", if at == 0 { "↑" } else { " " }));
            lines.push(
                [margin(String::new(), bracket(number, true)), vec![label.fg(colour)]]
                    .concat()
                    .into(),
            );
        }
    }
    lines
}

/// Breaks code into rows of `room` columns at most, between words where it can.
fn fold(code: Vec<Span<'static>>, room: usize) -> Vec<Vec<Span<'static>>> {
    let mut rows = Vec::new();
    let mut row = Vec::<Span<'_>>::new();
    let mut used = 0;
    for grapheme in code.iter().flat_map(|span| span.styled_graphemes(Style::new())) {
        row.push(Span::styled(grapheme.symbol.to_owned(), grapheme.style));
        used += row[row.len() - 1].width();
        if used > room {
            let gap =
                row.windows(2).rposition(|pair| pair[0].content != " " && pair[1].content == " ");
            let rest = row.split_off(gap.map_or(row.len() - 1, |at| at + 2));
            used = rest.iter().map(Span::width).sum();
            rows.push(std::mem::replace(&mut row, rest));
        }
    }
    rows.push(row);
    rows
}
