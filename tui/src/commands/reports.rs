//! The commands that print an analysis: `report`, `check` and `diff`.

use std::env;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use dltop_analysis::profile::Granularity;
use dltop_analysis::{Needs, Options, Summary, text};
use dltop_gate::{Baseline, Project, Review, Settings, evaluate};
use dltop_report::Report;
use dltop_report::diff::Diff;

use super::reading::Traces;
use super::{headless, is_bare_word, print, style};
use crate::cli::{self, Configuration, DiffFormat, Format, Input, Recording};
use crate::session::Session;
use crate::source::{Launched, Streams};
use crate::whole_file::{self, Kind};
use crate::{configuration, saving};

/// A baseline is meant to be committed, so it has the permissions of any new file.
const BASELINE: Kind =
    Kind { name: "a dltop baseline", is_one: Baseline::is_one, is_private: false };

pub fn report(arguments: &cli::Report) -> Result<ExitCode> {
    let (mut settings, project) = configure(&arguments.configuration)?;
    arguments.ignored.patterns.iter().for_each(|it| settings.ignore_test(it.clone()));
    let options = options(&settings, granularity(arguments.format));
    let summary = summarise(&arguments.input, &arguments.recording, options)?;
    let review = Review::new(&summary, &settings, &project, None);
    print(&render(Report::profile(&review, arguments.all), arguments.format))?;
    Ok(ExitCode::SUCCESS)
}

pub fn check(arguments: &cli::Check) -> Result<ExitCode> {
    let (mut settings, project) = configure(&arguments.configuration)?;
    arguments.thresholds.budgets().for_each(|budget| settings.set(budget));
    arguments.ignored.patterns.iter().for_each(|it| settings.ignore_test(it.clone()));
    // Check the files first, so that a mistake is reported before the command runs.
    let known = arguments.baseline.as_ref().or(settings.baseline.as_ref());
    let mut baseline = match known {
        Some(path) if arguments.write_baseline.is_none() => Some(Baseline::read(path)?),
        _ => None,
    };
    if let Some(path) = &arguments.write_baseline {
        whole_file::require_folder_of(path)?;
        BASELINE.may_replace(path)?;
    }
    let mut recording = arguments.recording.clone();
    let checks_nans = settings.budgets.iter().any(|budget| budget.needs(Needs::STATISTICS));
    if checks_nans && !arguments.input.command.is_empty() {
        recording.debugging.watch = Some(cli::Watch::Nan);
    }
    let limits_memory = settings.budgets.iter().any(|budget| !budget.measure.is_of_findings());
    let profile = if limits_memory { Granularity::Full } else { granularity(arguments.format) };
    let mut summary = summarise(&arguments.input, &recording, options(&settings, profile))?;
    for attempt in arguments.input.files.iter().filter_map(|path| saving::later_attempt(path)) {
        let name = text::harmless(&attempt.file_name().unwrap_or_default().to_string_lossy());
        summary
            .flaws
            .push(format!("the trace is older than {name}, a run that did not replace it"));
    }

    if arguments.write_baseline.is_some() {
        baseline = Some(Review::new(&summary, &settings, &project, None).as_baseline());
    }
    let review = Review::new(&summary, &settings, &project, baseline.as_ref());
    let verdict = evaluate(&review, &settings.budgets);
    match arguments.write_baseline.as_ref().zip(baseline.as_ref()) {
        Some((path, _)) if verdict.status() == 3 => {
            crate::say(format_args!("{} was not written", path.display()));
        }
        Some((path, baseline)) => {
            BASELINE
                .write(path, |mut file| Ok(file.write_all(baseline.to_string().as_bytes())?))
                .with_context(|| format!("cannot write {}", path.display()))?;
            let lines = text::plural(baseline.line_count() as u64, "wasteful line");
            crate::say(format_args!("wrote {} with {lines}", path.display()));
        }
        None => {}
    }
    print(&render(Report::check(&review, &verdict), arguments.format))?;
    Ok(verdict.status().into())
}

pub fn diff(arguments: &cli::Diff) -> Result<ExitCode> {
    let (settings, project) = configure(&arguments.configuration)?;
    let open = |path| Traces::open(std::slice::from_ref(path));
    let (old, new) = (open(&arguments.old)?, open(&arguments.new)?);
    let options = options(&settings, Granularity::Full);
    let (old, new) = (old.summarise(options)?, new.summarise(options)?);
    let [old, new] = [&old, &new].map(|summary| Review::new(summary, &settings, &project, None));
    let diff = Diff::new(&old, &new);
    print(&match arguments.format {
        DiffFormat::Text => diff.text(arguments.all),
        DiffFormat::Json => format!("{:#}\n", diff.json()),
        DiffFormat::Markdown => diff.markdown(arguments.all),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Prints the report of a watched run: all of it if `whole`, and otherwise only its findings.
pub fn print_watched(summary: &Summary, whole: bool) -> Result<ExitCode> {
    let (settings, notice) = configuration::nearest();
    if let Some(notice) = notice {
        crate::say(notice);
    }
    let project = configuration::project(&settings);
    let review = Review::new(summary, &settings, &project, None);
    let report = Report::profile(&review, false);
    print(&if whole {
        report.text(style())
    } else {
        format!("\n{}\n", report.findings_text(style()))
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Only the page has flame graphs, which need the cost of each call stack.
fn granularity(format: Format) -> Granularity {
    if format == Format::Html { Granularity::Full } else { Granularity::Ops }
}

fn render(report: Report<'_>, format: Format) -> String {
    match format {
        Format::Text => report.text(style()),
        Format::Json => format!("{:#}\n", report.json()),
        Format::Markdown => report.markdown(),
        Format::Html => report.html(),
        Format::Sarif => format!("{:#}\n", report.sarif()),
        Format::Junit => report.junit(),
        Format::Github => report.github(),
    }
}

fn configure(flags: &Configuration) -> Result<(Settings, Project)> {
    let folder = env::current_dir().context("cannot tell the current folder")?;
    let mut settings = match &flags.config {
        Some(path) => Settings::read(path)?,
        None if flags.no_config => Settings::default(),
        None => Settings::find(&folder)?,
    };
    settings.warm_up_steps = flags.warm_up_steps.or(settings.warm_up_steps);
    let project = configuration::project(&settings);
    Ok((settings, project))
}

fn options(settings: &Settings, profile: Granularity) -> Options {
    let mut options = configuration::options(settings);
    options.profile = profile;
    options
}

fn summarise(input: &Input, recording: &Recording, options: Options) -> Result<Summary> {
    if input.command.is_empty() {
        ensure!(recording.step.is_none(), "--step needs a command: a trace has its steps already");
        let watches = recording.debugging.watch.is_some();
        ensure!(!watches, "--watch needs a command: a trace has only what was recorded");
        let first = input.files[0].to_string_lossy();
        let is_command = is_bare_word(&input.files[0]) && input.files.len() > 1;
        ensure!(!is_command, "{first}: no such file; to run a command, put `--` before it");
        return Traces::open(&input.files)?.summarise(options);
    }
    let launched =
        Launched::start(&input.command, &input.command, recording, Streams::OutputToError)?;
    let program = launched.program();
    let mut session = Session::new(launched, None).analysed(Some(options));
    headless::follow(&mut session, &program).1.map(|()| session.summary())
}
