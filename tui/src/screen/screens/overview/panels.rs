//! The Overview's charts and gauges.

use dltop_analysis::{Activity, DeviceSummary, ProcessSummary, Step, StepFigures, text};
use dltop_report::phrases::Part;
use dltop_trace::{Capabilities, TimeKind};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;

use crate::screen::canvas::Canvas;
use crate::screen::screens::memory;
use crate::screen::view::View;
use crate::screen::widgets::{Columns, curve};
use crate::screen::{names, theme};

const MIN_PANEL_WIDTH: u16 = 26;
const CACHE_SAVES: &str = "cache saves";

pub fn timing(canvas: &mut Canvas<'_>, area: Rect, process: &ProcessSummary, view: &View) {
    if process.capabilities.contains(Capabilities::UNTIMED) {
        let inner = canvas.panel(theme::panel("Step time"), area);
        return canvas.message("This trace has no times.", inner);
    }
    let [left, right] =
        Layout::horizontal([Fill(1), Length((area.width * 2 / 5).min(60))]).areas(area);
    let (process, subject) = (view.headline(process), view.subject(process));
    step_time(canvas, left, process, subject);
    phase_breakdown(canvas, right, process, subject);
}

/// `printed_losses` holds the losses in the program's output, which are charted if it reports no
/// metric.
pub fn gauges(
    canvas: &mut Canvas<'_>,
    area: Rect,
    process: &ProcessSummary,
    view: &View,
    printed_losses: &[f64],
) {
    let headline = view.headline(process);
    let mut metrics: Vec<_> =
        process.metrics.iter().map(|(name, values)| (&**name, &values[..])).collect();
    metrics.sort_by_key(|(name, _)| !name.contains("loss"));
    if metrics.is_empty() && printed_losses.len() > 1 {
        metrics.push(("loss, as printed", printed_losses));
    }
    let device = headline.device.as_ref().filter(|device| device.time(None).is_some());
    let others = 1 + usize::from(process.peak_bytes.is_some()) + usize::from(device.is_some());
    metrics.truncate(usize::from(area.width / MIN_PANEL_WIDTH).saturating_sub(others));
    let mut widths = vec![Fill(1); metrics.len() + others];
    widths[metrics.len()] = Length((area.width / widths.len() as u16).min(if widths.len() > 1 {
        36
    } else {
        u16::MAX
    }));
    let areas = Layout::horizontal(widths).split(area);
    for (&(name, values), &area) in metrics.iter().zip(areas.iter()) {
        let last = theme::number(values.last().copied().unwrap_or_default());
        let inner = canvas.panel(theme::panel(name).title(theme::corner(last)), area);
        curve(values, theme::GOOD, inner, canvas.buffer);
    }
    counts(canvas, areas[metrics.len()], headline, &process.whole);
    let mut rest = areas[metrics.len() + 1..].iter();
    if let Some(device) = device
        && let Some(&area) = rest.next()
    {
        gpu(canvas, area, device, &headline.timeline);
    }
    rest.for_each(|&area| memory::over_the_run(canvas, area, process, view));
}

