//! A text prompt in the footer, and the handling of its answer.

use std::path::PathBuf;

use dltop_analysis::text;
use dltop_trace::debug::Breakpoint;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::screen::app::App;
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::theme;
use crate::screen::work::Request;

#[derive(Clone, Copy, PartialEq)]
pub enum Question {
    Filter,
    /// The filter of the picker of activities.
    Activity,
    Step,
    Breakpoint,
    Trace,
    Tensor,
}

pub struct Prompt {
    question: Question,
    answer: String,
}

impl Prompt {
    pub fn draw(&self, canvas: &mut Canvas<'_>, area: Rect) {
        let question = match self.question {
            Question::Filter | Question::Activity => " /",
            Question::Step => " go to step: ",
            Question::Breakpoint => " break at: ",
            Question::Trace => " save the recording as: ",
            Question::Tensor => " save the tensor as: ",
        };
        let answer = text::harmless(&self.answer);
        let line =
            Line::from(vec![question.fg(theme::ACCENT).bold(), answer.into(), " ".reversed()]);
        // Keep the end of a long answer visible, since that is where the user types.
        let overflows = line.width() > area.width.into();
        canvas.render(if overflows { line.right_aligned() } else { line }, area);
    }
}

impl App {
    pub fn ask(&mut self, question: Question, answer: String) {
        self.prompt = Some(Prompt { question, answer });
    }

    pub fn type_into(&mut self, mut prompt: Prompt, key: &str) {
        match key {
            "enter" => return self.accept(prompt),
            "esc" | "ctrl-u" => prompt.answer.clear(),
            "backspace" | "ctrl-h" => _ = prompt.answer.pop(),
            "space" => prompt.answer.push(' '),
            "↑" | "↓" | "←" | "→" => {}
            character if character.chars().count() == 1 => prompt.answer.push_str(character),
            _ => {}
        }
        if prompt.question == Question::Filter {
            self.model.filter.clone_from(&prompt.answer);
        }
        if let (Question::Activity, Some(dialog)) = (prompt.question, &mut self.dialog) {
            dialog.picker.filter.clone_from(&prompt.answer);
            dialog.cursor.jump(0);
        }
        self.prompt = (key != "esc").then_some(prompt);
    }

    /// Adds the first line of `text` to the answer, if a question is open.
    pub fn paste(&mut self, text: &str) {
        if let Some(mut prompt) = self.prompt.take() {
            prompt.answer.push_str(text.split(['\r', '\n']).next().unwrap_or_default());
            self.type_into(prompt, "");
        }
    }

    fn accept(&mut self, Prompt { question, answer }: Prompt) {
        match question {
            _ if answer.trim().is_empty() => {}
            Question::Filter => self.pass_on(Command::Filtered),
            Question::Activity => {}
            Question::Step => match answer.trim().parse() {
                Ok(step) => self.go_to_step(step),
                Err(_) => self.say(format!("{answer} is not the number of a step")),
            },
            Question::Breakpoint => match answer.parse::<Breakpoint>() {
                Ok(new) => {
                    let mut breakpoints = self.model.breakpoints.clone();
                    breakpoints.retain(|old| *old != new);
                    breakpoints.push(new);
                    self.set_breakpoints(breakpoints);
                    self.dialog = None;
                }
                Err(wrong) => self.say(format!("{answer}: {wrong}")),
            },
            Question::Trace => self.save(expand_home(&answer)),
            Question::Tensor => match self.model.paused().zip(self.screens.inspector.tensor()) {
                Some(((pid, _), (_, tensor))) => {
                    self.control.send(Request::Save(
                        pid,
                        Box::new(tensor.clone()),
                        expand_home(&answer),
                    ));
                }
                None => self.say("the program has moved on"),
            },
        }
    }
}

/// Expands a leading `~/`, as a shell would have.
fn expand_home(answer: &str) -> PathBuf {
    let in_home = answer.strip_prefix("~/").zip(std::env::home_dir());
    in_home.map_or_else(|| answer.into(), |(rest, home)| home.join(rest))
}
