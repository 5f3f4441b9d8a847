//! The Overview screen: how the run is going, what is worth fixing, and what costs most.
//!
//! ```text
//! what limits the run, and what to try first
//! activities and set-up
//! step time            | where a step goes
//! metrics | counts | memory
//! findings, and what could not be seen
//! costliest lines | ops | the program's output
//! ```

mod activities;
mod panels;

use dltop_analysis::profile::Cost;
use dltop_analysis::{Place, text};
use dltop_explore::Tree;
use dltop_trace::Role;
use ratatui::layout::Constraint::{Fill, Length, Min};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::findings::List;
use super::{Outcome, Screen, Target};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::widgets::{Column, Cursor, Table};

/// From this height on, the verdict has its evidence.
const TALL: u16 = 26;
const MAX_CAVEAT_LINES: usize = 3;
/// From this width on, the output or the costliest ops stand beside the costliest lines.
const WIDE: u16 = 120;
/// From this width on, the costliest ops stand between the lines and the output.
const EXTRA_WIDE: u16 = 170;

#[derive(Default)]
pub struct Overview {
    findings: List,
    /// The selection among the costliest lines, which get the keys while there is no finding.
    cursor: Cursor,
    line: Option<Place>,
}

impl Screen for Overview {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let caveats = caveats(model, area.width);
        let count = model.findings().len() as u16;
        let has_steps = model
            .process()
            .is_some_and(|it| it.steps > 0 || model.is_over() && it.whole.working_ops > 0);
        let has_ops = model.summary.totals.ops > 0;
        let shows_output =
            model.output.is_some() && (area.width >= WIDE || !has_steps || has_failed(model));
        // Panels get rows in order of importance, until no rows are left.
        let mut left = area.height;
        let mut take = |rows: u16, is_wanted: bool| {
            let rows = if is_wanted && rows <= left { rows } else { 0 };
            left -= rows;
            rows
        };
        let list =
            take(count.clamp(if has_ops { 1 } else { 3 }, (area.height / 7).max(3)) + 2, true);
        let diagnosis = diagnosis(model, area);
        let opening = take(diagnosis.len() as u16, true);
        let notes = take(caveats.len() as u16, true);
        let mut bottom = take(5, count == 0 || has_failed(model));
        let timing = take(if area.height < 24 { 7 } else { 8 }, has_steps);
        let wanted = model.process().map_or(0, |it| activities::height(it, area.height));
        let mut parts = take(wanted, wanted > 1);
        let gauges = take(if area.height < 24 { 5 } else { 6 }, has_steps);
        bottom += take(5, bottom == 0);
        if wanted == 1 {
            // A single activity's line pushes no panel out: at worst it shortens the last.
            parts = take(1, true);
            if parts == 0 && bottom > 0 {
                (parts, bottom) = (1, bottom - 1);
            }
        }
        let weights =
            [(timing, 3), (gauges, 2), (bottom, 4)].map(|(rows, weight)| rows.min(1) * weight);
        let extra = |at: usize| {
            (left * weights[at] / weights.iter().sum::<u16>().max(1)).min(weights[at] * 2)
        };
        let rest = if bottom > 0 { Min(bottom) } else { Length(0) };
        let gauges =
            if bottom > 0 || gauges == 0 { Length(gauges + extra(1)) } else { Min(gauges) };
        let heights = [
            Length(opening),
            Length(parts),
            Length(timing + extra(0)),
            gauges,
            Length(list),
            Length(notes),
            rest,
        ];
        let [opening, parts, timing, gauges, list, notes, bottom] =
            Layout::vertical(heights).areas(area);
        canvas.lines(diagnosis, opening);

        if has_steps && let Some(process) = model.process() {
            // Printed losses are charted only for one trainer: several ranks print into one stream.
            let trainers = model
                .summary
                .processes
                .iter()
                .filter(|it| it.role == Role::Main && it.steps > 0)
                .count();
            activities::draw(canvas, parts, process, model);
            panels::timing(canvas, timing, process, &model.view);
            let losses: &[f64] = match &model.output {
                Some(output) if trainers == 1 => &output.losses,
                _ => &[],
            };
            panels::gauges(canvas, gauges, process, &model.view, losses);
        }
        self.findings.draw(canvas, list, model, "Worth fixing", true);
        canvas.lines(caveats, notes);
        let shows_lines = has_ops && (!shows_output || area.width >= WIDE);
        let shows_ops = has_ops && area.width >= if shows_output { EXTRA_WIDE } else { WIDE };
        let part = |is_shown: bool, weight| if is_shown { Fill(weight) } else { Length(0) };
        let widths = [part(shows_lines, 5), part(shows_ops, 3), part(shows_output, 3)];
        let [lines, ops, output] = Layout::horizontal(widths).areas(bottom);
        if let Ok(breakdown) = model.breakdown() {
            let by_op = ("Costliest ops, of op time", &breakdown.by_op);
            let cursor = (count == 0).then_some(&mut self.cursor);
            let of_steps = breakdown.sampled.as_ref().map(|sampled| &sampled.by_line);
            let (main, other) = match of_steps.filter(|lines| lines.whole().self_ns > 0) {
                Some(lines) if breakdown.by_line.whole().device_ns == 0 => {
                    let title = match model.process().is_some_and(|process| process.steps > 0) {
                        true => "Costliest lines, of all steps",
                        false => "Costliest lines, of the run",
                    };
                    ((title, lines), by_op)
                }
                _ if breakdown.files.is_empty() => {
                    (by_op, ("Costliest shapes", &breakdown.by_shape))
                }
                _ => (("Costliest lines, of op time", &breakdown.by_line), by_op),
            };
            let kernels = ("Costliest kernels", &breakdown.by_kernel);
            // Kernels are added up by name for the whole run only.
            let has_kernels = kernels.1.whole().self_ns > 0 && model.view.picked().is_none();
            let other = if has_kernels { kernels } else { other };
            self.line = costliest(canvas, lines, main, model, cursor);
            costliest(canvas, ops, other, model, None);
        }
        if !output.is_empty()
            && let Some(pane) = &mut model.output
        {
            pane.draw(canvas, output);
        }
    }

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        match self.cursor.second_click(command) {
            _ if !model.findings().is_empty() => {
                self.findings.act(command, model, |finding| Target::Finding(finding.clone().into()))
            }
            Command::Open => {
                Outcome::go(self.line.clone().map(Target::Line), "there is no line to open")
            }
            _ => Outcome::done_if(self.cursor.act(command)),
        }
    }
}

