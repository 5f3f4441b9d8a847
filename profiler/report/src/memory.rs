//! Memory's part in a report: tensors by kind, line and module, and each process as a whole.

use std::cmp::Reverse;

use dltop_analysis::memory::{Kinds, MemoryAccount, MemoryKind, Picture, Provenance};
use dltop_analysis::{ProcessSummary, Summary, text};
use dltop_trace::{Outcome, Resident};
use serde_json::{Value, json};

use crate::table::Table;

/// Less than this in tensors is worth no table.
const MIN_BYTES: u64 = 1 << 20;
const MAX_ROWS: usize = 5;
const MAX_PROCESSES: usize = 8;
const MAX_JSON_ROWS: usize = 256;
const SIGKILL: i32 = 9;

/// The tables of a report, each with its title.
pub(crate) fn tables(summary: &Summary, all: bool) -> Vec<(&'static str, Table)> {
    let Some((process, account)) = subject(summary) else { return Vec::new() };
    let rows = if all { usize::MAX } else { MAX_ROWS };
    let mut tables = Vec::new();
    let (picture, moment) = match was_killed(summary) {
        true => (&account.latest, "last seen"),
        false => (&account.peak, "at the peak"),
    };
    if account.peak.kinds.total() < if all { 1 } else { MIN_BYTES } {
        return Vec::from_iter(by_process(summary, all).map(|table| ("Resident memory", table)));
    }
    tables.push(("Memory", by_kind(summary, process, account)));
    let lines = picture.by_line().into_iter().map(|line| (line.name(), line.kinds)).collect();
    tables.push(("Memory by line", parts(&format!("by line, {moment}"), lines, rows)));
    let modules = if all { picture.by_module() } else { picture.by_layer() };
    if modules.iter().any(|(module, _)| module.is_some()) {
        let named =
            |(module, kinds): (Option<String>, _)| (module.unwrap_or("(no module)".into()), kinds);
        let modules = modules.into_iter().map(named).collect();
        tables.push(("Memory by module", parts(&format!("by module, {moment}"), modules, rows)));
    }
    tables.extend(by_process(summary, all).map(|table| ("Resident memory", table)));
    tables
}

/// What is known of the memory of a command that was killed. Nothing tells who killed it.
pub(crate) fn note_of_kill(summary: &Summary) -> Option<String> {
    let last = summary.processes.iter().filter_map(|it| Some((it, latest_reading(it)?)));
    let (process, reading) = last.max_by_key(|(_, it)| it.bytes).filter(|_| was_killed(summary))?;
    let limit = reading.limit_bytes.map(|it| format!(" of the {} that it could have", size(it)));
    Some(format!(
        "SIGKILL ended the command. The kernel sends that when memory runs out, but so do schedulers \
         and users, and the trace cannot tell which. Process {} was last seen with {} resident{}.",
        process.pid,
        size(reading.bytes),
        limit.unwrap_or_default()
    ))
}

/// The peak of a process's tensors for a heading: `16 MiB`, or `420 MiB (404 MiB of it mapped)`.
pub(crate) fn peak(process: &ProcessSummary) -> Option<String> {
    let allocated = process.peak_bytes?;
    let Some(peak) = process.memory.as_ref().map(|account| &account.peak) else {
        return Some(size(allocated));
    };
    Some(match (size(peak.kinds.total()), peak.bytes_of(Provenance::Mapped)) {
        (total, mapped) if mapped > peak.kinds.total() / 100 => {
            format!("{total} ({} of it mapped)", size(mapped))
        }
        (total, _) => total,
    })
}

/// The top-level `memory`.
pub(crate) fn json(summary: &Summary) -> Value {
    let Some((process, account)) = subject(summary) else {
        return json!({
            "parameters": null, "gradients": null, "optimizer": null, "activations": null,
            "other": null, "resident": null,
        });
    };
    let mut memory = picture_json(&account.peak);
    let of_step =
        |(step, picture): &(u64, Picture)| with_kinds(json!({ "step": step }), picture.kinds);
    memory["resident"] = json!(latest_reading(process).map(|it| it.peak_bytes));
    memory["pid"] = json!(process.pid);
    memory["step"] = json!(account.peak_step);
    memory["last_seen"] = picture_json(&account.latest);
    memory["steps"] = account.steps.iter().map(of_step).collect();
    memory
}

/// A process's `memory`.
pub(crate) fn process_json(process: &ProcessSummary) -> Value {
    let Some(account) = &process.memory else { return Value::Null };
    let reading = latest_reading(process);
    let memory = json!({
        "resident": reading.map(|it| it.peak_bytes),
        "last_resident": reading.map(|it| it.bytes),
        "last_anonymous": reading.map(|it| it.anonymous_bytes),
        "limit": reading.and_then(|it| it.limit_bytes),
    });
    with_kinds(memory, account.peak.kinds)
}

