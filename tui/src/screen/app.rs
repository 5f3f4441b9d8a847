//! Carries out commands, and keeps the state that no single screen owns.

use std::mem;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use crossterm::event::MouseEvent;
use dltop_analysis::{Place, Summary};
use dltop_trace::debug::Breakpoint;
use ratatui::buffer::Buffer;

use super::canvas::{Canvas, Drawn};
use super::debugging::Debugging;
use super::dialogs::{Dialog, Prompt, Question};
use super::keys::{self, Command, Focus, TABS};
use super::model::Model;
use super::output::Output;
use super::replay::Replay;
use super::screens::{Outcome, Screens, Target};
use super::work::{self, Control, Derived, Reader, Targets};
use super::{Exit, Subject, frame};
use crate::source::Program;

/// An action that only the event loop can carry out.
pub enum Action {
    Quit(Exit),
    Suspend,
    Edit(Place),
    Copy(String),
}

pub struct App {
    pub model: Model,
    pub screen: Focus,
    pub screens: Screens,
    pub dialog: Option<Dialog>,
    pub prompt: Option<Prompt>,
    pub notice: Option<String>,
    pub replay: Replay,
    pub debugging: Debugging,
    pub control: Control,
    pub reader: Reader,
    /// The screen that sent the user to this one.
    came_from: Option<Focus>,
    /// A program that quitting has to ask about.
    program: Option<Program>,
    drawn: Drawn,
    saves: u64,
    has_shown_standstill: bool,
    saving: Derived<u64, String>,
}

impl App {
    pub fn new(
        mut model: Model,
        subject: Subject,
        breakpoints: &[Breakpoint],
        reader: Reader,
    ) -> Self {
        let (output, targets, program) = match subject {
            Subject::Demo { output, program } => (Some(output), Targets::Job(program), None),
            Subject::Program { output, program } => {
                (Some(output), Targets::Job(program.clone()), Some(program))
            }
            Subject::Processes(pids) => (None, Targets::Processes(pids), None),
            Subject::Trace | Subject::Folder => (None, Targets::Nothing, None),
        };
        model.output = output.map(Output::new);
        let mut app = Self {
            model,
            screen: Focus::Overview,
            screens: Screens::default(),
            dialog: None,
            prompt: None,
            notice: None,
            replay: Replay::default(),
            debugging: Debugging::default(),
            control: Control::start(targets),
            reader,
            came_from: None,
            program,
            drawn: Drawn::default(),
            saves: 0,
            has_shown_standstill: false,
            saving: Derived::default(),
        };
        app.start_with(breakpoints);
        app
    }

    pub fn close(self) -> Result<Arc<Summary>> {
        drop(self.control);
        self.reader.close()
    }

    pub fn program(&self) -> Option<&Program> {
        self.program.as_ref()
    }

    pub fn focus(&self) -> Focus {
        self.dialog.as_ref().map_or(self.screen, Dialog::focus)
    }

    pub fn say(&mut self, notice: impl Into<String>) {
        self.notice = Some(notice.into());
    }

    pub fn is_busy(&self) -> bool {
        self.model.is_busy() || self.saving.is_busy() || self.debugging.is_busy()
    }

    /// Takes in what other threads have done. Returns whether there is anything new to draw.
    pub fn catch_up(&mut self) -> bool {
        let has_died = self.reader.has_panicked(self.model.state);
        let update = self.reader.take_update();
        assert!(update.is_some() || !has_died, "the analysis has failed");
        let (was_over, picked) = (self.model.is_over(), self.model.view.picked());
        let mut has_changed = update.map(|update| self.model.update(update)).is_some();
        // With no op to show, where the job stands is all that there is to see.
        let summary = &self.model.summary;
        let is_only_still = summary.totals.ops == 0 && self.model.standstill().is_some();
        if is_only_still
            && !mem::replace(&mut self.has_shown_standstill, true)
            && self.screen == Focus::Overview
        {
            self.screen = Focus::Processes;
        }
        if picked != self.model.view.picked() {
            self.say("those steps proved to be part of others, so all activities are shown again");
        }
        // A step that was picked while the trace was being read can now be replayed to.
        if self.model.is_over() && !was_over && self.model.pinned.is_some() {
            self.pin(self.model.pinned);
        }
        if self.saving.poll() {
            self.notice = self.saving.get().map(|(_, message)| message.to_string());
            has_changed = true;
        }
        has_changed |= self.play_on() | self.follow_processes();
        has_changed |= self.model.catch_up(self.screen);
        has_changed | self.select_pending_op()
    }

    pub fn draw(&mut self, buffer: &mut Buffer) {
        let mut canvas = Canvas { buffer, drawn: Drawn::default() };
        frame::draw(&mut canvas, self);
        self.drawn = canvas.drawn;
    }

    /// Acts on what the last frame showed: its selected op, and the values that it lacked.
    pub fn follow_frame(&mut self) {
        self.model.op = self.drawn.op.or(self.model.op);
        if let Some(request) = self.screens.inspector.take_request() {
            self.control.send(request);
        }
    }

    pub fn press(&mut self, key: &str) -> Option<Action> {
        self.notice = None;
        let command = keys::command(&keys::active(self.focus(), &self.model), key);
        if !matches!(command, Some(Command::Interrupt | Command::Suspend) if key.starts_with("ctrl"))
            && let Some(prompt) = self.prompt.take()
        {
            self.type_into(prompt, key);
            return None;
        }
        self.execute(command?)
    }

    pub fn point(&mut self, mouse: MouseEvent) -> Option<Action> {
        let command = self.drawn.command(mouse)?;
        self.notice = None;
        self.prompt = None;
        self.execute(command)
    }

