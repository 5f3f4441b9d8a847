//! The Source screen.
//!
//! ```text
//! files | one file, with the cost of each line
//!       | what the selected line calls
//! ```

use dltop_analysis::{Place, text};
use dltop_explore::{File, Line as SourceLine};
use dltop_trace::{Capabilities, Owner};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Outcome, Screen, Target};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::widgets::{Column, Cursor, Table};

/// From this width on, the files are listed beside the one that is open.
const WIDE: u16 = 130;

/// What shares are of: the sampled steps if there are any, and else the time in ops.
#[derive(Clone, Copy)]
struct Wholes {
    steps_ns: Option<u64>,
    ops_ns: u64,
}

impl Wholes {
    fn share(self, in_steps_ns: u64, in_ops_ns: u64) -> f64 {
        self.steps_ns
            .map_or(theme::share(in_ops_ns, self.ops_ns), |all| theme::share(in_steps_ns, all))
    }
}

#[derive(Default)]
pub struct Source {
    /// The selected line, once the user has gone to one.
    place: Option<Place>,
    /// Whether `place` has been set since it was last drawn.
    has_jumped: bool,
    /// The lines that were stepped in from.
    callers: Vec<Place>,
    cursor: Cursor,
    /// As they were last drawn: the open file, and the number of the line in each row.
    file: Option<Place>,
    rows: Vec<u32>,
}

impl Source {
    pub fn open(&mut self, place: Place, is_stepping_in: bool) {
        if is_stepping_in {
            self.callers.extend(self.selected());
        } else {
            self.callers.clear();
        }
        self.place = Some(place);
        self.has_jumped = true;
    }

    fn selected(&self) -> Option<Place> {
        let mut place = self.file.clone()?;
        place.line = *self.rows.get(self.cursor.selected).or(self.rows.last())?;
        Some(place)
    }

    fn listing(
        &mut self,
        canvas: &mut Canvas<'_>,
        area: Rect,
        file: &File,
        model: &Model,
        wholes: Wholes,
    ) {
        let listing = model.listings.get(&file.place);
        let text = |number: u32| listing.map_or("", |listing| listing.text(number));
        self.rows = match listing {
            Some(listing) => (1..=listing.line_count()).collect(),
            None => file.lines.keys().copied().collect(),
        };
        self.rows.retain(|&number| model.matches([text(number)]));
        let wanted = self.place.as_ref().unwrap_or(&file.place).line;
        let row = self.rows.partition_point(|&number| number < wanted);
        self.cursor.selected = row;
        if std::mem::take(&mut self.has_jumped) || self.place.is_none() {
            self.cursor.jump(row);
        }

        let capabilities =
            |what| model.processes().any(|process| process.capabilities.contains(what));
        let optional = |title, is_known: bool, importance| {
            Column::figure(title, if is_known { 8 } else { 0 }, importance)
        };
        let columns = [
            match wholes.steps_ns {
                Some(_) => Column::figure("of steps", 8, u8::MAX),
                None => Column::figure("of ops", 6, u8::MAX),
            },
            Column::figure("in ops", 8, 2),
            optional("alloc", capabilities(Capabilities::ALLOCATIONS), 3),
            optional("repeats", file.lines.values().any(|line| line.through.repeats > 0), 4),
            optional("on GPU", file.lines.values().any(|line| line.through.device_ns > 0), 5),
            optional("beside", file.lines.values().any(|line| line.beside_steps.is_some()), 6),
            Column::figure("", 5, u8::MAX),
            Column::filling("", 44),
        ];
        let findings = model.all_findings();
        let cell = |row: usize, column, _| {
            let number = self.rows[row];
            let is_here = |place: &Place| place.line == number && place.file == file.place.file;
            let line = file.lines.get(&number);
            let time = |sampled: &Option<Box<SourceLine>>| {
                sampled.as_ref().map_or(0, |it| it.through.total_ns)
            };
            let share =
                |line: &SourceLine| wholes.share(time(&line.in_steps), line.through.total_ns);
            match (column, line.map(|line| (share(line), &line.through))) {
                (0, Some((0.0, _))) if wholes.steps_ns.is_some() => "·".dim().into(),
                (0, Some((share @ 0.1.., _))) => {
                    text::percent(share).fg(theme::ACCENT).bold().into()
                }
                (0, Some((share, _))) => text::percent(share).into(),
                (1, Some((_, cost))) => theme::figure(cost.total_ns, text::duration),
                (2, Some((_, cost))) => theme::figure(
                    cost.allocated_bytes.saturating_add(cost.reused_bytes),
                    text::bytes,
                ),
                (3, Some((_, cost))) if cost.repeats > 0 => {
                    theme::count(cost.repeats as f64).fg(theme::WASTED).into()
                }
                (4, Some((_, cost))) => theme::figure(cost.device_ns, text::duration),
                (5, _) => line
                    .map(|it| theme::figure(time(&it.beside_steps), text::duration))
                    .unwrap_or_default(),
                (6, _)
                    if findings.iter().any(|it| {
                        it.is_worth_showing() && it.sites.iter().any(|site| is_here(&site.place))
                    }) =>
                {
                    format!("!{number}").fg(theme::WASTED).bold().into()
                }
                (6, _) => number.to_string().dim().into(),
                (7, _) => match (listing, line) {
                    (Some(listing), _) => listing.line(number, 0, None).into(),
                    (None, Some(line)) => {
                        let op = line.ops.first().map(|(op, _)| &**op);
                        line.place.function.as_deref().or(op).unwrap_or_default().into()
                    }
                    (None, None) => Line::default(),
                },
                _ => Line::default(),
            }
        };
        let mut cursor = self.cursor;
        Table { columns: &columns, rows: self.rows.len(), sort: None, cursor: Some(&mut cursor) }
            .draw(canvas, area, cell);
        self.cursor = cursor;
    }
}

