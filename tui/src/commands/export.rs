//! `dltop export`: a trace for other tools.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use dltop_analysis::{Analysis, Summary};
use dltop_export::{Export, Survey};
use dltop_import::Plan;
use dltop_trace::format::{self, Decoder, FILE_HEADER, Item, Piece};
use tempfile::NamedTempFile;

use super::export_files::{self, CHROME, DOT, FOLDED, to_file, to_folder};
use super::reading::with_progress_bar;
use super::{headless, is_closed_pipe};
use crate::cli::{self, ExportFormat};
use crate::saving::Saved;
use crate::session::Session;
use crate::source::{Launched, Streams};

pub fn run(arguments: &cli::Export) -> Result<ExitCode> {
    let cli::Export { output, format, .. } = arguments;
    let picks_a_step = arguments.at_step.is_some() || arguments.rank.is_some();
    ensure!(
        !picks_a_step || *format == ExportFormat::Dot,
        "--at-step and --rank are for --format dot"
    );
    export_files::may_replace(arguments)?;
    let trace = gather(arguments)?;
    let (mut analysis, mut survey) = (Analysis::default(), Survey::default());
    for_each_item(trace.path(), |item| {
        analysis.feed_and_observe(item, &mut |id, event, context| survey.note(id, event, context));
        Ok(())
    })?;
    analysis.finish();
    let summary = analysis.summary();
    survey.hide(&std::env::var("USER").unwrap_or_default());
    survey.hide(fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim());
    if arguments.keep_names {
        survey.keep_names();
    }

    let fill = |export| write(export, trace.path(), &summary);
    let written = match format {
        ExportFormat::Chrome => to_file(output, &CHROME, |out| fill(Export::chrome(survey, out))),
        ExportFormat::Dot => {
            let graph = super::graph::dot(trace.path(), &summary, arguments)?;
            to_file(output, &DOT, |mut out| Ok(out.write_all(graph.as_bytes())?))
        }
        ExportFormat::Folded => to_file(output, &FOLDED, |out| fill(Export::folded(survey, out))),
        ExportFormat::FoldedHost => {
            to_file(output, &FOLDED, |out| fill(Export::folded_host(survey, out)))
        }
        ExportFormat::Parquet => to_folder(output, |folder| fill(Export::parquet(survey, folder))),
    };
    match written {
        Err(failure) if failure.downcast_ref().is_some_and(is_closed_pipe) => {}
        written => written.with_context(|| format!("cannot write {}", output.display()))?,
    }
    if !summary.is_complete() {
        crate::say(format_args!("the trace is incomplete: {}", summary.flaws.join("; ")));
    }
    Ok(ExitCode::SUCCESS)
}

/// The whole input as one trace in dltop's own format, which can be read more than once.
fn gather(cli::Export { input, recording, .. }: &cli::Export) -> Result<NamedTempFile> {
    let mut trace =
        NamedTempFile::with_suffix(".dltrace").context("cannot make a temporary file")?;
    if !input.command.is_empty() {
        let saved = Saved::create(trace.path())?;
        let launched =
            Launched::start(&input.command, &input.command, recording, Streams::OutputToError)?;
        let program = launched.program();
        let mut session = Session::new(launched, Some(saved)).analysed(None);
        let (status, watched) = headless::follow(&mut session, &program);
        let has_ops = status.success() || session.has_seen_a_process();
        ensure!(has_ops, "the command failed before its first op, so nothing was written");
        return watched.map(|()| trace);
    }
    let Plan { jobs, progress, .. } = Plan::new(&input.files)?;
    let mut written = trace.write_all(&FILE_HEADER);
    // Damage shows in the copy as a gap in the numbers of its events.
    let mut keep = |piece| match piece {
        Piece::Chunk(chunk) if written.is_ok() => written = chunk.write_to(&mut trace),
        _ => {}
    };
    with_progress_bar(&progress, || {
        jobs.into_iter().try_for_each(|job| job.pieces(&progress, &mut keep))
    })?;
    written.context("cannot write a temporary file")?;
    Ok(trace)
}

fn for_each_item(trace: &Path, mut each: impl FnMut(Item) -> io::Result<()>) -> Result<()> {
    let (mut scanner, mut decoder) = (format::open(trace)?, Decoder::default());
    while let Some(piece) = scanner.next_piece()? {
        let mut outcome = Ok(());
        decoder.decode(&piece, |item| {
            if outcome.is_ok() {
                outcome = each(item);
            }
        });
        outcome?;
    }
    Ok(())
}

fn write(mut export: Export<'_>, trace: &Path, summary: &Summary) -> Result<()> {
    for_each_item(trace, |item| export.write(item))?;
    Ok(export.finish(summary)?)
}