/// Events show only when work was queued, so with those it charts that, and names no busy time.
fn gpu(canvas: &mut Canvas<'_>, area: Rect, device: &DeviceSummary, steps: &[Step]) {
    let time = device.measured;
    let share = |part| text::percent(time.share(part));
    let key =
        |colour, name: &str, part| [" █".fg(colour), format!(" {name} {} ", share(part)).into()];
    let (corner, mut legend) = match time.traced() {
        Some(it) => (
            format!("busy {}", share(it.busy_ns)),
            Line::from_iter(key(theme::WAITING, "idle", it.idle_ns)),
        ),
        None => (
            format!("queued {}", share(time.queued_ns)),
            Line::from_iter(key(theme::WAITING, "host", time.starved_ns)),
        ),
    };
    if let Some(communication_ns @ 1..) = time.traced().map(|it| it.communication_ns) {
        legend.extend(key(theme::MEMORY, "communication", communication_ns));
    }
    let panel = theme::panel("GPU").title(theme::corner(corner));
    let inner = canvas.panel(panel.title_bottom(legend.not_dim()), area);
    let layers = |step: &Step| {
        let at = device.steps.binary_search_by_key(&step.index, |(index, _)| *index).ok()?;
        let (_, step) = device.steps[at];
        let times = match time.traced().and(step.traced()) {
            Some(it) => {
                [it.busy_ns.saturating_sub(it.communication_ns), it.communication_ns, it.idle_ns, 0]
            }
            None => [step.queued_ns, 0, step.starved_ns, step.unknown_ns()],
        };
        Some(times.map(|time| time as f64))
    };
    let columns = steps.iter().map(layers).collect();
    let colours = [theme::USEFUL, theme::MEMORY, theme::WAITING, theme::UNSEEN];
    canvas.render(Columns { columns, colours, write: text::duration, may_clip: true }, inner);
}

fn step_time(
    canvas: &mut Canvas<'_>,
    area: Rect,
    process: &ProcessSummary,
    subject: Option<&Activity>,
) {
    let key = |colour: Color, name: &str| [" █".fg(colour), format!(" {name} ").into()];
    let mut legend =
        Line::from([key(theme::USEFUL, "useful"), key(theme::WASTED, "wasted")].concat());
    if process.measured.absorbed_ns > 0 {
        legend.extend(key(theme::ABSORBED, "saved by the cache"));
    }
    if process.timeline.iter().any(|step| step.is_skipped && step.is_timed) {
        legend.extend(key(theme::UNSEEN, "only timed"));
    }
    let timed = process.timeline.iter().rfind(|step| step.is_timed);
    let latest = timed.map_or(process.step_ns(), |step| step.figures.duration_ns as f64);
    let title =
        subject.map_or("Step time".to_owned(), |it| format!("Step time: {}", names::activity(it)));
    let panel = theme::headed(&title, &text::duration(latest), area.width);
    let inner = canvas.panel(panel.title_bottom(legend.not_dim()), area);
    if process.timeline.is_empty() {
        return canvas.message("No steps were found, so the whole run counts as one.", inner);
    }
    let layers = |step: &Step| {
        let wasted = step.figures.avoidable_ns.min(step.figures.duration_ns);
        let times = match step.is_skipped {
            true => [0, 0, 0, step.figures.duration_ns],
            false => [step.figures.duration_ns - wasted, wasted, step.figures.absorbed_ns, 0],
        };
        step.is_timed.then(|| times.map(|time| time as f64))
    };
    let columns = process.timeline.iter().map(layers).collect();
    let colours = [theme::USEFUL, theme::WASTED, theme::ABSORBED, theme::UNSEEN];
    canvas.render(Columns { columns, colours, write: text::duration, may_clip: true }, inner);
}

