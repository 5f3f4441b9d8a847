//! The lines that open a report and the Overview: what limits the run, the evidence, and what to
//! try first.

mod on_gpu;

use dltop_analysis::time::{Account, Entry, LineTime, SampledStack};
use dltop_analysis::{Bound, Finding, ProcessSummary, text};
use dltop_trace::{Capabilities, ThreadState, TimeKind};

use crate::phrases;

/// A finding with less weight than this is not the first thing to try.
const MIN_WEIGHT: f64 = 0.03;
/// A setting is easy to change, though its cost is unknown.
const MIN_WEIGHT_BEFORE_A_SETTING: f64 = 0.3;
/// With this share of a step in Python's overhead on them, ops are too small to be what limits it.
const MIN_DISPATCH: f64 = 0.3;
/// The time between steps is mentioned from this share on.
const MIN_BETWEEN_STEPS: f64 = 0.02;
/// A step is mentioned as slow if it takes so many usual ones, and this much longer.
const SLOW_STEP: (f64, f64) = (3.0, 100e6);

/// Something that can limit a run.
struct Limit {
    /// With its verb's ending.
    subject: (&'static str, &'static str),
    kind: TimeKind,
    covers: fn(&Entry) -> bool,
    advice: &'static str,
}

const OF_COMPILED_OPS: &str =
    "the ops are compiled already, so try a lower precision, another batch size or a smaller model";

const SMALL_OPS: Limit = Limit {
    subject: ("many small ops", ""),
    kind: TimeKind::Ops,
    covers: |entry| entry.kind == TimeKind::Ops || entry.is_dispatch,
    advice: "make fewer and larger calls, with a larger batch or with `torch.compile`",
};

const LIMITS: [Limit; 9] = [
    Limit {
        subject: ("the ops themselves", ""),
        kind: TimeKind::Ops,
        covers: SMALL_OPS.covers,
        advice: "no waste stands out, so only cheaper ops will help: a lower precision, a smaller \
                 model or `torch.compile`",
    },
    Limit {
        subject: ("Python", "s"),
        kind: TimeKind::Python,
        covers: |entry| {
            entry.kind == TimeKind::Python
                && !entry.is_dispatch
                && entry.state != ThreadState::WaitingForGil
        },
        advice: "do less at those lines, or do it before the loop",
    },
    Limit {
        subject: ("waiting for the GIL", "s"),
        kind: TimeKind::Python,
        covers: |entry| entry.kind == TimeKind::Python && entry.state == ThreadState::WaitingForGil,
        advice: "move the other threads' Python to another process",
    },
    Limit {
        subject: ("the garbage collector", "s"),
        kind: TimeKind::Collector,
        covers: |entry| entry.kind == TimeKind::Collector,
        advice: "call `gc.freeze()` before the loop",
    },
    Limit {
        subject: ("loading data", "s"),
        kind: TimeKind::Input,
        covers: |entry| entry.kind == TimeKind::Input,
        advice: "make each batch cheaper, or load in workers that persist from epoch to epoch",
    },
    Limit {
        subject: ("compiling", "s"),
        kind: TimeKind::Compile,
        covers: |entry| entry.kind == TimeKind::Compile,
        advice: "time a longer run, if no function is compiled again and again",
    },
    Limit {
        subject: ("collectives", ""),
        kind: TimeKind::Communication,
        covers: |entry| entry.kind == TimeKind::Communication,
        advice: "see on the Processes screen whether a rank is late, and if none is, exchange less or less often",
    },
    Limit {
        subject: ("saving state", "s"),
        kind: TimeKind::Checkpoint,
        covers: |entry| entry.kind == TimeKind::Checkpoint,
        advice: "save less often, or on another thread",
    },
    Limit {
        subject: ("waiting", "s"),
        kind: TimeKind::Other,
        covers: |entry| entry.kind == TimeKind::Other,
        advice: "start what those lines wait for earlier, on another thread",
    },
];

/// The diagnosis of a process's main activity, as sentences with their labels. `findings` are those
/// on show, the greatest first.
pub fn of(process: &ProcessSummary, findings: &[&Finding]) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    let mut advice = None;
    let fault = findings.iter().find(|finding| finding.rule.is_fault());
    if let Some(fault) = fault {
        lines.push((
            "fault",
            match &fault.site().place {
                place if place.is_a_rank() => fault.advice().title,
                place => format!("{}, at {place}", fault.advice().title),
            },
        ));
    }
    if let Some(time) = process.device_time() {
        let on_gpu = on_gpu::diagnose(process, &time);
        lines.push(("verdict", on_gpu.verdict));
        lines.push(("evidence", on_gpu.evidence));
        advice = Some(on_gpu.advice.to_owned());
    } else if let Some(account) = process.main_time() {
        let limit = limit(account);
        lines.push(("verdict", verdict(process, account, limit)));
        lines.push(("evidence", evidence(account, limit)));
        lines.extend(
            slow_step(account, process.usual_step_ns()).map(|sentence| ("slowest", sentence)),
        );
        let is_compiled = account.runs_compiled_code() && limit.advice.contains("torch.compile");
        advice = Some(if is_compiled { OF_COMPILED_OPS } else { limit.advice }.to_owned());
    } else {
        lines.extend(without_samples(process).map(|sentence| ("verdict", sentence)));
    }
    let is_open = |it: &&&Finding| !it.is_deliberate() && !it.is_absorbed();
    let large = findings.iter().filter(is_open).find(|it| it.weight() >= MIN_WEIGHT);
    let setting = findings.iter().find(|it| it.rule.name() == "slow-setting");
    let first = large.filter(|it| it.weight() >= MIN_WEIGHT_BEFORE_A_SETTING).or(setting).or(large);
    let first = findings.iter().filter(is_open).find(|it| it.rule.is_fault()).or(first).map(|it| {
        let at = Some(&it.site().place).filter(|at| !at.is_a_rank()).map(|at| format!("at {at}, "));
        format!("{}{} ({})", at.unwrap_or_default(), it.advice().hint, it.rule.name())
    });
    lines.extend(first.or(advice).map(|sentence| ("try first", sentence)));
    lines
}

