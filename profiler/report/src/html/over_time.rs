//! The page's charts of the main process: step time, memory and losses.

use dltop_analysis::{Activity, ProcessSummary, Step, Summary, text};
use dltop_trace::Capabilities;
use maud::{Markup, html};

use super::chart::Chart;
use super::words::name;
use crate::activities::{self, Activities};
use crate::process_name;

/// A step that takes more than so many usual ones is cut off, so as not to flatten the rest.
const MAX_USUAL_STEPS: f64 = 4.0;
const MAX_CURVES: usize = 6;

pub(super) fn charts(summary: &Summary) -> Markup {
    let Some(process) = activities::main_process(summary) else { return html! {} };
    let is_timed = !process.capabilities.contains(Capabilities::UNTIMED);
    let activity = Activities::of_run(summary).main().map(|main| main.activity);
    let activity = activity.filter(|it| is_timed && it.timeline.len() > 1);
    let mut charts = Vec::from_iter(activity.and_then(step_time));
    charts.extend(losses(process).take(MAX_CURVES));
    charts.extend(activity.filter(|_| process.peak_bytes.is_some()).and_then(tensors));
    charts.extend(resident(process));
    let mut whose = Vec::from_iter((summary.processes.len() > 1).then(|| process_name(process)));
    let one_of_several = activity.filter(|_| process.activities.len() > 1);
    whose.extend(one_of_several.map(|it| format!("the steps of {}", activities::name(it))));
    html! {
        @if !charts.is_empty() {
            @if !whose.is_empty() { p.dim { "Of " (name(&whose.join(", and "))) "." } }
            div.charts { @for chart in charts { (chart) } }
        }
    }
}

fn step_time(activity: &Activity) -> Option<Markup> {
    let timed = || activity.timeline.iter().filter(|step| step.is_timed);
    let time = |step: &Step| step.figures.duration_ns as f64;
    let has_warmed_up = timed().any(|step| !step.is_warm_up);
    let is_left_out = |step: &Step| has_warmed_up && step.is_warm_up;
    let mut times = Vec::from_iter(timed().filter(|step| !is_left_out(step)).map(time));
    times.sort_by(f64::total_cmp);
    let median = *times.get(times.len().saturating_sub(1) / 2)?;
    let top =
        timed().map(time).filter(|&time| time <= median * MAX_USUAL_STEPS).reduce(f64::max)?;
    let longest = timed().max_by_key(|step| step.figures.duration_ns)?;
    let is_cut = time(longest) > top;

    let mut figure = format!("median {}", text::duration(median));
    figure.extend(activity.step_ns.map(|mean| format!(", mean {}", text::duration(mean))));
    let mut chart = of_steps(activity, "Step time", figure, text::duration);
    if let warm_up @ 1.. = timed().filter(|step| is_left_out(step)).count() {
        let steps = text::plural(warm_up as u64, "step");
        chart.notes.push(format!(
            "It begins with {steps} of warm-up, which the median and the mean leave out."
        ));
    }
    if is_cut {
        let (step, time) = (longest.index, text::duration(time(longest)));
        let note = format!("Columns that reach the top are cut off: step {step} took {time}.");
        chart.notes.push(note);
    }
    let layers = |step: &Step| {
        let wasted = step.figures.avoidable_ns.min(step.figures.duration_ns) as f64;
        match step.is_skipped {
            true => [0.0, 0.0, time(step)],
            false => [time(step) - wasted, wasted, 0.0],
        }
    };
    let columns = activity.timeline.iter().map(|it| (it.index, it.is_timed.then(|| layers(it))));
    let names = [("ops", "work"), ("wasted", "avoidable"), ("other", "only timed")];
    Some(chart.columns(&Vec::from_iter(columns), names, if is_cut { top * 1.25 } else { top }))
}

fn tensors(activity: &Activity) -> Option<Markup> {
    let captured = activity.timeline.iter().filter(|step| !step.is_skipped);
    let top =
        captured.map(|it| it.peak_bytes.max(it.live_bytes)).max().filter(|&it| it > 0)? as f64;
    let figure = format!("peak {}", text::bytes(top));
    let mut chart = of_steps(activity, "Memory in tensors", figure, text::bytes);
    if activity.timeline.iter().any(|step| step.is_skipped) {
        chart.notes.push("The gaps are steps that were not captured.".to_owned());
    }
    let column = |step: &Step| {
        let layers = [step.live_bytes, step.peak_bytes.saturating_sub(step.live_bytes)];
        (step.index, (!step.is_skipped).then(|| layers.map(|bytes| bytes as f64)))
    };
    let names = [("backward", "live at the step's end"), ("ops", "peak")];
    Some(chart.columns(&Vec::from_iter(activity.timeline.iter().map(column)), names, top))
}

/// A chart of an activity's timeline, which must not be empty.
fn of_steps(activity: &Activity, title: &str, figure: String, write: fn(f64) -> String) -> Chart {
    let steps = &activity.timeline;
    let ends = [steps[0], steps[steps.len() - 1]].map(|step| format!("step {}", step.index));
    let mut note = format!("It shows {} of {} steps.", steps.len(), activity.steps);
    if steps.iter().any(|step| step.is_skipped) {
        note += " Long stretches that were not captured are shortened.";
    }
    let notes = Vec::from_iter((activity.steps > steps.len() as u64).then_some(note));
    Chart { title: title.to_owned(), figure, ends, write, notes }
}

fn resident(process: &ProcessSummary) -> Option<Markup> {
    let readings = &process.memory.as_ref()?.resident;
    let [first, .., last] = &readings[..] else { return None };
    let chart = Chart {
        title: "Resident memory".to_owned(),
        figure: format!("peak {}", text::bytes(last.peak_bytes as f64)),
        ends: ["0 s".to_owned(), text::duration(last.time.ns_since(first.time) as f64)],
        write: text::bytes,
        notes: Vec::new(),
    };
    let points = Vec::from_iter(readings.iter().map(|it| (it.time.0 as f64, it.bytes as f64)));
    Some(chart.curve(&points, "backward"))
}

/// What its backward passes start from, and then the numbers that it reports.
fn losses(process: &ProcessSummary) -> impl Iterator<Item = Markup> {
    let losses = process.training.losses.iter().map(|loss| {
        let title = loss.call.places.last().map_or("Loss".to_owned(), |at| format!("Loss at {at}"));
        let points = loss.values.points().map(|it| (it.step as f64, f64::from(it.value)));
        (title, "step", Vec::from_iter(points))
    });
    let has_losses = !process.training.losses.is_empty();
    let metrics = process.metrics.iter().filter(move |(name, _)| !has_losses || &**name != "loss");
    let metrics = metrics.map(|(name, values)| {
        let points = (1..).map(f64::from).zip(values.iter().copied());
        (name.to_string(), "reading", Vec::from_iter(points))
    });
    losses.chain(metrics).filter_map(|(title, unit, points)| {
        let [first, .., last] = points[..] else { return None };
        let ends = [first.0, last.0].map(|x| format!("{unit} {x}"));
        let figure = format!("last {}", text::number(last.1));
        let chart = Chart { title, figure, ends, write: text::number, notes: Vec::new() };
        Some(chart.curve(&points, "python"))
    })
}
