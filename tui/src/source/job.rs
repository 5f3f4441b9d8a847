//! Follows a command's processes in `/proc`, to name those whose work a trace lacks: the ones that
//! use torch without the probe, and the ones that outlive the command.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dltop_trace::spool::{self, SPOOL_VARIABLE};

/// Importing torch takes several times as long as this.
const SCAN_INTERVAL: Duration = Duration::from_millis(150);
/// After the command's end, its other processes get this long to end, or to show that they use
/// torch. The wait is over sooner once all have been idle for [`IDLE_WAIT`].
const MAX_WAIT: Duration = Duration::from_secs(5);
const IDLE_WAIT: Duration = Duration::from_millis(450);
/// A process with torch has many mappings, so an unwatched one's are read at most this many times.
const MAX_MAP_READS: u32 = 20;
const MAX_NAMED: usize = 8;

const TORCH_LIBRARY: &str = "/libtorch_cpu.so";
/// Torch starts these itself, without the probe, to compile and to share memory. They run no model.
const TORCH_HELPERS: [&str; 3] =
    ["/torch/_inductor/", "from ctypes import cdll", "torch_shm_manager"];

/// The fields of `/proc/PID/stat` that are used.
#[derive(Clone, Copy, Default, PartialEq)]
struct Stat {
    is_running: bool,
    parent: u32,
    group: u32,
    session: u32,
    cpu_ticks: u64,
    started: u64,
    virtual_bytes: u64,

    image: Image,
}

/// Addresses that an `exec` changes, and a `fork` does not.
#[derive(Clone, Copy, Default, PartialEq)]
struct Image {
    stack_start: u64,
    arguments_start: u64,
}

#[derive(Default)]
struct Member {
    stat: Stat,
    is_watched: bool,
    /// How many times it has been seen with torch and without the probe.
    unwatched_scans: u32,
}

pub struct Job {
    root: u32,
    /// A watched process has a file mapped whose path ends in this.
    lock_file_suffix: String,
    spool: PathBuf,
    members: HashMap<u32, Member>,
    unrelated: HashSet<u32>,
    /// The names of the processes that use torch without the probe, by pid.
    unwatched: BTreeMap<u32, String>,
    last_scan: Instant,
    last_busy: Instant,
    ended: Option<Instant>,
}

impl Job {
    /// Call it just before starting the command, which is to record into `spool`.
    pub fn before_start(spool: &Path) -> Self {
        let lock = spool::lock_file(spool.file_name().unwrap_or_default().as_ref());
        Self {
            root: 0,
            lock_file_suffix: lock.to_string_lossy().into_owned(),
            spool: spool.to_owned(),
            members: HashMap::new(),
            unrelated: pids().collect(),
            unwatched: BTreeMap::new(),
            last_scan: Instant::now(),
            last_busy: Instant::now(),
            ended: None,
        }
    }

    pub fn started(&mut self, root: u32) {
        self.root = root;
        self.members.insert(root, Member::default());
    }

    /// Scans the processes, if a scan is due.
    pub fn follow(&mut self) {
        if self.last_scan.elapsed() >= SCAN_INTERVAL {
            self.scan();
        }
    }

    /// Whether there is no more to wait for, now that the command itself has ended.
    pub fn is_finished(&mut self) -> bool {
        if self.ended.is_none() {
            self.scan();
            self.last_busy = self.last_scan;
        }
        let ended = *self.ended.get_or_insert(self.last_scan);
        self.members.is_empty()
            || self.last_scan - self.last_busy >= IDLE_WAIT
            || self.last_scan - ended >= MAX_WAIT
    }

    /// One clause for each process whose work the trace lacks.
    pub fn flaws(&self) -> Vec<String> {
        let unwatched = self.unwatched.iter().map(|(pid, name)| {
            format!(
                "process {pid} ({name}) used torch unwatched, as after `python -I` or with its \
                 environment replaced"
            )
        });
        let survivors = self.members.iter().filter(|(_, it)| self.ended.is_some() && it.is_watched);
        let survivors = survivors.filter_map(|(&pid, _)| {
            Some(format!("process {pid} ({}) uses torch and outlived the command", name_of(pid)?))
        });
        unwatched.chain(survivors).take(MAX_NAMED).collect()
    }

