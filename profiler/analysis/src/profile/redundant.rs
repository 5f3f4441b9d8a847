//! Counts redundant calls for each row of the table, and for the ops inside those calls.

use dltop_trace::{NameId, OpId};
use foldhash::HashMap;

use super::profiler::Rows;
use crate::resolve::{NestedOp, ResolvedOp};
use crate::rules::Repeat;
use crate::timeline::Part;

const MAX_ROWS: usize = 1 << 16;
const MAX_INSIDE: usize = 256;

/// The repeats of one row, in each part of the run.
#[derive(Clone, Default)]
pub(super) struct RepeatCounts {
    within_a_step: [u64; 3],
    across_steps: [u64; 3],
}

impl RepeatCounts {
    /// The repeats that are waste, if the site has a finding of this kind.
    pub fn wasted(&self, waste: Option<Repeat>, measured: Part) -> u64 {
        let sum = |&[outside, warm_up, later]: &[u64; 3]| match measured {
            Part::OutsideSteps => outside,
            _ => warm_up + later,
        };
        match waste {
            Some(Repeat::AcrossSteps) => sum(&self.within_a_step) + sum(&self.across_steps),
            Some(Repeat::WithinStep) => sum(&self.within_a_step),
            None => 0,
        }
    }

    fn count(&mut self, part: Part, repeat: Repeat) {
        let counts = match repeat {
            Repeat::WithinStep => &mut self.within_a_step,
            Repeat::AcrossSteps => &mut self.across_steps,
        };
        counts[part as usize] += 1;
    }
}

#[derive(Clone, Default)]
pub(super) struct Redundant {
    pub by_rows: HashMap<Rows, RepeatCounts>,
    /// For the ops inside those, by the site's row and their own name.
    pub inner: HashMap<(usize, NameId), RepeatCounts>,
    /// The ops inside the op that is about to end.
    inside: Vec<NameId>,
    /// The ops inside each repeat of the interval under way.
    inside_repeats: HashMap<OpId, Vec<NameId>>,
}

impl Redundant {
    pub fn note_nested(&mut self, op: &NestedOp) {
        if op.namesake_ns.is_some() {
            self.inside.pop_if(|last| *last == op.name);
        }
        if self.inside.len() < MAX_INSIDE {
            self.inside.push(op.name);
        }
    }

    pub fn note_op(&mut self, op: &ResolvedOp) {
        if op.namesake_ns.is_some() {
            self.inside.pop_if(|last| *last == op.name);
        }
        if op.repeats() && !op.is_view() && !self.inside.is_empty() {
            self.inside_repeats.insert(op.id, self.inside.clone());
        }
        self.inside.clear();
    }

    /// Counts a redundant op of the interval that is ending.
    pub fn count(&mut self, op: OpId, rows: Rows, part: Part, repeat: Repeat) {
        if self.by_rows.len() == MAX_ROWS && !self.by_rows.contains_key(&rows) {
            return;
        }
        self.by_rows.entry(rows).or_default().count(part, repeat);
        for &name in self.inside_repeats.get(&op).into_iter().flatten() {
            self.inner.entry((rows.site, name)).or_default().count(part, repeat);
        }
    }

    pub fn close_interval(&mut self) {
        self.inside_repeats.clear();
    }

    pub fn withdraw_steps(&mut self) {
        self.by_rows.clear();
        self.inner.clear();
    }
}
