//! Dialogues, which are drawn over a screen and have the keyboard until they are closed.

mod activities;
mod prompt;
mod slowest;
mod switches;

use dltop_analysis::text;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Clear;

use super::app::App;
use super::canvas::Canvas;
use super::keys::{self, Binding, Command, Focus};
use super::model::Model;
use super::screens::Target;
use super::theme;
use super::widgets::Cursor;
use super::work::Request;
use activities::Picker;
pub use prompt::{Prompt, Question};

const MAX_WIDTH: u16 = 110;

const BREAKPOINT_FORMS: [(&str, &str); 7] = [
    ("nan, inf", "a result first has one"),
    ("op:NAME", "op:softmax"),
    ("FILE:LINE", "train.py:42"),
    ("module:PATH", "module:encoder.layer.3"),
    ("step:N", "step:100"),
    ("redundant", "an op repeats an earlier one"),
    ("alloc>SIZE", "alloc>64MiB"),
];

pub struct Dialog {
    focus: Focus,
    cursor: Cursor,
    title: String,
    choices: Vec<(String, Option<Target>)>,
    picker: Picker,
}

/// A dialogue's selectable rows, each of one line or more, and the notes beneath them.
#[derive(Default)]
struct Contents {
    rows: Vec<Vec<Line<'static>>>,
    notes: Vec<Line<'static>>,
}

impl Dialog {
    pub fn choice(title: String, choices: Vec<(String, Option<Target>)>) -> Self {
        Self {
            focus: Focus::Choice,
            cursor: Cursor::default(),
            title,
            choices,
            picker: Picker::default(),
        }
    }

    pub fn focus(&self) -> Focus {
        self.focus
    }

    pub fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &Model, screen: Focus) {
        if self.focus == Focus::Activities {
            return self.picker.draw(canvas, area, &mut self.cursor);
        }
        let room = usize::from(area.width.min(MAX_WIDTH)) - 6;
        let keys = |focus| {
            let keys = keys::active(focus, model);
            let entry = |binding: &&Binding| (binding.all_keys(), binding.help);
            keys.iter().map(entry).collect::<Vec<_>>()
        };
        let one_each =
            |lines: Vec<Line<'static>>| lines.into_iter().map(|line| vec![line]).collect();
        let (title, Contents { rows, notes }) = match self.focus {
            Focus::Manual => {
                let rows = one_each(glossary(&keys(screen)));
                (format!("Keys on {screen:?}"), Contents { rows, ..Contents::default() })
            }
            Focus::Quitting => {
                let mut keys = keys(Focus::Quitting);
                keys.truncate(2);
                keys.push(("esc".to_owned(), "go on watching"));
                let notes = glossary(&keys);
                (
                    "The program is still running".to_owned(),
                    Contents { notes, ..Contents::default() },
                )
            }
            Focus::Switches => ("Optimisations".to_owned(), switches::contents(model)),
            Focus::Breaks => {
                let row = |each| {
                    let stops = model.stops.iter().filter(|stop| *stop == each).count() as u64;
                    let stops =
                        if model.is_replay { String::new() } else { text::plural(stops, "stop") };
                    Line::from(vec![format!("{each}  ").into(), stops.dim()])
                };
                let set = model.breakpoints.iter().map(row);
                let mut notes = vec![Line::default(), "Press a, and type one of these:".into()];
                notes.extend(glossary(&BREAKPOINT_FORMS));
                ("Breakpoints".to_owned(), Contents { rows: one_each(set.collect()), notes })
            }
            _ => {
                let lines = |(label, _): &(String, _)| {
                    dltop_report::wrap(&text::harmless(label), room)
                        .into_iter()
                        .map(Line::from)
                        .collect()
                };
                let rows = self.choices.iter().map(lines).collect();
                (self.title.clone(), Contents { rows, ..Contents::default() })
            }
        };
        let widest = rows.iter().flatten().chain(&notes).map(Line::width).max().unwrap_or(0);
        let height = rows.iter().map(Vec::len).sum::<usize>() + notes.len() + 2;
        let area = area.centered(
            Constraint::Length(widest.max(title.len() + 2).min(room + 2) as u16 + 4),
            Constraint::Length(height.min(area.height.into()) as u16),
        );
        canvas.render(Clear, area);
        canvas.button(area, Command::Wheel(0));
        let mut panel = theme::panel(title).border_style(theme::ACCENT);
        if height > area.height.into() {
            panel = panel.title_bottom(theme::corner("↓ for more"));
        }
        let mut left = canvas.panel(panel, area);
        let tallest = rows.iter().map(Vec::len).max().unwrap_or(1);
        let fitting =
            usize::from(left.height) / if height > area.height.into() { tallest } else { 1 };
        for at in self.cursor.window(rows.len(), fitting) {
            let row = Rect { height: (rows[at].len() as u16).min(left.height), ..left };
            canvas.lines(rows[at].iter().cloned(), row);
            if at == self.cursor.selected {
                canvas.buffer.set_style(row, theme::SELECTED);
            }
            canvas.button(row, Command::Row(at));
            left.y = row.bottom();
            left.height -= row.height;
        }
        canvas.lines(notes, left);
    }
}

fn glossary(entries: &[(impl AsRef<str>, &str)]) -> Vec<Line<'static>> {
    let column =
        entries.iter().map(|(term, _)| term.as_ref().chars().count()).max().unwrap_or(0) + 2;
    let line = |(term, meaning): &(_, &str)| {
        let term: &str = AsRef::as_ref(term);
        Line::from(vec![format!("{term:<column$}").fg(theme::ACCENT), meaning.to_string().into()])
    };
    entries.iter().map(line).collect()
}

impl App {
    pub fn open(&mut self, focus: Focus) {
        let mut dialog = Dialog { focus, ..Dialog::choice(String::new(), Vec::new()) };
        if focus == Focus::Activities {
            dialog.picker = Picker::new(&self.model, &mut dialog.cursor);
        }
        self.dialog = Some(dialog);
    }

    pub fn answer_dialog(&mut self, command: Command) {
        let Some(dialog) = &mut self.dialog else { return };
        let command = dialog.cursor.second_click(command);
        let row = dialog.cursor.selected;
        match (dialog.focus, command) {
            (_, Command::Back) => self.dialog = None,
            (Focus::Choice, Command::Open) => {
                let target = dialog.choices.get_mut(row).and_then(|(_, target)| target.take());
                self.dialog = None;
                if let Some(target) = target {
                    self.go(target);
                }
            }
            (Focus::Switches, Command::Open | Command::SwitchAll) if self.model.is_running() => {
                let only = (command == Command::Open).then_some(row);
                for process in self.model.processes().filter(|each| !each.switches.is_empty()) {
                    self.control
                        .send(Request::Optimize(process.pid, switches::setting(process, only)));
                }
            }
            (Focus::Activities, Command::Open) => {
                if let Some(pick) = dialog.picker.choice(row) {
                    self.dialog = None;
                    if !self.model.is_paused() {
                        self.pick(pick);
                    }
                }
            }
            (Focus::Activities, Command::Filter) => {
                let filter = dialog.picker.filter.clone();
                self.ask(Question::Activity, filter);
            }
            (Focus::Breaks, Command::Add) => self.ask(Question::Breakpoint, String::new()),
            (Focus::Breaks, Command::Remove) if row < self.model.breakpoints.len() => {
                let mut breakpoints = self.model.breakpoints.clone();
                breakpoints.remove(row);
                self.set_breakpoints(breakpoints);
            }
            _ => _ = dialog.cursor.act(command),
        }
    }
}
