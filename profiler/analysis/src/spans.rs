//! Calls and time for each span of a program that has only spans, by nesting and by line.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{NameId, Op, StackId};
use foldhash::HashMap;

use crate::definitions::Definitions;
use crate::{OpTotal, Place};

pub(crate) const BLIND_SPOT: &str = "The program has `tracing` spans and ran no op on dltop's \
                                     runtime: its spans are timed, but no rule can see its tensors.";

const MOST_PATHS: usize = 1 << 16;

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

#[derive(Default)]
pub(crate) struct SpanTotals(HashMap<(NameId, NameId, StackId), OpTotal>);

impl SpanTotals {
    pub fn count(&mut self, op: &Op, self_ns: u64) {
        let Some((path, stack)) = op.scope.zip(op.stack) else { return };
        let key = (op.name, path, stack);
        if self.0.len() < MOST_PATHS || self.0.contains_key(&key) {
            let call =
                OpTotal { calls: 1, inclusive_ns: op.duration_ns, self_ns, ..OpTotal::default() };
            self.0.entry(key).or_default().add(&call);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn list(&self, definitions: &Definitions) -> Vec<SpanTotal> {
        let named = |(&(name, path, stack), total): (&(_, _, _), &OpTotal)| {
            Some(SpanTotal {
                path: definitions.name(path),
                place: definitions.place(&definitions.frames(Some(stack)).next()?.location),
                total: OpTotal { name: definitions.name(name), ..*total },
            })
        };
        self.0.iter().filter_map(named).collect()
    }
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
