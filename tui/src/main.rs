//! The `dltop` command.

mod cli;
mod commands;
mod probe;
mod screen;
mod session;
mod source;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// The status for wrong usage or unreadable input.
const TROUBLE: u8 = 2;

fn main() -> ExitCode {
    commands::run(cli::Cli::parse()).unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::from(TROUBLE)
    })
}

/// Writes one line to standard error. It may hold a user's text, and the stream may be closed.
fn say(message: impl std::fmt::Display) {
    let message = dltop_analysis::text::harmless(&message.to_string());
    let _ = writeln!(io::stderr(), "dltop: {message}");
}
