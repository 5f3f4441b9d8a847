//! The Overview screen: how the run is going, and what is worth fixing.

use dltop_analysis::{ProcessSummary, Step, StepFigures, text};
use dltop_trace::Sees;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::{Axis, Chart, Dataset, GraphType, Paragraph};

use super::app::App;
use super::chart::Columns;
use super::{findings, theme};

const MOST_CAVEATS: usize = 4;

type Panel = fn(&mut Frame, Rect, &ProcessSummary);

pub fn draw(frame: &mut Frame, area: Rect, app: &mut App) {
    let caveats = caveats(app, area.width);
    let lead = app.summary.lead().filter(|lead| lead.steps > 0).cloned();
    // Panels get rows in order of importance, for as long as there are any.
    let mut left = area.height;
    let mut take = |rows: u16| {
        if rows <= left {
            left -= rows;
            rows
        } else {
            0
        }
    };
    let list = take(app.findings().len().clamp(2, 5) as u16 + 2);
    let notes = take(caveats.len() as u16);
    let timing = if lead.is_some() { take(8) } else { 0 };
    let gauges = if lead.is_some() { take(6) } else { 0 };
    let output = if app.output.is_some() { take(3) } else { 0 };
    let grow = |rows: u16, weight| if rows == 0 { 0 } else { weight };
    let weights = [grow(timing, 3), grow(gauges, 2), grow(output, 3)];
    let extra = |weight: u16| left * weight / weights.iter().sum::<u16>().max(1);
    let heights = [
        Length(timing + extra(weights[0])),
        Length(gauges + extra(weights[1])),
        ratatui::layout::Constraint::Min(list),
        Length(notes),
        Length(output + extra(weights[2])),
    ];
    let [timing, gauges, list, notes, output] = Layout::vertical(heights).areas(area);

    if let Some(lead) = &lead {
        row(frame, timing, lead, &[(3, step_time), (2, where_it_goes)]);
        let mut panels: Vec<(u16, Panel)> = Vec::new();
        panels.extend((!lead.metrics.is_empty()).then_some((1, metric as Panel)));
        panels.push((1, counts));
        panels.extend(lead.peak_bytes.map(|_| (1, memory as Panel)));
        row(frame, gauges, lead, &panels);
    }
    findings::list(frame, list, app, "Worth fixing");
    frame.render_widget(Paragraph::new(caveats), notes);
    if let Some(pane) = app.output.as_mut().filter(|_| !output.is_empty()) {
        pane.draw(frame, output);
    }
}

/// Draws as many of `panels` side by side as fit.
fn row(frame: &mut Frame, area: Rect, process: &ProcessSummary, panels: &[(u16, Panel)]) {
    let panels = &panels[..panels.len().min(usize::from(area.width / 26))];
    let areas = Layout::horizontal(panels.iter().map(|&(weight, _)| Fill(weight))).split(area);
    for (&(_, draw), &area) in panels.iter().zip(areas.iter()).filter(|_| !area.is_empty()) {
        draw(frame, area, process);
    }
}

fn caveats(app: &App, width: u16) -> Vec<Line<'static>> {
    let flaws = app.summary.flaws.iter().map(|flaw| (format!("incomplete: {flaw}"), Color::Red));
    let spots =
        app.summary.blind_spots.iter().map(|spot| (format!("blind spot: {spot}"), Color::Yellow));
    let lines = flaws.chain(spots).flat_map(|(sentence, colour)| {
        let lines = dltop_report::wrap(&text::harmless(&sentence), usize::from(width) - 2);
        lines.into_iter().map(move |line| Line::from(format!(" {line}")).fg(colour))
    });
    let mut lines: Vec<_> = lines.collect();
    if lines.len() > MOST_CAVEATS {
        lines.splice(
            MOST_CAVEATS - 1..,
            [" … `dltop report` lists the rest".fg(Color::Yellow).into()],
        );
    }
    lines
}

fn latest(process: &ProcessSummary) -> Step {
    process.timeline.last().copied().unwrap_or_default()
}

fn step_time(frame: &mut Frame, area: Rect, process: &ProcessSummary) {
    let mut legend =
        Line::from(vec![" ■ useful".fg(theme::USEFUL), "  ■ wasted ".fg(theme::WASTED)]);
    if process.measured.absorbed_ns > 0 {
        legend.push_span(" ■ saved by the cache ".fg(theme::ABSORBED));
    }
    let panel = theme::panel("Step time")
        .title(theme::corner(text::duration(latest(process).figures.duration_ns as f64)))
        .title_bottom(legend);
    let layers = |step: &Step| {
        let wasted = step.figures.avoidable_ns.min(step.figures.duration_ns);
        [step.figures.duration_ns - wasted, wasted, step.figures.absorbed_ns]
            .map(|time| time as f64)
    };
    let columns = process.timeline.iter().map(layers).collect();
    let colours = [theme::USEFUL, theme::WASTED, theme::ABSORBED];
    frame.render_widget(Columns { columns, colours }, panel.inner(area));
    frame.render_widget(panel, area);
}