    fn execute(&mut self, command: Command) -> Option<Action> {
        let tab = TABS.iter().position(|&tab| tab == self.screen).unwrap_or(0);
        match command {
            Command::Interrupt => return Some(Action::Quit(Exit::Interrupt)),
            Command::Leave => return Some(Action::Quit(Exit::Leave)),
            Command::Suspend => return Some(Action::Suspend),
            _ if self.dialog.is_some() => self.answer_dialog(command),
            Command::Quit => match &self.program {
                Some(program) if program.status().is_none() => self.open(Focus::Quitting),
                _ => return Some(Action::Quit(Exit::Leave)),
            },
            Command::Edit => match &self.drawn.place {
                Some(place) => return Some(Action::Edit(place.clone())),
                None => self.say("nothing with a line is selected"),
            },
            Command::Copy => {
                let text = self.drawn.text.clone()?;
                self.say(format!("copied: {}", text.lines().next().unwrap_or_default()));
                return Some(Action::Copy(text));
            }
            Command::Show(Focus::Inspector) => self.visit(Focus::Inspector),
            Command::Show(focus) if TABS.contains(&focus) => self.show(focus),
            Command::Show(dialog) => self.open(dialog),
            Command::NextTab => self.show(TABS[(tab + 1) % TABS.len()]),
            Command::PreviousTab => self.show(TABS[(tab + TABS.len() - 1) % TABS.len()]),
            Command::Filter => self.ask(Question::Filter, self.model.filter.clone()),
            Command::Save => self.ask(Question::Trace, self.name_for_a_trace()),
            Command::AllFindings => self.model.shows_small_findings ^= true,
            Command::SlowestStep => self.dialog = Dialog::of_the_slowest_step(&self.model),
            Command::Narrow => self.narrow_to_next_process(),
            Command::Only(pick) => self.pick(Some(pick)),
            Command::Back if !self.model.filter.is_empty() => self.model.filter.clear(),
            _ if self.move_in_time(command) || self.debug(command) => {}
            _ => self.pass_on(command),
        }
        None
    }

    /// Gives a command to the open screen.
    pub fn pass_on(&mut self, command: Command) {
        let outcome = self.screens.get(self.screen).act(command, &mut self.model);
        if !matches!(outcome, Outcome::Ignored) && self.screens.shows_one_step(self.screen) {
            self.hold_step();
        }
        match outcome {
            Outcome::Done => {}
            Outcome::Say(notice) => self.say(notice),
            Outcome::Go(target) => self.go(target),
            Outcome::Choose(title, choices) => self.dialog = Some(Dialog::choice(title, choices)),
            Outcome::Ignored if command == Command::Back => match self.came_from {
                Some(screen) => self.show(screen),
                None if self.model.pinned.is_some() && !self.model.is_replay => self.pin(None),
                None if self.screen == Focus::Overview => self.pick(None),
                None => self.show(Focus::Overview),
            },
            Outcome::Ignored => {}
        }
    }

    pub fn go(&mut self, target: Target) {
        match target {
            Target::Finding(finding) => {
                self.screens.findings.select(&finding);
                self.visit(Focus::Findings);
            }
            Target::Line(place) => {
                self.screens.source.open(place, self.screen == Focus::Source);
                self.visit(Focus::Source);
            }
            Target::OpsOf(finding) => {
                let has_it = |process: &&dltop_analysis::ProcessSummary| {
                    process.findings.iter().any(|own| own.is_like(&finding))
                };
                if self.model.process().filter(has_it).is_none() {
                    self.narrow(
                        self.model.summary.processes.iter().find(has_it).map(|it| it.stream),
                    );
                }
                self.seek_finding(&finding);
                if finding.nan_origin().is_none() {
                    self.screens.graph.show_finding(finding);
                }
                self.visit(Focus::Graph);
            }
            Target::Op(op) => {
                self.screens.graph.remember();
                self.go_to_op(op);
                self.visit(Focus::Graph);
            }
            Target::OpOfAnyStep(op) => {
                self.seek_op(op);
                self.visit(Focus::Graph);
            }
            Target::Step(index) => {
                self.screens.timeline.show_one_step();
                self.visit(Focus::Timeline);
                self.go_to_step(index);
            }
            Target::Node(key) => self.screens.graph.show_node(key),
            Target::Process(stream) => self.narrow(stream),
        }
    }

    fn show(&mut self, screen: Focus) {
        self.model.filter.clear();
        self.screen = screen;
        self.came_from = None;
    }

    /// Opens a screen so that Esc leads back.
    pub fn visit(&mut self, screen: Focus) {
        let from = if screen == self.screen { self.came_from } else { Some(self.screen) };
        self.show(screen);
        self.came_from = from;
    }

    fn name_for_a_trace(&self) -> String {
        let run = self.model.view.run();
        format!("run-{}-{}.dltrace", run.lead().map_or(0, |lead| lead.pid), run.steps())
    }

    pub fn save(&mut self, path: PathBuf) {
        let store = match self.model.store.clone() {
            Ok(_) if self.saving.is_busy() => return self.say("the last save is still under way"),
            Ok(store) => store,
            Err(why) => return self.say(format!("nothing was kept to save: {why}")),
        };
        self.say(format!("saving {}…", path.display()));
        self.saves += 1;
        self.saving.want(self.saves, || {
            move || match (work::save(&store, &path), store.failure()) {
                (Ok(()), None) => format!("saved {}", path.display()),
                (Ok(()), Some(why)) => format!("saved {}, but {why}", path.display()),
                (Err(failure), _) => format!("{failure:#}"),
            }
        });
    }
}
