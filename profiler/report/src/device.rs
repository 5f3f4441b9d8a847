//! A GPU's part in a report: kernels, waits, the critical path, the driver's figures and the slowest rank.

use std::cmp::Reverse;

use dltop_analysis::{
    Activity, Bound, DeviceTime, Gpu, KernelTotal, ProcessSummary, SlowestRank, Summary, WaitTotal,
    text,
};
use dltop_trace::{Phase, Throttling, TimeKind};
use serde_json::{Value, json};

use crate::phrases::Part;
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

/// The parts of a step on its critical path, which together are the whole step.
pub fn parts(time: &DeviceTime) -> Vec<Part> {
    let phases = [
        ("forward", Phase::Forward, time.forward_ns),
        ("backward", Phase::Backward, time.backward_ns),
        ("optimiser", Phase::Optimizer, time.optimizer_ns),
    ];
    let rest_ns =
        phases.iter().fold(time.held_up_ns(Bound::Device), |rest, it| rest.saturating_sub(it.2));
    let others = [
        (
            if time.traced().is_some() { "kernel gaps" } else { "other work" },
            TimeKind::Ops,
            rest_ns,
        ),
        ("collectives", TimeKind::Communication, time.held_up_ns(Bound::Communication)),
        ("input wait", TimeKind::Input, time.held_up_ns(Bound::Input)),
        ("host", TimeKind::Python, time.held_up_ns(Bound::Host)),
        ("not known", TimeKind::Other, time.unknown_ns()),
    ];
    let part = |name, kind, phase, time_ns| Part { name, kind, phase, share: time.share(time_ns) };
    let phases =
        phases.map(|(name, phase, time_ns)| part(name, TimeKind::Ops, Some(phase), time_ns));
    let others = others.map(|(name, kind, time_ns)| part(name, kind, None, time_ns));
    phases.into_iter().chain(others).filter(|part| part.share > 0.0).collect()
}

/// How a process's GPUs spent an activity's steps, and what their driver says, a line each.
pub(crate) fn lines(process: &ProcessSummary, activity: Option<&Activity>) -> Vec<String> {
    let Some(device) = &process.device else { return Vec::new() };
    let time = device.time(activity.map(|activity| activity.id)).and_then(|time| describe(&time));
    let whose = process.rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
    let lines = time.into_iter().chain(device.gpus.iter().map(describe_gpu));
    lines.map(|line| whose.clone() + &line).collect()
}

fn describe(time: &DeviceTime) -> Option<String> {
    let share = |time_ns| text::percent(time.share(time_ns));
    let mut clauses = Vec::new();
    if let Some(traced) = time.traced() {
        clauses.push(format!("GPU busy {}, idle {}", share(traced.busy_ns), share(traced.idle_ns)));
        if traced.communication_ns > 0 {
            let [all, exposed] =
                [traced.communication_ns, traced.exposed_communication_ns].map(share);
            clauses.push(format!("communication {all}, and {exposed} with nothing beside it"));
        }
    }
    if time.waits > 0 {
        let waits = text::counted(time.per_step(time.waits), "synchronisation");
        clauses.push(format!("{waits} a step, {}", text::duration(time.per_step(time.wait_ns))));
    }
    (!clauses.is_empty()).then(|| clauses.join("; "))
}

/// What the driver and the allocator say of a GPU, in one line.
pub fn describe_gpu(gpu: &Gpu) -> String {
    let [utilisation, memory, power, throttled, allocated, reserved] = gpu_figures(gpu);
    let figures = [
        utilisation
            .map(|it| format!("utilisation {it} in {}", text::plural(gpu.readings(), "reading"))),
        power,
        throttled.map(|it| format!("throttled {it}")),
        memory.map(|it| format!("memory {it}")),
        allocated.zip(reserved).map(|(used, all)| format!("allocated {used} of {all} reserved")),
    ];
    format!("GPU {}: {}", gpu.index, Vec::from_iter(figures.into_iter().flatten()).join(", "))
}

/// Its utilisation, memory, power and throttling, and the allocator's two peaks.
fn gpu_figures(gpu: &Gpu) -> [Option<String>; 6] {
    let bytes = |bytes: u64| text::bytes(bytes as f64);
    let limit = gpu.limit_watts.map(|limit| format!(" of {limit:.0}")).unwrap_or_default();
    [
        gpu.utilisation().map(text::percent),
        gpu.memory_bytes.map(|(used, total)| format!("{} of {}", bytes(used), bytes(total))),
        gpu.watts().map(|watts| format!("{watts:.0}{limit} W")),
        throttled(gpu),
        gpu.allocator_peaks.map(|(allocated, _)| bytes(allocated)),
        gpu.allocator_peaks.map(|(_, reserved)| bytes(reserved)),
    ]
}

/// `40% of the time by power`, if it ever was.
pub(crate) fn throttled(gpu: &Gpu) -> Option<String> {
    let share = gpu.throttled_share().filter(|&share| share > 0.0)?;
    Some(format!("{} of the time by {}", text::percent(share), reasons(gpu).join(" and ")))
}

fn reasons(gpu: &Gpu) -> Vec<&'static str> {
    let all = [
        (Throttling::POWER, "power"),
        (Throttling::HEAT, "heat"),
        (Throttling::HARDWARE, "hardware"),
    ];
    all.into_iter().filter(|(flag, _)| gpu.throttling.contains(*flag)).map(|it| it.1).collect()
}

