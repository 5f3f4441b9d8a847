//! The diagnosis of a run whose GPU was timed.

use dltop_analysis::time::Account;
use dltop_analysis::{Bound, DeviceTime, KernelTotal, ProcessSummary, text};
use dltop_trace::{KernelKind, TimeKind};

use super::{LIMITS, Limit, OF_COMPILED_OPS, evidence};
use crate::device;

/// A line or a kernel is mentioned from this share on.
const MIN_SHARE: f64 = 0.01;
/// From this share of a step on, nothing but the device is worth a look.
const MIN_SHARE_ALONE: f64 = 0.9;
/// Throttling is mentioned from this share of the readings on.
const MIN_THROTTLED: f64 = 0.2;

const TRACE_KERNELS: &str = "record with `DLTOP_GPU=all`, which traces every kernel";
const OF_THE_DEVICE: &str =
    "only cheaper kernels will help: a lower precision, `torch.compile` or a smaller model";
const OF_MOST_OF_THE_DEVICE: &str = "cheaper kernels help most: a lower precision, `torch.compile` or a \
                                     smaller model; the critical path shows where the rest goes";
const OF_LAUNCHING: &str =
    "make fewer and larger launches, with a larger batch, `torch.compile` or CUDA graphs";
const OF_HOST_OPS: &str = "move those ops to the GPU, or into a loader's workers";
const OF_COMMUNICATION: &str =
    "see whether one rank is late, and if none is, exchange less or overlap it with compute";

pub(super) struct Diagnosis {
    pub verdict: String,
    pub evidence: String,
    pub advice: &'static str,
}

pub(super) fn diagnose(process: &ProcessSummary, time: &DeviceTime) -> Diagnosis {
    let whole = if process.steps == 0 { "the run" } else { "a step" };
    let share = |time_ns| format!("{} of {whole}", text::percent(time.share(time_ns)));
    let Some(bound) = process.bound() else {
        let verdict = format!(
            "what limits this run is not known: for {}, the GPU may be running kernels outside ops",
            share(time.unknown_ns())
        );
        return Diagnosis { verdict, evidence: basis(process, time), advice: TRACE_KERNELS };
    };
    let (share, is_traced) = (share(time.held_up_ns(bound)), time.traced().is_some());
    let exposed = process.exposed_time();
    let of_host = |(subject, ending): (&str, &str), limit: &Limit, advice| Diagnosis {
        verdict: match is_traced {
            true => {
                format!("{subject} limit{ending} this run: the GPU waits for the host for {share}")
            }
            false => {
                format!("{subject} limit{ending} this run: no timed work is on the GPU for {share}")
            }
        },
        evidence: exposed
            .as_ref()
            .filter(|it| it.time_ns(limit.covers) > 0.0)
            .map_or_else(|| basis(process, time), |it| evidence(it, limit)),
        advice,
    };
    match bound {
        Bound::Device => {
            let has_peers =
                process.communication.groups.values().any(|group| group.members.len() > 1);
            let subject = if has_peers && !is_traced {
                "the GPU, or its wait for other ranks,"
            } else {
                "the GPU"
            };
            let is_compiled = process.main_time().is_some_and(Account::runs_compiled_code);
            Diagnosis {
                verdict: format!(
                    "{subject} limits this run: it has work running or queued for {share}"
                ),
                evidence: of_the_device(process, time),
                advice: if has_peers && !is_traced {
                    TRACE_KERNELS
                } else if time.share(time.held_up_ns(bound)) < MIN_SHARE_ALONE {
                    OF_MOST_OF_THE_DEVICE
                } else if is_compiled {
                    OF_COMPILED_OPS
                } else {
                    OF_THE_DEVICE
                },
            }
        }
        Bound::Communication => Diagnosis {
            verdict: format!(
                "communication limits this run: the GPU does nothing else for {share}"
            ),
            evidence: basis(process, time),
            advice: OF_COMMUNICATION,
        },
        Bound::Launch => of_host(("launching kernels", "s"), &LIMITS[0], OF_LAUNCHING),
        Bound::Input | Bound::Host => {
            let is_possible =
                |limit: &&Limit| (limit.kind == TimeKind::Input) == (bound == Bound::Input);
            let time_ns =
                |limit: &Limit| exposed.as_ref().map_or(0.0, |it| it.time_ns(limit.covers));
            let limit =
                LIMITS.iter().filter(is_possible).max_by(|a, b| time_ns(a).total_cmp(&time_ns(b)));
            match limit.filter(|_| exposed.is_some() || bound == Bound::Input) {
                Some(limit) if limit.kind == TimeKind::Ops => {
                    of_host(("ops on the CPU", ""), limit, OF_HOST_OPS)
                }
                Some(limit) => of_host(limit.subject, limit, limit.advice),
                None => of_host(
                    ("the host's own work", "s"),
                    &LIMITS[0],
                    "run it longer under `dltop report`, whose samples name the lines",
                ),
            }
        }
    }
}

fn of_the_device(process: &ProcessSummary, time: &DeviceTime) -> String {
    let lines = process.device_lines();
    let lines = lines.iter().map(|&(place, time_ns)| (time.share(time_ns), format!("at {place}")));
    let mut largest = Vec::from_iter(lines.take(3));
    if largest.is_empty()
        && let Some(device) = &process.device
    {
        let total_ns: f64 = device.kernels.iter().map(|it| it.duration_ns as f64).sum();
        let kernel = |it: &KernelTotal| {
            let name = device::short_name(&it.name);
            let name = name.split(['<', '(']).next().unwrap_or_default().trim_end();
            (it.duration_ns as f64 / total_ns.max(1.0), format!("of its time in `{name}`"))
        };
        let own = device.kernels.iter().filter(|it| it.kind != KernelKind::Communication);
        largest.extend(own.take(2).map(kernel));
    }
    largest.retain(|(share, _)| *share >= MIN_SHARE);
    let largest = largest.iter().map(|(share, what)| format!("{} {what}", text::percent(*share)));
    let mut clauses = vec![Vec::from_iter(largest).join(", "), basis(process, time)];
    for gpu in process.device.iter().flat_map(|device| &device.gpus) {
        let throttled =
            device::throttled(gpu).filter(|_| gpu.throttled_share() >= Some(MIN_THROTTLED));
        clauses.extend(throttled.map(|it| format!("GPU {} is throttled {it}", gpu.index)));
    }
    clauses.retain(|clause| !clause.is_empty());
    clauses.join("; ")
}

fn basis(process: &ProcessSummary, time: &DeviceTime) -> String {
    let steps =
        if process.steps == 0 { "all".to_owned() } else { text::plural(time.steps, "step") };
    match time.traced() {
        Some(_) => format!("{} traced in {steps}", text::plural(time.kernels, "kernel")),
        None => format!("events round {} in {steps}", text::plural(time.kernels, "op")),
    }
}
