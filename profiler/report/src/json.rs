//! The report for programs. Fields may be added; none is ever removed or changed.

use dltop_analysis::{Finding, OpTotal, Place, ProcessSummary, Summary};
use serde_json::{Value, json};

use crate::{Reading, Verdict};

/// The profile, with the findings worth showing or with `all` of them.
pub fn report(summary: &Summary, all: bool) -> Value {
    let findings = summary.findings.iter().filter(|finding| all || finding.is_worth_showing());
    json!({
        "schema": 1,
        "complete": summary.is_complete(),
        "lost_events": summary.lost_events,
        "flaws": summary.flaws,
        "blind_spots": summary.blind_spots,
        "command": summary.command,
        "processes": summary.processes.iter().map(process).collect::<Value>(),
        "steps": summary.steps(),
        "totals": {
            "ops": summary.totals.ops,
            "redundant_ops": summary.totals.redundant_ops,
            "cache_hits": summary.totals.cache_hits,
            "allocations": summary.totals.allocations,
            "gpu_kernels": null,
            "gpu_kernel_ns": null,
        },
        "ops": summary.ops.iter().map(op).collect::<Value>(),
        "findings": findings.map(finding).collect::<Value>(),
    })
}

/// The whole report, with the gate's verdict under `check`.
pub fn check(summary: &Summary, verdict: &Verdict) -> Value {
    let (readings, reasons) = match verdict {
        Verdict::Reached(readings) => (&readings[..], &[][..]),
        Verdict::None(reasons) => (&[][..], &reasons[..]),
    };
    let mut report = report(summary, true);
    report["check"] = json!({
        "status": verdict.status(),
        "budgets": readings.iter().map(reading).collect::<Value>(),
        "no_verdict": reasons,
    });
    report
}

fn reading(reading: &Reading) -> Value {
    json!({
        "threshold": reading.budget.measure.threshold(),
        "limit": reading.budget.limit,
        "measured": reading.value,
        "passed": reading.passes(),
        "pid": reading.pid,
        "rank": reading.rank,
    })
}

fn process(process: &ProcessSummary) -> Value {
    let worker = process.role == dltop_trace::Role::Worker;
    let step_ns = process.per_step(process.measured.duration_ns) as u64;
    json!({
        "pid": process.pid,
        "rank": process.rank,
        "role": if worker { "worker" } else { "main" },
        "framework": process.framework,
        "steps": process.steps,
        "step_ns": (process.steps > 0).then_some(step_ns),
        "peak_bytes": process.peak_bytes,
    })
}

fn op(op: &OpTotal) -> Value {
    json!({
        "name": op.name,
        "calls": op.calls,
        "inclusive_ns": op.inclusive_ns,
        "self_ns": op.self_ns,
        "redundant": op.redundant,
    })
}

fn finding(finding: &Finding) -> Value {
    json!({
        "rule": finding.rule.name(),
        "title": finding.title(),
        "share": finding.share,
        "deliberate": finding.is_deliberate(),
        "sites": finding.sites.iter().map(|site| place(&site.place)).collect::<Value>(),
        "user_site": finding.user_site.as_ref().map(place),
        "loop": finding.the_loop().map(place),
        "scope": finding.scope,
        "suggestion": finding.suggestion(),
        "per_step": {
            "redundant_ops": finding.redundant_ops,
            "redundant_bytes": finding.redundant_bytes as u64,
            "paid_ns": finding.paid_ns as u64,
            "absorbed_ns": finding.absorbed_ns as u64,
        },
        "kept_bytes": finding.kept_bytes as u64,
        "evidence": {
            "steps": finding.evidence.steps,
            "confirmed_steps": finding.evidence.confirmed_steps,
        },
        "pids": finding.pids,
    })
}

fn place(place: &Place) -> Value {
    json!({ "file": place.file, "line": place.line, "function": place.function })
}
