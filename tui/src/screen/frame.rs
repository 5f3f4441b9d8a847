//! The frame around every screen.
//!
//! ```text
//! header:    the command, its state and its figures
//! tabs:      the screens, the process and the activity on show, and the filter
//! the screen, with any dialogue over it
//! scrubber:  in a replay, or on a past step
//! footer:    the keys, a notice or a question
//! ```

use dltop_analysis::{ActivityKind, Finding, ProcessSummary, text};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::app::App;
use super::canvas::Canvas;
use super::keys::{self, Binding, Command, TABS};
use super::model::Model;
use super::work::State;
use super::{names, theme};

const MIN_WIDTH: u16 = 60;
const MIN_HEIGHT: u16 = 16;

pub fn draw(canvas: &mut Canvas<'_>, app: &mut App) {
    let area = canvas.buffer.area;
    if area.width < MIN_WIDTH || area.height < MIN_HEIGHT {
        let advice = format!("dltop needs {MIN_WIDTH} columns and {MIN_HEIGHT} rows. q quits.");
        return canvas.message(&advice, area);
    }
    let has_scrubber = app.model.is_replay || app.model.pinned.is_some() && !app.model.is_paused();
    let heights = [Length(1), Length(1), Fill(1), Length(has_scrubber.into()), Length(1)];
    let [top, tabs, body, scrubber, bottom] = Layout::vertical(heights).areas(area);
    header(canvas, top, &app.model);
    tab_bar(canvas, tabs, app);
    app.screens.get(app.screen).draw(canvas, body, &mut app.model);
    match app.model.state {
        State::Reading(Some(share)) => progress(canvas, scrubber, "reading", share),
        State::Seeking(share) => progress(canvas, scrubber, "seeking", share),
        _ => app.draw_scrubber(canvas, scrubber),
    }
    if let Some(dialog) = &mut app.dialog {
        canvas.drawn.buttons = vec![(area, Command::Back)];
        dialog.draw(canvas, body, &app.model, app.screen);
    }
    footer(canvas, bottom, app);
}

fn header(canvas: &mut Canvas<'_>, area: Rect, model: &Model) {
    let summary = &model.summary;
    let badge = |word: &str, colour: Color| format!(" {word} ").fg(colour).reversed().bold();
    let hang = model.view.run().findings.iter().find_map(Finding::standstill);
    let state = match &summary.end {
        _ if model.is_paused() => Span::styled(" PAUSED ", theme::WARNING).bold(),
        _ if model.is_frozen => Span::styled(" FROZEN ", theme::WARNING).bold(),
        _ if model.is_running()
            && let Some(hang) = hang =>
        {
            badge(&format!("HUNG{}", hang.lasting()), theme::WASTED)
        }
        _ if model.is_running() && summary.has_only_stalls() => {
            Span::styled(" STILL ", theme::WARNING).bold()
        }
        _ if model.is_replay => {
            badge(if model.is_over() { "REPLAY" } else { "READING" }, theme::ACCENT)
        }
        Some(end) if end.code != 0 => badge(&dltop_report::phrases::outcome(end), theme::WASTED),
        _ if model.is_over() => badge("ENDED", theme::ACCENT),
        _ => badge("LIVE", theme::GOOD),
    };
    let mut status = Line::from(vec![" ".into(), state]);
    if hang.is_some() && !model.is_running() {
        status.extend([" ".into(), badge("HUNG", theme::WASTED)]);
    }
    for fact in model.process().map(|process| facts(process, model)).unwrap_or_default() {
        if status.width() + fact.len() + 28 < area.width.into() {
            status.push_span(format!("  {fact}"));
        }
    }
    let [left, right] =
        Layout::horizontal([Fill(1), Length(status.width() as u16 + 1)]).areas(area);
    // Show only the last component of each path, to save room.
    let words: Vec<_> = summary.command.iter().filter_map(|word| word.rsplit('/').next()).collect();
    canvas.line(vec![" dltop  ".fg(theme::ACCENT).bold(), words.join(" ").into()], left);
    canvas.line(status, right);
}

/// The figures for the header, most important first.
fn facts(process: &ProcessSummary, model: &Model) -> Vec<String> {
    let (mut facts, lost) = (Vec::new(), model.summary.lost_events);
    if lost > 0 {
        facts.push(format!("dropped {lost}"));
    }
    if process.steps > 0 {
        facts.extend(steps(process, model));
        let captured = theme::share(process.captured_steps, process.steps);
        if captured < 1.0 {
            facts.push(format!("captured {}", text::percent(captured)));
        }
    }
    let off: Vec<_> =
        process.switches.iter().filter(|(_, on)| !**on).map(|(name, _)| &**name).collect();
    facts.extend(match off.len() {
        0 => None,
        all if all == process.switches.len() => Some("unoptimised".to_owned()),
        _ => Some(format!("no {}", off.join(","))),
    });
    facts.extend(process.peak_bytes.map(|peak| format!("peak {}", text::bytes(peak as f64))));
    facts.push(match model.processes().count() - 1 {
        others if process.pid == 0 => text::plural(others as u64 + 1, "rank"),
        0 => format!("pid {}", process.pid),
        others => format!("pid {} +{others}", process.pid),
    });
    facts
}

