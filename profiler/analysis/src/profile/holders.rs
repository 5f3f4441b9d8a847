//! Which sites hold memory, and how much each held at the process's peak.

use dltop_trace::OpId;
use foldhash::HashMap;

use crate::resolve::{Context, PeakLevel, ResolvedOp};

/// The memory of ops past this many is tied to no site.
const MAX_OPS: usize = 1 << 20;

#[derive(Clone)]
struct Holding {
    row: usize,
    bytes: u64,
}

#[derive(Clone, Default)]
pub(super) struct Holders {
    by_op: HashMap<OpId, Holding>,
    /// For each row of the table.
    levels: Vec<PeakLevel>,
}

impl Holders {
    pub fn add(&mut self, op: &ResolvedOp, row: usize, context: &Context) {
        if self.by_op.len() == MAX_OPS {
            return;
        }
        let bytes = op.memory.live_bytes;
        if bytes > 0 {
            self.by_op.insert(op.id, Holding { row, bytes });
        }
        self.levels.resize(self.levels.len().max(row + 1), PeakLevel::default());
        self.levels[row].raise(bytes, op.memory.bytes_at_peak, context.peaks);
    }

    pub fn free(&mut self, owner: OpId, bytes: u64, context: &Context) {
        let Some(holding) = self.by_op.get_mut(&owner) else { return };
        self.levels[holding.row].lower(bytes.min(holding.bytes), context.peaks);
        holding.bytes = holding.bytes.saturating_sub(bytes);
        if holding.bytes == 0 {
            self.by_op.remove(&owner);
        }
    }

    /// Any block may have been freed during a gap.
    pub fn forget(&mut self, context: &Context) {
        for (_, holding) in self.by_op.drain() {
            self.levels[holding.row].lower(holding.bytes, context.peaks);
        }
    }

    pub fn at_peak(&self, row: usize, context: &Context) -> u64 {
        self.levels.get(row).map_or(0, |level| level.at_peak(context.peaks))
    }
}
