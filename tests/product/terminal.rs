//! dltop in a pseudo-terminal, whose screen can be read.

use std::io::{Read, Write};
use std::num::NonZero;
use std::sync::{Arc, Mutex};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize};

use crate::support::{Sandbox, eventually};

pub struct Terminal {
    master: Box<dyn MasterPty + Send>,
    keys: Box<dyn Write + Send>,
    child: Box<dyn Child + Send + Sync>,
    emulator: Arc<Mutex<vt100::Parser>>,
    written: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub fn open(sandbox: &Sandbox, line: &str) -> Self {
        Self::of_size(sandbox, line, 50, 130)
    }

    pub fn of_size(sandbox: &Sandbox, line: &str, rows: u16, cols: u16) -> Self {
        let size = PtySize { rows, cols, ..PtySize::default() };
        let pair = portable_pty::native_pty_system().openpty(size).unwrap();
        let child = pair.slave.spawn_command(builder(sandbox, line)).unwrap();
        let emulator =
            Arc::new(Mutex::new(vt100::Parser::new(cells(size.rows), cells(size.cols), 0)));
        let (mut output, shared) = (pair.master.try_clone_reader().unwrap(), emulator.clone());
        let written = Arc::new(Mutex::new(Vec::new()));
        let log = written.clone();
        std::thread::spawn(move || {
            let mut bytes = [0; 8192];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                log.lock().unwrap().extend(&bytes[..length]);
                shared.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self {
            keys: pair.master.take_writer().unwrap(),
            master: pair.master,
            child,
            emulator,
            written,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// Presses keys, and waits for what they are to bring up.
    #[track_caller]
    pub fn after(&mut self, keys: &str, texts: &[&str]) {
        self.press(keys);
        self.shows(texts);
    }

    /// Presses Esc. Another key straight after it would read as one with Alt.
    #[track_caller]
    pub fn escapes_from(&mut self, text: &str) {
        self.shows(&[text]);
        self.press("\x1b");
        self.lacks(text);
    }

    /// Presses a mouse button on a text: 0 is the left one, and 65 turns the wheel down.
    #[track_caller]
    pub fn click(&mut self, button: u8, text: &str) {
        let (x, y) = self.wait(|screen| {
            screen
                .lines()
                .zip(1..)
                .find_map(|(line, y)| Some((line.split_once(text)?.0.chars().count() + 1, y)))
        });
        self.press(&format!("\x1b[<{button};{x};{y}M"));
    }

    /// All that dltop has sent, escapes included.
    pub fn written(&self) -> String {
        String::from_utf8_lossy(&self.written.lock().unwrap()).into_owned()
    }

    pub fn look<T>(&self, at: impl FnOnce(&vt100::Screen) -> T) -> T {
        at(self.emulator.lock().unwrap().screen())
    }

    pub fn resize(&self, rows: u16, cols: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(cells(rows), cells(cols));
        self.master.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
    }

    /// Waits until `read` finds something on the screen.
    #[track_caller]
    pub fn wait<T>(&self, read: impl Fn(&str) -> Option<T>) -> T {
        eventually(|| {
            let screen =
                self.look(|screen| screen.rows(0, u16::MAX).collect::<Vec<_>>().join("\n"));
            read(&screen).ok_or(screen)
        })
    }

    #[track_caller]
    pub fn shows(&self, texts: &[&str]) {
        self.wait(|screen| texts.iter().all(|text| screen.contains(text)).then_some(()));
    }

    /// Waits for dltop to end, and checks that it gave the terminal back.
    #[track_caller]
    pub fn exits(&mut self, status: u32) {
        let ended =
            eventually(|| self.child.try_wait().unwrap().ok_or_else(|| "it runs on".into()));
        assert_eq!(ended.exit_code(), status);
        self.is_restored();
    }

    #[track_caller]
    pub fn is_restored(&self) {
        let is_taken = |screen: &vt100::Screen| {
            let has_mouse = screen.mouse_protocol_mode() != vt100::MouseProtocolMode::None;
            screen.alternate_screen()
                || screen.hide_cursor()
                || has_mouse
                || screen.bracketed_paste()
        };
        let echoes =
            || format!("{:?}", self.master.get_termios().unwrap().local_flags).contains("ICANON");
        eventually(|| {
            (!self.look(is_taken) && echoes())
                .then_some(())
                .ok_or("the terminal was not restored".into())
        });
    }

    #[track_caller]
    pub fn lacks(&self, text: &str) {
        self.wait(|screen| (!screen.contains(text)).then_some(()));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.child.kill();
        }
    }
}

pub fn builder(sandbox: &Sandbox, line: &str) -> CommandBuilder {
    let command = sandbox.command(line);
    let mut builder = CommandBuilder::new(command.get_program());
    builder.args(command.get_args());
    builder.cwd(sandbox.path(""));
    builder.env("TERM", "xterm-256color");
    for name in ["NO_COLOR", "VISUAL"] {
        builder.env_remove(name);
    }
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => builder.env(name, value),
            None => builder.env_remove(name),
        }
    }
    builder
}

fn cells(count: u16) -> NonZero<u16> {
    NonZero::new(count).unwrap()
}

/// The numbers that follow the first `label` on a screen, up to the next word.
pub fn numbers_after(screen: &str, label: &str) -> Vec<f64> {
    let rest = screen.split_once(label).map_or("", |(_, rest)| rest);
    rest.split([' ', '─', '\n'])
        .filter(|word| !word.is_empty())
        .map_while(|word| word.parse().ok())
        .collect()
}
