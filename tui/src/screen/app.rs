//! What the screen is showing, and what each key does to that.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use dltop_analysis::{Finding, OpTotal, Place, Summary};
use ratatui::widgets::TableState;
use rustix::process::Signal;

use super::ops::Order;
use super::output::Output;
use super::{Exit, Subject, Update};
use crate::source::Program;

const PAGE: isize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Tab {
    Overview,
    Findings,
    Ops,
    Output,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Browsing,
    Filtering,
    Help,
    /// Asking what is to become of a program that still runs.
    Quitting,
}

pub enum Action {
    Quit(Exit),
    Edit(Place),
    /// Switch the optimisations of the process with this id.
    Optimize(u32),
}

pub struct App {
    pub summary: Summary,
    /// Whether the summary is the last.
    pub is_over: bool,
    pub is_replay: bool,
    pub program: Option<Program>,
    pub output: Option<Output>,
    pub tab: Tab,
    pub mode: Mode,
    pub filter: String,
    pub shows_small_findings: bool,
    pub order: Order,
    pub finding_rows: TableState,
    pub op_rows: TableState,
    pub detail_scroll: usize,
    pub notice: Option<String>,
    pub is_paused: bool,
    /// The latest update, while the screen is paused.
    held: Option<Update>,
}

impl App {
    pub fn new(subject: Subject) -> Self {
        let is_replay = matches!(subject, Subject::Trace);
        let (output, program) = match subject {
            Subject::Demo { output } => (Some(output), None),
            Subject::Program { output, program } => (Some(output), Some(program)),
            Subject::Process | Subject::Trace => (None, None),
        };
        Self {
            summary: Summary::default(),
            is_over: false,
            is_replay,
            program,
            output: output.map(Output::new),
            tab: Tab::Overview,
            mode: Mode::Browsing,
            filter: String::new(),
            shows_small_findings: false,
            order: Order::SelfTime,
            finding_rows: TableState::new().with_selected(0),
            op_rows: TableState::new().with_selected(0),
            detail_scroll: 0,
            notice: None,
            is_paused: false,
            held: None,
        }
    }

