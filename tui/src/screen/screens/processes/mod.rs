//! The Processes screen: who holds the job up, ranks and workers side by side, what each loaded, and the program's output.

mod standstill;

use dltop_analysis::{Finding, ProcessSummary, ranks, text};
use dltop_trace::{Role, StreamId};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Outcome, Screen, Target};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::widgets::{Column, Cursor, Sort, Table, sparkline};
use crate::screen::{names, theme};

type Figure = (Column, fn(&ProcessSummary) -> u64, fn(f64) -> String);

const FIGURES: [Figure; 8] = [
    (Column::figure("pid", 7, 1), |process| process.pid.into(), |pid| pid.to_string()),
    (Column::figure("steps", 6, 6), |process| process.steps, theme::count),
    (
        Column::figure("a step", 8, 9),
        |process| process.step_ns() as u64 * process.steps.min(1),
        text::duration,
    ),
    (
        Column::figure("own work", 9, 8),
        |process| if process.has_own_time() { process.own_ns() * process.steps.min(1) } else { 0 },
        text::duration,
    ),
    (
        Column::figure("1st step", 9, 5),
        |process| process.profile.first_step_ns.unwrap_or(0),
        text::duration,
    ),
    (
        Column::figure("loading", 8, 7),
        |process| process.profile.loads.iter().map(|it| it.duration_ns).sum(),
        text::duration,
    ),
    (Column::figure("ops", 6, 2), |process| process.whole.working_ops, theme::count),
    (Column::figure("peak", 8, 3), |process| process.peak_bytes.unwrap_or(0), text::bytes),
];

/// The columns that describe one activity's steps. The first column has the name.
const PER_STEP: std::ops::RangeInclusive<usize> = 2..=4;

#[derive(Default)]
pub struct Processes {
    cursor: Cursor,
    sort: Sort,
    selected: Option<StreamId>,
    shows_only_output: bool,
}

impl Screen for Processes {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let standstill = model.standstill();
        let count = model.summary.processes.len().clamp(1, 1000) as u16 + 3;
        let picture =
            standstill.map_or(0, |it| (standstill::height(it) + 1).min(area.height * 3 / 5));
        let fifths = if model.output.is_some() || standstill.is_some() { 2 } else { 3 };
        let rows = count.min((area.height * fifths / 5).max(4));
        let loads = model.summary.processes.iter().map(|process| process.profile.loads.len()).max();
        let loads = loads.unwrap_or(0).clamp(1, usize::from(area.height / 6)) as u16 + 2;
        let heights = match standstill {
            _ if self.shows_only_output => [0, 0, 0],
            Some(_) => [picture, rows, area.height.saturating_sub(picture + rows)],
            None => [0, rows, loads],
        };
        let [picture, table, detail, output] =
            Layout::vertical(heights.map(Length).into_iter().chain([Fill(1)])).areas(area);
        if let Some(standstill) = standstill {
            standstill::draw(canvas, picture, standstill);
        }
        self.table(canvas, table, model);
        if let Some(process) =
            model.summary.processes.iter().find(|it| Some(it.stream) == self.selected)
        {
            let party = standstill.and_then(|it| it.party_of(process.stream));
            match party.filter(|party| !party.threads.is_empty()) {
                _ if detail.height < 3 => {}
                Some(party) => standstill::threads(canvas, detail, party),
                None => warm_up(canvas, detail, process),
            }
            canvas.select(party.and_then(|party| party.line()), process.pid.to_string());
        }
        match &mut model.output {
            _ if output.is_empty() => {}
            Some(pane) => pane.draw(canvas, output),
            None => {
                let inner = canvas.panel(theme::panel("Output"), output);
                canvas.message(
                    "Only a program that this dltop started shows its output here.",
                    inner,
                );
            }
        }
    }

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        let rows_back = match command {
            Command::PageUp => 10,
            Command::PageDown => -10,
            Command::Wheel(turns) => -3 * isize::from(turns),
            Command::Up if self.shows_only_output => 1,
            Command::Down if self.shows_only_output => -1,
            Command::Top if self.shows_only_output => isize::MAX,
            Command::Bottom if self.shows_only_output => isize::MIN,
            _ => 0,
        };
        match (self.cursor.second_click(command), &mut model.output) {
            (_, Some(output)) if rows_back != 0 => {
                output.scrolled_back = output.scrolled_back.saturating_add_signed(rows_back);
            }
            (Command::NextView, _) => self.shows_only_output ^= true,
            (Command::Back, _) if self.shows_only_output => self.shows_only_output = false,
            (Command::Open, _) => {
                return Outcome::Go(Target::Process(if self.selected == model.narrowed {
                    None
                } else {
                    self.selected
                }));
            }
            _ => {
                let sortable: Vec<_> = (0..=FIGURES.len()).collect();
                return Outcome::done_if(
                    self.sort.act(command, &sortable) || self.cursor.act(command),
                );
            }
        }
        Outcome::Done
    }
}