/// How many steps there have been, and how long one takes.
fn steps(process: &ProcessSummary, model: &Model) -> Vec<String> {
    let all = model.view.widened(process).steps;
    let count = match (model.view.subject(process), process.timeline.last()) {
        // No test stands for a suite.
        (Some(main), _) if main.kind == ActivityKind::Test && process.activities.len() > 1 => {
            let mut tests: Vec<_> = process.activities.iter().flat_map(|it| &it.test).collect();
            tests.dedup();
            let tests = text::plural(tests.len() as u64, "test");
            return vec![format!("{} in {tests}", text::plural(all, "step"))];
        }
        (Some(main), _) => {
            format!("{} of {all}", text::plural(main.steps, &format!("{} step", main.kind)))
        }
        (None, Some(last)) if model.is_running() => {
            format!("step {}", last.index.saturating_add(1))
        }
        (None, _) => text::plural(all, "step"),
    };
    let step_ns = process.step_ns();
    let time = (step_ns > 0.0).then(|| format!("{}/step", text::duration(step_ns)));
    [count].into_iter().chain(time).collect()
}

fn tab_bar(canvas: &mut Canvas<'_>, area: Rect, app: &App) {
    let model = &app.model;
    let narrowed = model.narrowed.and(model.process());
    let mut notes: Vec<_> =
        narrowed.map(|it| format!("only {}", names::process(it))).into_iter().collect();
    notes.extend(model.view.activity().map(|it| format!("only {}", names::activity(it))));
    if !model.filter.is_empty() {
        notes.push(format!("/{}", text::harmless(&model.filter)));
    }
    if !model.breakpoints.is_empty() {
        notes.push(text::plural(model.breakpoints.len() as u64, "break"));
    }
    let note = |note: &String| [Span::styled(format!(" {note} "), theme::WARNING), " ".into()];
    let notes: Line<'_> = notes.iter().flat_map(note).collect();
    let room = (notes.width() as u16).min(area.width / 2);
    let [tabs, right] = Layout::horizontal([Fill(1), Length(room)]).areas(area);
    canvas.line(notes, right);

    // Drop the tab names' padding, and then truncate them, until all fit.
    let label = |at: usize, (gap, space, letters): (&str, &str, usize)| match TABS[at] {
        tab if tab == app.screen => format!("{gap}{} {tab:?} ", at + 1),
        tab => format!("{gap}{}{space}{:.letters$} ", at + 1, format!("{tab:?}")),
    };
    let fits = |&style: &(&str, &str, usize)| {
        (0..TABS.len()).map(|at| label(at, style).len()).sum::<usize>() <= tabs.width.into()
    };
    let styles =
        [(" ", " ", 9), ("", " ", 9), ("", "", 9), ("", " ", 4), ("", " ", 3), ("", "", 3)];
    let style = styles.into_iter().find(fits).unwrap_or(("", "", 0));
    let mut x = tabs.x;
    for (at, &tab) in TABS.iter().enumerate() {
        let label = label(at, style);
        let cell = Rect { x, width: label.len() as u16, ..tabs }.intersection(tabs);
        canvas.line(if tab == app.screen { label.bold().reversed() } else { label.into() }, cell);
        canvas.button(cell, Command::Show(tab));
        x = cell.right();
    }
}

fn progress(canvas: &mut Canvas<'_>, area: Rect, activity: &str, share: f64) {
    let bar = theme::bar(share, usize::from(area.width) - 16).fg(theme::ACCENT);
    canvas.line(vec![format!(" {activity} {:3.0}% ", share * 100.0).bold(), bar], area);
}

fn footer(canvas: &mut Canvas<'_>, area: Rect, app: &App) {
    if let Some(prompt) = &app.prompt {
        return prompt.draw(canvas, area);
    }
    if let Some(notice) = &app.notice {
        return canvas.line(format!(" {}", text::harmless(notice)).bold(), area);
    }
    hints(canvas, area, keys::active(app.focus(), &app.model));
}

/// Draws as many key hints as fit.
pub fn hints(canvas: &mut Canvas<'_>, area: Rect, mut hinted: Vec<&Binding>) {
    hinted.retain(|binding| !binding.hint.is_empty());
    let hint = |binding: &Binding| {
        Line::from(vec![
            format!(" {}", binding.main_keys()).fg(theme::ACCENT).bold(),
            format!(" {} ", binding.hint).into(),
        ])
    };
    // The last two, help and quit, always stay.
    while hinted.len() > 2
        && hinted.iter().map(|binding| hint(binding).width()).sum::<usize>() > area.width.into()
    {
        hinted.remove(hinted.len() - 3);
    }
    let mut x = area.x;
    for binding in hinted {
        let cell = Rect { x, width: hint(binding).width() as u16, ..area };
        canvas.line(hint(binding), cell);
        canvas.button(cell, binding.keys[0].1);
        x = cell.right();
    }
}
