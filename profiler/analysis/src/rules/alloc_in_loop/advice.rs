//! Scratch memory as a finding, in words.

use super::{Detail, Kind};
use crate::rules::judge::Judge;
use crate::rules::tally::Cause;
use crate::{Advice, Finding, Remedy, Rule, text};

const LEAST_BUFFERS: u64 = 4;

pub(super) fn finding(kind: Kind, cause: &Cause<Detail>, judge: &mut Judge<'_>) -> Option<Finding> {
    let detail = &cause.detail;
    if kind == Kind::Buffer
        && (detail.is_sometimes_kept || detail.buffers < LEAST_BUFFERS || detail.the_loop.is_none())
    {
        return None;
    }
    // On a GPU, torch has a pool of its own. Only the time of filling a buffer is left to save.
    let is_pooled = detail.is_on_device && !judge.is_runtime();
    if is_pooled && kind != Kind::Buffer {
        return None;
    }
    let mut finding = judge.finding(Rule::AllocInLoop, cause)?;
    let the_loop = detail.the_loop.map(|level| judge.definitions.loop_place(&level));
    let at = the_loop.as_ref().map(|at| finding.near(at)).unwrap_or_default();
    let (op, size) = (finding.site().op.clone(), text::bytes(detail.bytes as f64));
    let (times, period) = (text::times(finding.redundant_ops.ceil()), finding.period);
    let (title, suggestion, hint) = match kind {
        Kind::Buffer => {
            let clearing = if detail.needs_clearing { "fill it again at the start of each pass" } else { "use it as it is: no pass reads what it held before" };
            finding.kept_bytes = detail.bytes as f64;
            (
                format!("`{op}` makes a new {size} scratch buffer {times} per {period}"),
                format!("make it once, above {at}, and {clearing}; that keeps {size} alive"),
                format!("make it once above {at}"),
            )
        }
        Kind::PerMatrix => (
            format!("`{op}` takes a workspace of {size} for each matrix, {times} per {period}"),
            match judge.is_runtime() {
                true => "keep the pool on (`pool` in DLTOP_OPTIMIZE): the kernel then takes one workspace for the batch",
                false => "the kernel could take one workspace for the whole batch; look for a form of the op that does",
            }
            .to_owned(),
            "one workspace for the batch".to_owned(),
        ),
        Kind::PerCall => (
            format!("`{op}` takes a workspace of {size} on each pass, {times} per {period}"),
            format!("no pass of the loop at {at} builds on another, so stack their inputs and call it once on that batch"),
            "call it once on the batch".to_owned(),
        ),
    };
    // Only waste that the user can remove ranks by its bytes.
    if kind == Kind::Buffer && !detail.needs_clearing && !is_pooled
        || judge.is_runtime() && !finding.is_absorbed()
    {
        let taken = judge.basis.allocated_bytes as f64 / judge.basis.steps(cause.step_loop) as f64;
        finding.memory_share =
            if taken > 0.0 { (finding.redundant_bytes / taken).min(1.0) } else { 0.0 };
    }
    let advice = Advice {
        title,
        label: format!("takes {size}, and is done with it within the pass"),
        suggestion,
        hint,
        marks: the_loop
            .iter()
            .map(|at| (at.clone(), "its size never changes in this loop".to_owned()))
            .collect(),
        notes: vec![
            (
                "evidence",
                format!(
                    "no later pass or step read it, in {}",
                    text::plural(cause.steps.count, period)
                ),
            ),
            ("assumes", "its shape, type and device stay as they were in this run".to_owned()),
        ],
        absorber: "the pool",
    };
    let remedy = match the_loop {
        Some(above) if kind == Kind::Buffer => Remedy::Hoist(above),
        the_loop => Remedy::Rewrite(the_loop),
    };
    Some(Finding { remedy, advice, ..finding })
}
