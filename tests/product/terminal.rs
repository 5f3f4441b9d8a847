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
}

impl Terminal {
    pub fn open(sandbox: &Sandbox, line: &str) -> Self {
        let size = PtySize { rows: 50, cols: 130, ..PtySize::default() };
        let pair = portable_pty::native_pty_system().openpty(size).unwrap();
        let child = pair.slave.spawn_command(builder(sandbox, line)).unwrap();
        let emulator =
            Arc::new(Mutex::new(vt100::Parser::new(cells(size.rows), cells(size.cols), 0)));
        let (mut output, shared) = (pair.master.try_clone_reader().unwrap(), emulator.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 8192];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self { keys: pair.master.take_writer().unwrap(), master: pair.master, child, emulator }
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, cols: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(cells(rows), cells(cols));
        self.master.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
    }

    /// Waits until `read` finds something on the screen.
    #[track_caller]
    pub fn wait<T>(&self, read: impl Fn(&str) -> Option<T>) -> T {
        eventually(|| {
            let screen = self.emulator.lock().unwrap().screen().contents();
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
        eventually(|| {
            let emulator = self.emulator.lock().unwrap();
            let taken = emulator.screen().alternate_screen() || emulator.screen().hide_cursor();
            if taken { Err("the terminal was not restored".into()) } else { Ok(()) }
        });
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
    rest.split([' ', '─'])
        .filter(|word| !word.is_empty())
        .map_while(|word| word.parse().ok())
        .collect()
}
