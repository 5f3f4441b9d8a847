//! The Memory screen.
//!
//! ```text
//! over the run | within one step | the pool
//! the lines that held memory at the peak, or that allocate the most
//! ```

use dltop_analysis::{ProcessSummary, Step, text};
use dltop_trace::Capabilities;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Outcome, Screen};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::view::View;
use crate::screen::widgets::{Columns, Contents, CostTable, Figure};
use crate::screen::{names, theme};

const VIEWS: [&str; 2] = ["at the peak", "churn"];

const AT_PEAK: Figure = Figure::new("alive", 90, |cost| cost.peak_bytes, text::bytes);
const ALLOCATED: Figure = Figure::new(
    "alloc",
    90,
    |cost| cost.allocated_bytes.saturating_add(cost.reused_bytes),
    text::bytes,
);
const BLOCKS: Figure =
    Figure::new("blocks", 60, |cost| cost.allocations + cost.reuses, theme::count);
const POOL: [Figure; 3] = [
    Figure::new("reused", 40, |cost| cost.reuses, theme::count),
    Figure::new("spills", 50, |cost| cost.allocations, theme::count),
    Figure::new("spilled", 30, |cost| cost.allocated_bytes, text::bytes),
];

#[derive(Default)]
pub struct Memory {
    view: usize,
    tables: [CostTable; VIEWS.len()],
}

impl Screen for Memory {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let blind = "This trace does not record memory.";
        let seeing = model
            .process()
            .filter(|process| process.capabilities.contains(Capabilities::ALLOCATIONS));
        let (process, breakdown) =
            match model.breakdown().and_then(|all| Ok((seeing.ok_or(blind)?, all))) {
                Ok(both) => both,
                Err(why) => {
                    let inner = canvas.panel(theme::panel("Memory"), area);
                    return canvas.message(why, inner);
                }
            };
        let has_pool = process.capabilities.contains(Capabilities::CACHE);
        let [top, bottom] =
            Layout::vertical([Length((area.height * 2 / 5).clamp(7, 16)), Fill(1)]).areas(area);
        let widths = [Fill(1), Fill(1), Length(if has_pool { 26 } else { 0 })];
        let [run, step, pool] = Layout::horizontal(widths).areas(top);
        over_the_run(canvas, run, process, &model.view);
        within_step(canvas, step, model);
        pool_panel(canvas, pool, process);

        let tree = &breakdown.by_line;
        let peak: u64 = model.processes().filter_map(|process| process.peak_bytes).sum();
        let activity = model.view.activity();
        let (title, mut figures) = match (self.view, process.profile.peak_step) {
            (0, _) if activity.is_some() => {
                ("Its own at the whole run's peak".to_owned(), vec![AT_PEAK])
            }
            (0, _) if model.processes().count() > 1 => {
                ("Alive at each process's peak".to_owned(), vec![AT_PEAK])
            }
            (0, Some(step)) => (format!("Alive at the peak, in step {step}"), vec![AT_PEAK]),
            (0, None) => ("Alive at the peak".to_owned(), vec![AT_PEAK]),
            _ => (format!("Allocated {}", names::extent(activity)), vec![ALLOCATED, BLOCKS]),
        };
        if has_pool && self.view == 1 {
            figures.extend(POOL);
        }
        let choices = theme::choices(VIEWS, self.view);
        canvas.corner_buttons(&choices, bottom, Command::View);
        let mut panel = theme::panel(title).title(choices);
        if let (0, unseen @ 1..) = (self.view, peak.saturating_sub(tree.whole().peak_bytes))
            && activity.is_none()
        {
            let rest = format!("and {} that no recorded op allocated", text::bytes(unseen as f64));
            panel = panel.title_bottom(theme::corner(rest));
        }
        if let (0, Some(step), Some(_)) = (self.view, process.profile.peak_step, activity) {
            panel = panel.title_bottom(theme::corner(format!("that peak is in step {step}")));
        }
        let inner = canvas.panel(panel, bottom);
        let (unfold_threshold, bar_colour) = (f64::INFINITY, theme::MEMORY);
        let contents = Contents {
            tree,
            heading: "line",
            figures: &figures,
            main: 0,
            unfold_threshold,
            bar_colour,
        };
        self.tables[self.view].draw(canvas, inner, &contents, model);
    }

    fn act(&mut self, command: Command, _: &mut Model) -> Outcome {
        self.view = match command {
            Command::NextView => (self.view + 1) % VIEWS.len(),
            Command::View(view) => view,
            _ => return self.tables[self.view].act(command),
        };
        Outcome::Done
    }
}

