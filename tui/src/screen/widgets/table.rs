//! A table that draws only its visible rows, and drops columns that do not fit.

use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::Cursor;
use crate::screen::canvas::Canvas;
use crate::screen::keys::Command;
use crate::screen::theme;

#[derive(Clone, Copy)]
pub struct Column {
    title: &'static str,
    width: u16,
    is_numeric: bool,
    /// Whether it takes any room that is left.
    fills: bool,
    /// The least important columns are dropped first.
    importance: u8,
}

impl Column {
    pub const fn text(title: &'static str, width: u16, importance: u8) -> Self {
        Self { title, width, is_numeric: false, fills: false, importance }
    }

    pub const fn figure(title: &'static str, width: u16, importance: u8) -> Self {
        Self { is_numeric: true, ..Self::text(title, width, importance) }
    }

    pub const fn filling(title: &'static str, min_width: u16) -> Self {
        Self { fills: true, ..Self::text(title, min_width, u8::MAX) }
    }
}

/// The column that rows are sorted by: names ascending, and numbers descending.
#[derive(Clone, Copy, Default)]
pub struct Sort {
    pub column: usize,
    pub is_reversed: bool,
}

impl Sort {
    pub const fn by(column: usize) -> Self {
        Self { column, is_reversed: false }
    }

    /// Applies a sorting command, and returns whether it was one. `sortable` lists the columns that
    /// can be sorted by.
    pub fn act(&mut self, command: Command, sortable: &[usize]) -> bool {
        let at = sortable.iter().position(|&it| it == self.column).unwrap_or(0);
        let count = sortable.len();
        match command {
            Command::Next => *self = Self::by(sortable[(at + 1) % count]),
            Command::Previous => *self = Self::by(sortable[(at + count - 1) % count]),
            Command::Column(column) if column != self.column && sortable.contains(&column) => {
                *self = Self::by(column);
            }
            Command::Reverse | Command::Column(_) => self.is_reversed ^= true,
            _ => return false,
        }
        true
    }
}

pub struct Table<'a> {
    pub columns: &'a [Column],
    pub rows: usize,
    pub sort: Option<Sort>,
    /// `None` for a table with no selection.
    pub cursor: Option<&'a mut Cursor>,
}

impl Table<'_> {
    /// `cell` is given a row, a column and the column's width. With no titles, there is no header.
    pub fn draw<'l>(
        self,
        canvas: &mut Canvas<'_>,
        area: Rect,
        cell: impl Fn(usize, usize, usize) -> Line<'l>,
    ) {
        let cells = self.arrange(area);
        let mut rows = area.rows();
        let has_header = self.columns.iter().any(|column| !column.title.is_empty());
        let put = |canvas: &mut Canvas<'_>, line: Line<'_>, column: usize, area: Rect| {
            canvas.line(
                if self.columns[column].is_numeric { line.right_aligned() } else { line },
                area,
            );
        };
        if let Some(header) = has_header.then(|| rows.next()).flatten() {
            for &(column, area) in &cells {
                let sort = self.sort.filter(|sort| sort.column == column);
                let sign = sort.map_or("", |sort| if sort.is_reversed { "▴" } else { "▾" });
                let title = Line::from(format!("{sign}{}", self.columns[column].title)).bold();
                let area = area.intersection(header);
                put(
                    canvas,
                    if sort.is_some() { title.fg(theme::ACCENT) } else { title },
                    column,
                    area,
                );
                canvas.button(area, Command::Column(column));
            }
        }
        let is_active = self.cursor.is_some();
        let mut unused = Cursor::default();
        let cursor = self.cursor.unwrap_or(&mut unused);
        let height = area.height.saturating_sub(has_header.into());
        for (at, row) in cursor.window(self.rows, height.into()).zip(rows) {
            for &(column, area) in &cells {
                put(canvas, cell(at, column, area.width.into()), column, area.intersection(row));
            }
            if is_active {
                canvas.button(row, Command::Row(at));
            }
            if is_active && at == cursor.selected {
                canvas.buffer.set_style(row, theme::SELECTED);
            }
        }
    }

    fn arrange(&self, area: Rect) -> Vec<(usize, Rect)> {
        let has_room = |&at: &usize| self.columns[at].width > 0 || self.columns[at].fills;
        let mut kept: Vec<_> = (0..self.columns.len()).filter(has_room).collect();
        let width = |kept: &[usize]| kept.iter().map(|&at| self.columns[at].width + 1).sum::<u16>();
        let importance = |at: usize| match self.sort {
            Some(sort) if sort.column == at => u8::MAX,
            _ => self.columns[at].importance,
        };
        while width(&kept) > area.width + 1
            && let Some(least) = (0..kept.len()).rev().min_by_key(|&at| importance(kept[at]))
            && importance(kept[least]) < u8::MAX
        {
            kept.remove(least);
        }
        let spare = i32::from(area.width + 1) - i32::from(width(&kept));
        let mut x = area.x;
        let place = |at: usize| {
            let Column { width, fills, .. } = self.columns[at];
            let width = if fills { (i32::from(width) + spare).max(0) as u16 } else { width };
            let cell = Rect { x, width, ..area }.intersection(area);
            x += width + 1;
            (at, cell)
        };
        kept.into_iter().map(place).collect()
    }
}
