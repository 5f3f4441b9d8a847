//! The large charts of the Layers screen: those of the run, and those of one layer.

use dltop_analysis::text;
use dltop_analysis::training::{Layer, Metric, Series, Training};
use ratatui::layout::Constraint::Fill;
use ratatui::layout::{Layout, Rect};
use ratatui::style::Color;

use crate::screen::canvas::Canvas;
use crate::screen::theme;
use crate::screen::widgets::{Plot, brief};

const MIN_WIDTH: u16 = 28;
const MIN_HEIGHT: u16 = 5;
const COLOURS: [Color; 4] = [theme::USEFUL, Color::Green, Color::Magenta, Color::Cyan];
const TITLES: [&str; 5] =
    ["Activation, RMS", "Gradient norm", "Weight norm", "Update over weight", "Share of zeros"];

/// The losses and the learning rates, as many as fit.
pub fn of_run(canvas: &mut Canvas<'_>, area: Rect, training: &Training, step: Option<u64>) {
    let losses = training.losses.iter().map(|loss| {
        let line = loss.call.places.last().filter(|_| training.losses.len() > 1);
        (line.map_or("Loss".to_owned(), |at| format!("Loss, line {}", at.line)), vec![&loss.values])
    });
    let rates = training
        .optimizers
        .iter()
        .map(|it| (format!("Learning rate, {}", it.name), it.rates.iter().collect()));
    let room = usize::from(area.width / MIN_WIDTH);
    let for_losses = room.saturating_sub(training.optimizers.len()).max(room.div_ceil(2));
    let charts: Vec<_> = losses.take(for_losses).chain(rates).take(room).collect();
    let areas = Layout::horizontal(vec![Fill(1); charts.len()]).split(area);
    for ((title, series), &area) in charts.into_iter().zip(areas.iter()) {
        draw(canvas, area, &title, series, step);
    }
}

pub fn of_layer(canvas: &mut Canvas<'_>, area: Rect, layer: &Layer, step: Option<u64>) {
    let columns = usize::from(area.width / MIN_WIDTH).clamp(2, 3);
    // A small screen keeps the figures that say most.
    let mut shown =
        vec![Metric::Activation, Metric::Gradient, Metric::Update, Metric::Weight, Metric::Zeros];
    shown.truncate(columns * usize::from(area.height / MIN_HEIGHT).max(1));
    let rows = Layout::vertical(vec![Fill(1); shown.len().div_ceil(columns)]).split(area);
    for (metrics, &row) in shown.chunks(columns).zip(rows.iter()) {
        let areas = Layout::horizontal(vec![Fill(1); metrics.len()]).split(row);
        for (&metric, &area) in metrics.iter().zip(areas.iter()) {
            draw(canvas, area, TITLES[metric as usize], vec![layer.series(metric)], step);
        }
    }
}

fn draw(canvas: &mut Canvas<'_>, area: Rect, title: &str, series: Vec<&Series>, step: Option<u64>) {
    let at_step =
        |it: &&Series| it.points().rfind(|point| step.is_none_or(|step| point.step <= step));
    let values = series.iter().filter_map(at_step).map(|point| point.value);
    let figure =
        match (values.clone().reduce(f32::min).map(brief), values.reduce(f32::max).map(brief)) {
            (Some(low), Some(high)) if low != high => format!("{low} to {high}"),
            (only, _) => only.unwrap_or_default(),
        };
    let title = text::harmless(title);
    let panel = if figure.is_empty() {
        theme::panel(title)
    } else {
        theme::headed(&title, &figure, area.width)
    };
    let inner = canvas.panel(panel, area);
    canvas.render(
        Plot { lines: series.into_iter().zip(COLOURS.into_iter().cycle()).collect(), step },
        inner,
    );
}
