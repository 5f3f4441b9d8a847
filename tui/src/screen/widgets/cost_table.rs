//! A tree of costs as a table that can be sorted, filtered and folded.

use std::collections::HashMap;

use dltop_analysis::profile::Cost;
use dltop_analysis::text;
use dltop_explore::Tree;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;

use super::{Column, Cursor, Sort, Table};
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::model::Model;
use crate::screen::screens::{Outcome, Target};
use crate::screen::theme;

/// The columns before the figures: the name, the share and its bar.
const LEADING_COLUMNS: usize = 3;

/// A column of a [`CostTable`].
#[derive(Clone, Copy)]
pub struct Figure {
    pub column: Column,
    pub of: fn(&Cost) -> u64,
    pub write: fn(f64) -> String,
    /// Whether the rows' figures add up to the root's, so that each has a share of it.
    pub is_additive: bool,
    pub colour: Color,
}

impl Figure {
    pub const fn new(
        title: &'static str,
        importance: u8,
        of: fn(&Cost) -> u64,
        write: fn(f64) -> String,
    ) -> Self {
        Self {
            column: Column::figure(title, 8, importance),
            of,
            write,
            is_additive: true,
            colour: Color::Reset,
        }
    }
}

#[derive(Default)]
pub struct CostTable {
    cursor: Cursor,
    sort: Sort,
    /// The rows that the user has folded or unfolded, by their keys.
    unfolded: HashMap<u64, bool>,
    /// The row that the selection stays with when the order changes.
    followed: Option<u64>,
    /// The rows, the number of figures and the selected row's line, as they were last drawn.
    rows: Vec<Row>,
    figures: usize,
    place: Option<dltop_analysis::Place>,
}

struct Row {
    branch: usize,
    key: u64,
    depth: usize,
    /// `None` for a row that has no children.
    is_unfolded: Option<bool>,
}

/// What a [`CostTable`] is to show.
pub struct Contents<'a> {
    pub tree: &'a Tree,
    pub heading: &'static str,
    pub figures: &'a [Figure],
    /// The figure to sort by until the user picks another.
    pub main: usize,
    /// The share of the main figure from which a row starts unfolded.
    pub unfold_threshold: f64,
    pub bar_colour: Color,
}

impl CostTable {
    pub fn draw(
        &mut self,
        canvas: &mut Canvas<'_>,
        area: Rect,
        contents: &Contents<'_>,
        model: &Model,
    ) {
        let Contents { tree, figures, .. } = *contents;
        // Another process may have other columns.
        if std::mem::replace(&mut self.figures, figures.len()) != figures.len() {
            self.sort = Sort::by(LEADING_COLUMNS + contents.main);
        }
        let sort = self.sort;
        self.list(contents, sort, model);
        if self.rows.is_empty() {
            let why = if model.filter.is_empty() {
                "There is nothing to list."
            } else {
                "Nothing matches the filter."
            };
            return canvas.message(why, area);
        }
        let followed = self.rows.iter().position(|row| Some(row.key) == self.followed);
        self.cursor.selected = followed.unwrap_or(self.cursor.selected);

        let sorted = sort.column.checked_sub(LEADING_COLUMNS).map(|at| figures[at]);
        let shared = sorted.filter(|figure| figure.is_additive).unwrap_or(figures[contents.main]);
        let has_notes = self.rows.iter().any(|row| !tree.branches[row.branch].note.is_empty());
        let (name, bar) = match has_notes {
            true => (
                Column::filling(contents.heading, area.width / 2),
                Column::text("", (area.width / 12).max(6), 4),
            ),
            false => (
                Column::text(contents.heading, area.width * 3 / 10, u8::MAX),
                Column::filling("", 0),
            ),
        };
        let mut columns = vec![name, Column::figure("share", 5, 200), bar];
        columns.extend(figures.iter().map(|figure| figure.column));
        let cell = |row: usize, column: usize, width: usize| {
            let (row, branch) = (&self.rows[row], &tree.branches[self.rows[row].branch]);
            let share = theme::share((shared.of)(&branch.cost), (shared.of)(tree.whole()));
            match column {
                0 => {
                    let sign = row.is_unfolded.map_or("  ", |is| if is { "▾ " } else { "▸ " });
                    let indent = " ".repeat((row.depth * 2).min(width / 2));
                    Line::from(vec![
                        (indent + sign).dim(),
                        (*branch.label).into(),
                        "  ".into(),
                        (*branch.note).dim(),
                    ])
                }
                1 => text::percent(share).into(),
                2 => theme::bar(share, width).fg(contents.bar_colour).into(),
                _ => {
                    let Figure { of, write, colour, .. } = figures[column - LEADING_COLUMNS];
                    let amount = of(&branch.cost);
                    theme::figure(amount, write).fg(if amount > 0 { colour } else { Color::Reset })
                }
            }
        };
        let mut cursor = self.cursor;
        Table {
            columns: &columns,
            rows: self.rows.len(),
            sort: Some(sort),
            cursor: Some(&mut cursor),
        }
        .draw(canvas, area, cell);
        self.cursor = cursor;

        let branch = &tree.branches[self.rows[cursor.selected].branch];
        let amounts = figures.iter().map(|figure| (figure.write)((figure.of)(&branch.cost) as f64));
        let words: Vec<_> = [branch.label.to_string(), branch.note.to_string()]
            .into_iter()
            .chain(amounts)
            .collect();
        canvas.select(branch.place.as_ref(), words.join("\t"));
        self.place = branch.place.clone();
    }

