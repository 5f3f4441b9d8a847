//! The rule `repeated-load`: an unchanged file or resource that is loaded again.
//!
//! Each process keeps its [`Loads`], and the rule is judged over all of them together.

mod advice;
mod loads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dltop_trace::Role;

pub(crate) use loads::{Loaded, Loads};

use super::{Page, tally};
use crate::{Finding, ProcessSummary, Remedy, Rule, Site};
use loads::Tally;

pub(super) const PAGE: Page = Page {
    name: "repeated-load",
    about: "An unchanged file or resource is loaded again.",
    fires: "One line reads most of the same unchanged file three times or more: for each item, in \
            each step, in each epoch's new workers, or in workers after their parent. On the runtime, also on a resource that is \
            loaded twice, or warmed up in a process that never uses it.",
    quiet: "A file that has been rewritten. A line that goes through many files, as samples are \
            read once an epoch. A file that stays open while the program goes on. Imports. One load in each \
            rank or lasting worker. Files that native code opens are not seen.",
    saving: "The measured time from each needless opening to its closing, so parsing that comes \
             later is left out. For workers, no more than the steps wait for their batches.",
    before: "def __getitem__(self, index):\n    vocabulary = json.load(open(self.path))",
    after: "def __init__(self, path):\n    self.vocabulary = json.load(open(path))",
};

const LEAST_LOADS: u64 = 3;
/// A line that reads more files than this reads samples.
const MOST_RESOURCES: usize = 3;
/// Or it reads shards, if it comes back to the same one this many times in a row.
const LEAST_RUN: u64 = 4;

/// A process, as this rule sees it.
pub(crate) struct Loader<'a> {
    pub process: &'a ProcessSummary,
    pub loaded: &'a [Loaded],
    /// When its recording began and ended, in nanoseconds since 1970.
    pub life: (u64, u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// A process loads it again.
    Again,
    /// Workers load what the workers before them had loaded.
    NewWorkers,
    /// Workers load what their parent has loaded at the same line.
    AfterParent,
    /// A process warms it up and never uses it.
    Unused,
}

/// The needless loads of one kind at one line.
struct Waste<'a> {
    loaded: &'a Loaded,
    /// The costliest file, and what it cost.
    file: (&'a Arc<str>, u64),
    kept_bytes: u64,
    loads: u64,
    bytes: u64,
    paid_ns: u64,
    measured_ns: u64,
    files: BTreeSet<&'a Arc<str>>,
    absorbed_ns: u64,
    /// How many workers did that side by side, or none if a main process did.
    workers: usize,
    pids: Vec<u32>,
}

type Instance<'a> = (&'a Loader<'a>, &'a Loaded, &'a Tally);

