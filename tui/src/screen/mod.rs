//! The terminal screens.
//!
//! Keys become [commands](keys). The [`App`] carries them out, itself or through the open
//! [screen](screens), which draws what the [`Model`] holds. Anything slow runs on other threads, in
//! [`work`].

mod app;
mod canvas;
mod debugging;
mod dialogs;
mod editor;
mod frame;
mod keys;
mod model;
mod names;
mod narrowing;
mod output;
mod palette;
mod picker;
mod replay;
mod screens;
mod terminal;
mod theme;
mod view;
mod widgets;
mod work;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use dltop_analysis::Summary;
use dltop_explore::StoreWriter;
use dltop_trace::Home;
use dltop_trace::debug::Breakpoint;

use crate::session::Session;
use crate::source::{Caught, Program, Signals};
use app::{Action, App};
use model::Model;
pub use palette::Palette;
pub use picker::pick;
use terminal::{Input, Terminal};
use work::Reader;

/// How long to wait for a key before checking for updates, with and without work under way.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(8);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How much of a live run is kept to go back to and to save.
const LIVE_TAPE_BYTES: u64 = 1 << 30;

/// What is being watched.
pub enum Subject {
    /// A demo, which ends with the screen.
    Demo {
        output: File,
        program: Program,
    },
    /// A command that dltop started.
    Program {
        output: File,
        program: Program,
    },
    /// The processes that dltop attached to.
    Processes(Vec<u32>),
    /// Traces that other dltops are writing.
    Folder,
    Trace,
}

/// What happens to the watched program when the screen closes.
#[derive(Clone, Copy)]
pub enum Exit {
    /// It keeps running. Signals that were sent to dltop are still forwarded.
    Leave,
    Interrupt,
    /// The terminal was closed.
    HangUp,
}

/// The screens' options from the command line.
pub struct Setup<'a> {
    pub subject: Subject,
    pub breakpoints: &'a [Breakpoint],
    pub palette: Palette,
}

/// Shows a session until the user quits.
pub fn show(
    session: Session,
    setup: Setup<'_>,
    signals: &mut Signals,
) -> Result<(Exit, Arc<Summary>)> {
    let is_replay = matches!(setup.subject, Subject::Trace);
    if !is_replay {
        lower_mmap_threshold();
    }
    let cap_bytes = if is_replay { u64::MAX } else { LIVE_TAPE_BYTES };
    let writer = Home::open().and_then(|home| StoreWriter::new(&home, cap_bytes));
    let store = writer.as_ref().map(StoreWriter::store).map_err(|error| error.to_string());
    let (settings, notice) = crate::configuration::nearest();
    let reader = Reader::start(session.storing(writer.ok()), store.clone().ok(), settings);
    let mut app = App::new(Model::new(is_replay, store), setup.subject, setup.breakpoints, reader);
    app.notice = notice;
    let exit = event_loop(&mut app, setup.palette, signals);
    let summary = app.close();
    Ok((exit?, summary?))
}

fn event_loop(app: &mut App, palette: Palette, signals: &mut Signals) -> Result<Exit> {
    let mut terminal = Terminal::enter(palette)?;
    let mut has_changed = true;
    loop {
        if let Some(exit) = signals.pending().find_map(|caught| exit_for(caught, &terminal)) {
            return Ok(exit);
        }
        if let Some(program) = app.program() {
            program.forward_signals();
        }
        if app.catch_up() || has_changed {
            terminal.draw(|buffer| app.draw(buffer))?;
            app.follow_frame();
        }
        let input =
            terminal.input(if app.is_busy() { BUSY_POLL_INTERVAL } else { IDLE_POLL_INTERVAL })?;
        has_changed = input.is_some();
        let action = match input {
            Some(Input::Gone) => return Ok(Exit::HangUp),
            Some(Input::Key(key)) => app.press(&key),
            Some(Input::Paste(text)) => {
                app.paste(&text);
                None
            }
            Some(Input::Mouse(mouse)) => app.point(mouse),
            Some(Input::Redraw) | None => None,
        };
        match action {
            Some(Action::Quit(exit)) => return Ok(exit),
            Some(Action::Suspend) => terminal.suspend()?,
            Some(Action::Copy(text)) => terminal.copy(&text),
            Some(Action::Edit(place)) => {
                if let Err(failure) = terminal.release_during(|| editor::open(&place))? {
                    app.say(format!("{failure:#}"));
                }
                // A Ctrl-C that was typed in the editor was not meant for dltop.
                if let Some(program) = app.program() {
                    program.forward_signals_except_keyboard();
                }
                let mut sent = signals.pending().filter(|caught| !caught.from_kernel);
                if let Some(exit) = sent.find_map(|caught| exit_for(caught, &terminal)) {
                    return Ok(exit);
                }
            }
            None => {}
        }
    }
}

/// How the screen closes for a signal, if it does.
fn exit_for(caught: Caught, terminal: &Terminal) -> Option<Exit> {
    let exit = if caught.signal == libc::SIGHUP && terminal.is_gone() {
        Exit::HangUp
    } else {
        Exit::Leave
    };
    caught.is_terminating().then_some(exit)
}

/// Makes glibc return large blocks to the system. A live run allocates tables of some megabytes
/// several times a second, on several threads. By default glibc starts to keep such blocks in each
/// thread's heap, and memory use grows by a half.
fn lower_mmap_threshold() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only changes a setting, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}