/// A time on a device. Launches that were too short to time are not in it.
pub(crate) fn timed(duration_ns: u64, too_short: u64) -> String {
    match (duration_ns, too_short) {
        (0, 0) => String::new(),
        (0, _) => "too short to time".to_owned(),
        (_, 0) => text::duration(duration_ns as f64),
        _ => format!("{}, and {too_short} too short", text::duration(duration_ns as f64)),
    }
}

/// A share of the device's time, if any was timed.
pub(crate) fn share_of_timed(duration_ns: u64, total_ns: f64) -> String {
    if duration_ns == 0 { String::new() } else { text::percent(duration_ns as f64 / total_ns) }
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
            timed(each.duration_ns, each.too_short),
            share_of_timed(each.duration_ns, total),
        ]
    }));
    let mut waits = Table::new(&["synchronisation", "calls", "time"]);
    let wait = |each: &WaitTotal| {
        vec![each.name.to_string(), each.calls.to_string(), duration(each.duration_ns)]
    };
    waits.0.extend(summary.device_waits.iter().map(wait));

    let mut tables = vec![
        ("Kernels", kernels.without_empty_columns()),
        ("Synchronisations", waits),
        ("Ranks", ranks(summary)),
        ("GPUs", gpus(summary)),
    ];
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
        let time = process.device.as_ref().and_then(|device| device.time(None));
        let Some((rank, time)) = process.rank.zip(time) else { continue };
        let Some(it) = time.traced() else { continue };
        let parts = [time.duration_ns, it.own_ns, it.busy_ns, it.idle_ns, it.communication_ns];
        let mut row = vec![rank.to_string()];
        row.extend(parts.map(|part| text::duration(time.per_step(part))));
        rows.push((time.per_step(it.own_ns) as u64, row));
    }
    rows.sort_by_key(|(own_ns, _)| Reverse(*own_ns));
    table.0.extend(rows.into_iter().map(|(_, row)| row));
    table
}

/// The GPUs of all processes, if several have any. The throttled come first, and then the least used.
fn gpus(summary: &Summary) -> Table {
    let header =
        ["process", "GPU", "utilisation", "memory", "power", "throttled", "allocated", "reserved"];
    let mut table = Table::new(&header);
    let all = summary.processes.iter().filter_map(|it| Some((it, &it.device.as_ref()?.gpus)));
    if all.clone().filter(|(_, gpus)| !gpus.is_empty()).count() < 2 {
        return table;
    }
    let mut all: Vec<_> =
        all.flat_map(|(it, gpus)| gpus.iter().map(move |gpu| (it, gpu))).collect();
    let urgency =
        |gpu: &Gpu| gpu.throttled_share().unwrap_or(0.0) * 2.0 - gpu.utilisation().unwrap_or(1.0);
    all.sort_by(|(_, a), (_, b)| urgency(b).total_cmp(&urgency(a)));
    for (process, gpu) in all {
        let name = process.rank.map_or(format!("pid {}", process.pid), |it| format!("rank {it}"));
        let figures = gpu_figures(gpu).map(Option::unwrap_or_default);
        table.0.push([name, gpu.index.to_string()].into_iter().chain(figures).collect());
    }
    table.without_empty_columns()
}

pub(crate) fn json(process: &ProcessSummary) -> Option<Value> {
    let device = process.device.as_ref()?;
    let step = |(index, time): &(u64, DeviceTime)| {
        let mut step = time_json(time);
        step["step"] = (*index).into();
        step
    };
    let source = |time: DeviceTime| if time.traced().is_some() { "traced" } else { "events" };
    Some(json!({
        "source": device.time(None).map(source),
        "bound": process.bound(),
        "measured": time_json(&device.measured),
        "steps": device.steps.iter().map(step).collect::<Value>(),
        "gpus": device.gpus.iter().map(gpu_json).collect::<Value>(),
    }))
}

fn time_json(time: &DeviceTime) -> Value {
    let traced = time.traced().filter(|_| time.steps > 0);
    json!({
        "steps": time.steps,
        "duration_ns": time.duration_ns,
        "busy_ns": traced.map(|it| it.busy_ns),
        "idle_ns": traced.map(|it| it.idle_ns),
        "communication_ns": traced.map(|it| it.communication_ns),
        "exposed_communication_ns": traced.map(|it| it.exposed_communication_ns),
        "forward_ns": time.forward_ns,
        "backward_ns": time.backward_ns,
        "optimizer_ns": time.optimizer_ns,
        "queued_ns": time.queued_ns,
        "starved_ns": time.starved_ns,
        "starved_for_input_ns": time.starved_for_input_ns,
        "waits": time.waits,
        "wait_ns": time.wait_ns,
    })
}

fn gpu_json(gpu: &Gpu) -> Value {
    json!({
        "index": gpu.index,
        "readings": gpu.readings(),
        "utilisation": gpu.utilisation(),
        "memory_used_bytes": gpu.memory_bytes.map(|(used, _)| used),
        "memory_total_bytes": gpu.memory_bytes.map(|(_, total)| total),
        "power_watts": gpu.watts(),
        "power_limit_watts": gpu.limit_watts,
        "throttled_share": gpu.throttled_share(),
        "throttled_by": reasons(gpu),
        "peak_allocated_bytes": gpu.allocator_peaks.map(|(allocated, _)| allocated),
        "peak_reserved_bytes": gpu.allocator_peaks.map(|(_, reserved)| reserved),
    })
}

pub(crate) fn kernel_json(each: &KernelTotal) -> Value {
    json!({
        "name": each.name,
        "kind": text::kernel_kind(each.kind),
        "calls": each.calls,
        "duration_ns": each.duration_ns,
        "too_short": each.too_short,
        "unplaced": each.unplaced,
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
