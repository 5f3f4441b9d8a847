//! What the analysis has to say about one cause of waste.

use std::fmt;
use std::sync::Arc;

use dltop_trace::Owner;

use crate::graph::SiteKey;
use crate::{NanOrigin, Rule};

/// Findings that save less of a step than this are shown only on request.
const WORTH_SHOWING: f64 = 0.01;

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

    /// Whether it is a library's line that only passes a call on, as a decorator's does.
    pub fn only_forwards(&self) -> bool {
        self.owner == Owner::Library
            && self.text().is_some_and(|it| it.ends_with("*args, **kwargs)"))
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
    /// The innermost frame outside the framework, or the call that leads to it if other callers
    /// need that line as it is.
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

impl Site {
    /// A line that causes the waste with one call, and does none of the work itself.
    pub(crate) fn of_cause(place: Place, op: &str) -> Self {
        Self { place, op: op.into(), calls: 1.0, redundant: 1.0, most_redundant_ops: 1 }
    }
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
    /// Its lines have to be written another way, with the loop that makes them costly, if one does.
    Rewrite(Option<Place>),
}

/// A finding in words.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Advice {
    /// What happens, in one clause.
    pub title: String,
    /// What to say at the first site.
    pub label: String,
    /// What to do, in one sentence.
    pub suggestion: String,
    /// What to do, in a few words.
    pub hint: String,
    /// Other lines that explain it, with what to say at each.
    pub marks: Vec<(Place, String)>,
    /// What it rests on and assumes, each under a heading of one word.
    pub notes: Vec<(&'static str, String)>,
    /// The part of the runtime that absorbs this kind of waste: `the operation cache`.
    pub absorber: &'static str,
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    /// What its figures are per: `step`, or `worker` for the whole life of one that has no steps.
    pub period: &'static str,
    /// How many results of the first site the remedy keeps.
    pub results: f64,
    /// Whether the call at the first site does other work too, which does not repeat.
    pub is_part_of_a_call: bool,
    /// Its share of all measured steps, from 0 to 1, were the runtime to absorb nothing.
    pub share: f64,
    /// For waste of memory, its share of what a step holds or takes, from 0 to 1.
    pub memory_share: f64,
    /// The time that it costs.
    pub paid_ns: f64,
    /// The time that it would also cost without the runtime's optimisations.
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
    /// For a NaN, which is a fault and has no cost, where it began.
    pub nan: Option<Arc<NanOrigin>>,
    /// All that in words.
    pub advice: Advice,
    /// Whether its time is part of the wait for a batch.
    pub(crate) is_in_input: bool,
    /// By what factor one stalled step has shrunk `share`.
    pub(crate) dilution: f64,
    /// Its ops and their stacks in the first of its processes, in order.
    pub(crate) keys: Vec<SiteKey>,
}

impl Finding {
    /// A finding that costs nothing and says nothing yet.
    pub(crate) fn new(rule: Rule, sites: Vec<Site>, stack: Vec<Place>, pid: u32) -> Self {
        let user_site = stack.iter().rfind(|place| place.owner == Owner::User).cloned();
        Self {
            rule,
            remedy: Remedy::Rewrite(None),
            sites,
            user_sites: user_site.iter().cloned().collect(),
            user_site,
            stack,
            scope: None,
            pids: vec![pid],
            step_loop: 0,
            results: 0.0,
            is_part_of_a_call: false,
            share: 0.0,
            memory_share: 0.0,
            paid_ns: 0.0,
            absorbed_ns: 0.0,
            includes_backward: false,
            redundant_ops: 0.0,
            redundant_bytes: 0.0,
            kept_bytes: 0.0,
            reads: Vec::new(),
            evidence: Evidence::default(),
            nan: None,
            advice: Advice::default(),
            is_in_input: false,
            period: "step",
            dilution: 1.0,
            keys: Vec::new(),
        }
    }

    /// What happens, in one clause.
    pub fn title(&self) -> String {
        self.advice.title.clone()
    }

    /// What to do, in one sentence.
    pub fn suggestion(&self) -> String {
        self.advice.suggestion.clone()
    }

    /// What to do, in a few words.
    pub fn hint(&self) -> String {
        self.advice.hint.clone()
    }

    /// What it ranks by: its share of the time or of the memory, whichever is greater. A NaN
    /// spoils the whole run.
    pub fn weight(&self) -> f64 {
        if self.nan.is_some() { 1.0 } else { self.share.max(self.memory_share) }
    }

    /// Its costliest line.
    pub fn site(&self) -> &Site {
        &self.sites[0]
    }

    /// The loop to take it out of.
    pub fn the_loop(&self) -> Option<&Place> {
        match &self.remedy {
            Remedy::Hoist(place) | Remedy::KeepUntilChanged(place) => Some(place),
            Remedy::Rewrite(place) => place.as_ref(),
            _ => None,
        }
    }

    /// Whether both have one rule and a line in common, as one cause has at two moments of a run,
    /// or in two of its processes.
    pub fn is_like(&self, other: &Self) -> bool {
        self.rule == other.rule
            && self.sites.iter().any(|site| site.place.same_line(&other.site().place))
    }

    /// Whether the program recomputes on purpose.
    pub fn is_deliberate(&self) -> bool {
        matches!(self.remedy, Remedy::Deliberate)
    }

    /// Whether it is large enough to be shown without being asked for. One stall does not hide it.
    pub fn is_worth_showing(&self) -> bool {
        self.weight().max(self.share * self.dilution) >= WORTH_SHOWING
    }

    /// Whether the runtime absorbs most of it.
    pub fn is_absorbed(&self) -> bool {
        self.absorbed_ns > self.paid_ns
    }

    /// Names a place for a reader who is looking at the first site.
    pub(crate) fn near(&self, place: &Place) -> String {
        // In a trace with no Python frames, `<node>:38` is no line.
        if place.file == self.site().place.file && !place.file.starts_with('<') {
            format!("line {}", place.line)
        } else {
            place.to_string()
        }
    }

    /// Takes `part` of its time away, which another finding has or which no step would gain.
    pub(crate) fn reduce(&mut self, part: f64) {
        let left = (1.0 - part).clamp(0.0, 1.0);
        (self.share, self.paid_ns) = (self.share * left, self.paid_ns * left);
    }
}
