//! The Memory screen's views of what memory is held for, and of whole processes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dltop_analysis::memory::{Kinds, MemoryAccount, MemoryKind, Picture};
use dltop_analysis::{Place, text};
use dltop_trace::Resident;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;

use crate::screen::canvas::Canvas;
use crate::screen::model::Model;
use crate::screen::theme;
use crate::screen::widgets::{Column, Columns, Cursor, Table};

const TITLES: [&str; 5] = ["parameters", "gradients", "optimiser", "activations", "other"];
const COLOURS: [Color; 5] =
    [theme::USEFUL, theme::MEMORY, theme::ACCENT, theme::GOOD, theme::UNSEEN];

/// A line or a module.
pub struct Row {
    pub name: String,
    pub code: String,
    pub place: Option<Place>,
    kinds: Kinds,
}

pub fn lines(picture: &Picture) -> Vec<Row> {
    let rows = picture.by_line().into_iter().map(|line| {
        let code = line.place.as_ref().and_then(|place| place.text()).unwrap_or_default();
        Row {
            name: line.name(),
            code: code.trim().to_owned(),
            kinds: line.kinds,
            place: line.place,
        }
    });
    rows.collect()
}

/// Each module with its children's bytes, before those children. The largest come first.
pub fn modules(picture: &Picture, is_flat: bool) -> Vec<Row> {
    let mut sums = BTreeMap::<Vec<String>, Kinds>::new();
    for (module, kinds) in picture.by_module() {
        let name = module.unwrap_or("(no module)".to_owned());
        let path: Vec<_> = name.split('.').map(str::to_owned).collect();
        (1..=path.len())
            .for_each(|depth| sums.entry(path[..depth].to_vec()).or_default().add(&kinds));
    }
    let mut paths: Vec<_> = sums.iter().collect();
    paths.sort_by_cached_key(|&(path, _)| {
        let rank = |depth: usize| (Reverse(sums[&path[..=depth]].total()), &path[depth]);
        (0..path.len()).map(rank).collect::<Vec<_>>()
    });
    let row = |(path, kinds): (&Vec<String>, &Kinds)| {
        let name = match is_flat {
            true => path.join("."),
            false => "  ".repeat(path.len() - 1) + &path[path.len() - 1],
        };
        Row { name, code: String::new(), place: None, kinds: *kinds }
    };
    paths.into_iter().map(row).collect()
}

pub fn parts(
    canvas: &mut Canvas<'_>,
    area: Rect,
    heading: &'static str,
    rows: &[Row],
    cursor: &mut Cursor,
) {
    let mut columns = vec![Column::filling(heading, 26), Column::figure("all", 9, 100)];
    let mut whole = Kinds::default();
    rows.iter().for_each(|row| whole.add(&row.kinds));
    columns.extend(MemoryKind::ALL.into_iter().zip(TITLES).map(|(kind, title)| {
        let width = if whole[kind] == 0 { 0 } else { title.len().max(9) as u16 };
        Column::figure(title, width, (theme::share(whole[kind], whole.total()) * 90.0) as u8)
    }));
    let table = Table { columns: &columns, rows: rows.len(), sort: None, cursor: Some(cursor) };
    table.draw(canvas, area, |row, column, _| {
        let Row { name, code, kinds, .. } = &rows[row];
        match column {
            0 => Line::from(vec![name.clone().into(), format!("  {code}").dim()]),
            1 => theme::figure(kinds.total(), text::bytes),
            _ => theme::figure(kinds[MemoryKind::ALL[column - 2]], text::bytes),
        }
    });
    if let Some(Row { name, code, place, kinds }) = rows.get(cursor.selected) {
        let words = [name.trim_start(), code, &text::bytes(kinds.total() as f64)];
        canvas.select(place.as_ref(), words.join("\t"));
    }
}

/// One row for each kind, and one for the whole process.
pub fn kinds(
    canvas: &mut Canvas<'_>,
    area: Rect,
    picture: &Picture,
    account: &MemoryAccount,
    title: &str,
) {
    let total = picture.kinds.total();
    let inner = canvas.panel(theme::headed(title, &text::bytes(total as f64), area.width), area);
    let width = usize::from(inner.width).saturating_sub(22);
    let figure = |name: &str, bytes: u64| format!("{name:<12}{:>9} ", text::bytes(bytes as f64));
    let row = |at: usize| {
        let bytes = picture.kinds[MemoryKind::ALL[at]];
        let bar = theme::bar(theme::share(bytes, total), width).fg(COLOURS[at]);
        Line::from(vec![figure(TITLES[at], bytes).into(), bar])
    };
    let mut lines: Vec<_> = (0..TITLES.len()).map(row).collect();
    if let Some(reading) = account.resident.last() {
        lines.extend((inner.height > 7).then(Line::default));
        lines.push(figure("resident", reading.bytes).into());
        lines.push(figure("  its peak", reading.peak_bytes).into());
    }
    canvas.lines(lines, inner);
}

/// Charts a process's resident memory over the whole run.
pub fn resident(canvas: &mut Canvas<'_>, area: Rect, account: &MemoryAccount) {
    let colours = [theme::MEMORY, theme::WAITING, theme::UNSEEN];
    let mut legend = Line::default().not_dim();
    for (name, colour) in ["tensors", "outside torch", "files"].into_iter().zip(colours) {
        legend.extend([" ■".fg(colour), format!(" {name}").into()]);
    }
    legend.push_span(" ");
    let readings = &account.resident;
    let latest = readings.last().map(|it| text::bytes(it.bytes as f64)).unwrap_or_default();
    let inner =
        canvas.panel(theme::headed("Resident", &latest, area.width).title_bottom(legend), area);
    let (Some(first), Some(last)) = (readings.first(), readings.last()) else {
        return canvas.message("Not measured.", inner);
    };
    let count = Columns::<3>::room(inner).max(1);
    let column = |at: usize| {
        let until = last.time.ns_since(first.time) as f64 * (at + 1) as f64 / count as f64;
        let reading = readings.iter().rfind(|it| it.time.ns_since(first.time) as f64 <= until);
        reading.map(|it| it.parts().map(|bytes| bytes as f64))
    };
    let columns = (0..count).map(column).collect();
    canvas.render(Columns { columns, colours, write: text::bytes, may_clip: false }, inner);
}

pub fn processes(canvas: &mut Canvas<'_>, area: Rect, model: &Model, cursor: &mut Cursor) {
    let columns = [
        Column::filling("process", 16),
        Column::figure("peak", 9, 100),
        Column::figure("resident", 9, 90),
        Column::figure("tensors", 9, 70),
        Column::figure("outside torch", 13, 80),
        Column::figure("files, shared", 13, 60),
    ];
    let rows: Vec<(_, &Resident)> = model
        .processes()
        .filter_map(|it| Some((it, it.memory.as_ref()?.resident.last()?)))
        .collect();
    let table = Table { columns: &columns, rows: rows.len(), sort: None, cursor: Some(cursor) };
    table.draw(canvas, area, |row, column, _| {
        let (process, reading) = rows[row];
        match column {
            0 => dltop_report::process_name(process).into(),
            1 => theme::figure(reading.peak_bytes, text::bytes),
            2 => theme::figure(reading.bytes, text::bytes),
            _ => theme::figure(reading.parts()[column - 3], text::bytes),
        }
    });
}