/// The findings of one rank's processes, measured against the one that runs its steps.
pub(crate) fn findings(loaders: &[Loader<'_>], lead: &ProcessSummary) -> Vec<Finding> {
    let mut by_line = BTreeMap::<_, (bool, BTreeMap<&Arc<str>, Vec<Instance<'_>>>)>::new();
    let mut in_parents = BTreeSet::new();
    for loader in loaders {
        for loaded in loader.loaded {
            let path = loaded.path();
            let read = loaded
                .files
                .iter()
                .filter(|(_, tally)| loader.process.role == Role::Main && !tally.is_resource);
            in_parents.extend(read.map(|(file, tally)| (path[0], file, tally.version)));
            let (reads_samples, files) = by_line.entry(path).or_default();
            *reads_samples |= loaded.reads_samples;
            loaded.files.iter().for_each(|(file, tally)| {
                files.entry(file).or_default().push((loader, loaded, tally));
            });
        }
    }
    let mut wastes = BTreeMap::<_, Waste<'_>>::new();
    for (path, (reads_samples, files)) in by_line {
        let reads_samples = reads_samples || files.len() > MOST_RESOURCES;
        for (file, instances) in files {
            let version = instances[0].2.version;
            if instances.iter().any(|(_, _, tally)| {
                tally.has_changed || tally.loads > 0 && tally.version != version
            }) {
                continue;
            }
            for (index, &(loader, loaded, tally)) in instances.iter().enumerate() {
                let follows_parent = !reads_samples
                    && loader.process.role.is_worker()
                    && in_parents.contains(&(path[0], file, version));
                let after_parent = follows_parent.then_some((Kind::AfterParent, tally.loads));
                let Some((kind, loads)) = after_parent
                    .filter(|_| tally.loads < LEAST_LOADS)
                    .or(needless(&instances, index, reads_samples))
                else {
                    continue;
                };
                let part = loads as f64 / tally.loads.max(1) as f64;
                let paid_ns = tally::part_of(tally.duration_ns, part);
                let loads = loads + tally::part_of(tally.folded_loads, part);
                let new = Waste {
                    loaded,
                    file: (file, 0),
                    kept_bytes: 0,
                    loads: 0,
                    bytes: 0,
                    paid_ns: 0,
                    measured_ns: 0,
                    files: BTreeSet::new(),
                    absorbed_ns: 0,
                    workers: 0,
                    pids: Vec::new(),
                };
                let waste = wastes.entry((kind, path[0])).or_insert(new);
                if paid_ns >= waste.file.1 {
                    (waste.file, waste.loaded) = ((file, paid_ns), loaded);
                }
                waste.kept_bytes = waste.kept_bytes.max(tally.bytes);
                waste.files.insert(file);
                waste.measured_ns =
                    waste.measured_ns.saturating_add(tally.measured_ns.min(paid_ns));
                waste.loads += loads + tally.shared;
                waste.bytes = waste.bytes.saturating_add(tally.bytes.saturating_mul(loads));
                waste.paid_ns = waste.paid_ns.saturating_add(paid_ns);
                waste.absorbed_ns = waste.absorbed_ns.saturating_add(tally.shared_ns);
                if loader.process.role.is_worker() {
                    waste.workers = waste
                        .workers
                        .max(instances.iter().filter(|(other, ..)| overlap(loader, other)).count());
                }
                waste.pids.push(loader.process.pid);
            }
        }
    }
    wastes.into_iter().map(|((kind, _), waste)| finding(kind, waste, lead)).collect()
}

fn overlap(a: &Loader<'_>, b: &Loader<'_>) -> bool {
    a.process.role == b.process.role && a.life.0 <= b.life.1 && b.life.0 <= a.life.1
}

/// Why some of one process's loads of a file were needless, and how many.
fn needless(instances: &[Instance<'_>], index: usize, reads_samples: bool) -> Option<(Kind, u64)> {
    let (loader, _, tally) = instances[index];
    let is_worker = |loader: &Loader<'_>| loader.process.role.is_worker();
    let had_forerunner =
        || instances.iter().any(|(other, ..)| is_worker(other) && other.life.1 < loader.life.0);
    let least = if tally.is_resource { 2 } else { LEAST_LOADS };
    match tally.loads {
        _ if reads_samples => {
            (tally.in_a_row >= LEAST_RUN).then_some((Kind::Again, tally.in_a_row))
        }
        loads if tally.is_unused => Some((Kind::Unused, loads)),
        loads if loads >= least || tally.shared > 0 => Some((Kind::Again, loads.saturating_sub(1))),
        loads if is_worker(loader) && had_forerunner() => Some((Kind::NewWorkers, loads)),
        _ => None,
    }
}

fn finding(kind: Kind, mut waste: Waste<'_>, lead: &ProcessSummary) -> Finding {
    let (loaded, whole) = (waste.loaded, &lead.whole);
    let per_step = |total: u64| total as f64 / lead.captured_steps().max(1) as f64;
    let mut paid_ns = waste.paid_ns / waste.workers.max(1) as u64;
    if waste.workers > 0 && whole.input_ns > 0 {
        paid_ns = paid_ns.min(whole.input_ns);
    }
    // Steps are measured after their warm-up, so the loads inside them are too.
    let paid =
        if waste.measured_ns > 0 { lead.per_step(waste.measured_ns) } else { per_step(paid_ns) };
    let (loads, time) = (per_step(waste.loads), paid + per_step(waste.absorbed_ns));
    let is_inside = loaded.is_in_a_step || waste.workers > 0 || lead.steps == 0;
    let step_ns = lead.per_step(lead.measured.duration_ns)
        + if is_inside { per_step(waste.absorbed_ns) } else { time };
    let place = loaded.stack[loaded.stack.len() - 1].clone();
    let site =
        Site { place, op: "load".into(), calls: loads, redundant: loads, most_redundant_ops: 1 };
    waste.pids.sort_unstable();
    waste.pids.dedup();
    let in_parent = waste.workers == 0 && kind == Kind::Again && !loaded.reads_samples;
    let the_loop = loaded.the_loop.clone().filter(|_| in_parent);
    let mut finding = Finding {
        remedy: the_loop.clone().map_or(Remedy::Keep, Remedy::Hoist),
        pids: waste.pids.clone(),
        share: (time / step_ns.max(1.0)).min(1.0),
        paid_ns: paid,
        absorbed_ns: per_step(waste.absorbed_ns),
        redundant_ops: loads,
        redundant_bytes: per_step(waste.bytes),
        kept_bytes: waste.kept_bytes as f64,
        is_in_input: loaded.is_in_input || waste.workers > 0,
        ..Finding::new(Rule::RepeatedLoad, vec![site], loaded.stack.clone(), lead.pid)
    };
    finding.evidence.steps = lead.captured_steps();
    finding.advice = advice::on(kind, &finding, &waste);
    finding
}
