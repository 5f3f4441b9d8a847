//! The `dltop` command.

mod cli;
mod commands;
mod configuration;
mod escapes;
mod messages;
mod probe;
mod saving;
mod screen;
mod session;
mod source;
mod whole_file;

use std::process::ExitCode;

use self::messages::say;

/// The status for wrong usage or unreadable input.
const EXIT_BAD_INPUT: u8 = 2;

fn main() -> ExitCode {
    let outcome = match &Vec::from_iter(std::env::args_os())[..] {
        [_, first, run] if first == commands::SUPERVISOR => commands::supervise(run.as_ref()),
        _ => commands::run(cli::Cli::read()),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::from(EXIT_BAD_INPUT)
    })
}

fn wants_colour() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
