//! What surrounds every screen: the header, the tabs, the key bar and the dialogues.

use dltop_analysis::text;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Clear, Paragraph, Wrap};

use super::app::{App, Mode, Tab};
use super::{findings, ops, overview, theme};

const SMALLEST: (u16, u16) = (40, 10);

const HELP: &[(&str, &str)] = &[
    ("1-4, tab, ← →", "switch screens"),
    ("↑ ↓, j k, g G", "move through a list"),
    ("enter, esc", "open the finding, go back"),
    ("page up, down", "scroll a finding"),
    ("e", "open its line in $EDITOR"),
    ("a", "also list findings under 1%"),
    ("/", "filter by op, file or rule"),
    ("s", "sort the ops by the next column"),
    ("o", "switch the runtime's optimisations off or on"),
    ("space", "pause the screen, not the program"),
    ("q", "quit"),
];

const QUITTING: &[(&str, &str)] = &[
    ("s", "stop it, as Ctrl-C would"),
    ("l", "let it run on, unwatched"),
    ("esc", "go on watching"),
];

pub fn draw(frame: &mut Frame, app: &mut App) {
    if frame.area().width < SMALLEST.0 || frame.area().height < SMALLEST.1 {
        let advice = format!("dltop needs {} columns and {} rows", SMALLEST.0, SMALLEST.1);
        return frame.render_widget(Paragraph::new(advice).wrap(Wrap::default()), frame.area());
    }
    let rows =
        [Constraint::Length(1), Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)];
    let [top, tabs, body, bottom] = Layout::vertical(rows).areas(frame.area());
    header(frame, top, app);
    frame.render_widget(tab_bar(app), tabs);
    match (app.tab, &mut app.output) {
        (Tab::Findings, _) => findings::draw(frame, body, app),
        (Tab::Ops, _) => ops::draw(frame, body, app),
        (Tab::Output, Some(output)) => output.draw(frame, body),
        _ => overview::draw(frame, body, app),
    }
    frame.render_widget(key_bar(app, bottom.width), bottom);
    match app.mode {
        Mode::Help => dialogue(frame, "Keys", HELP),
        Mode::Quitting => dialogue(frame, "The program is still running", QUITTING),
        Mode::Browsing | Mode::Filtering => {}
    }
}

fn header(frame: &mut Frame, area: Rect, app: &App) {
    let summary = &app.summary;
    let (state, colour) = match &summary.end {
        _ if app.is_paused => ("PAUSED".to_owned(), Color::Yellow),
        _ if app.is_replay => {
            (if app.is_over { "REPLAY" } else { "READING" }.to_owned(), theme::ACCENT)
        }
        Some(end) if end.code != 0 => (dltop_report::phrases::outcome(end), Color::Red),
        _ if app.is_over => ("ENDED".to_owned(), theme::ACCENT),
        _ => ("LIVE".to_owned(), theme::GOOD),
    };
    let mut facts = Vec::new();
    if let Some(lead) = summary.lead() {
        if let Some(step) = lead.timeline.last() {
            facts.push(format!("step {}", step.index.saturating_add(1)));
            facts.push(format!("{}/step", text::duration(lead.step_ns())));
            let captured = lead.captured_steps() as f64 / lead.steps.max(1) as f64;
            facts.extend((captured < 1.0).then(|| format!("captured {}", text::percent(captured))));
        }
        facts.push(match summary.processes.len() - 1 {
            0 => format!("pid {}", lead.pid),
            others => format!("pid {} +{others}", lead.pid),
        });
        let off: Vec<_> =
            lead.switches.iter().filter(|(_, on)| !**on).map(|(name, _)| &**name).collect();
        facts.extend(match off.len() {
            0 => None,
            all if all == lead.switches.len() => Some("unoptimised".to_owned()),
            _ => Some(format!("no {}", off.join(","))),
        });
        facts.extend(lead.peak_bytes.map(|peak| format!("peak {}", text::bytes(peak as f64))));
        facts.push(format!("dropped {}", summary.lost_events));
    }
    let mut status =
        Line::from(vec![" ".into(), format!(" {state} ").fg(colour).reversed().bold()]);
    for fact in facts {
        if status.width() + fact.len() + 24 < area.width.into() {
            status.push_span(format!("  {fact}"));
        }
    }
    let widths = [Constraint::Fill(1), Constraint::Length(status.width() as u16 + 1)];
    let [left, right] = Layout::horizontal(widths).areas(area);
    // The last part of each path says most in the least room.
    let words: Vec<_> = summary.command.iter().filter_map(|word| word.rsplit('/').next()).collect();
    let (mut command, room) = (words.join(" "), usize::from(left.width).saturating_sub(8));
    if command.chars().count() > room {
        command = command.chars().take(room.saturating_sub(1)).chain(['…']).collect();
    }
    let title = Line::from(vec![" dltop  ".fg(theme::ACCENT).bold(), command.into()]);
    frame.render_widget(title, left);
    frame.render_widget(status, right);
}

fn tab_bar(app: &App) -> Line<'static> {
    let mut bar = Line::from(" ");
    for (position, &(tab, name)) in app.tabs().iter().enumerate() {
        let label = Span::from(format!(" {} {name} ", position + 1));
        bar.push_span(if tab == app.tab { label.style(theme::SELECTED).bold() } else { label });
    }
    if !app.filter.is_empty() {
        bar.push_span(format!("  filter: {}", app.filter).fg(Color::Yellow));
    }
    bar
}

fn key_bar(app: &App, width: u16) -> Line<'static> {
    if app.mode == Mode::Filtering {
        return Line::from(format!(" /{}▏", app.filter));
    }
    if let Some(notice) = &app.notice {
        return Line::from(format!(" {}", text::harmless(notice))).fg(Color::Yellow);
    }
    let mut keys = match app.tab {
        Tab::Overview => vec![("enter", "open"), ("e", "edit"), ("a", "all"), ("/", "filter")],
        Tab::Findings => vec![("e", "edit"), ("a", "all"), ("/", "filter"), ("pgdn", "scroll")],
        Tab::Ops => vec![("s", "sort"), ("/", "filter")],
        Tab::Output => vec![("↑↓", "scroll")],
    };
    if !app.is_replay {
        keys.push(("space", if app.is_paused { "resume" } else { "pause" }));
    }
    keys.truncate((usize::from(width) - 18) / 12);
    let spans = keys.into_iter().chain([("?", "help"), ("q", "quit")]);
    spans
        .flat_map(|(key, does)| [format!(" {key}").fg(theme::ACCENT), format!(" {does} ").into()])
        .collect()
}

fn dialogue(frame: &mut Frame, title: &str, keys: &[(&str, &str)]) {
    let column = keys.iter().map(|(key, _)| key.chars().count()).max().unwrap_or(0) + 2;
    let line = |&(key, does): &(&str, &str)| {
        Line::from(vec![format!("{key:<column$}").fg(theme::ACCENT), does.to_owned().into()])
    };
    let lines: Vec<_> = keys.iter().map(line).collect();
    let width = lines.iter().map(Line::width).max().unwrap_or(0).max(title.len()) as u16 + 4;
    let area =
        frame.area().centered(Constraint::Length(width), Constraint::Length(keys.len() as u16 + 2));
    frame.render_widget(Clear, area);
    frame.render_widget(Paragraph::new(lines).block(theme::panel(title)), area);
}