/// Lists a tree's top-level rows by self time. Returns the source line of the selected row.
fn costliest(
    canvas: &mut Canvas<'_>,
    area: Rect,
    (title, tree): (&str, &Tree),
    model: &Model,
    mut cursor: Option<&mut Cursor>,
) -> Option<Place> {
    let mut rows: Vec<_> = tree.branches[0].children.iter().map(|&at| &tree.branches[at]).collect();
    let subject = title.split_once(',').map_or(title, |(subject, _)| subject);
    let (weight, title): (fn(&Cost) -> u64, _) = match tree.whole() {
        Cost { device_ns: 1.., .. } => (|cost| cost.device_ns, format!("{subject}, on the GPU")),
        Cost { self_ns: 1.., .. } => (|cost| cost.self_ns, title.to_owned()),
        _ => (|cost| cost.calls, format!("{subject}, by calls")),
    };
    rows.retain(|row| weight(&row.cost) > 0 && model.matches([&*row.label, &*row.note]));
    rows.sort_by_key(|row| !weight(&row.cost));
    let inner = canvas.panel(theme::panel(title), area);
    let widest =
        rows.iter().take(inner.height.into()).map(|row| Span::from(&*row.label).width()).max();
    let columns =
        [Column::figure("", 5, u8::MAX), Column::text("", 10, 1), Column::filling("", 80)];
    let cell = |row: usize, column, width| {
        let (row, share) = (rows[row], theme::share(weight(&rows[row].cost), weight(tree.whole())));
        let gap =
            " ".repeat(widest.unwrap_or(0).saturating_sub(Span::from(&*row.label).width()) + 2);
        match column {
            0 => text::percent(share).into(),
            1 => theme::bar(share, width).fg(theme::USEFUL).into(),
            _ if row.note.is_empty() => (*row.label).fg(theme::ACCENT).into(),
            _ => Line::from(vec![(*row.label).fg(theme::ACCENT), gap.into(), (*row.note).into()]),
        }
    };
    Table { columns: &columns, rows: rows.len(), sort: None, cursor: cursor.as_deref_mut() }
        .draw(canvas, inner, cell);
    let selected = rows.get(cursor?.selected)?;
    canvas.select(selected.place.as_ref(), selected.label.to_string());
    selected.place.clone()
}

/// The verdict, a line for each sentence. A small screen has no room for the evidence.
fn diagnosis(model: &Model, area: Rect) -> Vec<Line<'static>> {
    let process =
        model.process().filter(|it| it.steps > 1 || model.is_over() || !it.findings.is_empty());
    let mut findings = model.all_findings();
    findings.retain(|finding| finding.is_worth_showing());
    let mut sentences =
        process.map(|it| dltop_report::diagnosis::of(it, &findings)).unwrap_or_default();
    sentences.retain(|(label, _)| area.height >= TALL || !["evidence", "slowest"].contains(label));
    let line = |(label, sentence): (&str, String)| {
        let room = usize::from(area.width).saturating_sub(12);
        let mut lines = dltop_report::wrap(&text::harmless(&sentence), room).into_iter();
        let first = lines.next().unwrap_or_default() + if lines.len() > 0 { "…" } else { "" };
        Line::from(vec![format!(" {label:<10}").bold(), first.into()])
    };
    sentences.into_iter().map(line).collect()
}

/// Whether the program failed. The end of its output then matters most.
fn has_failed(model: &Model) -> bool {
    model.summary.end.is_some_and(|end| end.code != 0)
}

fn caveats(model: &Model, width: u16) -> Vec<Line<'static>> {
    let store = model.store.as_ref().ok().and_then(|store| store.failure());
    let flaws = model.summary.flaws.iter().chain(&store).map(|flaw| ("incomplete", flaw.as_str()));
    let of_the_store = model.store.as_ref().ok().and_then(|store| store.blind_spot());
    let spots = model.summary.blind_spots.iter().map(|spot| &**spot).chain(of_the_store);
    let spots = spots.map(|spot| ("blind spot", spot));
    let lines = flaws.chain(spots).flat_map(|(kind, sentence)| {
        let lines = dltop_report::wrap(&text::harmless(sentence), usize::from(width) - 14);
        lines.into_iter().enumerate().map(move |(at, line)| {
            let label = if at == 0 {
                Span::styled(kind, theme::WARNING)
            } else {
                " ".repeat(kind.len()).into()
            };
            Line::from(vec![" ".into(), label, format!(" {line}").into()])
        })
    });
    let mut lines: Vec<_> = lines.collect();
    let max_lines = MAX_CAVEAT_LINES * if width >= WIDE { 2 } else { 1 };
    if lines.len() > max_lines {
        lines.splice(max_lines - 1.., [" … `dltop report` lists the rest".into()]);
    }
    lines
}
