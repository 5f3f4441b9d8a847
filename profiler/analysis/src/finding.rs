//! What the analysis has to say about one cause of waste.

use std::fmt;
use std::sync::Arc;

use dltop_trace::Owner;

/// Findings that save less of a step than this are shown only on request.
const WORTH_SHOWING: f64 = 0.01;

/// A kind of waste.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// One result is computed several times within a step.
    RepeatedOp,
    /// One result is computed anew in every step.
    StepInvariant,
}

impl Rule {
    /// Every rule.
    pub const ALL: &[Self] = &[Self::RepeatedOp, Self::StepInvariant];

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::RepeatedOp => "repeated-op",
            Self::StepInvariant => "step-invariant",
        }
    }

    /// What it finds, in one sentence.
    pub fn about(self) -> &'static str {
        match self {
            Self::RepeatedOp => "One result is computed several times within a step.",
            Self::StepInvariant => "One result is computed anew in every step.",
        }
    }
}

/// A line of a program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Place {
    /// The path of the file, as the program knew it.
    pub file: Arc<str>,
    /// The line, from 1.
    pub line: u32,
    /// The byte in that line at which the expression starts, from 1; 0 when unknown.
    pub column: u32,
    /// The byte in that line just past the expression; 0 when unknown.
    pub end_column: u32,
    /// The function around it, where known.
    pub function: Option<Arc<str>>,
    /// Whose code it is.
    pub owner: Owner,
    /// The text of the file, if the trace holds it.
    pub source: Option<Arc<str>>,
}

impl Place {
    /// The last part of the path.
    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }

    /// Whether both are on one line of one file.
    pub fn same_line(&self, other: &Self) -> bool {
        self.line == other.line && self.file == other.file
    }

    /// The text of the line.
    pub fn text(&self) -> Option<&str> {
        self.source.as_deref()?.lines().nth(self.line.checked_sub(1)? as usize)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.file_name(), self.line)
    }
}

/// A line that does redundant work.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Site {
    /// The innermost frame outside the framework.
    pub place: Place,
    /// Its costliest op, without the namespace.
    pub op: Arc<str>,
    /// How often it calls that op, in a step that runs it.
    pub calls: f64,
    /// How many of those calls are redundant.
    pub redundant: f64,
    /// The most redundant ops, of all kinds, that it has had in a step.
    pub most_redundant_ops: u64,
}

/// What would remove the waste.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Remedy {
    /// Nothing that it reads changes in this loop, so it can move above it.
    Hoist(Place),
    /// What it reads seldom changes in this loop, so its result can be kept until then.
    KeepUntilChanged(Place),
    /// Two callers compute it, the second needlessly.
    Share {
        /// Where the first caller's path parts from the second's.
        first: Place,
        /// Where the second's parts from the first's.
        second: Place,
    },
    /// It repeats, in no loop that can be named.
    Keep,
    /// It recomputes on purpose, to save memory.
    Deliberate,
}

/// A tensor that the redundant work starts from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Read {
    /// Its type: `f32[32, 128]`.
    pub tensor: Arc<str>,
    /// Where it comes from.
    pub origin: Origin,
}

/// Where a [`Read`] comes from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Origin {
    /// This line computes it in the same step.
    Line(Place),
    /// The optimiser writes it between steps.
    Optimizer,
    /// No op of this step or the last made it.
    Earlier,
}

/// Why the results are known to be equal. Lineage always says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Evidence {
    /// The steps in which the work was redundant.
    pub steps: u64,
    /// The steps in which bytes were compared too. They never differed.
    pub confirmed_steps: u64,
    /// Whether no write can go unseen, so that lineage is proof.
    pub lineage_is_proof: bool,
}

/// One cause of waste. Its amounts are means over the measured steps of its step loop.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of waste.
    pub rule: Rule,
    /// What would remove it.
    pub remedy: Remedy,
    /// Its lines, the costliest first. There is at least one.
    pub sites: Vec<Site>,
    /// The innermost line of the user's own code on the way to the first site.
    pub user_site: Option<Place>,
    /// Every such line, on the way to any of its sites.
    pub user_sites: Vec<Place>,
    /// The frames outside the framework on the way to the first site, outermost first.
    pub stack: Vec<Place>,
    /// The module or span in which the first site ran.
    pub scope: Option<Arc<str>>,
    /// The processes that it was seen in. The figures are those of the worst.
    pub pids: Vec<u32>,
    /// Which of its process's [`step_loops`](crate::ProcessSummary::step_loops) it is worst in.
    pub step_loop: usize,
    /// How many results of the first site the remedy keeps.
    pub results: f64,
    /// Whether the first site calls into the framework for other work too, which does not repeat.
    pub is_part_of_a_call: bool,
    /// Its share of all measured steps, from 0 to 1, were the cache to absorb nothing.
    pub share: f64,
    /// The time that it costs.
    pub paid_ns: f64,
    /// The time that it would also cost without the operation cache.
    pub absorbed_ns: f64,
    /// Whether those times include a backward pass.
    pub includes_backward: bool,
    /// The redundant ops.
    pub redundant_ops: f64,
    /// The size of their results.
    pub redundant_bytes: f64,
    /// About how much memory the remedy keeps alive.
    pub kept_bytes: f64,
    /// What it starts from.
    pub reads: Vec<Read>,
    /// Why it is known to be waste.
    pub evidence: Evidence,
}

impl Finding {
    /// Its costliest line.
    pub fn site(&self) -> &Site {
        &self.sites[0]
    }

    /// The loop to take it out of.
    pub fn the_loop(&self) -> Option<&Place> {
        match &self.remedy {
            Remedy::Hoist(place) | Remedy::KeepUntilChanged(place) => Some(place),
            _ => None,
        }
    }

    /// Whether the program recomputes on purpose.
    pub fn is_deliberate(&self) -> bool {
        matches!(self.remedy, Remedy::Deliberate)
    }

    /// Whether it is large enough to be shown without being asked for.
    pub fn is_worth_showing(&self) -> bool {
        self.share >= WORTH_SHOWING
    }

    /// Whether the operation cache absorbs most of it.
    pub fn is_absorbed(&self) -> bool {
        self.absorbed_ns > self.paid_ns
    }
}
