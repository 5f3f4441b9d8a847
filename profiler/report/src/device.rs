//! A GPU's part in a report: kernels, waits, busy time and the slowest rank.

use std::cmp::Reverse;

use dltop_analysis::{
    Activity, DeviceSummary, DeviceTime, KernelTotal, ProcessSummary, SlowestRank, Summary,
    WaitTotal, text,
};
use serde_json::{Value, json};

use crate::table::Table;

const MAX_ROWS: usize = 8;
const MAX_NAME_LENGTH: usize = 72;

/// A kernel's name, cut to a table's width.
pub fn short_name(name: &str) -> String {
    let name = text::kernel(name);
    match name.char_indices().nth(MAX_NAME_LENGTH) {
        Some(_) => name.chars().take(MAX_NAME_LENGTH - 1).chain(['…']).collect(),
        None => name,
    }
}

/// How a process's device spent the measured steps, in one line.
pub fn activity(process: &ProcessSummary) -> Option<String> {
    describe(process.device.as_ref()?, process.measured_steps)
}

/// The same for one activity of several, as far as the device's latest steps go back.
pub(crate) fn time_in(process: &ProcessSummary, only: Option<&Activity>) -> Option<String> {
    let Some(only) = only.filter(|_| process.activities.len() > 1 && process.device.is_some())
    else {
        return activity(process);
    };
    let device = process.of_activity(only.id)?.device?;
    let steps = only.measured.steps.min(device.steps.len() as u64);
    describe(&device, steps).filter(|_| steps > 0)
}

fn describe(device: &DeviceSummary, steps: u64) -> Option<String> {
    let time = (!device.kernels.is_empty()).then_some(device.measured)?;
    let per_step = |total: u64| total as f64 / steps.max(1) as f64;
    let mut line =
        format!("GPU busy {}, idle {}", share(time.busy_ns, &time), share(time.idle_ns(), &time));
    if time.communication_ns > 0 {
        let [all, exposed] =
            [time.communication_ns, time.exposed_communication_ns].map(|part| share(part, &time));
        line += &format!("; communication {all}, and {exposed} with nothing beside it");
    }
    if time.waits > 0 {
        let waits = text::counted(per_step(time.waits), "synchronisation");
        line += &format!("; {waits} a step, {}", text::duration(per_step(time.wait_ns)));
    }
    Some(line)
}

/// Which rank is the slowest, and by how much.
pub fn slowest_rank(slowest: &SlowestRank) -> String {
    let [own, median] = [slowest.own_ns, slowest.median_own_ns].map(|ns| text::duration(ns as f64));
    let what = match slowest {
        SlowestRank { sees_communication: true, .. } => "outside communication",
        SlowestRank { is_of_ops: true, .. } => "in ops and input",
        _ => "with its waits",
    };
    let SlowestRank { ranks, rank, steps, slowest_in_steps, .. } = *slowest;
    let mut line =
        format!("slowest of {ranks} ranks: rank {rank}, {own} a step {what} (median {median})");
    if steps > 0 {
        line += &format!(", last in {slowest_in_steps} of {}", text::plural(steps, "step"));
    }
    line
}

/// The tables that have rows, each with its title.
pub(crate) fn tables(summary: &Summary, all: bool) -> Vec<(&'static str, Table)> {
    let duration = |ns: u64| text::duration(ns as f64);
    let total: f64 = summary.kernels.iter().map(|each| each.duration_ns as f64).sum();
    let mut kernels = Table::new(&["kernel", "kind", "calls", "time", "share"]);
    kernels.0.extend(summary.kernels.iter().map(|each| {
        vec![
            short_name(&each.name),
            text::kernel_kind(each.kind).to_owned(),
            each.calls.to_string(),
            duration(each.duration_ns),
            text::percent(each.duration_ns as f64 / total.max(1.0)),
        ]
    }));
    let mut waits = Table::new(&["synchronisation", "calls", "time"]);
    let wait = |each: &WaitTotal| {
        vec![each.name.to_string(), each.calls.to_string(), duration(each.duration_ns)]
    };
    waits.0.extend(summary.device_waits.iter().map(wait));

    let mut tables =
        vec![("Kernels", kernels), ("Synchronisations", waits), ("Ranks", ranks(summary))];
    tables.retain(|(_, table)| table.0.len() > 1);
    let shorten = |(title, mut table): (_, Table)| {
        let hidden = if all { 0 } else { table.0.len().saturating_sub(MAX_ROWS + 1) };
        table.0.truncate(table.0.len() - hidden);
        (title, table.and_more(hidden))
    };
    tables.into_iter().map(shorten).collect()
}

/// Each rank's mean step on its device, the longest outside communication first.
fn ranks(summary: &Summary) -> Table {
    let mut table = Table::new(&["rank", "step", "own", "busy", "idle", "communication"]);
    if summary.slowest_rank.is_none() {
        return table;
    }
    let mut rows = Vec::new();
    for process in &summary.processes {
        let device = process.device.as_ref().filter(|device| !device.kernels.is_empty());
        let Some((rank, device)) = process.rank.zip(device) else { continue };
        let time = device.measured;
        let own_ns = time.own_ns();
        let parts = [time.duration_ns, own_ns, time.busy_ns, time.idle_ns(), time.communication_ns];
        let mut row = vec![rank.to_string()];
        row.extend(parts.map(|part| text::duration(process.per_step(part))));
        rows.push((process.per_step(own_ns) as u64, row));
    }
    rows.sort_by_key(|(own_ns, _)| Reverse(*own_ns));
    table.0.extend(rows.into_iter().map(|(_, row)| row));
    table
}

fn share(part: u64, time: &DeviceTime) -> String {
    text::percent(part as f64 / time.duration_ns.max(1) as f64)
}

pub(crate) fn json(device: &DeviceSummary) -> Value {
    let step = |(index, time): &(u64, DeviceTime)| {
        let mut step = time_json(time);
        step["step"] = (*index).into();
        step
    };
    json!({
        "measured": time_json(&device.measured),
        "steps": device.steps.iter().map(step).collect::<Value>(),
    })
}

fn time_json(time: &DeviceTime) -> Value {
    json!({
        "duration_ns": time.duration_ns,
        "busy_ns": time.busy_ns,
        "idle_ns": time.idle_ns(),
        "communication_ns": time.communication_ns,
        "exposed_communication_ns": time.exposed_communication_ns,
        "waits": time.waits,
        "wait_ns": time.wait_ns,
    })
}

pub(crate) fn kernel_json(each: &KernelTotal) -> Value {
    json!({
        "name": each.name,
        "kind": text::kernel_kind(each.kind),
        "calls": each.calls,
        "duration_ns": each.duration_ns,
    })
}

pub(crate) fn wait_json(each: &WaitTotal) -> Value {
    json!({ "name": each.name, "calls": each.calls, "duration_ns": each.duration_ns })
}

pub(crate) fn slowest_rank_json(slowest: &SlowestRank) -> Value {
    json!({
        "rank": slowest.rank,
        "ranks": slowest.ranks,
        "own_ns": slowest.own_ns,
        "median_own_ns": slowest.median_own_ns,
        "steps": slowest.steps,
        "slowest_in_steps": slowest.slowest_in_steps,
        "sees_communication": slowest.sees_communication,
    })
}
