//! Takes the terminal, and gives it back however the screen ends.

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

/// Whether the terminal is the shell's or an editor's. A request to stop is then obeyed at once.
static IS_RELEASED: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
static IS_TOLD_TO_STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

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
            let _ = flag::register(SIGTSTP, IS_TOLD_TO_STOP.clone());
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                give_back();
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
        // Another thread's panic has given the terminal back, and its message is to stay in sight.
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

    /// Waits up to `patience` for something to happen.
    pub fn input(&mut self, patience: Duration) -> Result<Option<Input>> {
        if IS_TOLD_TO_STOP.load(Relaxed) {
            return self.suspend().map(|()| Some(Input::Redraw));
        }
        // On a terminal that has gone, crossterm either fails or tries again until its time is up.
        let event =
            event::poll(patience).and_then(|is_ready| is_ready.then(event::read).transpose());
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
        self.lend(|| _ = signal_hook::low_level::raise(SIGSTOP))
    }

    /// Lets something else use the terminal.
    pub fn lend<T>(&mut self, borrower: impl FnOnce() -> T) -> Result<T> {
        give_back();
        let result = borrower();
        self.take().map(|()| result)
    }

    /// Asks the terminal to put text on its clipboard, which works over ssh too.
    pub fn copy(&mut self, text: &str) {
        let _ = execute!(io::stdout(), CopyToClipboard::to_clipboard_from(text));
    }

    fn take(&mut self) -> Result<()> {
        IS_TOLD_TO_STOP.store(false, Relaxed);
        crossterm::terminal::enable_raw_mode().context("cannot use the terminal")?;
        IS_RELEASED.store(false, Relaxed);
        execute!(io::stdout(), EnterAlternateScreen, Clear(ClearType::All), Print(MOUSE_ON))?;
        // Otherwise pasted text would be taken for keys, some of which stop the program.
        execute!(io::stdout(), EnableBracketedPaste)?;
        // Twice empties both buffers, so that the next frame is drawn whole.
        (0..2).for_each(|_| self.screen.swap_buffers());
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        give_back();
    }
}

fn give_back() {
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
    fn a_panic_gives_the_terminal_back_before_its_message() {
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
