//! A table, as aligned text or as Markdown.

use dltop_analysis::{Summary, text};
use dltop_gate::Verdict;
use dltop_trace::Capabilities;
use unicode_width::UnicodeWidthStr;

use crate::markdown::escape;
use crate::{Report, device, memory, phrases};

/// A first column wider than this pushes only its own row out of line.
const MAX_WIDTH: usize = 72;

const TOP_OPS: usize = 12;

/// Rows, of which the first is the header, and the number of columns of names before the figures.
pub(crate) struct Table(pub Vec<Vec<String>>, pub usize);

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Self(vec![header.iter().map(|&title| title.to_owned()).collect()], 1)
    }

    pub fn with_names(self, columns: usize) -> Self {
        Self(self.0, columns)
    }

    /// Drops the columns that have only a header. Every row must be whole.
    pub fn without_empty_columns(mut self) -> Self {
        for column in (1..self.0[0].len()).rev() {
            if self.0[1..].iter().all(|row| row[column].is_empty()) {
                self.0.iter_mut().for_each(|row| _ = row.remove(column));
                self.1 -= usize::from(column < self.1);
            }
        }
        self
    }

    /// The costliest ops, or `all`.
    pub fn of_ops(summary: &Summary, all: bool) -> Self {
        if summary.ops.iter().any(|op| op.device_ns > 0 || op.too_short > 0) {
            return Self::of_ops_on_a_device(summary, all);
        }
        let listed = &summary.ops[..summary.ops.len().min(if all { usize::MAX } else { TOP_OPS })];
        let total: f64 = summary.ops.iter().map(|op| op.self_ns as f64).sum();
        let mut table = Self::new(&["op", "calls", "redundant", "self", "share", "inclusive"]);
        table.0.extend(listed.iter().map(|op| {
            vec![
                op.name.to_string(),
                op.calls.to_string(),
                op.redundant.to_string(),
                text::duration(op.self_ns as f64),
                text::percent(op.self_ns as f64 / total.max(1.0)),
                text::duration(op.inclusive_ns as f64),
            ]
        }));
        let all_see = |capabilities: Capabilities| {
            summary.processes.iter().all(|each| each.capabilities.contains(capabilities))
        };
        for row in &mut table.0 {
            if all_see(Capabilities::UNTIMED) {
                row.truncate(3);
            }
            if summary.totals.redundant_ops.is_none() {
                row.remove(2);
            }
        }
        table.and_more(summary.ops.len() - listed.len())
    }

    /// Kernels count for the top-level op, and the host's time is mostly that of launching or waiting.
    fn of_ops_on_a_device(summary: &Summary, all: bool) -> Self {
        let mut ops = Vec::from_iter(&summary.ops);
        ops.sort_by_key(|op| std::cmp::Reverse((op.device_ns, op.too_short)));
        let total: f64 = ops.iter().map(|op| op.device_ns as f64).sum();
        let mut table =
            Self::new(&["op", "calls", "redundant", "on the GPU", "share", "on the host"]);
        table.0.extend(ops.iter().take(if all { usize::MAX } else { TOP_OPS }).map(|op| {
            // What stands for code outside ops has only kernels.
            let of_an_op = |cell: String| if op.calls > 0 { cell } else { String::new() };
            vec![
                op.name.to_string(),
                of_an_op(op.calls.to_string()),
                of_an_op(
                    summary
                        .totals
                        .redundant_ops
                        .map(|_| op.redundant.to_string())
                        .unwrap_or_default(),
                ),
                device::timed(op.device_ns, op.too_short),
                device::share_of_timed(op.device_ns, total),
                of_an_op(text::duration(op.inclusive_ns as f64)),
            ]
        }));
        let unlisted = ops.len() + 1 - table.0.len();
        table.without_empty_columns().and_more(unlisted)
    }

    /// Says how many rows were left out.
    pub fn and_more(mut self, rows: usize) -> Self {
        if rows > 0 {
            self.0.push(vec![format!("and {rows} more")]);
        }
        self
    }

    pub fn text(&self) -> String {
        let width = |column: usize| {
            let cells = self.0.iter().filter_map(|row| row.get(column));
            cells.map(|cell| cell.width()).max().unwrap_or(0).min(MAX_WIDTH)
        };
        let widths: Vec<_> = (0..self.0[0].len()).map(width).collect();
        let line = |row: &Vec<String>| {
            let padded = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if column < self.1 {
                    format!("{cell}{padding}")
                } else {
                    format!("{padding}{cell}")
                }
            });
            padded.collect::<Vec<_>>().join("   ").trim_end().to_owned()
        };
        self.0.iter().map(line).collect::<Vec<_>>().join("\n")
    }

    pub fn markdown(&self) -> String {
        let line = |row: &Vec<String>| {
            format!("| {} |", row.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(" | "))
        };
        let mut lines: Vec<_> = self.0.iter().map(line).collect();
        lines.insert(
            1,
            format!("|{}{}", ":--|".repeat(self.1), "--:|".repeat(self.0[0].len() - self.1)),
        );
        lines.join("\n")
    }
}

impl Report<'_> {
    /// The tables that follow the findings in a document, each with its title.
    pub(crate) fn tables_of_costs(&self) -> Vec<(&'static str, Table)> {
        let (summary, all) = (self.review.summary, self.all);
        let tables = [
            ("Ops", (summary.totals.ops > 0).then(|| Table::of_ops(summary, all))),
            ("Spans", crate::spans::table(summary, all, "· ")),
            ("Collectives", crate::ranks::table(summary, all)),
            ("Compiled regions", crate::compiled::table(summary, all)),
        ];
        let tables = tables.into_iter().filter_map(|(title, table)| Some((title, table?)));
        tables.chain(device::tables(summary, all)).chain(memory::tables(summary, all)).collect()
    }

    /// What a check measured, against its limits.
    pub(crate) fn budgets(&self, verdict: &Verdict) -> Table {
        let mut table = Table::new(&["budget", "measured", "limit", "result", "lines to blame"]);
        for reading in &verdict.readings {
            let [value, limit] = phrases::figures(reading);
            let result = if reading.passes() { "ok" } else { "FAIL" };
            let blame = phrases::blame(self.review, reading).join(", ");
            table.0.push(vec![
                phrases::subject(self.review, reading),
                value,
                limit,
                result.to_owned(),
                blame,
            ]);
        }
        table
    }
}
