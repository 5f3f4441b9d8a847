//! What is known of one op at one call stack.

use std::sync::Arc;

use dltop_trace::{ActivityId, Frame, Location, NameId, OpFlags, Phase, StackId};
use smallvec::SmallVec;

use super::Repeat;
use crate::definitions::Tensor;
use crate::graph::{Node, SiteKey};
use crate::nesting::{Entries, Level};
use crate::rules::tally::{Cost, IntervalCount};
use crate::timeline::Part;

pub(super) type SiteIndex = usize;

/// A site's calls in one part of the run.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// The intervals in which it ran.
    pub intervals: u64,
    /// The activity of the last of them. Its stack seldom lets it run in another.
    pub activity: Option<ActivityId>,
    pub calls: u64,
    /// The size of all their results.
    pub bytes: u64,
    /// The calls that repeat one of the same step.
    pub within: Cost,
    /// Those of `within` that repeat another site's call.
    pub of_other_sites: u64,
    /// The other calls that repeat one of the step before.
    pub across: Cost,
    /// The steps that followed one in which it also ran.
    pub comparable_steps: u64,
    /// The distinct results that it computed in those steps.
    pub comparable_results: u64,
    /// The results among those that it had computed in the step before too.
    pub unchanged_results: u64,
    /// The maximum of `within.ops` in one interval.
    pub max_within: u64,
    /// The maximum of `within.ops + across.ops` in one interval.
    pub max_within_and_across: u64,
}

/// How a site's results behave over the passes of one loop around it.
#[derive(Clone, Copy, Default)]
pub(super) struct Passes {
    /// The calls that repeat one from an earlier pass of this loop, and of no loop inside it.
    pub repeats: u64,
    /// The results that differed from an earlier one in the same entry into the loop.
    pub changes: u64,
    /// The entries into the loop in which the site ran.
    pub entries: u64,
    /// The new results that it gave in them.
    pub results: u64,
    latest_entry: Option<u64>,
    /// The latest entry in which there was a repeat.
    repeated_in: Option<u64>,
}

impl Passes {
    /// The distinct results in one entry into the loop.
    pub fn results_per_entry(&self) -> f64 {
        self.results as f64 / self.entries.max(1) as f64
    }
}

/// [`Passes`] for each loop around a site, outermost first.
#[derive(Clone)]
pub(super) struct Loops(pub Vec<Passes>);

impl Loops {
    pub fn ran(&mut self, entries: &Entries, is_new: bool) {
        for (passes, &entry) in self.0.iter_mut().zip(entries.iter()) {
            passes.entries += u64::from(passes.latest_entry.replace(entry) != Some(entry));
            passes.results += u64::from(is_new);
        }
    }

    pub fn repeated(&mut self, level: usize, entries: &Entries) {
        if let Some(passes) = self.0.get_mut(level) {
            passes.repeats += 1;
            passes.repeated_in = entries.get(level).copied();
        }
    }

    /// Notes a new result. It is a change in each loop whose current entry has had a repeat, or
    /// is among the `earlier_entries`, which have given a result already.
    pub fn changed(&mut self, entries: &Entries, earlier_entries: &[u64]) {
        for (passes, &entry) in self.0.iter_mut().zip(entries.iter()) {
            passes.changes +=
                u64::from(passes.repeated_in == Some(entry) || earlier_entries.contains(&entry));
        }
    }
}

/// Where an input came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Site(SiteIndex),
    Optimizer,
    Earlier,
}

#[derive(Clone)]
pub(super) struct SiteState {
    pub index: SiteIndex,
    pub stack: StackId,
    pub op: NameId,
    pub scope: Option<NameId>,
    pub phase: Phase,
    /// Its innermost frame outside the framework.
    pub location: Location,
    /// The stack up to that frame. One call of the framework may hold several sites.
    pub own_stack: StackId,
    /// Whether it only makes zeros, and no redundant op has read them.
    pub makes_only_zeros: bool,
    pub levels: Arc<[Level]>,
    pub deliberate: bool,

    pub tallies: [Tally; 3],
    pub ran: IntervalCount,
    /// Whether it ran in the step before the one in which it last ran.
    pub comparable: bool,
    /// The loop entries of its latest call.
    pub entries: Entries,
    /// Those of its last call in the interval before.
    pub earlier_entries: Entries,
    /// Its loops, counting repeats within a step only.
    pub within: Loops,
    /// Its loops, counting repeats of the step before only.
    pub across: Loops,
    /// The site whose result it last repeated, when that was not its own.
    pub original: Option<SiteIndex>,
    /// What its last redundant call read.
    pub reads: SmallVec<[(Source, Arc<Tensor>); 3]>,

    pub repeated: IntervalCount,
    pub confirmed: IntervalCount,
    pub doubtful: bool,
    pub refuted: bool,
    /// Whether one of its results was written to or handed out after its step had ended.
    pub changed_later: bool,
    /// Whether it has repeated what another site did in the step before.
    pub repeats_the_step_before: bool,
    /// Whether two of its equal results were then written differently, so that one kept result
    /// could not serve both.
    pub has_diverging_writes: bool,
    /// Whether one of its results was written outside the function that made it.
    pub is_written_by_a_caller: bool,
    /// Whether it has been the first to compute a value.
    pub has_new_values: bool,
}

impl SiteState {
    pub fn new(
        index: SiteIndex,
        op: &Node,
        stack: StackId,
        own_frame: &Frame,
        levels: Arc<[Level]>,
        makes_only_zeros: bool,
    ) -> Self {
        Self {
            index,
            stack,
            op: op.name,
            scope: op.scope,
            phase: op.phase,
            location: own_frame.location,
            own_stack: own_frame.id,
            makes_only_zeros,
            deliberate: op.flags.contains(OpFlags::DELIBERATE),
            tallies: Default::default(),
            ran: IntervalCount::default(),
            comparable: false,
            entries: Entries::default(),
            earlier_entries: Entries::default(),
            within: Loops(vec![Passes::default(); levels.len()]),
            across: Loops(vec![Passes::default(); levels.len()]),
            levels,
            original: None,
            reads: SmallVec::new(),
            repeated: IntervalCount::default(),
            confirmed: IntervalCount::default(),
            doubtful: false,
            refuted: false,
            changed_later: false,
            repeats_the_step_before: false,
            has_diverging_writes: false,
            is_written_by_a_caller: false,
            has_new_values: false,
        }
    }

    pub fn key(&self) -> SiteKey {
        SiteKey { stack: self.stack, op: self.op }
    }

    pub fn tally(&self, part: Part) -> &Tally {
        &self.tallies[part as usize]
    }

    /// Its waste, if its repeats are of this kind.
    pub fn cost(&self, part: Part, repeat: Repeat) -> Cost {
        let mut cost = self.tally(part).within;
        if repeat == Repeat::AcrossSteps {
            cost.add(self.tally(part).across);
        }
        cost
    }

    /// The maximum of its redundant ops in one interval, if its repeats are of this kind.
    pub fn max_redundant_ops(&self, part: Part, repeat: Repeat) -> u64 {
        match repeat {
            Repeat::WithinStep => self.tally(part).max_within,
            Repeat::AcrossSteps => self.tally(part).max_within_and_across,
        }
    }

    /// The sites whose results it reads.
    pub fn upstream(&self) -> impl Iterator<Item = SiteIndex> {
        self.reads.iter().filter_map(|(source, _)| match source {
            Source::Site(site) => Some(*site),
            _ => None,
        })
    }
}