/// Charts the live tensor memory at the end of each step, beneath that step's peak.
pub fn over_the_run(canvas: &mut Canvas<'_>, area: Rect, process: &ProcessSummary, view: &View) {
    let (process, subject) = (view.headline(process), view.subject(process));
    let peak = text::bytes(process.peak_bytes.unwrap_or(0) as f64);
    let live = last_captured(process).map(|step| text::bytes(step.live_bytes as f64) + " ");
    let live = live.unwrap_or_default();
    let mut legend =
        Line::from(vec![" ■".fg(theme::MEMORY), format!(" live {live}").into()]).not_dim();
    if area.width >= 30 {
        legend.extend(["■".fg(theme::USEFUL), " peak ".into()]);
    }
    if area.width >= 54 && process.timeline.iter().any(|step| step.is_skipped) {
        legend.push_span(" gaps: not captured ");
    }
    let title = subject.map_or("Memory".to_owned(), |it| format!("Memory: {}", names::brief(it)));
    let inner = canvas.panel(theme::headed(&title, &peak, area.width).title_bottom(legend), area);
    if process.timeline.is_empty() {
        return canvas.message("There is no step to chart.", inner);
    }
    let layers = |step: &Step| {
        let layers = [step.live_bytes, step.peak_bytes.saturating_sub(step.live_bytes)];
        (!step.is_skipped).then(|| layers.map(|it| it as f64))
    };
    let columns = process.timeline.iter().map(layers).collect();
    let colours = [theme::MEMORY, theme::USEFUL];
    canvas.render(Columns { columns, colours, write: text::bytes, may_clip: false }, inner);
}

fn last_captured(process: &ProcessSummary) -> Option<Step> {
    process.timeline.iter().rfind(|step| !step.is_skipped).copied()
}

fn within_step(canvas: &mut Canvas<'_>, area: Rect, model: &Model) {
    let step = model.step();
    let title = match &step {
        Ok((interval, _)) if interval.step.is_some() => {
            format!("Within {}", model.name_of(interval))
        }
        Ok(_) => "Outside steps".to_owned(),
        Err(_) => "Within a step".to_owned(),
    };
    let inner = canvas.panel(theme::panel(title), area);
    let changes = match &step {
        Ok((_, step)) => &step.trace.memory[..],
        Err(why) => return canvas.message(why, inner),
    };
    let (Some((start, _)), Some((end, _))) = (changes.first(), changes.last()) else {
        return canvas.message("No memory was allocated or freed.", inner);
    };
    let count = Columns::<1>::room(inner).max(1);
    let (mut columns, mut level) = (vec![[0.0]; count], 0.0);
    let mut changes = changes.iter().peekable();
    for (at, [highest]) in columns.iter_mut().enumerate() {
        let until = end.ns_since(*start) as f64 * (at + 1) as f64 / count as f64;
        *highest = level;
        while let Some((_, bytes)) =
            changes.next_if(|(time, _)| time.ns_since(*start) as f64 <= until)
        {
            level = *bytes as f64;
            *highest = highest.max(level);
        }
    }
    let columns = columns.into_iter().map(Some).collect();
    canvas.render(
        Columns { columns, colours: [theme::MEMORY], write: text::bytes, may_clip: false },
        inner,
    );
}

fn pool_panel(canvas: &mut Canvas<'_>, area: Rect, process: &ProcessSummary) {
    let whole = process.whole;
    let last = last_captured(process).unwrap_or_default();
    let rows = [
        ("reused", text::percent(theme::share(whole.reuses, whole.reuses + whole.allocations))),
        ("spills", theme::count(whole.allocations as f64)),
        ("  last step", theme::count(last.figures.allocations as f64)),
        ("held idle", text::bytes(last.pool_bytes as f64)),
        ("in the cache", text::bytes(last.cache_bytes as f64)),
    ];
    let inner = canvas.panel(theme::panel("Pool"), area);
    let line = |(name, figure): (&str, String)| Line::from(format!("{name:<13}{figure:>9}"));
    let meaning =
        ["", "A spill is a block that", "the pool did not have."].map(|words| words.dim().into());
    let mut lines = Vec::from(rows.map(line));
    if inner.height >= 8 {
        lines.extend(meaning);
    }
    canvas.lines(lines, inner);
}
