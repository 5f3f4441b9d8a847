//! Finds the needless loads of one main process and its workers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dltop_frameworks::Optimization;
use dltop_trace::Role;

use super::advice::{Kind, Reloads};
use super::loads::{Loaded, Tally};
use super::{MAX_RESOURCES, MIN_RUN, Process, RULE};
use crate::rules::tally::fraction_of;
use crate::{Evidence, Finding, ProcessSummary, Remedy, Site};

const MIN_LOADS: u64 = 3;
/// The evidence names no more files than this.
const MAX_LISTED_FILES: usize = 8;

/// One process's loads of one file at one stack.
#[derive(Clone, Copy)]
struct Instance<'a> {
    process: &'a Process<'a>,
    loaded: &'a Loaded,
    tally: &'a Tally,
}

/// All loads on one call path.
#[derive(Default)]
struct AtPath<'a> {
    reads_samples: bool,
    by_file: BTreeMap<&'a Arc<str>, Vec<Instance<'a>>>,
}

/// The needless loads of one kind at one line.
#[derive(Default)]
struct Waste<'a> {
    /// The file whose needless loads took longest, and where it was loaded.
    costliest: Option<(&'a Arc<str>, &'a Loaded)>,
    costliest_ns: u64,
    files: BTreeSet<&'a Arc<str>>,
    kept_bytes: u64,
    loads: u64,
    bytes: u64,
    paid_ns: u64,
    measured_ns: u64,
    absorbed_ns: u64,
    /// How many workers loaded side by side, or 0 if a main process loaded.
    workers: usize,
    pids: BTreeSet<u32>,
}

