//! Whether a site wastes work, under which rule, and which loop it can leave.

use dltop_trace::Owner;

use super::Repeat;
use super::site::{Loops, Passes, SiteIndex, SiteState, Tally};
use crate::nesting::Level;
use crate::timeline::Part;

/// One step that equals the last may be chance, as when two batches are equally long.
pub(crate) const MIN_COMPARABLE_STEPS: u64 = 2;

pub(super) struct Verdict {
    pub repeat: Repeat,
    pub cause: Cause,
}

#[derive(Clone, Copy)]
pub(super) enum Cause {
    /// Its results never change within one entry into this loop.
    Invariant(Level),
    /// Its results change in a quarter of this loop's passes at most.
    SeldomChanges(Level),
    /// This other site has computed its results.
    ComputedBy(SiteIndex),
    /// No loop and no other site explains its repeats.
    Unplaced,
    Deliberate,
}

pub(super) fn of(site: &SiteState, part: Part, sites: &[SiteState]) -> Option<Verdict> {
    let tally = site.tally(part);
    if tally.within.ops + tally.across.ops == 0 {
        return None;
    }
    if site.deliberate {
        return Some(Verdict { repeat: Repeat::WithinStep, cause: Cause::Deliberate });
    }
    // Zeros alone are a starting state or a buffer, which is rebound or filled afterwards.
    if site.makes_only_zeros || !is_trusted(site, sites) {
        return None;
    }
    if tally.comparable_steps >= MIN_COMPARABLE_STEPS
        && is_mostly(tally.unchanged_results, tally.comparable_results)
    {
        let cause = loop_to_leave(site, &site.across);
        // With no loop to show it, "every step" must hold of every step.
        if cause.is_some() || tally.unchanged_results == tally.comparable_results {
            let cause = cause.unwrap_or(Cause::Unplaced);
            return Some(Verdict { repeat: Repeat::AcrossSteps, cause });
        }
    }
    (tally.within.ops > 0)
        .then(|| Verdict { repeat: Repeat::WithinStep, cause: within_step(site, tally) })
}

/// Lineage is trusted unless bytes contradicted it. If it is in doubt, bytes must have confirmed it.
fn is_trusted(site: &SiteState, sites: &[SiteState]) -> bool {
    let in_doubt = site.doubtful || site.upstream().any(|upstream| sites[upstream].refuted);
    !site.refuted
        && !site.changed_later
        && !site.has_diverging_writes
        && (site.confirmed.count > 0 || !in_doubt)
}

fn within_step(site: &SiteState, tally: &Tally) -> Cause {
    // A loop that adds nothing after its first pass repeats at least half of its calls.
    let is_looped = tally.within.ops * 2 >= tally.calls;
    let the_loop = if is_looped { loop_to_leave(site, &site.within) } else { None };
    match (the_loop, site.original) {
        (Some(cause), _) => cause,
        (None, Some(original)) if tally.of_other_sites * 2 >= tally.within.ops => {
            Cause::ComputedBy(original)
        }
        _ => Cause::Unplaced,
    }
}

/// The outermost loop over whose passes the results never change, or else seldom do.
fn loop_to_leave(site: &SiteState, loops: &Loops) -> Option<Cause> {
    let candidates = || {
        let levels = site.levels.iter().zip(&loops.0);
        // Several results with no loop inside to explain them depend on this loop's own variable.
        let cycles = |level: &Level, passes: &Passes| {
            passes.results_per_entry() >= 1.5
                && passes.changes == 0
                && site.levels.last() == Some(level)
        };
        levels.filter(move |(level, passes)| {
            passes.repeats > 0 && level.owner != Owner::Framework && !cycles(level, passes)
        })
    };
    let invariant = candidates().find(|(_, passes)| passes.changes == 0);
    invariant.map(|(&level, _)| Cause::Invariant(level)).or_else(|| {
        let seldom =
            candidates().find(|(_, each)| is_mostly(each.repeats, each.repeats + each.changes));
        seldom.map(|(&level, _)| Cause::SeldomChanges(level))
    })
}

/// Whether `some` is three quarters of `all` or more.
fn is_mostly(some: u64, all: u64) -> bool {
    some > 0 && some * 4 >= all * 3
}
