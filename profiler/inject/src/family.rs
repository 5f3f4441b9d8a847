//! The PyTorch processes of one job on this machine: its launcher, its ranks and their workers.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use dltop_trace::control::RANK_VARIABLES;

use crate::process_group;
use crate::target::{command, has_torch, mappings, numbered, status};

/// The ranks of one job agree on these, and have at least one.
const JOB_VARIABLES: [&str; 6] = [
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "PMI_KVSNAME",
];
/// The names of the threads that a process group starts begin so, where torch names them.
const GROUP_THREADS: [&str; 4] = ["gloo_", "pt_gloo", "pt_nccl", "NCCL"];
const WORKER: &str = "pt_data_worker";

/// What a process does in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// It is a rank.
    Rank,
    /// It is a data loader's worker.
    Worker,
    /// It is a launcher, a helper, or a program that is not distributed.
    Other,
}

/// One of a job's processes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Relative {
    /// Its process id.
    pub pid: u32,
    /// That of its parent.
    pub parent: u32,
    /// What it does.
    pub part: Part,
    /// Its rank, or for a worker its parent's.
    pub rank: Option<u32>,
}

/// Finds the processes under some others, again and again.
pub struct Family {
    roots: Vec<u32>,
    known: BTreeMap<u32, Relative>,
}

impl Family {
    /// A process and all that descend from it.
    pub fn under(pid: u32) -> Self {
        Self { roots: vec![pid], known: BTreeMap::new() }
    }

    /// The same, and if the process is a rank, the job's other ranks with theirs.
    pub fn around(pid: u32) -> Self {
        let uses_torch = |pid| mappings(pid).is_ok_and(|it| has_torch(&it));
        let parent = parent(pid).filter(|&parent| uses_torch(parent));
        if status(pid, "Name").is_some_and(|name| name == WORKER) {
            return parent.map_or_else(|| Self::under(pid), Self::around);
        }
        let mut family = Self::under(pid);
        if !uses_torch(pid) || part(pid, None).0 != Part::Rank {
            return family;
        }
        family.roots.extend(parent);
        let job = |pid| {
            let environment = environment(pid);
            JOB_VARIABLES.map(|name| value(&environment, name).map(str::to_owned))
        };
        let own = job(pid);
        if own.iter().any(Option::is_some) {
            // Jobs in containers with networks of their own often have the same port.
            let network = |pid| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
            let is_of_the_job = |&other: &u32| job(other) == own && network(other) == network(pid);
            family.roots.extend(numbered("/proc").filter(is_of_the_job));
        }
        family
    }

    /// Those that use torch, each after its parent, and that no earlier call has returned.
    pub fn newcomers(&mut self) -> Vec<Relative> {
        let mut children = HashMap::<u32, Vec<u32>>::new();
        numbered("/proc")
            .for_each(|pid| children.entry(parent(pid).unwrap_or(0)).or_default().push(pid));
        self.known.retain(|pid, it| children.get(&it.parent).is_some_and(|all| all.contains(pid)));
        let descends = |pid: u32| {
            let mut ancestors = std::iter::successors(parent(pid), |&it| parent(it));
            ancestors.any(|it| self.roots.contains(&it))
        };
        let mut queue =
            Vec::from_iter(self.roots.iter().filter(|&&it| !descends(it)).map(|&it| (it, None)));
        queue.sort_unstable_by_key(|&(pid, _)| pid);
        queue.dedup_by_key(|&mut (pid, _)| pid);
        let (mut new, mut at) = (Vec::new(), 0);
        while let Some(&(pid, elder)) = queue.get(at) {
            at += 1;
            if !self.known.contains_key(&pid)
                && let Some(relative) = describe(pid, elder)
            {
                self.known.insert(pid, relative);
                new.push(relative);
            }
            let elder = self.known.get(&pid).copied().or(elder);
            queue.extend(children.remove(&pid).into_iter().flatten().map(|child| (child, elder)));
        }
        new
    }
}

/// `elder` is its nearest ancestor that uses torch.
fn describe(pid: u32, elder: Option<Relative>) -> Option<Relative> {
    let is_compiler = command(pid).ok()?.iter().any(|word| word.contains("/torch/_inductor/"));
    (!is_compiler && has_torch(&mappings(pid).ok()?)).then_some(())?;
    let (part, rank) = part(pid, elder);
    Some(Relative { pid, parent: parent(pid)?, part, rank })
}

/// What a process does, and its rank.
fn part(pid: u32, elder: Option<Relative>) -> (Part, Option<u32>) {
    let name = |id| fs::read_to_string(format!("/proc/{pid}/task/{id}/comm")).unwrap_or_default();
    if name(pid).trim_end() == WORKER {
        return (Part::Worker, elder.and_then(|elder| elder.rank));
    }
    let is_of_a_group = |name: String| GROUP_THREADS.iter().any(|start| name.starts_with(start));
    let has_threads = numbered(&format!("/proc/{pid}/task")).map(name).any(is_of_a_group);
    // A rank's child inherits its variables and its groups, but not their threads.
    if !has_threads && elder.is_some_and(|elder| elder.part != Part::Other) {
        return (Part::Other, None);
    }
    let environment = environment(pid);
    let number = |name| value(&environment, name)?.parse().ok();
    // Ranks that `torch.multiprocessing` starts inherit any variable of Slurm's or MPI's.
    match number(RANK_VARIABLES[0]).or_else(|| process_group::rank(pid)) {
        Some(rank) => (Part::Rank, Some(rank)),
        None if has_threads => {
            (Part::Rank, RANK_VARIABLES.into_iter().chain(["LOCAL_RANK"]).find_map(number))
        }
        None => (Part::Other, None),
    }
}

fn parent(pid: u32) -> Option<u32> {
    status(pid, "PPid")?.parse().ok().filter(|&parent| parent != 0)
}

/// The environment that a process started with.
pub(crate) fn environment(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/environ")).unwrap_or_default())
        .into_owned()
}

pub(crate) fn value<'a>(environment: &'a str, name: &str) -> Option<&'a str> {
    environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}
