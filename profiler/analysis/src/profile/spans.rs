//! The table of totals for a program that has only spans, by nesting and by line.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::Capabilities;
use foldhash::HashMap;

use super::table::{Row, Table};
use crate::resolve::Context;
use crate::{OpTotal, Place};

pub(crate) const BLIND_SPOT: &str = "The program has `tracing` spans and ran no op on dltop's \
                                     runtime: its spans are timed, but no rule can see its tensors.";

/// One span within one chain of others, over a whole run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SpanTotal {
    /// The names from the outermost span's to its own, with dots between.
    pub path: Arc<str>,
    /// The line that made it.
    pub place: Place,
    /// Its name, calls and times.
    pub total: OpTotal,
}

pub(super) fn list(table: &Table, context: &Context) -> Vec<SpanTotal> {
    if !context.process.capabilities.contains(Capabilities::SPANS) {
        return Vec::new();
    }
    let definitions = &context.definitions;
    let span = |row: &Row| {
        Some(SpanTotal {
            path: definitions.name(row.key.scope?),
            place: definitions.place(&definitions.frames(row.key.stack).next()?.location),
            total: OpTotal::new(definitions.name(row.key.op), &row.total()),
        })
    };
    table.rows.iter().filter_map(span).collect()
}

/// Joins the spans of one path and line. Each then follows the span around it, the longest first.
pub(crate) fn merge(spans: Vec<SpanTotal>) -> Vec<SpanTotal> {
    let mut merged = BTreeMap::<_, SpanTotal>::new();
    let mut times = HashMap::<Arc<str>, u64>::default();
    for span in spans {
        let time = times.entry(span.path.clone()).or_default();
        *time = time.saturating_add(span.total.inclusive_ns);
        let key = (span.path.clone(), span.place.file.clone(), span.place.line);
        merged.entry(key).and_modify(|known| known.total.add(&span.total)).or_insert(span);
    }
    let mut spans: Vec<_> = merged.into_values().collect();
    spans.sort_by_cached_key(|SpanTotal { path, .. }| {
        let ends = path.match_indices('.').map(|(at, _)| at).chain([path.len()]);
        let known = ends.filter_map(|end| times.get_key_value(&path[..end]));
        known.map(|(path, &time)| (Reverse(time), path.clone())).collect::<Vec<_>>()
    });
    spans
}
