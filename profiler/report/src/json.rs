//! The report for programs, which `docs/report.schema.json` describes. Fields may be added; none
//! is ever removed or changed.

use std::collections::HashMap;

use dltop_analysis::{Activity, Finding, OpTotal, ProcessSummary, Summary};
use dltop_gate::{Entry, Fixed, Reading, Standing, Verdict, Warning};
use dltop_trace::ActivityId;
use serde_json::{Value, json};

use crate::activities::{self, Activities};
use crate::{Report, device};

impl Report<'_> {
    /// The profile, with the verdict under `check` if there is one.
    pub fn json(&self) -> Value {
        let review = self.review;
        let summary = review.summary;
        let (activities, index) = (Activities::of_run(summary), ActivityIndex::of(summary));
        let entries = |suppressed: bool| -> Value {
            let of_kind = review
                .entries
                .iter()
                .filter(|each| suppressed == (each.standing == Standing::Suppressed));
            of_kind
                .filter(|entry| self.is_large_enough(entry))
                .map(|it| finding(it, &index))
                .collect()
        };
        let warning = |Warning { position, message, .. }: &Warning| json!({ "position": position, "message": message });
        let mut report = json!({
            "schema": 1,
            "complete": summary.is_complete(),
            "lost_events": summary.lost_events,
            "flaws": summary.flaws,
            "blind_spots": summary.blind_spots,
            "command": summary.command,
            "processes": summary.processes.iter().map(process).collect::<Value>(),
            "steps": summary.steps(),
            "activities": activities.json(),
            "set_up_share": activities.set_up_share(),
            "totals": {
                "ops": summary.totals.ops,
                "redundant_ops": summary.totals.redundant_ops,
                "cache_hits": summary.totals.cache_hits,
                "allocations": summary.totals.allocations,
                "gpu_kernels": summary.kernel_totals().map(|(calls, _)| calls),
                "gpu_kernel_ns": summary.kernel_totals().map(|(_, time)| time),
            },
            "ops": summary.ops.iter().map(op).collect::<Value>(),
            "spans": summary.spans.iter().map(crate::spans::json).collect::<Value>(),
            "compiled_regions": crate::compiled::regions_json(summary),
            "compilations": crate::compiled::compilations_json(summary),
            "kernels": summary.kernels.iter().map(device::kernel_json).collect::<Value>(),
            "device_waits": summary.device_waits.iter().map(device::wait_json).collect::<Value>(),
            "slowest_rank": summary.slowest_rank.as_ref().map(device::slowest_rank_json),
            "standstill": summary.standstill.as_deref().map(crate::ranks::standstill_json),
            "memory": crate::memory::json(summary),
            "findings": entries(false),
            "suppressed": entries(true),
            "unused_suppressions": review.warnings.iter().map(warning).collect::<Value>(),
        });
        crate::time::add_json(&mut report, summary);
        let diagnosis = self.diagnosis().into_iter();
        report["diagnosis"] =
            diagnosis.map(|(label, text)| json!({ "label": label, "text": text })).collect();
        if let Some(verdict) = self.verdict {
            report["check"] = check(verdict, &review.fixed);
        }
        report
    }
}

fn check(verdict: &Verdict, fixed: &[Fixed]) -> Value {
    let fixed = fixed.iter().map(|Fixed { line, rule, before, now, .. }| {
        json!({
            "rule": rule.name(),
            "file": line.file,
            "function": line.function,
            "code": line.code,
            "before": before,
            "now": now,
        })
    });
    json!({
        "status": verdict.status(),
        "no_verdict": verdict.objections,
        "budgets": verdict.readings.iter().map(reading).collect::<Value>(),
        "fixed": fixed.collect::<Value>(),
    })
}

fn reading(reading: &Reading) -> Value {
    let blame = reading.blame.iter().map(|each| {
        // A whole line is blamed. Which of its expressions stands for it can depend on their times.
        let place = &each.place;
        let line = json!({ "file": place.file, "line": place.line, "function": place.function });
        json!({ "site": line, "value": each.value })
    });
    json!({
        "threshold": reading.budget.measure.threshold(),
        "rule": reading.budget.rule.map(|rule| rule.name()),
        "limit": reading.budget.limit,
        "baseline": reading.known,
        "measured": reading.value,
        "passed": reading.passes(),
        "pid": reading.pid,
        "rank": reading.rank,
        "test": reading.test,
        "blame": blame.collect::<Value>(),
    })
}