impl Screen for Source {
    fn draw(&mut self, canvas: &mut Canvas<'_>, area: Rect, model: &mut Model) {
        let no_lines = "This trace has no call stacks, so it knows no lines.";
        let open = |all| open_file(all, self.place.as_ref()).ok_or(no_lines);
        self.file = model
            .breakdown()
            .and_then(|all| open(&all.files))
            .ok()
            .map(|(_, file)| file.place.clone());
        if let Some(file) = &self.file {
            model.listings.of(file);
        }
        let (breakdown, (position, file)) = match model
            .breakdown()
            .and_then(|all| Ok((all, open_file(&all.files, self.place.as_ref()).ok_or(no_lines)?)))
        {
            Ok(found) => found,
            Err(why) => {
                let inner = canvas.panel(theme::panel("Source"), area);
                return canvas.message(why, inner);
            }
        };
        self.place.take_if(|place| place.file != file.place.file);
        let steps_ns = breakdown.sampled.as_ref().map(|sampled| sampled.steps.whole().total_ns);
        let wholes = Wholes {
            steps_ns: steps_ns.filter(|&it| it > 0),
            ops_ns: breakdown.by_stack.whole().total_ns,
        };
        let widths = [Length(if area.width >= WIDE { 34 } else { 0 }), Fill(1)];
        let [list, right] = Layout::horizontal(widths).areas(area);
        let [code, calls] =
            Layout::vertical([Fill(1), Length((area.height / 5).clamp(4, 9))]).areas(right);
        files(canvas, list, &breakdown.files, position, wholes);

        let path = file
            .place
            .file
            .rsplit_once("-packages/")
            .map_or(file.place.file_name(), |(_, path)| path);
        let mut panel = theme::panel(path).title(theme::corner(format!(
            "file {} of {}",
            position + 1,
            breakdown.files.len()
        )));
        if file.place.source.is_none() {
            panel = panel.title_bottom(theme::corner("the trace does not hold this file's text"));
        } else if let Some(caller) = self.callers.last() {
            panel = panel.title_bottom(theme::corner(format!("esc returns to {caller}")));
        }
        let inner = canvas.panel(panel, code);
        self.listing(canvas, inner, file, model, wholes);

        let Some(selected) = self.selected() else {
            return canvas.message("No line matches the filter.", inner);
        };
        canvas.select(Some(&selected), format!("{}:{}", selected.file, selected.line));
        let line = file.lines.get(&selected.line);
        let in_steps = line.and_then(|line| line.in_steps.as_deref()).zip(wholes.steps_ns);
        let beside = line.and_then(|line| line.beside_steps.as_deref());
        let widths =
            [Fill(1), if in_steps.is_some() || beside.is_some() { Fill(1) } else { Length(0) }];
        let [of_ops, sampled] = Layout::horizontal(widths).areas(calls);
        let time = |time_ns| text::duration(time_ns as f64);
        parts(canvas, of_ops, format!("Line {} leads to", selected.line), line, time);
        match in_steps {
            Some((line, all)) => {
                let share = |time_ns| text::percent(theme::share(time_ns, all));
                parts(canvas, sampled, "Its share of the steps".to_owned(), Some(line), share);
            }
            None => parts(canvas, sampled, "Its time beside the steps".to_owned(), beside, time),
        }
    }

