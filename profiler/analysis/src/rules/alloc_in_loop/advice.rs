//! The evidence of `alloc-in-loop`, and its wording.

use dltop_frameworks::Optimization;
use serde::Serialize;

use super::Kind;
use crate::finding::Details;
use crate::{Advice, Finding, Remedy, text};

#[derive(Debug, Serialize)]
pub(super) struct Scratch {
    pub kind: Kind,
    /// The size of one buffer or workspace.
    pub bytes: u64,
}

impl Details for Scratch {
    fn advice(&self, finding: &Finding) -> Advice {
        let size = text::bytes(self.bytes as f64);
        let what = match self.kind {
            Kind::Buffer => format!("a new {size} scratch buffer"),
            Kind::PerMatrix => format!("a workspace of {size} for each matrix,"),
            Kind::PerCall => format!("a workspace of {size} on each pass,"),
        };
        let times = text::times(finding.redundant_ops.ceil());
        let advice = Advice::new(
            format!("`{}` allocates {what} {times} per {}", finding.op(), finding.period),
            format!("allocates {size}, which only this pass uses"),
        );
        let at = finding.the_loop().map(|at| finding.near(at)).unwrap_or_default();
        let advice = match finding.remedy {
            Remedy::HoistBuffer { needs_refill } => {
                let refill = if needs_refill {
                    "fill it again at the start of each pass"
                } else {
                    "use it as it is: no pass reads what it held before"
                };
                advice.help(
                    format!("allocate it above {at}"),
                    format!("allocate it once, above {at}, and {refill}; that keeps {size} alive"),
                )
            }
            Remedy::Batch => advice.help(
                "call it once on the batch",
                format!(
                    "no pass of the loop at {at} builds on another, so stack their inputs and \
                     call it once on that batch"
                ),
            ),
            Remedy::Enable { .. } => advice.help(
                "one workspace for the batch",
                format!(
                    "keep the pool on ({}): the kernel then allocates one workspace for the batch",
                    Optimization::Pool.switch()
                ),
            ),
            _ => advice.help(
                "one workspace for the batch",
                "the kernel could allocate one workspace for the whole batch; look for a form of \
                 the op that does",
            ),
        };
        let evidence = format!("no later pass or step read it, in {}", finding.periods_seen());
        advice
            .mark(finding.the_loop(), "its size never changes in this loop")
            .note("evidence", evidence)
            .note("assumes", "its shape, type and device stay as they were in this run")
    }
}
