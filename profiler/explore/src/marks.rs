//! Which ops of a step stand out.

use dltop_analysis::{Finding, Rule, TracedOp};
use dltop_trace::OpFlags;

/// Why an op stands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// It computed what an earlier op had.
    Repeat,
    /// The operation cache answered it.
    CacheHit,
    /// Nothing reads its result, or most of it.
    Dead,
    /// It ran inside a later op's pass.
    Fused,
}

impl Mark {
    /// Every mark.
    pub const ALL: [Self; 4] = [Self::Repeat, Self::CacheHit, Self::Dead, Self::Fused];

    /// Its name.
    pub fn name(self) -> &'static str {
        ["repeat", "cache hit", "dead result", "fused"][self as usize]
    }

    /// Lineage alone calls much a repeat that no one could remove, so only ops with a finding
    /// are marked.
    pub(crate) fn of(op: &TracedOp, findings: &[Finding]) -> Option<Self> {
        let is_under = |is_rule: fn(Rule) -> bool| {
            let mut real = findings.iter().filter(|finding| !finding.is_deliberate());
            real.any(|finding| is_rule(finding.rule) && op.is_at_a_site_of(finding))
        };
        if op.is_view() {
            None
        } else if op.flags.contains(OpFlags::CACHE_HIT) {
            Some(Self::CacheHit)
        } else if op.repeats() && is_under(Rule::finds_repeats) {
            Some(Self::Repeat)
        } else if is_under(Rule::finds_dead_results) {
            Some(Self::Dead)
        } else {
            op.flags.contains(OpFlags::FUSED).then_some(Self::Fused)
        }
    }
}
