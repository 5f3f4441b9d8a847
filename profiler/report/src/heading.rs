//! The lines that open a report, and the one that says what a check rests on.

use dltop_analysis::{Activity, ActivityKind, ProcessSummary, Summary, text};
use dltop_trace::Capabilities;

use crate::activities::{self, Activities};
use crate::{device, phrases};

/// What ran and how it went, a line each. Its figures per step are those of the main activity.
pub(crate) fn heading(summary: &Summary) -> Vec<String> {
    let mut about = vec![summary.command.join(" ")];
    let is_own =
        summary.lead().is_none_or(|lead| !lead.capabilities.contains(Capabilities::IMPORTED));
    if is_own {
        about.extend(summary.end.as_ref().map(phrases::outcome));
    }
    if summary.processes.len() > 1 {
        about.push(format!("{} processes", summary.processes.len()));
    }
    about.retain(|part| !part.is_empty());
    let mut lines = vec![about.join(", ")];
    let activities = Activities::of_run(summary);
    let main = activities.main();
    let activity = main.map(|main| main.activity);
    if let Some(process) = main.map(|main| main.process).or(summary.lead()) {
        if summary.totals.ops > 0 {
            lines.extend(facts(process, activity, &activities));
            lines.extend(shares(process, activity));
            // Spans do not show whether a loop trains.
            let knows_kind = !process.capabilities.contains(Capabilities::SPANS);
            lines.extend(activities.line().filter(|_| knows_kind));
        }
        lines.extend(device::lines(process, activity));
    }
    lines.extend(summary.slowest_rank.as_ref().map(device::slowest_rank));
    lines
}

fn facts(
    process: &ProcessSummary,
    activity: Option<&Activity>,
    all: &Activities<'_>,
) -> Vec<String> {
    let time = text::duration(activity.and_then(|it| it.step_ns).unwrap_or(process.step_ns()));
    let count = text::plural(activity.map_or(0, |it| it.steps), "step");
    let is_timed = !process.capabilities.contains(Capabilities::UNTIMED);
    let steps = match activity {
        _ if !is_timed => count,
        None => format!("no steps found, so its {time} count as one"),
        Some(it) if it.captured_steps < it.steps => {
            format!("{count} of {time}, {} captured", it.captured_steps)
        }
        Some(it) => match warm_up(it) {
            0 => format!("{count} of {time}"),
            warm_up => format!("{count}, {time} each after {warm_up} of warm-up"),
        },
    };
    let peak = crate::memory::peak(process).filter(|_| is_timed);
    let peak = peak.map(|it| format!(", peak {it}")).unwrap_or_default();
    let framework = &process.framework;
    match activity.filter(|_| all.rows.len() > 1).map(activities::name) {
        None => vec![format!("{framework}, {steps}{peak}")],
        Some(name) => {
            let tests = Some(all.tests()).filter(|&tests| tests > 0);
            let tests =
                tests.map(|it| format!(", {}", text::plural(it, "test"))).unwrap_or_default();
            vec![format!("{framework}{tests}{peak}"), format!("{name}: {steps}")]
        }
    }
}

/// The parts of a step, after the words that say whose time they divide.
pub(crate) fn parts(
    process: &ProcessSummary,
    activity: Option<&Activity>,
) -> Option<(&'static str, Vec<phrases::Part>)> {
    let steps = activity.map_or_else(|| process.measured_of(None), |activity| activity.measured);
    if process.capabilities.intersects(Capabilities::UNTIMED | Capabilities::SPANS)
        || steps.steps == 0
    {
        return None;
    }
    let figures = &steps.figures;
    let account = activity.map_or(process.main_time(), Activity::telling_time);
    let on_device = process.device.as_ref().and_then(|it| it.time(activity.map(|it| it.id)));
    Some(match on_device {
        Some(time) => ("critical path: ", device::parts(&time)),
        None if process.uses_device => ("on the host: ", phrases::parts(figures, account)),
        None => ("", phrases::parts(figures, account)),
    })
}

/// The parts of a step, and how much of it is avoidable.
fn shares(process: &ProcessSummary, activity: Option<&Activity>) -> Option<String> {
    let (whose, parts) = parts(process, activity)?;
    let steps = activity.map_or_else(|| process.measured_of(None), |activity| activity.measured);
    let figures = &steps.figures;
    let share = |time: u64| text::percent(time as f64 / figures.duration_ns.max(1) as f64);
    let part = |part: &phrases::Part| format!("{} {}", part.name, text::percent(part.share));
    let parts: Vec<_> = parts.iter().map(part).collect();
    let mut waste = format!("avoidable {}", share(figures.avoidable_ns));
    if figures.absorbed_ns > 0 {
        let saved = text::duration(steps.per_step(figures.absorbed_ns));
        waste += &format!(", and the cache saves {saved} a step");
    }
    let can_tell =
        process.capabilities.contains(Capabilities::IDENTITY) || figures.avoidable_ns > 0;
    let shares =
        [whose.to_owned() + &parts.join(", "), if can_tell { waste } else { String::new() }];
    Some(shares.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join("; "))
}

/// What the figures of a check rest on.
pub(crate) fn basis(summary: &Summary) -> String {
    let activities = Activities::of_run(summary);
    let all = || activities.rows.iter().map(|row| row.activity);
    let mut basis = match all().collect::<Vec<_>>()[..] {
        [] => "no steps were found, so the whole run counts as one".to_owned(),
        [only] if only.test.is_none() => match (only.measured.steps, warm_up(only)) {
            (steps, 0) => format!(
                "measured over all of {}, with no warm-up left out",
                text::plural(steps, "step")
            ),
            (steps, warm_up) => {
                format!("measured over {}, after {warm_up} of warm-up", text::plural(steps, "step"))
            }
        },
        _ => basis_of_several(&activities),
    };
    let unjudged = all().filter(|activity| !activity.is_judged).count() as u64;
    if unjudged > 0 {
        basis += &format!("; not judged: {} with only a warm-up", text::plural(unjudged, "loop"));
    }
    let mut processes = summary.processes.iter();
    if !processes.any(ProcessSummary::shows_invariants) {
        basis += match activities.rows.len() {
            0 | 1 => "; that is too few to find step-invariant work",
            _ => "; none has steps enough to find step-invariant work",
        };
    }
    basis
}

fn basis_of_several(activities: &Activities<'_>) -> String {
    let judged = || activities.rows.iter().map(|row| row.activity).filter(|it| it.is_judged);
    let mut parts = Vec::new();
    if activities.tests() > 0 {
        parts.push(text::plural(activities.tests(), "test"));
    }
    for kind in [ActivityKind::Training, ActivityKind::Inference] {
        let steps = judged().filter(|it| it.kind == kind).map(|it| it.measured.steps).sum();
        if steps > 0 {
            parts.push(text::plural(steps, &format!("{kind} step")));
        }
    }
    let each = if activities.tests() > 0 { "test" } else { "activity" };
    let warm_up = match judged().map(warm_up).max().unwrap_or(0) {
        0 => "with no warm-up left out".to_owned(),
        steps => format!("after {steps} of warm-up in each loop"),
    };
    format!("measured over {}, each {each} alone, {warm_up}", parts.join(" and "))
}

fn warm_up(activity: &Activity) -> u64 {
    activity.captured_steps.saturating_sub(activity.measured.steps)
}
