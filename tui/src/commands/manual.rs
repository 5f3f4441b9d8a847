//! `dltop man` and `dltop completions`, both made from the command line's own description.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::print;
use crate::cli::Cli;

pub fn completions(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command_with_examples(), "dltop", &mut script);
    print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
}

/// One page holds every command, so that it is one file to install.
pub fn man() -> Result<ExitCode> {
    let mut dltop = Cli::command_with_examples().disable_help_subcommand(true);
    dltop.build();
    let mut page = Vec::new();
    Man::new(dltop.clone()).render_title(&mut page)?;
    Man::new(dltop.clone()).render_name_section(&mut page)?;
    describe(&dltop, &mut page)?;
    for command in dltop.get_subcommands() {
        let title = format!("DLTOP {}", command.get_name().to_uppercase());
        let mut section = Vec::new();
        describe(command, &mut section)?;
        Roff::new().control("SH", [title.as_str()]).to_writer(&mut page)?;
        page.extend(String::from_utf8_lossy(&section).replace("\n.SH ", "\n.SS ").bytes());
    }
    let mut roff = Roff::new();
    roff.control("SH", ["ENVIRONMENT"]);
    for (name, meaning) in variables() {
        roff.control("TP", []).text([bold(name)]).text([roman(meaning)]);
    }
    roff.to_writer(&mut page)?;
    // Each part comes with the definition of the apostrophe, which is needed once.
    let page = String::from_utf8_lossy(&page);
    let preamble = Roff::new().render();
    print(&(preamble.clone() + &page.replace(&preamble, ""))).map(|()| ExitCode::SUCCESS)
}

/// The environment variables from the table in `docs/commands.md`, without their markup.
fn variables() -> impl Iterator<Item = (String, String)> {
    let plain = |cell: &str| {
        let without_targets = cell.split("](").enumerate().map(|(number, part)| match number {
            0 => part,
            _ => part.split_once(')').map_or(part, |(_, rest)| rest),
        });
        without_targets.collect::<String>().replace(['`', '['], "")
    };
    let table = include_str!("../../../docs/commands.md").split("## Environment").skip(1);
    let rows =
        table.flat_map(str::lines).filter_map(|row| row.strip_prefix("| `")?.strip_suffix(" |"));
    rows.filter_map(|row| row.split_once(" | ")).map(move |(name, sets)| (plain(name), plain(sets)))
}

fn describe(command: &Command, out: &mut impl Write) -> io::Result<()> {
    let man = Man::new(command.clone());
    let usage = command.clone().render_usage().to_string().replace("Usage:", "");
    let mut roff = Roff::new();
    roff.control("SH", ["SYNOPSIS"]);
    for form in usage.lines() {
        roff.text([bold(form.trim())]).control("br", []);
    }
    roff.to_writer(out)?;
    man.render_description_section(out)?;
    man.render_options_section(out)?;
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]);
    for line in examples.lines().filter(|line| line.starts_with(' ')).map(str::trim) {
        match line.strip_prefix("# ") {
            Some(purpose) => roff.control("TP", []).text([roman(purpose)]),
            None => roff.text([bold(line)]),
        };
    }
    roff.to_writer(out)
}
