//! The wording that several formats and the screens share.

use dltop_analysis::time::{self, Account};
use dltop_analysis::{ActivityKind, Advice, Finding, Place, StepFigures, Summary, text};
use dltop_gate::{Entry, Fixed, Reading, Review, Standing, Verdict};
use dltop_trace::{Capabilities, Outcome, Phase, SessionEnd, TimeKind};

use crate::{activities, diagnosis};

/// A sentence names this many of a finding's tests, and counts the rest.
const MAX_TESTS_NAMED: usize = 5;
/// With this much of a step outside ops, to have no finding is no sign of health.
const MIN_OUTSIDE_OPS: f64 = 0.2;

/// What to say of a run in which no op was seen.
pub const NO_OPS: &str = "No ops were seen. dltop sees PyTorch in a Python that it starts, unless \
                          -I, -E or -S is given, and Rust programs that install its layer.";

/// The same, or what suits another tool's trace.
pub fn no_ops(summary: &Summary) -> &'static str {
    if summary.has_only_stalls() {
        return "No hang is found. Only where the job stands was seen, and none of its ops.";
    }
    let is_imported =
        summary.lead().is_some_and(|lead| lead.capabilities.contains(Capabilities::IMPORTED));
    if is_imported { "The trace holds no ops of the host." } else { NO_OPS }
}

/// What to say when there is no finding to show. It claims no more than the trace can tell.
pub fn no_findings(summary: &Summary) -> String {
    let has = |capability| summary.processes.iter().any(|it| it.capabilities.contains(capability));
    if !has(Capabilities::IDENTITY) {
        return "No findings, but this trace cannot show repeated work".to_owned();
    }
    let outside = activities::main_process(summary).and_then(diagnosis::outside_ops);
    match outside.filter(|&share| share >= MIN_OUTSIDE_OPS) {
        Some(share) => format!(
            "Nothing worth hoisting, but {} of a step lies outside ops",
            text::percent(share)
        ),
        None => "Nothing worth hoisting".to_owned(),
    }
}

/// How a command ended: `exited with status 0`.
pub fn outcome(end: &SessionEnd) -> String {
    match end.outcome {
        Outcome::Exited => format!("exited with status {}", end.code),
        Outcome::Signalled => format!("ended by signal {}", end.code),
        Outcome::Detached => "left running".to_owned(),
        _ => "ended".to_owned(),
    }
}

/// A part of a step.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Part {
    /// Its name.
    pub name: &'static str,
    /// Its kind of time.
    pub kind: TimeKind,
    /// For ops, their phase.
    pub phase: Option<Phase>,
    /// Its share of the step.
    pub share: f64,
}

/// The parts of a step that take any time. Together they are the whole step. Samples divide it where
/// there are any, and the captured ops then divide the ops' share. Compiled kernels are not among those.
pub fn parts(figures: &StepFigures, account: Option<&Account>) -> Vec<Part> {
    let part = |name, kind, phase, share| Part { name, kind, phase, share };
    let phases = [
        ("forward", Phase::Forward, figures.forward_ns as f64),
        ("backward", Phase::Backward, figures.backward_ns as f64),
        ("optimiser", Phase::Optimizer, figures.optimizer_ns as f64),
    ];
    let ops_ns: f64 = phases.iter().map(|(.., time_ns)| time_ns).sum();
    let ops = |whole: f64| {
        phases.map(|(name, phase, time_ns)| {
            part(name, TimeKind::Ops, Some(phase), whole * time_ns / ops_ns.max(1.0))
        })
    };
    let mut parts = Vec::new();
    if let Some(account) = account {
        for (kind, time_ns) in account.kinds() {
            match kind {
                TimeKind::Ops if ops_ns > 0.0 && !account.runs_compiled_code() => {
                    parts.extend(ops(account.share(time_ns)));
                }
                _ => parts.push(part(time::kind_name(kind), kind, None, account.share(time_ns))),
            }
        }
    } else {
        // Threads that work side by side can add up to more than the step.
        let (input_ns, duration_ns) = (figures.input_ns as f64, figures.duration_ns as f64);
        let whole_ns = duration_ns.max(ops_ns + input_ns).max(1.0);
        parts.extend(ops(ops_ns / whole_ns));
        parts.push(part("input wait", TimeKind::Input, None, input_ns / whole_ns));
        parts.push(part(
            "between ops",
            TimeKind::Other,
            None,
            (duration_ns - ops_ns - input_ns) / whole_ns,
        ));
    }
    parts.retain(|part| part.share > 0.0);
    parts
}

