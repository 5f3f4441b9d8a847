//! The regions of `torch.compile`, and their compilations.

use dltop_analysis::{CompilationSummary, Compiled, Place, Region, Summary, text};
use dltop_trace::CompileOutcome;
use serde_json::{Value, json};

use crate::table::Table;

const MAX_REGIONS: usize = 8;
const MAX_STRETCHES: usize = 2;

/// What the lowest rank has compiled, or the first process that has compiled anything.
fn of_run(summary: &Summary) -> Option<&Compiled> {
    let processes = summary.lead().into_iter().chain(&summary.processes);
    processes.map(|process| &*process.compiled).find(|compiled| !compiled.regions.is_empty())
}

/// The regions that ran longest, or `all`.
pub(crate) fn table(summary: &Summary, all: bool) -> Option<Table> {
    let regions = &of_run(summary)?.regions;
    let listed = if all { regions.len() } else { regions.len().min(MAX_REGIONS) };
    let header =
        ["compiled region", "lines", "calls", "forward", "backward", "versions", "compiling"];
    let mut table = Table::new(&header).with_names(2);
    let time = |time_ns| if time_ns == 0 { String::new() } else { text::duration(time_ns as f64) };
    for region in &regions[..listed] {
        let figures = &region.figures;
        let versions = match figures.versions {
            _ if figures.is_at_limit => format!("{}, the limit", figures.versions),
            0 if figures.compile_ns == 0 => String::new(),
            versions => versions.to_string(),
        };
        table.0.push(vec![
            region.name(),
            lines(region),
            figures.calls.to_string(),
            time(figures.forward_ns),
            time(figures.backward_ns),
            versions,
            time(figures.compile_ns),
        ]);
    }
    Some(table.without_empty_columns().and_more(regions.len() - listed))
}

fn lines(region: &Region) -> String {
    let stretch = |(first, last): &(Place, u32)| text::lines(first, *last);
    let mut listed: Vec<_> = region.lines.iter().take(MAX_STRETCHES).map(stretch).collect();
    match region.lines.len() {
        0 => listed.extend(region.place().map(Place::to_string)),
        1..=MAX_STRETCHES => {}
        all => listed.push(format!("{} more", all - MAX_STRETCHES)),
    }
    listed.join(", ")
}

pub(crate) fn regions_json(summary: &Summary) -> Value {
    let region = |region: &Region| {
        let figures = &region.figures;
        let stretch = |(first, last): &(Place, u32)| json!({ "file": first.file, "function": first.function, "line": first.line, "last_line": last });
        json!({
            "name": region.name(),
            "function": region.function,
            "resumed": region.is_resumed,
            "site": region.call,
            "lines": region.lines.iter().map(stretch).collect::<Value>(),
            "calls": figures.calls,
            "forward_ns": figures.forward_ns,
            "backward_calls": figures.backward_calls,
            "backward_ns": figures.backward_ns,
            "versions": figures.versions,
            "compile_ns": figures.compile_ns,
            "at_limit": figures.is_at_limit,
        })
    };
    of_run(summary).iter().flat_map(|compiled| &compiled.regions).map(region).collect()
}

pub(crate) fn compilations_json(summary: &Summary) -> Value {
    let compilation = |each: &CompilationSummary| {
        json!({
            "function": each.function,
            "site": each.call,
            "user_site": each.user_site,
            "backward": each.is_backward,
            "version": each.version,
            "outcome": match each.outcome {
                CompileOutcome::Compiled => "compiled",
                CompileOutcome::Skipped => "skipped",
                CompileOutcome::Limit => "limit",
                _ => "failed",
            },
            "guards": each.guards,
            "duration_ns": each.duration_ns,
        })
    };
    of_run(summary).iter().flat_map(|compiled| &compiled.compilations).map(compilation).collect()
}