fn phase_breakdown(
    canvas: &mut Canvas<'_>,
    area: Rect,
    process: &ProcessSummary,
    subject: Option<&Activity>,
) {
    let StepFigures { duration_ns, avoidable_ns, absorbed_ns, .. } = process.measured;
    let share = |time: u64| theme::share(time, duration_ns);
    let mut panel =
        theme::panel(format!("Where {} goes", names::a_step(subject.map(|it| it.kind))));
    let inner = panel.inner(area);
    if process.steps > 0 && process.captured_steps == 0 {
        canvas.render(panel, area);
        return canvas.message("None was captured.", inner);
    }
    let on_device = process.device_time();
    let account = process.main_time().filter(|_| on_device.is_none());
    let step_ns = match account {
        Some(account) => account.per_step(account.wall_ns),
        None => process.per_step(duration_ns),
    };
    let mut parts = match on_device {
        Some(time) => dltop_report::device::parts(&time),
        None => dltop_report::phrases::parts(&process.measured, account),
    };
    // The smallest give way to the row of what is avoidable.
    while (account.is_some() || on_device.is_some())
        && parts.len() >= usize::from(inner.height.max(2))
    {
        let smallest = (0..parts.len()).min_by(|&a, &b| parts[a].share.total_cmp(&parts[b].share));
        parts.remove(smallest.unwrap_or(0));
    }
    let colour = |part: &Part| match part.phase {
        Some(phase) => theme::phase(phase),
        None if account.is_none() && part.kind == TimeKind::Other => Color::Reset,
        None => theme::time(part.kind),
    };
    let mut rows: Vec<_> = parts.iter().map(|part| (part.name, part.share, colour(part))).collect();
    if process.capabilities.contains(Capabilities::SPANS) {
        for (name, ..) in &mut rows {
            *name = if *name == "forward" { "in spans" } else { "outside" };
        }
    } else {
        rows.push(("avoidable", share(avoidable_ns), theme::WASTED));
    }
    // As in a finding, this is a share of what the step would take without the cache.
    let saved = share(absorbed_ns) / (1.0 + share(absorbed_ns));
    if absorbed_ns > 0 {
        rows.push((CACHE_SAVES, saved, theme::ABSORBED));
    }
    if let Some((name, share, _)) = rows.get(usize::from(inner.height)) {
        panel = panel.title_bottom(theme::corner(format!("{name} {}", text::percent(*share))));
    }
    let shows_times = inner.width >= 40;
    let width = usize::from(inner.width).saturating_sub(if shows_times { 27 } else { 18 });
    let line = |&(name, share, colour): &(&str, f64, Color)| {
        let time =
            if name == CACHE_SAVES { process.per_step(absorbed_ns) } else { share * step_ns };
        let time = format!("{:>9}", text::duration(time));
        let mut line = Line::from(format!("{name:<12}"));
        line.extend([
            theme::bar(share, width).fg(colour),
            format!("{:>6}", text::percent(share)).into(),
        ]);
        line.extend(shows_times.then(|| time.dim()));
        line
    };
    canvas.render(panel, area);
    canvas.lines(rows.iter().map(line), inner);
}

fn counts(canvas: &mut Canvas<'_>, area: Rect, process: &ProcessSummary, whole: &StepFigures) {
    let captured = process.timeline.iter().rfind(|step| !step.is_skipped);
    let measured = process.measured.per(process.measured_steps);
    let last = captured.map_or(measured, |step| step.figures);
    let capabilities = |what| process.capabilities.contains(what);
    let cached = capabilities(Capabilities::CACHE);
    let pooled = capabilities(Capabilities::CACHE | Capabilities::ALLOCATIONS);
    let rows = [
        (cached, "hits", last.cache_hits, whole.cache_hits),
        (!cached, "ops", last.working_ops, whole.working_ops),
        (
            !cached && capabilities(Capabilities::IDENTITY),
            "redundant",
            last.redundant_ops,
            whole.redundant_ops,
        ),
        (pooled, "reuses", last.reuses, whole.reuses),
        (capabilities(Capabilities::ALLOCATIONS), "allocs", last.allocations, whole.allocations),
        (cached, "misses", last.cache_misses, whole.cache_misses),
        (cached, "ops", last.working_ops, whole.working_ops),
    ];
    let panel = theme::panel(if cached { "Cache and pool" } else { "Work" });
    let spare = usize::from(panel.inner(area).width).saturating_sub(9);
    let (narrow, wide) = (spare * 2 / 5, spare - spare * 2 / 5);
    let line = |(_, name, last, whole): (bool, &str, u64, u64)| {
        let [last, whole] = [last, whole].map(|count| theme::count(count as f64));
        Line::from(format!("{name:<9}{last:>narrow$}{whole:>wide$}"))
    };
    let legend = format!(" a step {:─>1$} ", " in all", wide.saturating_sub(1));
    let inner = canvas.panel(panel.title_bottom(Line::from(legend).right_aligned()), area);
    canvas.lines(rows.into_iter().filter(|(is_known, ..)| *is_known).map(line), inner);
}
