//! The list of processes from which bare `dltop` lets one be picked.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use dltop_analysis::text;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table, TableState};

use super::{KEY_PATIENCE, Terminal, has_hung_up, theme};
use crate::source::{self, Signals, Watchable};

const REFRESH: Duration = Duration::from_secs(2);

/// The process that the user picks, if any.
pub fn pick(mut processes: Vec<Watchable>, signals: &mut Signals) -> Result<Option<u32>> {
    let mut terminal = Terminal(Some(ratatui::try_init().context("cannot use the terminal")?));
    let (mut rows, mut listed) = (TableState::default().with_selected(0), Instant::now());
    loop {
        if let Some(terminal) = &mut terminal.0 {
            terminal.draw(|frame| draw(frame, &processes, &mut rows)).context("cannot draw")?;
        }
        let selected =
            rows.selected().and_then(|row| processes.get(row)).map(|process| process.pid);
        let has_key = event::poll(Duration::ZERO).context("cannot read the keyboard")?;
        if has_key
            && let Event::Key(key) = event::read().context("cannot read the keyboard")?
            && key.kind != KeyEventKind::Release
        {
            match key.code {
                KeyCode::Enter if selected.is_some() => return Ok(selected),
                KeyCode::Down | KeyCode::Char('j') => rows.select_next(),
                KeyCode::Up | KeyCode::Char('k') => rows.select_previous(),
                KeyCode::Esc | KeyCode::Char('q') => return Ok(None),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(None),
                _ => {}
            }
        } else if has_hung_up(KEY_PATIENCE) || signals.pending().any(|caught| caught.is_ending()) {
            return Ok(None);
        } else if listed.elapsed() > REFRESH {
            (processes, listed) = (source::watchable()?, Instant::now());
            rows.select(
                processes.iter().position(|process| Some(process.pid) == selected).or(Some(0)),
            );
        }
    }
}

fn draw(frame: &mut Frame, processes: &[Watchable], rows: &mut TableState) {
    let [list, keys] = Layout::vertical([Fill(1), Length(1)]).areas(frame.area());
    let row = |each: &Watchable| {
        Row::new(
            [&each.pid.to_string(), &each.framework, &each.command.join(" ")]
                .map(|cell| text::harmless(cell)),
        )
    };
    let table = Table::new(processes.iter().map(row), [Length(8), Length(22), Fill(1)])
        .header(Row::new(["pid", "framework", "command"]).bold())
        .block(theme::panel("Pick a process to watch"))
        .row_highlight_style(theme::SELECTED);
    frame.render_stateful_widget(table, list, rows);
    let help = [("↑↓", "move"), ("enter", "attach"), ("q", "quit")];
    let help = help
        .into_iter()
        .flat_map(|(key, does)| [format!(" {key}").fg(theme::ACCENT), format!(" {does} ").into()]);
    frame.render_widget(help.collect::<Line<'_>>(), keys);
}
