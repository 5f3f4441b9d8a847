//! The examples at the end of each command's help, which the manual page also shows.

use clap::Command;

/// A command's name, what the example is for, and the example.
#[rustfmt::skip]
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("dltop", "Watch an example", "dltop demo"),
    ("dltop", "Watch your own program", "dltop run -- python train.py"),
    ("dltop", "Open a saved trace", "dltop run.dltrace"),
    ("demo", "Watch a beam search that replays its prefixes", "dltop demo beam-search"),
    ("demo", "Train the fixed version, with no screen", "dltop demo attention --train --steps 10 --fixed"),
    ("run", "Watch a program, and save its trace", "dltop run -o run.dltrace -- python train.py"),
    ("run", "Pause at the op where a NaN begins", "dltop run --break nan -- python train.py"),
    ("attach", "Watch a running job", "dltop attach 4211"),
    ("attach", "Save twenty of its steps, then detach", "dltop attach 4211 --steps 20 -o run.dltrace"),
    ("dump", "See where a hung job stands, and which rank holds it up", "dltop dump 4211"),
    ("optimize", "Leave only the pool and fusion on", "dltop optimize 4211 pool,fusion"),
    ("record", "Save a run", "dltop record -o run.dltrace -- python train.py"),
    ("record", "Keep only the newest steps of a long run, with no source", "dltop record -o run.dltrace --max-size 200MB --no-source -- python train.py"),
    ("replay", "Open a trace", "dltop replay run.dltrace"),
    ("replay", "Open a folder of ranks from torch.profiler", "dltop replay logs/"),
    ("replay", "Follow the traces that a job's machines are writing", "dltop replay traces/"),
    ("report", "Run a program and print what it wastes", "dltop report -- python train.py"),
    ("report", "Write one page to send to a colleague", "dltop report --format html run.dltrace > run.html"),
    ("report", "Give every finding of a trace to a script", "dltop report --all --format json run.dltrace"),
    ("check", "Allow no redundant op", "dltop check --max-redundant-ops 0 -- python train.py"),
    ("check", "Accept today's waste", "dltop check --write-baseline known.toml run.dltrace"),
    ("check", "Then fail only on new waste", "dltop check --baseline known.toml -- python train.py"),
    ("fix", "Write the patches that prove right to dltop.patch", "dltop fix -- python train.py"),
    ("fix", "Make them too", "dltop fix --apply -- python train.py"),
    ("diff", "See whether a change paid off", "dltop diff before.dltrace after.dltrace"),
    ("export", "Write a trace for Perfetto", "dltop export --format chrome -o run.json run.dltrace"),
    ("explain", "Read about a rule", "dltop explain repeated-op"),
    ("doctor", "Try a job's own interpreter", "dltop doctor .venv/bin/python"),
    ("completions", "For bash", "dltop completions bash > ~/.local/share/bash-completion/completions/dltop"),
    ("completions", "For zsh, in a folder of $fpath", "dltop completions zsh > ~/.zfunc/_dltop"),
    ("completions", "For fish", "dltop completions fish > ~/.config/fish/completions/dltop.fish"),
    ("man", "Read it", "dltop man | man -l -"),
    ("man", "Install it", "dltop man > ~/.local/share/man/man1/dltop.1"),
];

pub fn add_examples(command: Command) -> Command {
    let heading = *command.get_styles().get_header();
    let mut text = format!("{heading}Examples:{heading:#}");
    for (_, purpose, line) in EXAMPLES.iter().filter(|(name, ..)| *name == command.get_name()) {
        text += &format!("\n  # {purpose}\n  {line}");
    }
    command.after_help(text)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::EXAMPLES;
    use crate::cli::Cli;

    /// Parses the `dltop` command in a line of shell, if it has one.
    fn parses(line: &str) -> bool {
        let words = shell_words::split(&line.replace("PID", "1")).unwrap_or_default();
        let from_dltop = words.iter().skip_while(|word| *word != "dltop");
        let words: Vec<_> = from_dltop.take_while(|word| !word.starts_with(['|', '>'])).collect();
        if words.len() > 1 {
            let parsed = Cli::command_with_examples().try_get_matches_from(&words);
            parsed.unwrap_or_else(|error| panic!("{line}\n{error}"));
        }
        words.len() > 1
    }

    #[test]
    fn every_help_has_an_example_and_each_example_is_a_command() {
        let dltop = Cli::command_with_examples();
        for command in dltop.get_subcommands().chain([&dltop]) {
            let name = command.get_name();
            let help = command.clone().render_help().to_string();
            let (_, examples) = help.split_once("Examples:").unwrap();
            assert!(examples.contains(&format!(" {name} ")), "{name}");
        }
        assert!(EXAMPLES.iter().all(|(_, _, line)| parses(line)));
    }

    #[test]
    fn the_docs_name_every_command_and_their_commands_parse() {
        let docs = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");
        let pages = fs::read_dir(docs).unwrap().map(|it| fs::read_to_string(it.unwrap().path()));
        let pages: String = pages.flatten().collect();
        let blocks = pages.split("```").filter(|it| it.starts_with("sh") || it.starts_with("yaml"));
        assert!(blocks.flat_map(str::lines).filter(|line| parses(line)).count() > 20);
        for command in Cli::command_with_examples().get_subcommands() {
            assert!(pages.contains(&format!("`dltop {}", command.get_name())), "{command}");
            for flag in command.get_arguments().filter_map(|argument| argument.get_long()) {
                assert!(pages.contains(&format!("--{flag}")), "--{flag}");
            }
        }
    }
}
