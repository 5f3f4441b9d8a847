//! The command `fix`: records a few steps, writes patches, tries them, and keeps those that prove right.

mod files;
mod judge;
mod outcome;
mod runner;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use dltop_analysis::{Finding, Remedy, Summary, text};
use dltop_gate::{Review, Standing};

use super::print;
use crate::cli::{DumpFormat, Fix};
use crate::messages::say;
use crate::{configuration, whole_file};
use files::{Folder, PATCH};
use outcome::{Entry, Outcome, Trials};
use runner::Runner;
pub use runner::{SUPERVISOR, supervise};

/// Each finding costs a dozen runs or so.
const MAX_FINDINGS: usize = 8;
/// A trial measures more finely than a user does, so it takes smaller findings than a report shows.
const MIN_WEIGHT: f64 = 0.01;

pub fn run(arguments: &Fix) -> Result<ExitCode> {
    whole_file::require_folder_of(&arguments.output)?;
    PATCH.may_replace(&arguments.output)?;
    let folder = Folder::current()?;
    let mut runner = Runner::new(arguments)?;
    if let Some(reason) = runner.obstacle()? {
        say(format_args!(
            "trials cannot be kept from your files here, as the system refuses a user namespace \
             ({reason}). The command will run many times, and may replace what it saves"
        ));
        ensure!(arguments.yes || confirm()?, "nothing was run; `--yes` allows it");
    }
    say(format_args!("recording up to {} steps, or as many updates", arguments.steps));
    let summary = runner.record()?;
    let mut entries: Vec<_> =
        findings(&summary).into_iter().map(|it| Entry::new(it, &folder)).collect();
    let trials = judge::judge(&mut entries, &summary, &folder, &mut runner)?;
    let trials = Trials { runs: runner.runs, ..trials };
    let outcome = Outcome { entries, trials, folder: &folder, recorded: recorded(&summary) };

    let changes = outcome.accepted_changes()?;
    if !changes.is_empty() {
        let write = |mut file: std::fs::File| Ok(file.write_all(folder.diff(&changes).as_bytes())?);
        PATCH.write(&arguments.output, write).context("cannot write the patch")?;
    }
    let applied = if arguments.apply { folder.apply(&changes) } else { Ok(()) };
    let is_applied = arguments.apply && applied.is_ok();
    print(&match arguments.format {
        DumpFormat::Text => outcome.text(&arguments.output, is_applied, super::style()),
        DumpFormat::Json => format!("{:#}\n", outcome.json(&arguments.output, is_applied)),
    })?;
    applied.map(|()| ExitCode::SUCCESS)
}

fn recorded(summary: &Summary) -> String {
    let main = summary.lead().and_then(|process| process.main_activity());
    let steps = text::plural(main.map_or(0, |it| it.steps), "step");
    main.and_then(|it| it.site.as_ref()).map_or(steps.clone(), |at| format!("{steps} at {at}"))
}

fn confirm() -> Result<bool> {
    if !io::stdin().is_terminal() {
        bail!("nothing was run, as there is no terminal to ask on; `--yes` allows it");
    }
    eprint!("Go on? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

fn findings(summary: &Summary) -> Vec<Finding> {
    let (settings, _) = configuration::nearest();
    let project = configuration::project(&settings);
    let review = Review::new(summary, &settings, &project, None);
    let open = review.entries.into_iter().filter(|entry| entry.standing != Standing::Suppressed);
    let is_wanted = |finding: &Finding| {
        // Most of that gain lies in a faster kernel, which no recording shows.
        let frees_a_kernel = matches!(finding.remedy, Remedy::SkipAttentionWeights);
        !finding.is_deliberate()
            && (finding.is_worth_showing()
                || frees_a_kernel
                || finding.weight() >= MIN_WEIGHT && finding.rule.claims_a_saving())
    };
    open.map(|entry| entry.finding).filter(is_wanted).take(MAX_FINDINGS).collect()
}
