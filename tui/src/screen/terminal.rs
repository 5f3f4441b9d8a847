//! Takes over the terminal, and restores it however the screen ends.

use std::io::{self, BufWriter, Stdout};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;

use anyhow::{Context, Result};
use crossterm::clipboard::CopyToClipboard;
use crossterm::event::{
    self, DisableBracketedPaste, EnableBracketedPaste, Event, KeyEventKind, MouseEvent,
};
use crossterm::style::Print;
use crossterm::terminal::{Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute};
use ratatui::backend::CrosstermBackend;
use ratatui::buffer::Buffer;
use rustix::event::{PollFd, PollFlags};
use signal_hook::consts::{SIGSTOP, SIGTSTP};
use signal_hook::flag;

use super::keys;
use super::palette::Palette;

/// Buttons, the wheel and drags. Crossterm's own command would also report every movement.
const MOUSE_ON: &str = "\x1b[?1002h\x1b[?1006h";
const MOUSE_OFF: &str = "\x1b[?1006l\x1b[?1002l";

/// Whether the shell or an editor has the terminal. SIGTSTP then stops dltop at once.
static IS_RELEASED: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
static IS_SUSPEND_REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

type Screen = ratatui::Terminal<CrosstermBackend<BufWriter<Stdout>>>;

pub enum Input {
    /// A key, by its name in the key table.
    Key(String),
    Paste(String),
    Mouse(MouseEvent),
    Redraw,
    /// The terminal has been closed.
    Gone,
}

pub struct Terminal {
    /// Ratatui's own clean-up prints if the terminal is gone, and printing then panics.
    screen: std::mem::ManuallyDrop<Screen>,
    palette: Palette,
}

impl Terminal {
    pub fn enter(palette: Palette) -> Result<Self> {
        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            let _ = flag::register_conditional_default(SIGTSTP, IS_RELEASED.clone());
            let _ = flag::register(SIGTSTP, IS_SUSPEND_REQUESTED.clone());
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                restore_terminal();
                report(panic);
            }));
        });
        let screen =
            Screen::new(CrosstermBackend::new(BufWriter::with_capacity(1 << 16, io::stdout())));
        let screen = std::mem::ManuallyDrop::new(screen.context("cannot use the terminal")?);
        let mut terminal = Self { screen, palette };
        terminal.take()?;
        Ok(terminal)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Buffer)) -> Result<()> {
        // A panic on another thread restores the terminal. Do not draw over its message.
        if !IS_RELEASED.load(Relaxed) {
            let drawn = self.screen.draw(|frame| {
                draw(frame.buffer_mut());
                self.palette.apply(frame.buffer_mut());
            });
            // The next wait for input reports a terminal that has gone.
            if let Err(error) = drawn.map(drop)
                && !self.is_gone()
            {
                return Err(error).context("cannot draw");
            }
        }
        Ok(())
    }

    /// Waits up to `timeout` for input.
    pub fn input(&mut self, timeout: Duration) -> Result<Option<Input>> {
        if IS_SUSPEND_REQUESTED.load(Relaxed) {
            return self.suspend().map(|()| Some(Input::Redraw));
        }
        // On a terminal that has gone, crossterm either fails or tries again until its time is up.
        let event =
            event::poll(timeout).and_then(|is_ready| is_ready.then(event::read).transpose());
        if self.is_gone() {
            return Ok(Some(Input::Gone));
        }
        Ok(event.context("cannot read the keyboard")?.and_then(|event| match event {
            Event::Key(key) if key.kind == KeyEventKind::Release => None,
            Event::Key(key) => Some(Input::Key(keys::name(key))),
            Event::Paste(text) => Some(Input::Paste(text)),
            Event::Mouse(mouse) => Some(Input::Mouse(mouse)),
            _ => Some(Input::Redraw),
        }))
    }

    /// Whether the terminal has been closed.
    pub fn is_gone(&self) -> bool {
        let terminal = io::stdout();
        let mut watched = [PollFd::new(&terminal, PollFlags::IN)];
        let _ = rustix::event::poll(&mut watched, Some(&Default::default()));
        watched[0].revents().intersects(PollFlags::HUP | PollFlags::ERR)
    }

    /// Stops dltop, as Ctrl-Z does, until the shell brings it back.
    pub fn suspend(&mut self) -> Result<()> {
        self.release_during(|| _ = signal_hook::low_level::raise(SIGSTOP))
    }

    /// Restores the terminal while `run` uses it, and then takes it over again.
    pub fn release_during<T>(&mut self, run: impl FnOnce() -> T) -> Result<T> {
        restore_terminal();
        let result = run();
        self.take().map(|()| result)
    }

    /// Asks the terminal to put text on its clipboard, which works over ssh too.
    pub fn copy(&mut self, text: &str) {
        let _ = execute!(io::stdout(), CopyToClipboard::to_clipboard_from(text));
    }

    fn take(&mut self) -> Result<()> {
        IS_SUSPEND_REQUESTED.store(false, Relaxed);
        crossterm::terminal::enable_raw_mode().context("cannot use the terminal")?;
        IS_RELEASED.store(false, Relaxed);
        execute!(io::stdout(), EnterAlternateScreen, Clear(ClearType::All), Print(MOUSE_ON))?;
        // Otherwise pasted text would be taken for keys, some of which stop the program.
        execute!(io::stdout(), EnableBracketedPaste)?;
        // Swapping twice clears both buffers, so that the next frame is drawn in full.
        self.screen.swap_buffers();
        self.screen.swap_buffers();
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        restore_terminal();
    }
}

fn restore_terminal() {
    if !IS_RELEASED.swap(true, Relaxed) {
        let _ = execute!(
            io::stdout(),
            DisableBracketedPaste,
            Print(MOUSE_OFF),
            LeaveAlternateScreen,
            cursor::Show
        );
        let _ = crossterm::terminal::disable_raw_mode();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use portable_pty::{CommandBuilder, PtySize};

    use super::*;

    #[test]
    #[ignore = "the next test runs it in a terminal"]
    fn panics_on_another_thread() {
        let mut terminal = Terminal::enter(Palette::new(false)).unwrap();
        let _ = std::thread::spawn(|| panic!("on purpose")).join();
        terminal.draw(|buffer| _ = buffer[(0, 0)].set_char('§')).unwrap();
        std::process::exit(0);
    }

    #[test]
    fn a_panic_restores_the_terminal_before_its_message() {
        let pair = portable_pty::native_pty_system().openpty(PtySize::default()).unwrap();
        let mut command = CommandBuilder::new(std::env::current_exe().unwrap());
        command.args(["panics_on_another_thread", "--ignored", "--nocapture"]);
        let mut child = pair.slave.spawn_command(command).unwrap();
        drop(pair.slave);
        let mut written = Vec::new();
        let _ = pair.master.try_clone_reader().unwrap().read_to_end(&mut written);
        assert!(child.wait().unwrap().success());
        let written = String::from_utf8_lossy(&written);
        let (_, after) = written.split_once("\x1b[?1049l").expect("it left the alternate screen");
        assert!(
            written.contains(MOUSE_OFF) && after.contains("on purpose") && !after.contains('§')
        );
    }
}
