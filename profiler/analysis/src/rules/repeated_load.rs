//! The rule `repeated-load`: an unchanged file or resource that is loaded again.
//!
//! Each process keeps its [`Loads`], and the rule is judged over all of them together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dltop_trace::{Load, LoadCause, NameId, Owner, Phase, Role, StackId};

use super::{Page, tally};
use crate::definitions::Definitions;
use crate::timeline::Part;
use crate::{Advice, Finding, Place, ProcessSummary, Remedy, Rule, Site, text};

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

#[derive(Clone, Copy, Default)]
struct Tally {
    version: u64,
    has_changed: bool,
    loads: u64,
    /// The loads that came straight after one of the same file.
    in_a_row: u64,
    duration_ns: u64,
    /// The part of that which fell in steps after the warm-up.
    measured_ns: u64,
    bytes: u64,
    /// The loads that the runtime spared, and what they would have taken.
    shared: u64,
    shared_ns: u64,
    is_resource: bool,
    is_unused: bool,
}

#[derive(Default)]
struct AtStack {
    by_resource: BTreeMap<NameId, Tally>,
    last: Option<NameId>,
    is_in_a_step: bool,
    is_in_input: bool,
    the_loop: Option<Place>,
}

/// The loads of one process.
#[derive(Default)]
pub(crate) struct Loads(BTreeMap<StackId, AtStack>);

/// What one process loaded at one stack, in terms that hold in any other.
#[derive(Clone)]
pub(crate) struct Loaded {
    stack: Vec<Place>,
    the_loop: Option<Place>,
    is_in_a_step: bool,
    is_in_input: bool,
    files: Vec<(Arc<str>, Tally)>,
    reads_samples: bool,
}

/// A process, as this rule sees it.
pub(crate) struct Loader<'a> {
    pub process: &'a ProcessSummary,
    pub loaded: &'a [Loaded],
    /// When its recording began and ended, in nanoseconds since 1970.
    pub life: (u64, u64),
}

impl Loads {
    pub fn add(&mut self, load: &Load, part: Part, definitions: &mut Definitions) {
        let Some((stack, at)) =
            load.stack.and_then(|stack| Some((stack, tally::entry(&mut self.0, stack)?)))
        else {
            return;
        };
        if at.last.is_none() {
            at.the_loop =
                definitions.levels(stack).first().map(|level| definitions.loop_place(level));
        }
        (at.is_in_a_step, at.is_in_input) =
            (part != Part::OutsideSteps, load.phase == Phase::Input);
        let follows_itself = at.last.replace(load.resource) == Some(load.resource);
        let Some(tally) = tally::entry(&mut at.by_resource, load.resource) else { return };
        tally.is_resource = load.cause != LoadCause::Read;
        if load.cause == LoadCause::Shared {
            (tally.shared, tally.shared_ns) =
                (tally.shared + 1, tally.shared_ns.saturating_add(load.duration_ns));
            return;
        }
        tally.has_changed |= tally.loads > 0 && tally.version != load.version;
        (tally.version, tally.bytes, tally.is_unused) =
            (load.version, load.bytes, load.cause == LoadCause::WarmUp);
        tally.loads += 1;
        if part == Part::LaterSteps {
            tally.measured_ns = tally.measured_ns.saturating_add(load.duration_ns);
        }
        tally.in_a_row += u64::from(follows_itself);
        tally.duration_ns = tally.duration_ns.saturating_add(load.duration_ns);
    }

    pub fn used(&mut self, resource: NameId) {
        let tallies = self.0.values_mut().filter_map(|at| at.by_resource.get_mut(&resource));
        tallies.for_each(|tally| tally.is_unused = false);
    }

