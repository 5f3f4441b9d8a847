//! The report for people.

use dltop_analysis::{Finding, ProcessSummary, StepFigures, Summary, text};
use dltop_trace::{Outcome, SessionEnd};
use unicode_width::UnicodeWidthStr;

use crate::{Reading, Style, Verdict, wrap};

/// The ops listed, unless all are asked for.
const TOP_OPS: usize = 12;

/// The profile, with the findings worth showing or with `all` of them.
pub fn report(summary: &Summary, all: bool, style: Style) -> String {
    let mut sections = vec![heading(summary)];
    if summary.totals.ops > 0 {
        sections.push(ops(summary, if all { usize::MAX } else { TOP_OPS }));
    }
    sections.push(findings(summary, all, style));
    sections.extend(caveats(summary, style));
    sections.join("\n\n") + "\n"
}

/// Every finding, then each budget with what was measured, then the verdict.
pub fn check(summary: &Summary, verdict: &Verdict, style: Style) -> String {
    let blamed = summary.findings.iter().filter(|finding| !finding.is_deliberate());
    let mut sections: Vec<_> = blamed.map(|finding| crate::finding(finding, style)).collect();
    sections.extend(blind_spots(summary, style));
    sections.push(match verdict {
        Verdict::Reached(readings) => {
            let mut lines: Vec<_> = readings.iter().map(|each| reading(each, summary)).collect();
            lines
                .push(format!("check {}", if verdict.status() == 0 { "passed" } else { "failed" }));
            lines.join("\n")
        }
        Verdict::None(reasons) => format!("no verdict: {}", reasons.join("; ")),
    });
    sections.join("\n\n") + "\n"
}

/// The findings alone, or a line that says why there are none.
pub fn findings(summary: &Summary, all: bool, style: Style) -> String {
    let (shown, hidden): (Vec<&Finding>, Vec<_>) =
        summary.findings.iter().partition(|finding| all || finding.is_worth_showing());
    let mut sections: Vec<_> = shown.iter().map(|finding| crate::finding(finding, style)).collect();
    if summary.totals.ops == 0 {
        sections.push(wrap(NO_OPS, style.width).join("\n"));
    } else if shown.is_empty() {
        sections.push("nothing worth hoisting".to_owned());
    }
    if !hidden.is_empty() {
        let count = text::plural(hidden.len() as u64, "finding");
        sections.push(format!("{count} under 1% of a step: `dltop report --all` shows them"));
    }
    sections.join("\n\n")
}

/// What to say of a run in which no op was seen.
pub const NO_OPS: &str = "No ops were seen. dltop sees PyTorch in a Python that it starts, unless \
                          -I, -E or -S is given, and Rust programs that install its layer.";

/// How a command ended: `exited with status 0`.
pub fn outcome(end: &SessionEnd) -> String {
    match end.outcome {
        Outcome::Exited => format!("exited with status {}", end.code),
        Outcome::Signalled => format!("ended by signal {}", end.code),
        Outcome::Detached => "left running".to_owned(),
        _ => "ended".to_owned(),
    }
}

/// The parts of a step, each with its time. Together they are the whole step.
pub fn parts(figures: &StepFigures) -> [(&'static str, u64); 5] {
    let named = [figures.forward_ns, figures.backward_ns, figures.optimizer_ns, figures.input_ns];
    let between = named.into_iter().fold(figures.duration_ns, u64::saturating_sub);
    let [forward, backward, optimizer, input] = named;
    [
        ("forward", forward),
        ("backward", backward),
        ("optimiser", optimizer),
        ("input wait", input),
        ("between ops", between),
    ]
}

fn reading(reading: &Reading, summary: &Summary) -> String {
    let (measure, limit) = (reading.budget.measure, reading.budget.limit);
    let process = match reading.rank {
        _ if summary.processes.len() == 1 => String::new(),
        Some(rank) => format!(" in rank {rank}"),
        None => format!(" in process {}", reading.pid),
    };
    let mark = if reading.passes() { "ok  " } else { "FAIL" };
    format!(
        "{mark}  {}{process} (--{} {limit})",
        measure.describe(reading.value),
        measure.threshold()
    )
}

fn heading(summary: &Summary) -> String {
    let mut about = vec![summary.command.join(" ")];
    about.extend(summary.end.as_ref().map(outcome));
    if summary.processes.len() > 1 {
        about.push(format!("{} processes", summary.processes.len()));
    }
    let mut lines = vec![about.join(", ")];
    if let Some(lead) = summary.lead().filter(|_| summary.totals.ops > 0) {
        lines.extend(profile(lead));
    }
    lines.join("\n")
}

fn profile(process: &ProcessSummary) -> [String; 2] {
    let figures = &process.measured;
    let time = text::duration(process.per_step(figures.duration_ns));
    let mut facts = vec![process.framework.to_string()];
    facts.push(match process.steps {
        0 => format!("no steps found, so its {time} count as one"),
        1 => format!("1 step of {time}"),
        steps => format!("{steps} steps, {time} each after the first"),
    });
    facts.extend(process.peak_bytes.map(|peak| format!("peak {}", text::bytes(peak as f64))));
    let share = |time: u64| text::percent(time as f64 / figures.duration_ns.max(1) as f64);
    let present = parts(figures).into_iter().filter(|(_, time)| *time > 0);
    let parts: Vec<_> = present.map(|(part, time)| format!("{part} {}", share(time))).collect();
    [facts.join(", "), format!("{}; avoidable {}", parts.join(", "), share(figures.avoidable_ns))]
}

fn ops(summary: &Summary, most: usize) -> String {
    let listed = &summary.ops[..summary.ops.len().min(most)];
    let name_width = listed.iter().map(|op| op.name.width()).max().unwrap_or(0).clamp(2, 60);
    let row = |name: &str, cells: [String; 5]| {
        let padding = " ".repeat(name_width.saturating_sub(name.width()));
        cells.iter().fold(format!("{name}{padding}"), |row, cell| format!("{row} {cell:>10}"))
    };
    let total: f64 = summary.ops.iter().map(|op| op.self_ns as f64).sum();
    let mut rows =
        vec![row("op", ["calls", "redundant", "self", "share", "inclusive"].map(Into::into))];
    rows.extend(listed.iter().map(|op| {
        let cells = [
            op.calls.to_string(),
            op.redundant.to_string(),
            text::duration(op.self_ns as f64),
            text::percent(op.self_ns as f64 / total.max(1.0)),
            text::duration(op.inclusive_ns as f64),
        ];
        row(&op.name, cells)
    }));
    if let unlisted @ 1.. = summary.ops.len() - listed.len() {
        rows.push(format!("and {unlisted} more"));
    }
    rows.join("\n")
}

fn caveats(summary: &Summary, style: Style) -> impl Iterator<Item = String> {
    let flaws =
        (!summary.is_complete()).then(|| format!("incomplete: {}", summary.flaws.join("; ")));
    blind_spots(summary, style).into_iter().chain(flaws)
}

fn blind_spots(summary: &Summary, style: Style) -> Option<String> {
    let line = |sentence| wrap(&format!("blind spot: {sentence}"), style.width - 2).join("\n  ");
    let lines: Vec<_> = summary.blind_spots.iter().map(line).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
