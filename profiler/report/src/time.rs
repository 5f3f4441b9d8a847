//! Where the time of the steps went, as a table and as JSON.

use dltop_analysis::time::{self, Account, LineTime, SampledStack};
use dltop_analysis::{Place, ProcessSummary, Summary, text};
use dltop_trace::{Capabilities, TimeKind};
use serde_json::{Value, json};

use crate::activities::main_process;
use crate::phrases;
use crate::table::Table;

const TOP_LINES: usize = 8;
const MAX_JSON_LINES: usize = 200;
const MAX_CODE_CHARS: usize = 48;

/// The costliest lines of the main activity, or `all`.
pub(crate) fn table(summary: &Summary, all: bool) -> Option<Table> {
    let process = main_process(summary)?;
    let account = process.main_time()?;
    let exposed = process.exposed_time();
    let exposed = exposed.as_ref().map(Account::lines);
    let lines = account.lines();
    let listed = lines.iter().take(if all { usize::MAX } else { TOP_LINES });
    let mut table =
        Table::new(&["line", "code", "in", "per step", "of a step", "holds the GPU up"])
            .with_names(3);
    if process.uses_device {
        table.0[0][3] = "on the host".to_owned();
    }
    for line in listed {
        let time = text::duration(account.per_step(line.time_ns));
        let share = text::percent(account.share(line.time_ns));
        let critical = exposed.as_ref().map(|lines| {
            let own = lines.iter().find(|it| it.place.same_line(line.place));
            text::percent(account.share(own.map_or(0.0, |it| it.time_ns)))
        });
        table.0.push(vec![
            line.place.to_string(),
            code(line.place),
            what(line),
            time,
            share,
            critical.unwrap_or_default(),
        ]);
    }
    let unlisted = lines.len() + 1 - table.0.len();
    (!lines.is_empty()).then(|| table.without_empty_columns().and_more(unlisted))
}

/// What most of a line's time goes to: `ops, Python`.
pub(crate) fn what(line: &LineTime<'_>) -> String {
    let main = line.parts().into_iter().filter(|(_, time_ns)| *time_ns >= line.time_ns / 5.0);
    main.map(|(what, _)| what).collect::<Vec<_>>().join(", ")
}

fn code(place: &Place) -> String {
    let code = Vec::from_iter(place.text().unwrap_or_default().split_whitespace()).join(" ");
    match code.chars().count() > MAX_CODE_CHARS {
        true => code.chars().take(MAX_CODE_CHARS - 1).chain(['…']).collect(),
        false => code,
    }
}

/// Adds the figures of all the steps of the process that stands for the run.
pub(crate) fn add_json(report: &mut Value, summary: &Summary) {
    let process = main_process(summary);
    let account = process.and_then(ProcessSummary::time);
    let account = account.as_ref();
    let lines = |line: fn(&SampledStack) -> Option<&Place>| {
        account.map(|account| lines_json(account, &LineTime::group(&account.entries, line)))
    };
    report["time"] = account.map(kinds_json).or_else(|| unsampled_json(process?)).into();
    report["lines"] = lines(SampledStack::user_line).into();
    report["innermost_lines"] = lines(SampledStack::line).into();
    report["samples"] = account.map(samples_json).into();
}

pub(crate) fn kinds_json(account: &Account) -> Value {
    let share = |(kind, time_ns)| (time::kind_key(kind), account.share(time_ns));
    account.kinds().into_iter().map(share).collect()
}

/// Without samples only ops and waits for batches are known, and the rest is `other`.
fn unsampled_json(process: &ProcessSummary) -> Option<Value> {
    let parts = phrases::parts(&process.measured, None);
    let share = |kind| {
        let own = parts.iter().filter(|part| part.kind == kind);
        let is_known = matches!(kind, TimeKind::Ops | TimeKind::Input | TimeKind::Other);
        (time::kind_key(kind), is_known.then(|| own.fold(0.0, |sum, part| sum + part.share)))
    };
    let is_timed = !parts.is_empty() && !process.capabilities.contains(Capabilities::UNTIMED);
    is_timed.then(|| time::KINDS.into_iter().map(share).collect())
}

fn lines_json(account: &Account, lines: &[LineTime<'_>]) -> Value {
    let line = |line: &LineTime<'_>| {
        let share = |kind| {
            let own = line.entries.iter().filter(|entry| entry.kind == kind);
            (time::kind_key(kind), account.share(own.map(|entry| entry.time_ns).sum()))
        };
        json!({
            "file": line.place.file,
            "line": line.place.line,
            "function": line.place.function,
            "share": account.share(line.time_ns),
            "time": time::KINDS.into_iter().map(share).filter(|(_, it)| *it > 0.0).collect::<Value>(),
        })
    };
    lines.iter().take(MAX_JSON_LINES).map(line).collect()
}

fn samples_json(account: &Account) -> Value {
    let state = |state| {
        (time::state_key(state), account.share(account.time_ns(|entry| entry.state == state)))
    };
    json!({
        "count": account.samples(),
        "steps": account.steps,
        "wall_ns": account.wall_ns as u64,
        "between_steps": account.share(account.between_ns),
        "states": time::STATES.into_iter().map(state).collect::<Value>(),
    })
}
