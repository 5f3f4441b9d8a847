//! What is known of one op at one call stack.

use std::sync::Arc;

use dltop_trace::{Location, NameId, Op, OpFlags, StackId};
use smallvec::SmallVec;

use crate::Rule;
use crate::definitions::Tensor;
use crate::nesting::{Entries, Level};
use crate::timeline::Part;

pub(super) type SiteIndex = usize;

/// What some redundant calls came to.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub ops: u64,
    pub paid_ns: u64,
    pub absorbed_ns: u64,
    pub bytes: u64,
    pub includes_backward: bool,
}

impl Cost {
    pub fn add(&mut self, other: Self) {
        self.ops += other.ops;
        self.paid_ns = self.paid_ns.saturating_add(other.paid_ns);
        self.absorbed_ns = self.absorbed_ns.saturating_add(other.absorbed_ns);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.includes_backward |= other.includes_backward;
    }

    pub fn total_ns(&self) -> u64 {
        self.paid_ns.saturating_add(self.absorbed_ns)
    }
}

/// A site's calls in one part of the run.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// The stretches in which it ran.
    pub stretches: u64,
    pub calls: u64,
    /// The size of all their results.
    pub bytes: u64,
    /// The calls that repeat one of the same step.
    pub within: Cost,
    /// Those of them that repeat another site's.
    pub of_other_sites: u64,
    /// The other calls that repeat one of the step before.
    pub across: Cost,
    /// The steps that followed one in which it also ran.
    pub comparable_steps: u64,
    /// In those, the distinct results that it computed.
    pub chances: u64,
    /// Those of them that it had computed in the step before too.
    pub unchanged: u64,
}

/// How a site's results behave over the passes of one loop around it.
#[derive(Clone, Copy, Default)]
pub(super) struct Passes {
    /// The calls that repeat one from an earlier pass of this loop, and of no loop inside it.
    pub repeats: u64,
    /// The new results that came after such a repeat, in the same entry into the loop.
    pub changes: u64,
    /// The latest entry in which there was a repeat.
    repeated_in: Option<u64>,
}

/// [`Passes`] for each loop around a site, outermost first.
#[derive(Default)]
pub(super) struct Loops(pub Vec<Passes>);

impl Loops {
    pub fn repeated(&mut self, level: usize, entries: &Entries) {
        if self.0.len() <= level {
            self.0.resize(level + 1, Passes::default());
        }
        self.0[level].repeats += 1;
        self.0[level].repeated_in = entries.get(level).copied();
    }

    pub fn changed(&mut self, entries: &Entries) {
        for (passes, &entry) in self.0.iter_mut().zip(entries.iter()) {
            passes.changes += u64::from(passes.repeated_in == Some(entry));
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

/// Counts the stretches in which something happened.
#[derive(Clone, Copy, Default)]
pub(super) struct Occasions {
    pub count: u64,
    pub latest: u64,
}

impl Occasions {
    /// Whether this is the first time in `stretch`.
    pub fn note(&mut self, stretch: u64) -> bool {
        let first = self.latest != stretch;
        *self = Self { count: self.count + u64::from(first), latest: stretch };
        first
    }
}

pub(super) struct SiteState {
    pub index: SiteIndex,
    pub stack: StackId,
    pub op: NameId,
    pub scope: Option<NameId>,
    /// Its innermost frame outside the framework.
    pub location: Location,
    pub levels: Arc<[Level]>,
    pub deliberate: bool,

    pub tallies: [Tally; 3],
    pub ran: Occasions,
    /// Whether it ran in the step before the one in which it last ran.
    pub comparable: bool,
    /// Its loops, counting repeats within a step only.
    pub within: Loops,
    /// Its loops, counting repeats of the step before only.
    pub across: Loops,
    /// The site whose result it last repeated, when that was not its own.
    pub original: Option<SiteIndex>,
    /// What its last redundant call read.
    pub reads: SmallVec<[(Source, Arc<Tensor>); 3]>,

    pub repeated: Occasions,
    pub confirmed: Occasions,
    pub doubtful: bool,
    pub refuted: bool,
    /// Whether a result of its was written to or handed out after its step had been settled.
    pub changed_later: bool,
}

impl SiteState {
    pub fn new(
        index: SiteIndex,
        op: &Op,
        stack: StackId,
        location: Location,
        levels: Arc<[Level]>,
    ) -> Self {
        Self {
            index,
            stack,
            op: op.name,
            scope: op.scope,
            location,
            levels,
            deliberate: op.flags.contains(OpFlags::DELIBERATE),
            tallies: Default::default(),
            ran: Occasions::default(),
            comparable: false,
            within: Loops::default(),
            across: Loops::default(),
            original: None,
            reads: SmallVec::new(),
            repeated: Occasions::default(),
            confirmed: Occasions::default(),
            doubtful: false,
            refuted: false,
            changed_later: false,
        }
    }

    pub fn tally(&self, part: Part) -> &Tally {
        &self.tallies[part as usize]
    }

    /// What `rule` counts as waste here.
    pub fn cost(&self, part: Part, rule: Rule) -> Cost {
        let mut cost = self.tally(part).within;
        if rule == Rule::StepInvariant {
            cost.add(self.tally(part).across);
        }
        cost
    }

    /// The sites whose results it reads.
    pub fn upstream(&self) -> impl Iterator<Item = SiteIndex> {
        self.reads.iter().filter_map(|(source, _)| match source {
            Source::Site(site) => Some(*site),
            _ => None,
        })
    }
}