fn where_it_goes(frame: &mut Frame, area: Rect, process: &ProcessSummary) {
    let panel = theme::panel("Where a step goes");
    let width = usize::from(panel.inner(area).width).saturating_sub(18);
    let StepFigures { duration_ns, avoidable_ns, absorbed_ns, .. } = process.measured;
    let share = |time: u64| time as f64 / duration_ns.max(1) as f64;
    let parts = dltop_report::phrases::parts(&process.measured)
        .map(|(name, time)| (name, share(time), theme::USEFUL));
    let avoidable = ("avoidable", share(avoidable_ns), theme::WASTED);
    // As in a finding, this is a share of what the step would take without the cache.
    let saved = ("cache saves", share(absorbed_ns) / (1.0 + share(absorbed_ns)), theme::ABSORBED);
    let line = |(name, share, colour): (&str, f64, Color)| {
        let percent = format!("{:>6}", text::percent(share));
        Line::from(vec![
            format!("{name:<12}").into(),
            theme::bar(share, width).fg(colour),
            percent.into(),
        ])
    };
    let waste = [avoidable].into_iter().chain((absorbed_ns > 0).then_some(saved));
    let parts = parts.into_iter().filter(|(_, share, _)| *share > 0.0);
    let lines: Vec<_> = parts.chain(waste).map(line).collect();
    frame.render_widget(Paragraph::new(lines).block(panel), area);
}

fn metric(frame: &mut Frame, area: Rect, process: &ProcessSummary) {
    let loss = process.metrics.iter().find(|(name, _)| name.contains("loss"));
    let Some((name, values)) = loss.or(process.metrics.first()) else { return };
    let points = values.iter().enumerate().filter(|(_, value)| value.is_finite());
    let points: Vec<_> = points.map(|(at, &value)| (at as f64, value)).collect();
    let extreme =
        |pick: fn(f64, f64) -> f64| points.iter().map(|point| point.1).reduce(pick).unwrap_or(0.0);
    let curve =
        Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line).fg(theme::GOOD);
    let last = values.last().copied().unwrap_or_default();
    let last = if (1e-3..1e5).contains(&last.abs()) {
        format!("{last:.4}")
    } else {
        format!("{last:.2e}")
    };
    let chart = Chart::new(vec![curve.data(&points)])
        .x_axis(Axis::default().bounds([0.0, values.len().max(2) as f64 - 1.0]))
        .y_axis(Axis::default().bounds([extreme(f64::min), extreme(f64::max)]))
        .block(theme::panel(&**name).title(theme::corner(last)));
    frame.render_widget(chart, area);
}

fn counts(frame: &mut Frame, area: Rect, process: &ProcessSummary) {
    let captured = process.timeline.iter().rfind(|step| !step.is_skipped);
    let measured = process.measured.per(process.measured_steps);
    let (last, whole) = (captured.map_or(measured, |step| step.figures), &process.whole);
    let mut rows = Vec::new();
    let cached = process.sees.contains(Sees::CACHE);
    if cached {
        rows.extend([
            ("hits", last.cache_hits, whole.cache_hits),
            ("misses", last.cache_misses, whole.cache_misses),
        ]);
    } else {
        rows.push(("ops", last.working_ops, whole.working_ops));
        rows.push(("redundant", last.redundant_ops, whole.redundant_ops));
    }
    if process.sees.contains(Sees::ALLOCATIONS) {
        rows.push(("allocs", last.allocations, whole.allocations));
        rows.extend(cached.then_some(("reuses", last.reuses, whole.reuses)));
    }
    let panel = theme::panel(if cached { "Cache and pool" } else { "Work" });
    let spare = usize::from(panel.inner(area).width).saturating_sub(9);
    let (narrow, wide) = (spare * 2 / 5, spare - spare * 2 / 5);
    let line = |(name, last, whole)| Line::from(format!("{name:<9}{last:>narrow$}{whole:>wide$}"));
    let lines: Vec<_> = rows.into_iter().map(line).collect();
    let legend = theme::corner(format!("a step {:─>1$}", " in all", wide.saturating_sub(1)))
        .fg(Color::DarkGray);
    frame.render_widget(Paragraph::new(lines).block(panel.title_bottom(legend)), area);
}

fn memory(frame: &mut Frame, area: Rect, process: &ProcessSummary) {
    let last = latest(process);
    let mut panel =
        theme::panel("Memory").title(theme::corner(text::bytes(last.peak_bytes as f64)));
    if process.sees.contains(Sees::CACHE) {
        let idle = format!("pool {}", text::bytes(last.pool_bytes as f64));
        panel = panel.title_bottom(theme::corner(idle).fg(Color::DarkGray));
    }
    let columns = process.timeline.iter().map(|step| [step.peak_bytes as f64]).collect();
    frame.render_widget(Columns { columns, colours: [Color::Magenta] }, panel.inner(area));
    frame.render_widget(panel, area);
}