/// The share of a step that lies outside ops, if the trace has times.
pub(crate) fn outside_ops(process: &ProcessSummary) -> Option<f64> {
    if let Some(time) = process.device_time() {
        return (process.bound() != Some(Bound::Launch)).then(|| time.share(time.starved_ns));
    }
    let steps = process.measured_of(process.main_activity().map(|activity| activity.id));
    let parts = phrases::parts(&steps.figures, process.main_time());
    let outside = parts.iter().filter(|part| part.kind != TimeKind::Ops);
    let has_times = !parts.is_empty()
        && !process.capabilities.intersects(Capabilities::UNTIMED | Capabilities::SPANS);
    // The verdict counts Python's overhead on ops with the ops.
    let dispatch = process.main_time().map_or(0.0, |it| it.share(it.time_ns(|it| it.is_dispatch)));
    has_times.then(|| outside.fold(-dispatch, |sum, part| sum + part.share).max(0.0))
}

fn limit(account: &Account) -> &'static Limit {
    let time_ns = |limit: &Limit| account.time_ns(limit.covers);
    let greatest = LIMITS.iter().max_by(|a, b| time_ns(a).total_cmp(&time_ns(b)));
    let is_dispatching = account.share(account.time_ns(|it| it.is_dispatch)) >= MIN_DISPATCH;
    greatest.filter(|it| it.subject != LIMITS[0].subject || !is_dispatching).unwrap_or(&SMALL_OPS)
}

fn verdict(process: &ProcessSummary, account: &Account, limit: &Limit) -> String {
    let (subject, ending) = limit.subject;
    let share = |covers: fn(&Entry) -> bool| text::percent(account.share(account.time_ns(covers)));
    let whole = match account.share(account.between_ns) {
        _ if process.steps == 0 => "the run".to_owned(),
        between @ MIN_BETWEEN_STEPS.. => {
            format!("the loop's time, {} of which lies between steps", text::percent(between))
        }
        _ => "a step".to_owned(),
    };
    let mut share = format!("{} of {whole}", share(limit.covers));
    let dispatch = account.share(account.time_ns(|it| it.is_dispatch && (limit.covers)(it)));
    if dispatch >= MIN_WEIGHT {
        share += &format!(", including {} in Python's overhead on them", text::percent(dispatch));
    }
    // A device may work on meanwhile, so the host's time need not be what the step waits for.
    match process.uses_device {
        true => format!("on the host, {subject} take{ending} longest: {share}"),
        false => format!("{subject} limit{ending} this run: {share}"),
    }
}

fn evidence(account: &Account, limit: &Limit) -> String {
    let covered = account.entries.iter().filter(|entry| (limit.covers)(entry));
    let lines = LineTime::group(covered, SampledStack::line);
    let line = |line: &LineTime<'_>| {
        format!("{} at {}", text::percent(account.share(line.time_ns)), line.place)
    };
    let lines = lines.iter().take(3).map(line).collect::<Vec<_>>().join(", ");
    let samples = text::plural(account.samples(), "sample");
    let basis = format!("{samples} in {}", text::plural(account.steps, "step"));
    if lines.is_empty() { basis } else { format!("{lines}; {basis}") }
}

fn slow_step(account: &Account, usual_ns: Option<f64>) -> Option<String> {
    let slowest = account.slowest.as_ref().filter(|_| account.steps > 2)?;
    let (time_ns, excess) = (slowest.time.wall_ns, account.excess());
    let usual_ns = usual_ns?;
    if time_ns < usual_ns * SLOW_STEP.0 || time_ns < usual_ns + SLOW_STEP.1 {
        return None;
    }
    let first = excess.first()?;
    let at = first.place.map(|place| format!(" at {place}")).unwrap_or_default();
    let [time, usual, part] = [time_ns, usual_ns, first.slowest_ns].map(text::duration);
    Some(format!(
        "step {} took {time}, and a usual one {usual}; {}: {part}{at}",
        slowest.index, first.what
    ))
}

fn without_samples(process: &ProcessSummary) -> Option<String> {
    let outside = outside_ops(process)?;
    let steps = process.measured_of(process.main_activity().map(|activity| activity.id));
    let parts = phrases::parts(&steps.figures, None);
    let share =
        |kind| parts.iter().find(|part| part.kind == kind).map(|it| text::percent(it.share));
    let host = if process.uses_device { "on the host, " } else { "" };
    let mut sentence = format!("{host}ops take {} of a step", text::percent(1.0 - outside));
    sentence.extend(share(TimeKind::Input).map(|share| format!(", and waits for batches {share}")));
    let samples = match process.capabilities.contains(Capabilities::SAMPLES) {
        true => "the steps are too short for samples to",
        false => "no samples",
    };
    let unexplained = |share| format!("; {samples} explain the {share} between ops");
    sentence.extend(share(TimeKind::Other).map(unexplained));
    Some(sentence)
}
