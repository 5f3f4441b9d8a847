//! What a rule declares about itself. Code outside the rule's file asks for these properties, and
//! never for a rule by its name.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use dltop_frameworks::Optimization;
use dltop_trace::Capabilities;

use crate::device::Spent;

/// A kind of waste, or a kind of fault. Rules are compared by name.
#[derive(Clone, Copy)]
pub struct Rule(pub(super) &'static Spec);

/// What `dltop explain` and `docs/rules.md` say of a rule.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Page {
    /// Its name in reports.
    pub name: &'static str,
    /// What it finds, in one sentence.
    pub about: &'static str,
    /// How much of a run it needs: `Four steps`.
    pub needs: &'static str,
    /// When it fires.
    pub fires: &'static str,
    /// When it stays quiet.
    pub quiet: &'static str,
    /// How its saving is calculated.
    pub saving: &'static str,
    /// Code that has the waste.
    pub before: &'static str,
    /// The same code without it.
    pub after: &'static str,
}

bitflags::bitflags! {
    /// What a rule needs of a run. Without that, the rule's silence proves nothing.
    #[derive(Clone, Copy, Debug)]
    pub struct Needs: u8 {
        /// The model's ops, with each step compared whole.
        const OPS = 1;
        /// Times. A faster or slower machine can make its findings come and go.
        const CLOCK = 1 << 1;
        /// Three steps in a row: see [`shows_invariants`](crate::ProcessSummary::shows_invariants).
        const CONSECUTIVE_STEPS = 1 << 2;
        /// The statistics of tensors, which `--watch nan` records.
        const STATISTICS = 1 << 3;
        /// The start of the run. Its findings are dropped from a trace that lacks that.
        const START_OF_RUN = 1 << 4;
        /// An error in the program. A run that has none says nothing of the rule.
        const A_FAILURE = 1 << 7;
    }
}

/// What a rule's findings are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Category {
    /// Ops that compute what an earlier op has computed.
    Repeats,
    /// Ops whose results nothing reads.
    DeadResults,
    OtherWaste,
    /// Where time goes. It may all be needed, so it is not counted as avoidable.
    Time,
    /// The program is wrong. The finding has no cost, and ranks first.
    Fault,
}

/// The properties of a rule. The methods of [`Rule`] describe them.
pub(super) struct Spec {
    pub page: Page,
    pub category: Category,
    pub needs: Needs,
    pub needs_of_imports: Option<Capabilities>,
    pub absorber: Option<Optimization>,
    pub subject: &'static str,
    pub counts_calls: bool,
    pub spent: Spent,
}

impl Spec {
    /// A rule that counts wasted ops, and that no other tool's trace can rule out.
    pub const fn new(page: Page) -> Self {
        Self {
            page,
            category: Category::OtherWaste,
            needs: Needs::OPS,
            needs_of_imports: None,
            absorber: None,
            subject: "op",
            counts_calls: true,
            spent: Spent::InOps,
        }
    }

    /// A rule that reads samples of Python's stacks.
    pub const fn sampled(page: Page, subject: &'static str) -> Self {
        Self {
            needs: Needs::CLOCK,
            subject,
            counts_calls: false,
            spent: Spent::AtLines,
            ..Self::new(page)
        }
    }
}

impl Rule {
    /// Every rule, in the order of the registry.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        super::RULES.iter().copied().flatten().copied()
    }

    /// Its page.
    pub fn page(self) -> &'static Page {
        &self.0.page
    }

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        self.0.page.name
    }

    /// Whether its findings are made of redundant ops.
    pub fn finds_repeats(self) -> bool {
        self.0.category == Category::Repeats
    }

    /// Whether its findings are made of ops whose results nothing reads.
    pub fn finds_dead_results(self) -> bool {
        self.0.category == Category::DeadResults
    }

    /// Whether its findings are faults, which have no cost and rank first.
    pub fn is_fault(self) -> bool {
        self.0.category == Category::Fault
    }

    /// Whether the time of its findings is time that need not be spent.
    pub fn claims_a_saving(self) -> bool {
        self.0.category != Category::Time
    }

    /// Whether it needs this of a run.
    pub fn needs(self, needs: Needs) -> bool {
        self.0.needs.contains(needs)
    }

    /// What another tool's trace must show to rule its findings out. `None` if no such trace can.
    pub fn needs_of_imports(self) -> Option<Capabilities> {
        self.0.needs_of_imports
    }

    /// The optimisation of the runtime that absorbs this kind of waste.
    pub fn absorber(self) -> Option<Optimization> {
        self.0.absorber
    }

    /// The noun for what it finds: `op`, `load`, `NaN`.
    pub fn subject(self) -> &'static str {
        self.0.subject
    }

    /// Where its findings' time is spent, which decides how much of it a GPU hides.
    pub(crate) fn spent(self) -> Spent {
        self.0.spent
    }

    /// Whether a finding's cost includes a count of its subject.
    pub fn counts_calls(self) -> bool {
        self.0.counts_calls
    }
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Rule {}

impl PartialOrd for Rule {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Rule {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name().cmp(other.name())
    }
}

impl Hash for Rule {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