/// The lowest rank's.
fn subject(summary: &Summary) -> Option<(&ProcessSummary, &MemoryAccount)> {
    summary.lead().and_then(|lead| Some((lead, lead.memory.as_deref()?)))
}

fn latest_reading(process: &ProcessSummary) -> Option<&Resident> {
    process.memory.as_ref()?.resident.last()
}

/// A shell reports a child's signal as 128 and its number.
fn was_killed(summary: &Summary) -> bool {
    summary.end.is_some_and(|end| match end.outcome {
        Outcome::Signalled => end.code == SIGKILL,
        Outcome::Exited => end.code == 128 + SIGKILL && !summary.is_complete(),
        _ => false,
    })
}

fn size(bytes: u64) -> String {
    text::bytes(bytes as f64)
}

fn size_or_blank(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { size(bytes) }
}

fn by_kind(summary: &Summary, process: &ProcessSummary, account: &MemoryAccount) -> Table {
    let name = match (summary.processes.len(), process.rank) {
        (1, _) => "memory".to_owned(),
        (_, Some(rank)) => format!("memory of rank {rank}"),
        (_, None) => format!("memory of process {}", process.pid),
    };
    let peak = account.peak_step.map_or("at the peak".to_owned(), |it| format!("peak, step {it}"));
    let mut table = Table::new(&[&name, &peak, "last seen"]);
    let pictures = [&account.peak, &account.latest];
    let mut row = |name: &str, figure: &dyn Fn(&Picture) -> u64, is_always_shown: bool| {
        let figures = pictures.map(figure);
        if is_always_shown || figures != [0; 2] {
            table.0.push([name.to_owned()].into_iter().chain(figures.map(size)).collect());
        }
    };
    for kind in MemoryKind::ALL {
        row(kind.name(), &|it| it.of_known_kind()[kind], true);
    }
    row("of any kind, not captured", &|it| it.kinds.other - it.of_known_kind().other, false);
    row("all tensors", &|it| it.kinds.total(), true);
    row("of those, on a GPU", &|it| it.only(|it| it.is_on_device).kinds.total(), false);
    row("of those, mapped or shared", &|it| it.bytes_of(Provenance::Mapped), false);
    row("of those, pinned", &|it| it.bytes_of(Provenance::Pinned), false);
    table
}

fn parts(heading: &str, parts: Vec<(String, Kinds)>, rows: usize) -> Table {
    let mut table = Table::new(&[
        heading,
        "all",
        "parameters",
        "gradients",
        "optimiser",
        "activations",
        "other",
    ]);
    let left_out = parts.len().saturating_sub(rows);
    for (name, kinds) in parts.into_iter().take(rows) {
        let figures = MemoryKind::ALL.map(|kind| size_or_blank(kinds[kind]));
        table.0.push([name, size(kinds.total())].into_iter().chain(figures).collect());
    }
    table.without_empty_columns().and_more(left_out)
}

fn by_process(summary: &Summary, all: bool) -> Option<Table> {
    let mut measured: Vec<_> =
        summary.processes.iter().filter_map(|it| Some((it, latest_reading(it)?))).collect();
    measured
        .sort_by_key(|(process, reading)| (process.role.is_worker(), Reverse(reading.peak_bytes)));
    let shown = measured.len().min(if all { usize::MAX } else { MAX_PROCESSES });
    let mut table =
        Table::new(&["resident", "peak", "last seen", "tensors", "outside torch", "files, shared"]);
    for &(process, reading) in &measured[..shown] {
        let parts = reading.parts().map(size);
        let wholes = [process_name(process), size(reading.peak_bytes), size(reading.bytes)];
        table.0.push(wholes.into_iter().chain(parts).collect());
    }
    (shown > 0).then(|| table.and_more(measured.len() - shown))
}

/// `rank 0`, `worker 4711` or `process 4700`.
pub fn process_name(process: &ProcessSummary) -> String {
    match (process.role.is_worker(), process.rank) {
        (true, _) => format!("worker {}", process.pid),
        (false, Some(rank)) => format!("rank {rank}"),
        (false, None) => format!("process {}", process.pid),
    }
}

fn picture_json(picture: &Picture) -> Value {
    let lines = picture.by_line().into_iter().take(MAX_JSON_ROWS);
    let modules = picture.by_module().into_iter().take(MAX_JSON_ROWS);
    let of_module = |(module, kinds)| with_kinds(json!({ "module": module }), kinds);
    let parts = json!({
        "mapped": picture.bytes_of(Provenance::Mapped),
        "unrecorded": picture.kinds.other - picture.of_known_kind().other,
        "on_device": picture.only(|holder| holder.is_on_device).kinds.total(),
        "lines": lines.collect::<Vec<_>>(),
        "modules": modules.map(of_module).collect::<Value>(),
    });
    with_kinds(parts, picture.kinds)
}

fn with_kinds(mut object: Value, kinds: Kinds) -> Value {
    if let (Some(object), Value::Object(kinds)) = (object.as_object_mut(), json!(kinds)) {
        object.extend(kinds);
    }
    object
}