/// `train.py:12`, from the root of the project.
pub(crate) fn position(review: &Review<'_>, place: &Place) -> String {
    format!("{}:{}", review.project.path(&place.file), place.line)
}

/// The line at which a CI service should show a finding: one in the repository, if there is any.
/// It is the first of the finding's lines, so that timing cannot move it.
pub(crate) fn anchor<'a>(review: &Review<'_>, entry: &'a Entry) -> (String, &'a Place) {
    let own = |place: &'a Place| Some((review.project.own_path(&place.file)?, place));
    let first = |places: &mut dyn Iterator<Item = &'a Place>| {
        places.filter_map(own).min_by(|a, b| (&a.0, a.1.line).cmp(&(&b.0, b.1.line)))
    };
    let finding = &entry.finding;
    let elsewhere = finding.user_site.as_ref().unwrap_or(&finding.site().place);
    first(&mut finding.sites.iter().map(|site| &site.place))
        .or_else(|| first(&mut finding.user_sites.iter()))
        .unwrap_or_else(|| (review.project.path(&elsewhere.file), elsewhere))
}

/// A finding in three sentences.
pub(crate) fn message(review: &Review<'_>, entry: &Entry) -> String {
    let finding = &entry.finding;
    let at = position(review, &finding.site().place);
    let standing =
        standing(entry).map(|standing| format!(" It is {standing}.")).unwrap_or_default();
    let cost = crate::finding::cost(finding).map(|cost| format!(" It costs {cost}."));
    let Advice { title, suggestion, .. } = finding.advice();
    let tests = tests(finding).map(|tests| format!(", in {tests}")).unwrap_or_default();
    format!("{title}, at {at}{tests}.{}{standing} Help: {suggestion}.", cost.unwrap_or_default())
}

/// The tests in which a finding was seen, first the one that its figures are of.
pub(crate) fn tests(finding: &Finding) -> Option<String> {
    let named = &finding.tests[..finding.tests.len().min(MAX_TESTS_NAMED)];
    match finding.tests.len() - named.len() {
        _ if named.is_empty() => None,
        0 => Some(named.join(", ")),
        more => Some(format!("{} and {more} more", named.join(", "))),
    }
}

/// A finding's share of the time, `18% of a training step`, or of the memory if it costs only that.
pub fn share(finding: &Finding) -> String {
    if costs_only_memory(finding) {
        return format!("{} of the memory", text::percent(finding.memory_share));
    }
    let (share, whole) = match finding.activity_kind {
        _ if !finding.tests.is_empty() && finding.evidence.steps <= 1 => {
            (finding.share, "the test")
        }
        _ if !finding.tests.is_empty() => (finding.activity_share, "a step of the test"),
        Some(ActivityKind::Training) => (finding.activity_share, "a training step"),
        Some(ActivityKind::Inference) => (finding.activity_share, "an inference step"),
        _ => (finding.activity_share, "a step"),
    };
    format!("{} of {whole}", text::percent(share))
}

pub(crate) fn costs_only_memory(finding: &Finding) -> bool {
    finding.paid_ns + finding.absorbed_ns == 0.0 && finding.memory_share > 0.0
}

/// How a finding stands against the baseline.
pub(crate) fn standing(entry: &Entry) -> Option<String> {
    match entry.standing {
        Standing::New => Some("new since the baseline".to_owned()),
        Standing::Worse => Some(format!(
            "worse than the baseline, which has {} of its ops",
            text::count(entry.known_ops)
        )),
        _ => None,
    }
}

