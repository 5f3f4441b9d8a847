//! Prints the output that a program wrote while a screen was open, and any that follows.

use std::fs::File;
use std::io::Read;
use std::process::ExitStatus;
use std::time::Duration;
use std::{mem, thread};

use dltop_analysis::text;

use crate::escapes;
use crate::source::Program;

/// Copies all of a program's output to the terminal, and forwards signals to it until it exits.
pub fn relay(mut output: File, program: &Program) -> ExitStatus {
    let mut parser = vte::Parser::new();
    let mut plain = PlainText::default();
    let mut bytes = vec![0; 64 << 10];
    loop {
        program.forward_signals();
        // Get the status before reading, so that no output can follow the last read.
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

/// Output without its escape sequences. Carriage returns stay, so progress bars still redraw.
#[derive(Default)]
struct PlainText(String);

impl vte::Perform for PlainText {
    fn print(&mut self, character: char) {
        if !text::is_command(character) {
            self.0.push(character);
        }
    }

    fn execute(&mut self, byte: u8) {
        if b"\n\r\t".contains(&byte) {
            self.0.push(char::from(byte));
        }
    }
}
