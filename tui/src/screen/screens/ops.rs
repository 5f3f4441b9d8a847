//! The Ops screen: calls, time and bytes, grouped in one of several ways.

use dltop_analysis::text;
use dltop_trace::Capabilities;
use ratatui::layout::Rect;

use super::{Outcome, Screen};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::widgets::{Contents, CostTable, Figure};
use crate::screen::{names, theme};

const GROUPINGS: [&str; 6] = ["op", "shape", "module", "line", "region", "kernel"];

const SELF: Figure = Figure::new("self", 90, |cost| cost.self_ns, text::duration);
const TOTAL: Figure = Figure::new("total", 70, |cost| cost.total_ns, text::duration);
const OTHERS: [Figure; 5] = [
    Figure::new("calls", 80, |cost| cost.calls, theme::count),
    percentile(Figure::new(
        "p50",
        30,
        |cost| cost.durations.percentile(0.5).unwrap_or(0),
        text::duration,
    )),
    percentile(Figure::new(
        "p90",
        2,
        |cost| cost.durations.percentile(0.9).unwrap_or(0),
        text::duration,
    )),
    percentile(Figure::new(
        "p99",
        10,
        |cost| cost.durations.percentile(0.99).unwrap_or(0),
        text::duration,
    )),
    Figure::new("bytes", 20, |cost| cost.result_bytes, text::bytes),
];
const ON_GPU: Figure = Figure::new("on GPU", 95, |cost| cost.device_ns, text::duration);
const RUNNING: Figure = Figure::new("running", 90, SELF.of, text::duration);
const COMPILING: Figure =
    Figure::new("compile", 85, |cost| cost.total_ns.saturating_sub(cost.self_ns), text::duration);
const REPEATS: Figure = Figure {
    colour: theme::WASTED,
    ..Figure::new("repeats", 60, |cost| cost.repeats, theme::count)
};
const HITS: Figure = Figure {
    colour: theme::ABSORBED,
    ..Figure::new("hits", 15, |cost| cost.cache_hits, theme::count)
};

const fn percentile(figure: Figure) -> Figure {
    Figure { is_additive: false, ..figure }
}

#[derive(Default)]
pub struct Ops {
    /// The position among the groupings that this run has, and among all.
    choice: usize,
    grouping: usize,
    tables: [CostTable; GROUPINGS.len()],
}

impl Screen for Ops {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let offered = groupings(model);
        self.choice %= offered.len();
        self.grouping = offered[self.choice];
        let choices = theme::choices(offered.iter().map(|&at| GROUPINGS[at]), self.choice);
        canvas.corner_buttons(&choices, area, Command::View);
        // Regions and kernels are added up for the whole run only.
        let is_of_the_run = matches!(GROUPINGS[self.grouping], "region" | "kernel");
        let only = model.view.activity().filter(|_| !is_of_the_run);
        let panel = theme::panel(format!("Ops, {}", names::extent(only))).title(choices);
        let breakdown = match model.breakdown() {
            Ok(breakdown) => breakdown,
            Err(why) => {
                let inner = canvas.panel(panel, area);
                return canvas.message(why, inner);
            }
        };
        let whole = breakdown.by_op.whole();
        let sum = format!(
            "{} calls in {}",
            theme::count(whole.calls as f64),
            text::duration(whole.self_ns as f64)
        );
        let inner = canvas.panel(panel.title_bottom(theme::corner(sum)), area);

        let capabilities =
            |what| model.processes().any(|process| process.capabilities.contains(what));
        // An op's total includes those of the ops nested in it.
        let mut figures = vec![SELF, Figure { is_additive: self.grouping != 0, ..TOTAL }];
        figures.extend(OTHERS);
        figures.extend(capabilities(Capabilities::IDENTITY).then_some(REPEATS));
        figures.extend(capabilities(Capabilities::CACHE).then_some(HITS));
        let (tree, main, unfold_threshold) = match self.grouping {
            0 => (&breakdown.by_op, 0, f64::INFINITY),
            1 => (&breakdown.by_shape, 1, f64::INFINITY),
            2 => (&breakdown.by_module, 1, 0.2),
            3 => (&breakdown.by_line, 0, f64::INFINITY),
            4 => {
                figures = vec![RUNNING, COMPILING, OTHERS[0]];
                (&breakdown.by_region, 0, 0.2)
            }
            _ => {
                figures = vec![Figure { of: SELF.of, ..ON_GPU }, percentile(TOTAL), OTHERS[0]];
                (&breakdown.by_kernel, 0, f64::INFINITY)
            }
        };
        // If the trace has no times, sort by calls.
        let main = if tree.whole().total_ns == 0 { 2 } else { main };
        // On a GPU, the host's time is only that of the launches.
        let is_on_gpu = tree.whole().device_ns > 0;
        figures.splice(..0, is_on_gpu.then_some(ON_GPU));
        let main = if is_on_gpu { 0 } else { main };
        let heading = GROUPINGS[self.grouping];
        let contents = Contents {
            tree,
            heading,
            figures: &figures,
            main,
            unfold_threshold,
            bar_colour: theme::USEFUL,
        };
        self.tables[self.grouping].draw(canvas, inner, &contents, model);
    }

    fn act(&mut self, command: Command, _: &mut Model) -> Outcome {
        self.choice = match command {
            Command::NextView => self.choice + 1,
            Command::View(choice) => choice,
            _ => return self.tables[self.grouping].act(command),
        };
        Outcome::Done
    }
}

/// The positions of the groupings that this run has something for.
fn groupings(model: &Model) -> Vec<usize> {
    let is_offered = |&at: &usize| match GROUPINGS[at] {
        "region" => model.processes().any(|process| !process.compiled.regions.is_empty()),
        "kernel" => !model.summary.kernels.is_empty(),
        _ => true,
    };
    (0..GROUPINGS.len()).filter(is_offered).collect()
}