impl Processes {
    fn table(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &Model) {
        let all = &model.summary.processes;
        let (stragglers, verdict) = stragglers(model);
        let title = match model.process().and_then(|process| model.view.subject(process)) {
            Some(activity) => format!("Processes: {} steps", names::brief(activity)),
            None => "Processes".to_owned(),
        };
        let inner = canvas.panel(theme::panel(title).title(theme::corner(verdict)), area);
        let source = |column: usize, process| match PER_STEP.contains(&column) {
            true => model.view.headline(process),
            false => process,
        };
        let mut rows: Vec<_> =
            all.iter().filter(|process| model.matches([&*names::process(process)])).collect();
        if let Some((_, of, _)) = self.sort.column.checked_sub(1).map(|at| FIGURES[at]) {
            rows.sort_by_key(|process| !of(source(self.sort.column, process)));
        }
        if self.sort.is_reversed {
            rows.reverse();
        }
        if all.is_empty() {
            return canvas.message(model.why_no_ops(), inner);
        }
        let mut columns = vec![Column::text("process", 21, u8::MAX)];
        columns.extend(FIGURES.map(|(column, ..)| column));
        columns.push(Column::filling("", 0));
        let top = all
            .iter()
            .map(|process| process.step_ns() * process.steps.min(1) as f64)
            .fold(0.0, f64::max)
            * 1.5;
        let cell = |row: usize, column: usize, width: usize| {
            let process = rows[row];
            match column.checked_sub(1).map(|at| FIGURES.get(at)) {
                None => {
                    let party = model.standstill().and_then(|it| it.party_of(process.stream));
                    let is_straggler = process.role == Role::Main
                        && process.rank.is_some_and(|rank| stragglers.contains(&rank));
                    let state = match party {
                        _ if model.pauses.contains_key(&process.pid) => " paused".bold(),
                        Some(party) if party.is_suspect => " suspect".fg(theme::WASTED),
                        Some(party) if party.call.is_some() => " waits".into(),
                        _ if is_straggler => " straggler".fg(theme::WASTED),
                        _ => "".into(),
                    };
                    let sign = if model.narrowed == Some(process.stream) { "● " } else { "  " };
                    Line::from(vec![sign.fg(theme::ACCENT), names::process(process).into(), state])
                }
                Some(Some((_, of, write))) => theme::figure(of(source(column, process)), *write),
                Some(None) => {
                    let steps = model.view.headline(process).timeline.iter();
                    let times = steps.map(|step| step.is_timed.then_some(step.figures.duration_ns));
                    sparkline(&times.collect::<Vec<_>>(), top, width).fg(theme::USEFUL).into()
                }
            }
        };
        Table {
            columns: &columns,
            rows: rows.len(),
            sort: Some(self.sort),
            cursor: Some(&mut self.cursor),
        }
        .draw(canvas, inner, cell);
        self.selected = rows.get(self.cursor.selected).map(|process| process.stream);
    }
}

/// The ranks that the others wait for, and a few words on that. Where collectives were recorded they
/// decide, and otherwise the ranks' own work does.
fn stragglers(model: &Model) -> (Vec<u32>, String) {
    let (run, slowest) = (model.view.run(), model.summary.slowest_rank);
    if let Some(it) = run.findings.iter().find_map(Finding::straggling) {
        let (time, who) = (text::duration(it.wait_ns as f64), ranks::list("rank", &it.ranks));
        return (it.ranks.clone(), format!("the others wait {time} a step for {who}"));
    }
    let has_collectives = run.processes.iter().any(|it| it.communication.has_durations());
    match slowest.and_then(|it| Some((it.rank, it.lag().filter(|_| !has_collectives)?))) {
        Some((rank, lag)) => {
            (vec![rank], format!("rank {rank} works {} longer than its peers", text::percent(lag)))
        }
        None if slowest.is_some() => (Vec::new(), "no straggler".to_owned()),
        None => (
            Vec::new(),
            run.processes.first().map(|it| it.framework.to_string()).unwrap_or_default(),
        ),
    }
}

fn warm_up(canvas: &mut Canvas<'_>, area: Rect, process: &ProcessSummary) {
    let inner =
        canvas.panel(theme::panel(format!("What {} loaded", names::process(process))), area);
    let loads = process.profile.loads.iter().map(|load| {
        let time = text::duration(load.duration_ns as f64);
        let times = format!("×{}", load.loads);
        Line::from(format!("{time:>8} {times:>6}  {}", load.resource))
    });
    let none =
        process.profile.loads.is_empty().then(|| "no file or resource that was seen".dim().into());
    canvas.lines(loads.chain(none), inner);
}
