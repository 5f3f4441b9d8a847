//! The Source screen.
//!
//! ```text
//! files | one file, with the cost of each line
//!       | what the selected line calls
//! ```

use dltop_analysis::{Place, text};
use dltop_explore::File;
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
        whole_ns: u64,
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
            Column::figure("share", 5, u8::MAX),
            Column::figure("time", 8, 2),
            optional("alloc", capabilities(Capabilities::ALLOCATIONS), 3),
            optional("repeats", file.lines.values().any(|line| line.through.repeats > 0), 4),
            optional("on GPU", file.lines.values().any(|line| line.through.device_ns > 0), 5),
            Column::figure("", 5, u8::MAX),
            Column::filling("", 44),
        ];
        let findings = model.all_findings();
        let cell = |row: usize, column, _| {
            let number = self.rows[row];
            let is_here = |place: &Place| place.line == number && place.file == file.place.file;
            let line = file.lines.get(&number);
            let (share, cost) = line
                .map(|line| (theme::share(line.through.total_ns, whole_ns), &line.through))
                .unzip();
            match (column, share.zip(cost)) {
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
                (5, _)
                    if findings.iter().any(|it| {
                        it.is_worth_showing() && it.sites.iter().any(|site| is_here(&site.place))
                    }) =>
                {
                    format!("!{number}").fg(theme::WASTED).bold().into()
                }
                (5, _) => number.to_string().dim().into(),
                (6, _) => match (listing, line) {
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
        let whole_ns = breakdown.by_stack.whole().total_ns;
        let widths = [Length(if area.width >= WIDE { 34 } else { 0 }), Fill(1)];
        let [list, right] = Layout::horizontal(widths).areas(area);
        let [code, calls] =
            Layout::vertical([Fill(1), Length((area.height / 5).clamp(4, 9))]).areas(right);
        files(canvas, list, &breakdown.files, position, whole_ns);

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
        self.listing(canvas, inner, file, model, whole_ns);

        let Some(selected) = self.selected() else {
            return canvas.message("No line matches the filter.", inner);
        };
        canvas.select(Some(&selected), format!("{}:{}", selected.file, selected.line));
        let inner = canvas.panel(theme::panel(format!("Line {} leads to", selected.line)), calls);
        let Some(line) = file.lines.get(&selected.line) else {
            return canvas.line("no op".dim(), inner);
        };
        let callees =
            line.callees.iter().map(|(place, time)| (*time, callee(place).fg(theme::ACCENT)));
        let mut parts: Vec<_> =
            callees.chain(line.ops.iter().map(|(op, time)| (*time, (**op).into()))).collect();
        parts.sort_by_key(|(time, _)| !time);
        let row = |(time, name)| {
            Line::from(vec![format!("{:>8}  ", text::duration(time as f64)).into(), name])
        };
        canvas.lines(parts.into_iter().map(row), inner);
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
                let callees = file.lines.get(&number).into_iter().flat_map(|line| &line.callees);
                let choice = |(place, time): &(Place, u64)| {
                    let label = format!("{}, {}", callee(place), text::duration(*time as f64));
                    (label, Some(Target::Line(place.clone())))
                };
                let none = "this line calls no other outside the framework";
                return Outcome::among("Step into", callees.map(choice).collect(), none);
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

/// The file that holds `place`, or else the first file.
fn open_file<'a>(files: &'a [File], place: Option<&Place>) -> Option<(usize, &'a File)> {
    let position =
        place.and_then(|place| files.iter().position(|file| file.place.file == place.file));
    files.iter().enumerate().nth(position.unwrap_or(0))
}

fn callee(place: &Place) -> String {
    format!("{place}  {}", place.function.as_deref().unwrap_or_default())
}

fn files(canvas: &mut Canvas<'_>, area: Rect, files: &[File], open: usize, whole_ns: u64) {
    let inner = canvas.panel(theme::panel("Files"), area);
    let first = (open + 1).saturating_sub(inner.height.into());
    for ((at, file), row) in files.iter().enumerate().skip(first).zip(inner.rows()) {
        let share = text::percent(theme::share(file.total_ns, whole_ns));
        let line = Line::from(format!("{share:>5} {}", file.place.file_name()));
        canvas.line(if file.place.owner == Owner::User { line.bold() } else { line }, row);
        canvas.button(row, Command::OtherRow(at));
        if at == open {
            canvas.buffer.set_style(row, theme::SELECTED);
        }
    }
}