    pub fn list(&self, definitions: &Definitions) -> Vec<Loaded> {
        let describe = |(&stack, at): (&StackId, &AtStack)| {
            let reads_samples = at.by_resource.len() > MOST_RESOURCES;
            let files = at
                .by_resource
                .iter()
                .filter(|(_, tally)| !reads_samples || tally.in_a_row >= LEAST_RUN);
            Loaded {
                stack: definitions.own_places(stack),
                the_loop: at.the_loop.clone(),
                is_in_a_step: at.is_in_a_step,
                is_in_input: at.is_in_input,
                files: files.map(|(&name, &tally)| (definitions.name(name), tally)).collect(),
                reads_samples,
            }
        };
        self.0.iter().map(describe).filter(|loaded| !loaded.stack.is_empty()).collect()
    }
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
            // A forked worker's outer frames are its parent's, which differ by epoch. So the path ends
            // at the caller of the user's line.
            let own = loaded.stack.iter().rev().position(|at| at.owner == Owner::User).unwrap_or(0);
            let path: Vec<_> =
                loaded.stack.iter().rev().skip(own).take(2).map(|at| (&at.file, at.line)).collect();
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
                    && loader.process.role == Role::Worker
                    && in_parents.contains(&(path[0], file, version));
                let after_parent = follows_parent.then_some((Kind::AfterParent, tally.loads));
                let Some((kind, loads)) = after_parent
                    .filter(|_| tally.loads < LEAST_LOADS)
                    .or(needless(&instances, index, reads_samples))
                else {
                    continue;
                };
                let paid_ns =
                    tally::part_of(tally.duration_ns, loads as f64 / tally.loads.max(1) as f64);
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
                if loader.process.role == Role::Worker {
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
    let is_worker = |loader: &Loader<'_>| loader.process.role == Role::Worker;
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
    finding.advice = advice(kind, &finding, &waste);
    finding
}

fn advice(kind: Kind, finding: &Finding, waste: &Waste<'_>) -> Advice {
    let &Waste { file: (file, _), loads, loaded, .. } = waste;
    let is_resource = loaded.files.iter().any(|(_, tally)| tally.is_resource);
    let (name, times) = (file.rsplit('/').next().unwrap_or(file), text::times(loads as f64));
    let mut assumes =
        "the program does not change what it has loaded, and need not notice a change to the file";
    let (title, suggestion, hint) = match kind {
        Kind::Unused => (
            format!("`{name}` is warmed up in a process that never uses it"),
            "let it load on first use (`warm-up` in DLTOP_OPTIMIZE), so that only the workers do"
                .to_owned(),
            "load it on first use",
        ),
        Kind::AfterParent => (
            format!("workers load `{name}` again after their parent, {times} so far"),
            "let the workers keep the parent's copy; or, if the parent never uses it, load it in lasting workers alone".to_owned(),
            "load it in one place",
        ),
        Kind::NewWorkers => {
            assumes = "the dataset needs nothing new from the parent between epochs: lasting workers keep their first copy of it";
            let remedy = match is_resource {
                true => "keep the workers from one epoch to the next",
                false => {
                    "pass `persistent_workers=True` to the DataLoader, or load it in the parent before the workers are forked"
                }
            };
            (
                format!("each epoch's new workers load `{name}` again, {times} so far"),
                remedy.to_owned(),
                "keep the workers",
            )
        }
        Kind::Again => {
            let remedy = match finding.the_loop() {
                _ if finding.is_absorbed() => {
                    "nothing, while warm-up once is on: all threads share one copy".to_owned()
                }
                _ if is_resource => {
                    "share one copy in the process (`warm-up` in DLTOP_OPTIMIZE)".to_owned()
                }
                _ if loaded.reads_samples => {
                    "keep the last file that was loaded, and load only when another is wanted"
                        .to_owned()
                }
                _ if finding.is_in_input => {
                    "load it once, when the dataset is made or on first use, and keep it".to_owned()
                }
                Some(above) => format!("load it once, above {}, and keep it", finding.near(above)),
                None => "load it once, and keep it".to_owned(),
            };
            let others = text::plural(waste.files.len() as u64 - 1, "other file");
            let subject = if waste.files.len() > 1 { format!("`{name}` and {others} are") } else { format!("`{name}` is") };
            (format!("{subject} loaded again, unchanged, {times}"), remedy, "load it once")
        }
    };
    let evidence = if is_resource {
        "its recipe was the same each time"
    } else {
        "its size, inode and time of change were the same each time"
    };
    Advice {
        title,
        label: if finding.kept_bytes > 0.0 {
            format!("loads {}", text::bytes(finding.kept_bytes))
        } else {
            "loads it".to_owned()
        },
        suggestion,
        hint: hint.to_owned(),
        marks: finding
            .the_loop()
            .iter()
            .map(|&at| (at.clone(), "it never changes in this loop".to_owned()))
            .collect(),
        notes: vec![
            (
                "reads",
                waste.files.iter().take(8).map(|file| &***file).collect::<Vec<_>>().join("; "),
            ),
            ("evidence", evidence.to_owned()),
            ("assumes", assumes.to_owned()),
        ],
        absorber: "warm-up once",
    }
}
