//! The spans of a program that has only spans, by nesting and by line.

use std::cmp::Reverse;
use std::collections::HashSet;

use dltop_analysis::{SpanTotal, Summary, text};
use serde_json::{Value, json};

use crate::table::Table;

const MAX_LISTED: usize = 24;

/// The longest spans or `all`, each under the one around it.
pub(crate) fn table(summary: &Summary, all: bool, indent: &str) -> Option<Table> {
    let mut times: Vec<_> = summary.spans.iter().map(|span| span.total.inclusive_ns).collect();
    times.sort_by_key(|&time| Reverse(time));
    let listed_times = if all { &times[..] } else { &times[..times.len().min(MAX_LISTED)] };
    let min_ns = *listed_times.last()?;
    let mut table = Table::new(&["span", "calls", "self", "inclusive", "line"]);
    let mut listed = HashSet::new();
    for SpanTotal { path, place, total, .. } in &summary.spans {
        if total.inclusive_ns < min_ns {
            continue;
        }
        // A span that never ended has no row, so those inside it give its name.
        let dots = path.match_indices('.').map(|(at, _)| at);
        let outer: Vec<_> = dots.filter(|&at| listed.contains(&path[..at])).collect();
        let own = &path[outer.last().map_or(0, |at| at + 1)..];
        listed.insert(&**path);
        table.0.push(vec![
            indent.repeat(outer.len()) + own,
            total.calls.to_string(),
            text::duration(total.self_ns as f64),
            text::duration(total.inclusive_ns as f64),
            place.to_string(),
        ]);
    }
    let left_out = summary.spans.len() + 1 - table.0.len();
    Some(table.and_more(left_out))
}

pub(crate) fn json(SpanTotal { path, place, total, .. }: &SpanTotal) -> Value {
    json!({
        "name": total.name,
        "path": path,
        "site": place,
        "calls": total.calls,
        "inclusive_ns": total.inclusive_ns,
        "self_ns": total.self_ns,
    })
}
