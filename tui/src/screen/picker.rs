//! The process picker, which `dltop` shows when it has no arguments.

use std::time::{Duration, Instant};

use anyhow::Result;
use dltop_analysis::text;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::text::Line;

use super::canvas::{Canvas, Drawn};
use super::keys::{self, Command};
use super::terminal::{Input, Terminal};
use super::widgets::{Column, Cursor, Table};
use super::{IDLE_POLL_INTERVAL, Palette, theme};
use crate::source::{self, Signals, Watchable};

const REFRESH: Duration = Duration::from_secs(2);

/// The process that the user picks, if any.
pub fn pick(
    mut processes: Vec<Watchable>,
    palette: Palette,
    signals: &mut Signals,
) -> Result<Option<u32>> {
    let mut terminal = Terminal::enter(palette)?;
    let mut cursor = Cursor::default();
    let mut listed = Instant::now();
    let mut drawn = None;
    while !signals.pending().any(|caught| caught.is_terminating()) {
        if drawn.is_none() {
            terminal.draw(|buffer| {
                let mut canvas = Canvas { buffer, drawn: Drawn::default() };
                draw(&mut canvas, &processes, &mut cursor);
                drawn = Some(canvas.drawn);
            })?;
        }
        let selected = processes.get(cursor.selected).map(|process| process.pid);
        let input = terminal.input(IDLE_POLL_INTERVAL)?;
        let command = match drawn.take_if(|_| input.is_some()).zip(input) {
            Some((_, Input::Gone)) => break,
            Some((_, Input::Key(key))) => keys::command(&keys::picker_bindings(), &key),
            Some((drawn, Input::Mouse(mouse))) => drawn.command(mouse),
            _ => None,
        };
        match command.map(|command| cursor.second_click(command)) {
            Some(Command::Open) if selected.is_some() => return Ok(selected),
            Some(Command::Quit | Command::Interrupt) => break,
            Some(Command::Suspend) => terminal.suspend()?,
            Some(command) => _ = cursor.act(command),
            None if listed.elapsed() > REFRESH => {
                processes = source::watchable()?;
                listed = Instant::now();
                drawn = None;
                cursor.selected =
                    processes.iter().position(|it| Some(it.pid) == selected).unwrap_or(0);
            }
            None => {}
        }
    }
    Ok(None)
}

fn draw(canvas: &mut Canvas<'_>, processes: &[Watchable], cursor: &mut Cursor) {
    let [list, footer] = Layout::vertical([Fill(1), Length(1)]).areas(canvas.buffer.area);
    let inner = canvas.panel(theme::panel("Pick a process to watch"), list);
    let columns = [
        Column::text("pid", 8, 9),
        Column::text("framework", 22, 1),
        Column::filling("command", 20),
    ];
    let cell = |row: usize, column: usize, _| {
        let Watchable { pid, framework, command, .. } = &processes[row];
        Line::from(text::harmless(&[pid.to_string(), framework.clone(), command.join(" ")][column]))
    };
    Table { columns: &columns, rows: processes.len(), sort: None, cursor: Some(cursor) }
        .draw(canvas, inner, cell);
    super::frame::hints(canvas, footer, keys::picker_bindings());
}