    fn scan(&mut self) {
        self.last_scan = Instant::now();
        let all: HashSet<_> = pids().collect();
        self.unrelated.retain(|pid| all.contains(pid));
        let unknown = all.iter().filter(|pid| !self.unrelated.contains(pid));
        let mut others: Vec<_> = unknown.filter_map(|&pid| Some((pid, Stat::of(pid)?))).collect();
        // A parent comes before its children.
        others.sort_by_key(|&(pid, stat)| (stat.started, pid));
        let alive: HashSet<_> = others.iter().map(|&(pid, _)| pid).collect();
        for (pid, stat) in others {
            if self.members.contains_key(&pid) || self.belongs(pid, stat) {
                self.update(pid, stat);
            } else {
                self.unrelated.insert(pid);
            }
        }
        self.members.retain(|pid, _| alive.contains(pid));
    }

    /// Whether a process is part of the job. An orphan is recognised by its environment or, if it
    /// has cleared that, by its process group.
    fn belongs(&self, pid: u32, stat: Stat) -> bool {
        if self.members.contains_key(&stat.parent) {
            return true;
        }
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let prefix = format!("{SPOOL_VARIABLE}=");
        let mut entries = environment.split(|&byte| byte == 0);
        if let Some(spool) = entries.find_map(|entry| entry.strip_prefix(prefix.as_bytes())) {
            return spool == self.spool.as_os_str().as_encoded_bytes();
        }
        let own_group = super::witness::own_group() as u32;
        [own_group, self.root].contains(&stat.group)
            && Stat::of(stat.parent).is_some_and(|parent| parent.session != stat.session)
    }

    fn update(&mut self, pid: u32, stat: Stat) {
        let parent = self.members.get(&stat.parent);
        let is_watched_fork = parent.is_some_and(|it| it.is_watched && it.stat.image == stat.image);
        let member = self.members.entry(pid).or_default();
        let before = std::mem::replace(&mut member.stat, stat);
        if stat.is_running || stat.cpu_ticks != before.cpu_ticks {
            self.last_busy = self.last_scan;
        }
        if stat.image != before.image {
            *member = Member { stat, is_watched: is_watched_fork, unwatched_scans: 0 };
        }
        if member.is_watched
            || stat.virtual_bytes == before.virtual_bytes
            || member.unwatched_scans >= MAX_MAP_READS
        {
            return;
        }
        let mappings = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let mappings = String::from_utf8_lossy(&mappings);
        member.is_watched = mappings.contains(&self.lock_file_suffix);
        if member.is_watched && member.unwatched_scans > 0 {
            // Another library had loaded libtorch before Python imported torch.
            self.unwatched.remove(&pid);
        } else if !member.is_watched && mappings.contains(TORCH_LIBRARY) {
            member.unwatched_scans += 1;
            self.unwatched.extend(name_of(pid).map(|name| (pid, name)));
        }
    }
}

impl Stat {
    /// `None` for a process that has ended.
    fn of(pid: u32) -> Option<Self> {
        let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let text = String::from_utf8_lossy(&text);
        // The second field is a name, which may hold any character.
        let fields: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let state = *fields.first().filter(|state| !["Z", "X"].contains(state))?;
        Some(Self {
            is_running: ["R", "D"].contains(&state),
            parent: field(4)? as u32,
            group: field(5)? as u32,
            session: field(6)? as u32,
            cpu_ticks: field(14)? + field(15)?,
            started: field(22)?,
            virtual_bytes: field(23)?,
            image: Image { stack_start: field(28)?, arguments_start: field(48).unwrap_or(0) },
        })
    }
}

fn pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A process's program and script, without the arguments, which may be private. `None` for a helper
/// of torch's own, and for a process that is ending.
fn name_of(pid: u32) -> Option<String> {
    let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let command = String::from_utf8_lossy(&command);
    if command.is_empty() || TORCH_HELPERS.iter().any(|helper| command.contains(helper)) {
        return None;
    }
    let mut words = command.split('\0').map(|word| word.rsplit('/').next().unwrap_or_default());
    let program = words.next()?.split(' ').next()?;
    let script = words.find(|word| word.ends_with(".py") && !word.contains([' ', '=']));
    Some(script.map_or(program.to_owned(), |script| format!("{program} {script}")))
}
