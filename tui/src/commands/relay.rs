//! Prints what a program wrote while a screen was up, and what it writes after.

use std::fs::File;
use std::io::Read;
use std::process::ExitStatus;
use std::time::Duration;
use std::{mem, thread};

use dltop_analysis::text;

use crate::escapes;
use crate::source::Program;

/// Gives the terminal all of a program's output, and stands in for the program until it ends.
pub fn relay(mut output: File, program: &Program) -> ExitStatus {
    let (mut parser, mut plain) = (vte::Parser::new(), Plain::default());
    let mut bytes = vec![0; 64 << 10];
    loop {
        program.forward_signals();
        // The status comes first, so that nothing can be written after the last read.
        match (program.status(), output.read(&mut bytes)) {
            (_, Ok(length @ 1..)) => {
                escapes::feed(&bytes[..length], b"\n", |part| parser.advance(&mut plain, part));
                let _ = super::print(&mem::take(&mut plain.0));
            }
            (Some(status), _) => return status,
            (None, _) => thread::sleep(Duration::from_millis(25)),
        }
    }
}

/// The text of some output, without its escape sequences. A progress bar still returns over itself.
#[derive(Default)]
struct Plain(String);

impl vte::Perform for Plain {
    fn print(&mut self, character: char) {
        self.0.extend(Some(character).filter(|&it| !text::is_command(it)));
    }

    fn execute(&mut self, byte: u8) {
        self.0.extend(b"\n\r\t".contains(&byte).then_some(char::from(byte)));
    }
}