/// What a reading is of: `redundant ops per step (repeated-op), rank 1`.
pub(crate) fn subject(review: &Review<'_>, reading: &Reading) -> String {
    let mut subject = reading.budget.measure.name().to_owned();
    if review.baseline.is_some() && reading.budget.measure.is_of_findings() {
        subject += " beyond the baseline";
    }
    subject.extend(reading.budget.rule.map(|rule| format!(" ({})", rule.name())));
    subject.extend(reading.rank.map(|rank| format!(", rank {rank}")));
    // Which test is worst changes from run to run, and a service follows a result by this name.
    let test = reading.test.as_ref().filter(|_| !reading.passes());
    subject.extend(test.map(|test| format!(", in {test}")));
    subject
}

/// What was measured, and the maximum that passes. Rounding never makes a failure look like a tie.
pub(crate) fn figures(reading: &Reading) -> [String; 2] {
    let values = [reading.value, reading.known.unwrap_or(reading.budget.limit)];
    let [value, limit] = values.map(|value| reading.budget.measure.amount(value));
    let [value, limit] = if value == limit && !reading.passes() {
        values.map(|value| value.to_string())
    } else {
        [value, limit]
    };
    [value, if reading.known.is_some() { limit + " (baseline)" } else { limit }]
}

/// A reading in one sentence, with the lines to blame.
pub(crate) fn reading(review: &Review<'_>, reading: &Reading) -> String {
    let [value, limit] = figures(reading);
    let blame = blame(review, reading).join(", ");
    let blame = if blame.is_empty() { blame } else { format!("; from {blame}") };
    format!("{}: {value}, limit {limit}{blame}", subject(review, reading))
}

pub(crate) fn blame(review: &Review<'_>, reading: &Reading) -> Vec<String> {
    let amount = |value| reading.budget.measure.amount(value);
    reading
        .blame
        .iter()
        .map(|each| format!("{} ({})", position(review, &each.place), amount(each.value)))
        .collect()
}

/// The verdict in one line.
pub(crate) fn conclusion(verdict: &Verdict) -> String {
    match verdict.status() {
        0 => "check passed".to_owned(),
        1 => match verdict.failed_tests().len() as u64 {
            0 => "check failed".to_owned(),
            tests => format!("check failed in {}", text::plural(tests, "test")),
        },
        _ => format!("no verdict: {}", verdict.objections.join("; ")),
    }
}

/// All else that a reader should know, a sentence each, with its kind.
pub(crate) fn notes(review: &Review<'_>) -> Vec<(&'static str, String)> {
    let mut notes: Vec<_> = review.fixed.iter().map(fixed).collect();
    for (standing, label) in
        [(Standing::Known, "in the baseline"), (Standing::Suppressed, "suppressed")]
    {
        let count = review.entries.iter().filter(|entry| entry.standing == standing).count() as u64;
        if count > 0 {
            notes.push((label, text::plural(count, "finding")));
        }
    }
    let Summary { processes, findings, .. } = review.summary;
    // If a NaN began among lost events, the remaining ops only pass it on, so none is reported.
    let saw_all = review.summary.lost_events == 0;
    if saw_all
        && processes.iter().any(|it| it.watches_nan)
        && findings.iter().all(|it| it.nan_origin().is_none())
    {
        notes.push(("watched", "no NaN was found that the program does not replace".to_owned()));
    }
    notes.extend(crate::memory::note_of_kill(review.summary).map(|note| ("killed", note)));
    let warnings =
        review.warnings.iter().map(|each| format!("{}: {}", each.position, each.message));
    notes.extend(warnings.map(|warning| ("warning", warning)));
    notes.extend(review.summary.blind_spots.iter().map(|spot| ("blind spot", spot.to_string())));
    notes.into_iter().map(|(kind, note)| (kind, text::harmless(&note))).collect()
}

fn fixed(fixed: &Fixed) -> (&'static str, String) {
    let line = &fixed.line;
    let [before, now] = [fixed.before, fixed.now].map(text::count);
    let what = format!("{} in {}, `{}`", fixed.rule.name(), line.file, line.code);
    (
        if fixed.now == 0.0 { "fixed" } else { "improved" },
        format!("{what}: from {before} redundant ops to {now}"),
    )
}
