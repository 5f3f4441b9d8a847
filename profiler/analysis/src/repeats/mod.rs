//! The rules `repeated-op` and `step-invariant`.
//!
//! Ops wait in a [`window`] until their step ends, as only then is it known what became of their
//! results. They are then counted towards their [`site`]s. Each site gets a [`verdict`], and sites
//! with one cause are [`group`]ed into a finding.

mod group;
mod settle;
mod site;
mod verdict;
mod window;

use dltop_trace::{LoopEntry, NameId, Op, OpFlags, OpId, Phase, Sees, StackId, ThreadId};
use foldhash::HashMap;

pub(crate) use group::Scale;
pub(crate) use settle::Stretch;
pub(crate) use verdict::LEAST_COMPARABLE_STEPS;

use crate::definitions::Definitions;
use crate::nesting::{Entries, Nesting};
use crate::timeline::Part;
use site::{SiteIndex, SiteState};
use window::Window;

/// Sites past this many are not looked at.
const MOST_SITES: usize = 1 << 17;

#[derive(Default)]
pub(crate) struct Repeats {
    window: Window,
    sites: Vec<SiteState>,
    site_indices: HashMap<(StackId, NameId, bool), SiteIndex>,
    nesting: HashMap<ThreadId, Nesting>,
    next_entry: u64,
    earlier: settle::Earlier,
    /// Counts the stretches settled, from 1.
    stretches: u64,
    pub overflowed: bool,
}

/// What the findings of a process come to.
#[derive(Default)]
pub(crate) struct Waste {
    /// Over the whole run.
    pub ops_by_name: HashMap<NameId, u64>,
    /// Over the measured steps, as are the two times.
    pub ops: u64,
    pub paid_ns: u64,
    pub absorbed_ns: u64,
}

impl Repeats {
    pub fn op(&mut self, op: &Op, definitions: &mut Definitions, sees: Sees) {
        let deliberate = op.flags.contains(OpFlags::DELIBERATE);
        if op.phase == Phase::Backward && !deliberate {
            self.window.charge_backward(op);
        }
        let in_model = matches!(op.phase, Phase::Forward | Phase::Input) || deliberate;
        let entries = match op.stack {
            // A backward op has the stack of its forward op, not of the code that is running.
            Some(stack) if op.phase != Phase::Backward => {
                self.follow(op.thread, stack, definitions, sees)
            }
            _ => Entries::default(),
        };
        if op.flags.contains(OpFlags::VIEW) {
            return;
        }
        let site = op.stack.filter(|_| in_model).and_then(|at| self.site(op, at, definitions));
        for written in self.window.push(op, site, entries, definitions) {
            self.used_otherwise(written);
        }
    }

    /// Notes that an op's result was handed out, or written to by something that is not followed.
    pub fn used_otherwise(&mut self, producer: OpId) {
        if !self.window.mark_escaped(producer)
            && let Some(site) = self.earlier.site_of(producer)
        {
            self.sites[site].changed_later = true;
        }
    }

    /// Notes where a thread stands, and gives the entries of the loops around it.
    pub fn follow(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        definitions: &mut Definitions,
        sees: Sees,
    ) -> Entries {
        let nesting = self.nesting.entry(thread).or_default();
        let innermost = definitions.frames(Some(stack)).next();
        if let Some(frame) = innermost
            && frame.caller.is_none()
            && !sees.contains(Sees::WHOLE_STACKS)
        {
            // With its innermost frame alone, it speaks only of the loops in its own function.
            nesting.leave(|level| definitions.is_beside(&frame.location, level));
            return Entries::default();
        }
        nesting.enter(&definitions.levels(stack), &mut self.next_entry)
    }

    pub fn enter_anew(&mut self, entry: &LoopEntry, definitions: &mut Definitions) {
        let levels = definitions.levels(entry.stack);
        let entered = levels.iter().rfind(|level| level.found.line == entry.line);
        if let Some((nesting, entered)) = self.nesting.get_mut(&entry.thread).zip(entered) {
            nesting.leave(|level| level.is(entered));
        }
    }

    pub fn is_full(&self) -> bool {
        self.window.is_full()
    }

    /// Forgets what came before a gap, which proves nothing about what comes after.
    pub fn forget(&mut self) {
        (self.window, self.earlier) = Default::default();
        self.nesting.clear();
        self.stretches += 1;
    }

    /// Takes the steps so far out of every site's figures.
    pub fn discount_steps(&mut self) {
        self.sites.iter_mut().for_each(|site| site.tallies = Default::default());
    }

    pub fn waste(&self, measured: Part) -> Waste {
        let mut waste = Waste::default();
        for (site, verdict) in self.verdicts(measured).filter(|(site, _)| !site.deliberate) {
            let cost = site.cost(measured, verdict.rule);
            waste.ops += cost.ops;
            waste.paid_ns = waste.paid_ns.saturating_add(cost.paid_ns);
            waste.absorbed_ns = waste.absorbed_ns.saturating_add(cost.absorbed_ns);
            let warm_up = (measured == Part::LaterSteps).then_some(Part::WarmUp);
            let in_warm_up = warm_up.map_or(0, |part| site.cost(part, verdict.rule).ops);
            *waste.ops_by_name.entry(site.op).or_default() += cost.ops + in_warm_up;
        }
        waste
    }

    fn verdicts(&self, part: Part) -> impl Iterator<Item = (&SiteState, verdict::Verdict)> {
        self.sites
            .iter()
            .filter_map(move |site| Some((site, verdict::of(site, part, &self.sites)?)))
    }

    fn site(&mut self, op: &Op, at: StackId, definitions: &mut Definitions) -> Option<SiteIndex> {
        let key = (at, op.name, op.flags.contains(OpFlags::DELIBERATE));
        if let Some(&index) = self.site_indices.get(&key) {
            return Some(index);
        }
        // With no line of the program's to blame, there is nothing to suggest.
        let frame = *definitions.own_frames(Some(at)).next()?;
        if self.sites.len() == MOST_SITES {
            self.overflowed = true;
            return None;
        }
        let index = self.sites.len();
        let is_blank = definitions.name(op.name).contains("zeros");
        self.sites.push(SiteState::new(index, op, at, &frame, definitions.levels(at), is_blank));
        self.site_indices.insert(key, index);
        Some(index)
    }
}