    pub fn act(&mut self, command: Command) -> Outcome {
        let Some(row) = self.rows.get(self.cursor.selected) else { return Outcome::Ignored };
        let sortable: Vec<_> =
            [0].into_iter().chain(LEADING_COLUMNS..LEADING_COLUMNS + self.figures).collect();
        let is_second_click = self.cursor.second_click(command) != command;
        match (command, row.is_unfolded) {
            (_, Some(is_unfolded)) if is_second_click => {
                _ = self.unfolded.insert(row.key, !is_unfolded);
            }
            (Command::Right, Some(false)) => _ = self.unfolded.insert(row.key, true),
            (Command::Right, Some(true)) => self.cursor.selected += 1,
            (Command::Left, Some(true)) => _ = self.unfolded.insert(row.key, false),
            (Command::Left, _) => {
                let parent =
                    self.rows[..self.cursor.selected].iter().rposition(|it| it.depth < row.depth);
                self.cursor.selected = parent.unwrap_or(self.cursor.selected);
            }
            _ if command == Command::Open || is_second_click => {
                return Outcome::go(self.place.clone().map(Target::Line), "this row has no line");
            }
            _ if self.sort.act(command, &sortable) => {
                self.cursor.selected = 0;
            }
            _ if self.cursor.act(command) => {}
            _ => return Outcome::Ignored,
        }
        let selected = self.rows.get(self.cursor.selected).or(self.rows.last());
        self.followed = if self.cursor.selected > 0 { selected.map(|row| row.key) } else { None };
        Outcome::Done
    }

    fn list(&mut self, contents: &Contents<'_>, sort: Sort, model: &Model) {
        let (branches, figures) = (&contents.tree.branches, contents.figures);
        let is_filtered = !model.filter.is_empty();
        // A row is listed if it matches, or an ancestor or a descendant does.
        let mut matches = vec![!is_filtered; branches.len()];
        let mut contains_match = vec![false; branches.len()];
        if is_filtered {
            for (at, branch) in branches.iter().enumerate().skip(1) {
                matches[at] =
                    matches[branch.parent] || model.matches([&*branch.label, &*branch.note]);
            }
            for (at, branch) in branches.iter().enumerate().skip(1).rev() {
                contains_match[branch.parent] |=
                    contains_match[at] || matches[at] && !matches[branch.parent];
            }
        }
        let main = |at: usize| (figures[contents.main].of)(&branches[at].cost);
        let children = |parent: usize| {
            let is_listed = |&at: &usize| {
                (matches[at] || contains_match[at])
                    && figures.iter().any(|it| (it.of)(&branches[at].cost) > 0)
            };
            let mut children: Vec<_> =
                branches[parent].children.iter().copied().filter(is_listed).collect();
            match sort.column.checked_sub(LEADING_COLUMNS) {
                Some(at) => {
                    children.sort_by_cached_key(|&it| !(figures[at].of)(&branches[it].cost));
                }
                None => children.sort_by_key(|&it| (&branches[it].label, &branches[it].note)),
            }
            if !sort.is_reversed {
                children.reverse();
            }
            children
        };
        self.rows.clear();
        let mut pending: Vec<_> = children(0).into_iter().map(|at| (at, 0)).collect();
        while let Some((branch, depth)) = pending.pop() {
            let key = branches[branch].key;
            let is_large = theme::share(main(branch), main(0)) >= contents.unfold_threshold;
            let is_unfolded =
                self.unfolded.get(&key).copied().unwrap_or(is_large || contains_match[branch]);
            let is_unfolded = (!branches[branch].children.is_empty()).then_some(is_unfolded);
            if is_unfolded == Some(true) {
                pending.extend(children(branch).into_iter().map(|at| (at, depth + 1)));
            }
            self.rows.push(Row { branch, key, depth, is_unfolded });
        }
    }
}