fn process(process: &ProcessSummary) -> Value {
    let worker = process.role.is_worker();
    let step_ns = mean_step_ns(process) as u64;
    let activities = Activities::of([process]);
    json!({
        "pid": process.pid,
        "rank": process.rank,
        "role": if worker { "worker" } else { "main" },
        "framework": process.framework,
        "steps": process.steps,
        "captured_steps": process.captured_steps,
        "measured_steps": process.measured_steps,
        "step_ns": (process.steps > 0).then_some(step_ns),
        "activities": activities.json(),
        "set_up_share": activities.set_up_share(),
        "peak_bytes": process.peak_bytes,
        "memory": crate::memory::process_json(process),
        "groups": crate::ranks::groups_json(process),
        "device": device::json(process),
    })
}

/// The mean over the measured steps of all its activities, captured or not.
fn mean_step_ns(process: &ProcessSummary) -> f64 {
    let (mut steps, mut time_ns) = (0.0, 0.0);
    for activity in process.activities.iter().filter(|activity| activity.is_judged) {
        let Some(step_ns) = activity.step_ns else { continue };
        let uncaptured = activity.steps.saturating_sub(activity.captured_steps);
        let own = activity.measured.steps as f64 + uncaptured as f64;
        (steps, time_ns) = (steps + own, time_ns + own * step_ns);
    }
    if steps > 0.0 { time_ns / steps } else { process.step_ns() }
}

/// The activities of a run, by their process's id and their own.
pub(crate) struct ActivityIndex<'a>(HashMap<(u32, ActivityId), &'a Activity>);

impl<'a> ActivityIndex<'a> {
    pub fn of(summary: &'a Summary) -> Self {
        let of_process = |process: &'a ProcessSummary| {
            process.activities.iter().map(|activity| ((process.pid, activity.id), activity))
        };
        Self(summary.processes.iter().rev().flat_map(of_process).collect())
    }

    fn get(&self, finding: &Finding) -> Option<&'a Activity> {
        self.0.get(&(*finding.pids.first()?, finding.activity?)).copied()
    }
}

fn op(op: &OpTotal) -> Value {
    json!({
        "name": op.name,
        "calls": op.calls,
        "inclusive_ns": op.inclusive_ns,
        "self_ns": op.self_ns,
        "redundant": op.redundant,
        "device_ns": op.device_ns,
        "too_short": op.too_short,
    })
}

pub(crate) fn finding(entry: &Entry, activities: &ActivityIndex<'_>) -> Value {
    let finding = &entry.finding;
    let advice = finding.advice();
    json!({
        "rule": finding.rule.name(),
        "title": advice.title,
        "fingerprint": entry.fingerprint,
        "standing": entry.standing.name(),
        "share": finding.share,
        "activity": activities.get(finding).map(activities::identity_json),
        "activity_share": finding.activity_share,
        "tests": finding.tests,
        "memory_share": finding.memory_share,
        "deliberate": finding.is_deliberate(),
        "sites": finding.sites,
        "spans": finding.spans,
        "user_site": finding.user_site,
        "user_sites": finding.user_sites,
        "callers": finding.stack,
        "loop": finding.the_loop(),
        "scope": finding.scope,
        "reads": finding.reads,
        "remedy": finding.remedy,
        "suggestion": advice.suggestion,
        "period": finding.period,
        "per_step": {
            "redundant_ops": finding.redundant_ops,
            "redundant_bytes": finding.redundant_bytes as u64,
            "paid_ns": finding.paid_ns as u64,
            "absorbed_ns": finding.absorbed_ns as u64,
            "host_ns": finding.host_ns.map(|it| it as u64),
        },
        "includes_backward": finding.includes_backward,
        "kept_bytes": finding.kept_bytes as u64,
        "evidence": finding.evidence,
        "pids": finding.pids,
        "nan": finding.nan_origin(),
    })
}