    pub fn tabs(&self) -> &'static [(Tab, &'static str)] {
        const ALL: &[(Tab, &str)] = &[
            (Tab::Overview, "Overview"),
            (Tab::Findings, "Findings"),
            (Tab::Ops, "Ops"),
            (Tab::Output, "Output"),
        ];
        &ALL[..ALL.len() - usize::from(self.output.is_none())]
    }

    pub fn update(&mut self, update: Update) {
        if self.is_paused {
            self.held = Some(update);
            return;
        }
        // The selection stays with its finding when the ranking changes.
        let selected = self.selected_finding().cloned().filter(|_| self.tab == Tab::Findings);
        (self.summary, self.is_over) = (update.summary, update.is_last);
        let is_same = |old: &Finding, new: &Finding| {
            old.rule == new.rule
                && new.sites.iter().any(|site| site.place.same_line(&old.site().place))
        };
        let row =
            selected.and_then(|old| self.findings().iter().position(|new| is_same(&old, new)));
        if row.is_some() {
            self.finding_rows.select(row);
        }
    }

    /// The findings that the filter and the size limit let through.
    pub fn findings(&self) -> Vec<&Finding> {
        let is_listed = |finding: &&Finding| {
            let mut texts = finding.sites.iter().flat_map(|site| [&*site.place.file, &*site.op]);
            (self.shows_small_findings || finding.is_worth_showing())
                && (self.matches(finding.rule.name()) || texts.any(|text| self.matches(text)))
        };
        self.summary.findings.iter().filter(is_listed).collect()
    }

    pub fn selected_finding(&self) -> Option<&Finding> {
        let findings = self.findings();
        findings.get(self.finding_rows.selected().unwrap_or(0)).or(findings.last()).copied()
    }

    pub fn ops(&self) -> Vec<&OpTotal> {
        let mut ops: Vec<_> = self.summary.ops.iter().filter(|op| self.matches(&op.name)).collect();
        ops.sort_by_key(|op| std::cmp::Reverse(self.order.of(op)));
        ops
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.notice = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            let interrupt = key.code == KeyCode::Char('c');
            return interrupt.then_some(Action::Quit(Exit::Stop(Signal::INT)));
        }
        match (self.mode, key.code) {
            (Mode::Browsing, code) => return self.browse(code),
            (Mode::Quitting, KeyCode::Char('s')) => {
                return Some(Action::Quit(Exit::Stop(Signal::INT)));
            }
            (Mode::Quitting, KeyCode::Char('l')) => return Some(Action::Quit(Exit::Leave)),
            (Mode::Filtering, KeyCode::Char(character)) => self.filter.push(character),
            (Mode::Filtering, KeyCode::Backspace) => _ = self.filter.pop(),
            (Mode::Filtering, KeyCode::Esc) => {
                (self.filter, self.mode) = (String::new(), Mode::Browsing);
            }
            _ => self.mode = Mode::Browsing,
        }
        None
    }

    fn browse(&mut self, key: KeyCode) -> Option<Action> {
        let tabs = self.tabs();
        let position = tabs.iter().position(|(tab, _)| *tab == self.tab).unwrap_or(0);
        match key {
            KeyCode::Char('q') => match &self.program {
                Some(program) if program.status().is_none() => self.mode = Mode::Quitting,
                _ => return Some(Action::Quit(Exit::Leave)),
            },
            KeyCode::Char('e') => {
                return Some(Action::Edit(self.selected_finding()?.site().place.clone()));
            }
            KeyCode::Char('o') if !self.is_replay && !self.is_over => {
                return Some(Action::Optimize(self.summary.lead()?.pid));
            }
            KeyCode::Char(digit @ '1'..='9') => {
                self.tab = tabs.get(digit as usize - '1' as usize)?.0;
            }
            KeyCode::Tab | KeyCode::Right => self.tab = tabs[(position + 1) % tabs.len()].0,
            KeyCode::BackTab | KeyCode::Left => {
                self.tab = tabs[(position + tabs.len() - 1) % tabs.len()].0;
            }
            KeyCode::Enter if self.tab == Tab::Overview => self.tab = Tab::Findings,
            KeyCode::Esc if self.filter.is_empty() => self.tab = Tab::Overview,
            KeyCode::Esc => self.filter.clear(),
            KeyCode::Char('/') => self.mode = Mode::Filtering,
            KeyCode::Char('?') => self.mode = Mode::Help,
            KeyCode::Char('a') => self.shows_small_findings ^= true,
            KeyCode::Char('s') if self.tab == Tab::Ops => self.order = self.order.next(),
            KeyCode::Char(' ') if !self.is_replay => {
                self.is_paused ^= true;
                let held = self.held.take()?;
                self.update(held);
            }
            KeyCode::PageDown if self.tab == Tab::Findings => self.detail_scroll += PAGE as usize,
            KeyCode::PageUp if self.tab == Tab::Findings => {
                self.detail_scroll = self.detail_scroll.saturating_sub(PAGE as usize);
            }
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::PageDown => self.step(PAGE),
            KeyCode::PageUp => self.step(-PAGE),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Home | KeyCode::Char('g') => self.step(-isize::MAX),
            _ => {}
        }
        None
    }

    /// Moves through the current list. Drawing brings a place past its end back.
    fn step(&mut self, rows: isize) {
        let table = match (self.tab, &mut self.output) {
            (Tab::Output, Some(output)) => {
                output.scrolled_back = output.scrolled_back.saturating_add_signed(-rows);
                return;
            }
            (Tab::Ops, _) => &mut self.op_rows,
            _ => {
                self.detail_scroll = 0;
                &mut self.finding_rows
            }
        };
        table.select(Some(table.selected().unwrap_or(0).saturating_add_signed(rows)));
    }

    fn matches(&self, text: &str) -> bool {
        self.filter.is_empty() || text.to_lowercase().contains(&self.filter.to_lowercase())
    }
}