/// The findings of a family of processes, measured against the one that runs its steps.
pub(super) fn findings(family: &[&Process<'_>], lead: &ProcessSummary) -> Vec<Finding> {
    let mut by_path = BTreeMap::<_, AtPath<'_>>::new();
    let mut read_by_parent = BTreeSet::new();
    for &process in family {
        for loaded in process.shared {
            let path = loaded.path();
            let line = path[0];
            let at_path = by_path.entry(path).or_default();
            at_path.reads_samples |= loaded.reads_samples;
            for (file, tally) in &loaded.files {
                at_path.by_file.entry(file).or_default().push(Instance { process, loaded, tally });
                if process.summary.role == Role::Main && !tally.is_resource {
                    read_by_parent.insert((line, file, tally.version));
                }
            }
        }
    }
    let mut wastes = BTreeMap::<_, Waste<'_>>::new();
    for (path, at_path) in by_path {
        let reads_samples = at_path.reads_samples || at_path.by_file.len() > MAX_RESOURCES;
        for (file, instances) in at_path.by_file {
            let version = instances[0].tally.version;
            let differs = |tally: &Tally| tally.loads > 0 && tally.version != version;
            if instances.iter().any(|it| it.tally.has_changed || differs(it.tally)) {
                continue;
            }
            let parent_has_it = read_by_parent.contains(&(path[0], file, version));
            for &instance in &instances {
                let found = needless(instance, &instances, reads_samples, parent_has_it);
                if let Some((kind, loads)) = found {
                    wastes
                        .entry((kind, path[0]))
                        .or_default()
                        .add(file, loads, instance, &instances);
                }
            }
        }
    }
    wastes.into_iter().filter_map(|((kind, _), waste)| finding(kind, waste, lead)).collect()
}

/// Why some of one process's loads of a file were needless, and how many.
fn needless(
    Instance { process, tally, .. }: Instance<'_>,
    all: &[Instance<'_>],
    reads_samples: bool,
    parent_has_it: bool,
) -> Option<(Kind, u64)> {
    let is_worker = process.summary.role.is_worker();
    let is_earlier_worker = |other: &Instance<'_>| {
        other.process.summary.role.is_worker()
            && other.process.ended_unix_ns < process.began_unix_ns
    };
    let min_loads = if tally.is_resource { 2 } else { MIN_LOADS };
    if reads_samples {
        (tally.in_a_row >= MIN_RUN).then_some((Kind::Again, tally.in_a_row))
    } else if is_worker && parent_has_it && tally.loads < MIN_LOADS {
        Some((Kind::AfterParent, tally.loads))
    } else if tally.is_unused {
        Some((Kind::Unused, tally.loads))
    } else if tally.loads >= min_loads || tally.shared > 0 {
        Some((Kind::Again, tally.loads.saturating_sub(1)))
    } else if is_worker && all.iter().any(is_earlier_worker) {
        Some((Kind::NewWorkers, tally.loads))
    } else {
        None
    }
}

impl<'a> Waste<'a> {
    fn add(
        &mut self,
        file: &'a Arc<str>,
        loads: u64,
        instance: Instance<'a>,
        all: &[Instance<'a>],
    ) {
        let Instance { process, loaded, tally } = instance;
        let fraction = loads as f64 / tally.loads.max(1) as f64;
        let paid_ns = fraction_of(tally.duration_ns, fraction);
        let loads = loads + fraction_of(tally.folded_loads, fraction);
        if paid_ns >= self.costliest_ns {
            self.costliest = Some((file, loaded));
            self.costliest_ns = paid_ns;
        }
        self.files.insert(file);
        self.kept_bytes = self.kept_bytes.max(tally.bytes);
        self.loads += loads + tally.shared;
        self.bytes = self.bytes.saturating_add(tally.bytes.saturating_mul(loads));
        self.paid_ns = self.paid_ns.saturating_add(paid_ns);
        self.measured_ns = self.measured_ns.saturating_add(tally.measured_ns.min(paid_ns));
        self.absorbed_ns = self.absorbed_ns.saturating_add(tally.shared_ns);
        if process.summary.role.is_worker() {
            let beside = all.iter().filter(|other| ran_together(process, other.process));
            self.workers = self.workers.max(beside.count());
        }
        self.pids.insert(process.summary.pid);
    }
}

fn ran_together(a: &Process<'_>, b: &Process<'_>) -> bool {
    a.summary.role == b.summary.role
        && a.began_unix_ns <= b.ended_unix_ns
        && b.began_unix_ns <= a.ended_unix_ns
}

fn finding(kind: Kind, waste: Waste<'_>, lead: &ProcessSummary) -> Option<Finding> {
    let (file, loaded) = waste.costliest?;
    let in_workers = waste.workers > 0;
    let per_step = |total: u64| total as f64 / lead.captured_steps.max(1) as f64;
    let mut total_ns = waste.paid_ns / waste.workers.max(1) as u64;
    if in_workers && lead.whole.input_ns > 0 {
        total_ns = total_ns.min(lead.whole.input_ns);
    }
    // Steps are measured after their warm-up, so the loads inside them are too.
    let paid_ns =
        if waste.measured_ns > 0 { lead.per_step(waste.measured_ns) } else { per_step(total_ns) };
    let absorbed_ns = per_step(waste.absorbed_ns);
    let is_inside_steps = loaded.is_in_a_step || in_workers || lead.steps == 0;
    let added_ns = if is_inside_steps { absorbed_ns } else { paid_ns + absorbed_ns };
    let step_ns = lead.per_step(lead.measured.duration_ns) + added_ns;

    let details = Reloads {
        kind,
        file: file.clone(),
        files: waste.files.iter().take(MAX_LISTED_FILES).map(|&file| file.clone()).collect(),
        file_count: waste.files.len() as u64,
        loads: waste.loads,
        is_resource: loaded.files.iter().any(|(_, tally)| tally.is_resource),
    };
    let is_in_input = loaded.is_in_input || in_workers;
    let has_a_loop = !in_workers && kind == Kind::Again && !loaded.reads_samples;
    let the_loop = if has_a_loop { loaded.the_loop.clone() } else { None };
    let warm_up_once = Remedy::Enable { optimization: Optimization::WarmUp };
    let remedy = match kind {
        Kind::Unused => warm_up_once,
        Kind::AfterParent => Remedy::Manual,
        Kind::NewWorkers => Remedy::PersistWorkers,
        Kind::Again if details.is_resource => warm_up_once,
        Kind::Again if loaded.reads_samples => Remedy::KeepUntilChanged,
        Kind::Again if is_in_input || the_loop.is_none() => Remedy::Keep,
        Kind::Again => {
            Remedy::Hoist { distinct_results: details.file_count, needs_new_name: false }
        }
    };
    let loads = per_step(waste.loads);
    let place = loaded.stack.last()?.clone();
    let site = Site { place, op: None, calls: loads, redundant: loads, max_redundant_ops: 1 };
    let evidence = Evidence::new(lead.captured_steps, details);
    Some(Finding {
        remedy,
        the_loop,
        pids: waste.pids.into_iter().collect(),
        share: ((paid_ns + absorbed_ns) / step_ns.max(1.0)).min(1.0),
        paid_ns,
        absorbed_ns,
        redundant_ops: loads,
        redundant_bytes: per_step(waste.bytes),
        kept_bytes: waste.kept_bytes as f64,
        is_in_input,
        ..Finding::new(
            RULE,
            evidence,
            vec![site],
            loaded.stack.clone(),
            lead.pid,
            lead.capabilities,
        )
    })
}
