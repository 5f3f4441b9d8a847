//! The Memory screen.
//!
//! ```text
//! over the run | within one step | the pool
//! the lines that held memory at the peak, or that allocate the most
//! ```
//!
//! Where the trace says what memory is held for:
//!
//! ```text
//! over the run | within one step, or resident | by kind
//! by line or by module, at the peak or in one step; the lines that allocate the most; processes
//! ```

mod account;

use dltop_analysis::memory::{MemoryAccount, Picture};
use dltop_analysis::{ProcessSummary, Step, text};
use dltop_trace::Capabilities;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Outcome, Screen, Target};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::view::View;
use crate::screen::widgets::{Columns, Contents, CostTable, Cursor, Figure};
use crate::screen::{names, theme};

const VIEWS: [&str; 2] = ["at the peak", "churn"];
/// Those of a process that has an account. Each has a cursor, but for churn.
const ACCOUNT_VIEWS: [&str; 4] = ["lines", "churn", "modules", "processes"];
const CHURN: usize = 1;
const MODULES: usize = 2;
const PROCESSES: usize = 3;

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
    cursors: [Cursor; ACCOUNT_VIEWS.len()],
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
        let names = views(model);
        self.view = self.view.min(names.len() - 1);
        if let Some(account) = &process.memory {
            let widths = [Fill(1), Fill(1), Length(if area.width >= 110 { 36 } else { 26 })];
            let [run, middle, kinds] = Layout::horizontal(widths).areas(top);
            over_the_run(canvas, run, process, &model.view);
            match self.view {
                PROCESSES => account::resident(canvas, middle, account),
                _ => within_step(canvas, middle, model),
            }
            let moment = Moment::shown(account, process, model);
            account::kinds(canvas, kinds, moment.picture, account, &moment.brief);
            if self.view != CHURN {
                return self.draw_account(canvas, bottom, &moment, model);
            }
        } else {
            let widths = [Fill(1), Fill(1), Length(if has_pool { 26 } else { 0 })];
            let [run, step, pool] = Layout::horizontal(widths).areas(top);
            over_the_run(canvas, run, process, &model.view);
            within_step(canvas, step, model);
            pool_panel(canvas, pool, process);
        }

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
        let choices = theme::choices(names.iter().copied(), self.view);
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

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        let count = views(model).len();
        self.view = match command {
            Command::NextView => (self.view + 1) % count,
            Command::View(view) => view.min(count - 1),
            _ if count == VIEWS.len() || self.view == CHURN => {
                return self.tables[self.view.min(CHURN)].act(command);
            }
            _ => return self.act_in_account(command, model),
        };
        Outcome::Done
    }
}

impl Memory {
    fn draw_account(
        &mut self,
        canvas: &mut Canvas<'_>,
        area: Rect,
        moment: &Moment<'_>,
        model: &Model,
    ) {
        let choices = theme::choices(ACCOUNT_VIEWS, self.view);
        canvas.corner_buttons(&choices, area, Command::View);
        let title = if self.view == PROCESSES { "Each process's memory" } else { &moment.title };
        let inner = canvas.panel(theme::panel(title).title(choices), area);
        let cursor = &mut self.cursors[self.view];
        let (heading, mut rows) = match self.view {
            PROCESSES => return account::processes(canvas, inner, model, cursor),
            MODULES => ("module", account::modules(moment.picture, !model.filter.is_empty())),
            _ => ("line", account::lines(moment.picture)),
        };
        if rows.is_empty() && moment.picture.kinds.total() > 0 {
            return canvas.message("Only the totals of so old a step are kept.", inner);
        }
        rows.retain(|row| model.matches([&*row.name, &*row.code]));
        account::parts(canvas, inner, heading, &rows, cursor);
    }

    fn act_in_account(&mut self, command: Command, model: &Model) -> Outcome {
        let cursor = &mut self.cursors[self.view];
        let command = cursor.second_click(command);
        if command == Command::Open && self.view == 0 {
            let process = model.process();
            let account = process.and_then(|it| Some((it, it.memory.as_deref()?)));
            let rows =
                account.map(|(it, all)| account::lines(Moment::shown(all, it, model).picture));
            let mut rows =
                rows.into_iter().flatten().filter(|row| model.matches([&*row.name, &*row.code]));
            let place = rows.nth(cursor.selected).and_then(|row| row.place);
            return Outcome::go(place.map(Target::Line), "this row has no line");
        }
        if cursor.act(command) { Outcome::Done } else { Outcome::Ignored }
    }
}

fn views(model: &Model) -> &'static [&'static str] {
    if model.process().is_some_and(|it| it.memory.is_some()) { &ACCOUNT_VIEWS } else { &VIEWS }
}

/// The moment whose tensors are shown.
struct Moment<'a> {
    picture: &'a Picture,
    title: String,
    brief: String,
}

impl<'a> Moment<'a> {
    /// The peak of the step that the user has gone to, or of the activity, or else of the run.
    fn shown(account: &'a MemoryAccount, process: &ProcessSummary, model: &Model) -> Self {
        let pinned = model.pinned.and_then(|_| model.interval()?.step);
        let steps = process.timeline.iter().filter(|_| model.view.activity().is_some());
        let largest = steps.max_by_key(|step| step.peak_bytes).map(|step| step.index);
        if let Some((step, picture)) =
            pinned.or(largest).and_then(|it| Some((it, account.step(it)?)))
        {
            let title = format!("Alive at the peak of step {step}");
            return Self { picture, title, brief: format!("Step {step}") };
        }
        let step = account.peak_step.map(|step| format!(", in step {step}")).unwrap_or_default();
        let title = format!("Alive at the peak{step}");
        Self { picture: &account.peak, title, brief: "Peak".to_owned() }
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