    fn act(&mut self, command: Command, model: &mut Model) -> Outcome {
        let Ok(breakdown) = model.breakdown() else { return Outcome::Ignored };
        let (files, selected) = (&breakdown.files, self.selected());
        let Some((position, file)) = open_file(files, self.file.as_ref()) else {
            return Outcome::Ignored;
        };
        let number = selected.as_ref().map_or(0, |place| place.line);
        let next = match self.cursor.second_click(command) {
            Command::Open => {
                let callees =
                    file.lines.get(&number).map(SourceLine::all_callees).unwrap_or_default();
                let choice = |(place, time): &(Place, u64)| {
                    let label = format!("{}, {}", callee(place), text::duration(*time as f64));
                    (label, Some(Target::Line(place.clone())))
                };
                let none = "this line calls no other outside the framework";
                return Outcome::among("Step into", callees.iter().map(choice).collect(), none);
            }
            Command::Back if !self.callers.is_empty() => self.callers.pop(),
            Command::Left => Some(files[(position + files.len() - 1) % files.len()].place.clone()),
            Command::Right => Some(files[(position + 1) % files.len()].place.clone()),
            Command::OtherRow(row) => files.get(row).map(|file| file.place.clone()),
            Command::Next => {
                file.lines.range(number + 1..).next().map(|(_, line)| line.place.clone())
            }
            Command::Previous => {
                file.lines.range(..number).next_back().map(|(_, line)| line.place.clone())
            }
            _ if self.cursor.act(command) => {
                self.place = self.selected().or(self.place.take());
                return Outcome::Done;
            }
            _ => return Outcome::Ignored,
        };
        self.has_jumped = next
            .as_ref()
            .is_some_and(|next| next.file != file.place.file || next.line.abs_diff(number) > 5);
        self.place = next.or(selected);
        Outcome::Done
    }
}

/// Lists what a line's time goes to.
fn parts(
    canvas: &mut Canvas<'_>,
    area: Rect,
    title: String,
    line: Option<&SourceLine>,
    write: impl Fn(u64) -> String,
) {
    let inner = canvas.panel(theme::panel(title), area);
    let Some(line) = line.filter(|line| line.through.calls > 0) else {
        return canvas.line("no op".dim(), inner);
    };
    let callees = line.callees.iter().map(|(place, time)| (*time, callee(place).fg(theme::ACCENT)));
    let mut parts: Vec<_> =
        callees.chain(line.ops.iter().map(|(op, time)| (*time, (**op).into()))).collect();
    parts.sort_by_key(|(time, _)| !time);
    let row = |(time, name)| Line::from(vec![format!("{:>8}  ", write(time)).into(), name]);
    canvas.lines(parts.into_iter().map(row), inner);
}

/// The file that holds `place`, or else the first file.
fn open_file<'a>(files: &'a [File], place: Option<&Place>) -> Option<(usize, &'a File)> {
    let position =
        place.and_then(|place| files.iter().position(|file| file.place.file == place.file));
    files.iter().enumerate().nth(position.unwrap_or(0))
}

fn callee(place: &Place) -> String {
    format!("{place}  {}", place.function.as_deref().unwrap_or_default())
}

fn files(canvas: &mut Canvas<'_>, area: Rect, files: &[File], open: usize, wholes: Wholes) {
    let inner = canvas.panel(theme::panel("Files"), area);
    let first = (open + 1).saturating_sub(inner.height.into());
    for ((at, file), row) in files.iter().enumerate().skip(first).zip(inner.rows()) {
        let share = text::percent(wholes.share(file.in_steps_ns, file.total_ns));
        let line = Line::from(format!("{share:>5} {}", file.place.file_name()));
        canvas.line(if file.place.owner == Owner::User { line.bold() } else { line }, row);
        canvas.button(row, Command::OtherRow(at));
        if at == open {
            canvas.buffer.set_style(row, theme::SELECTED);
        }
    }
}
