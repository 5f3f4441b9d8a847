//! Measures the memory of the whole process: between steps, and as the spool is written.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dltop_pytorch_core::{Event, Sink};
use dltop_trace::{Resident, Role};

use super::lock::assert_unlocked;
use super::process::Probe;
use crate::sys::own_memory;

/// Between steps it is measured so often each time that their number doubles.
const READINGS_PER_DOUBLING: u64 = 32;
/// Asking `malloc` may take this long in all, and this share of the run besides.
const MALLOC_BUDGET_NS: u64 = 50_000_000;
const MALLOC_SHARE: f64 = 0.002;
/// A smaller change is not recorded by the clock, so that an idle process writes nothing.
const MIN_CHANGE_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Meter {
    boundaries: AtomicU64,
    malloc_ns: AtomicU64,
    /// The sum of the resident bytes and their peak, as last recorded.
    last_level: AtomicU64,
    limit_bytes: OnceLock<Option<u64>>,
}

impl Meter {
    pub fn begin_recording(&self) {
        self.boundaries.store(0, Relaxed);
        self.last_level.store(0, Relaxed);
    }

    /// A step begins or ends.
    pub fn at_boundary(&self, probe: &Probe) {
        let count = self.boundaries.fetch_add(1, Relaxed);
        let stride = (count.next_power_of_two() / (2 * READINGS_PER_DOUBLING)).max(1);
        if count.is_multiple_of(stride) {
            self.record(probe, self.read(probe, true));
        }
    }

    /// A loader's worker has no steps, so its growth is followed by the clock.
    pub fn by_the_clock(&self, probe: &Probe) {
        let has_changed = |it: &Resident| {
            self.last_level.load(Relaxed).abs_diff(it.bytes + it.peak_bytes) >= MIN_CHANGE_BYTES
        };
        let is_worker = probe.role == Role::Worker;
        self.record(probe, self.read(probe, is_worker).filter(has_changed));
    }

    pub fn now(&self, probe: &Probe) {
        // A program may set this limit at any time.
        let limited = |it: Resident| {
            let limit_bytes = it.limit_bytes.into_iter().chain(address_space_limit()).min();
            Resident { limit_bytes, ..it }
        };
        self.record(probe, self.read(probe, false).map(limited));
    }

    fn record(&self, probe: &Probe, resident: Option<Resident>) {
        if let Some(resident) = resident {
            probe.write_between_windows(|_, sink| sink.push(Event::Resident(resident)));
            self.last_level.store(resident.bytes + resident.peak_bytes, Relaxed);
        }
    }

    fn read(&self, probe: &Probe, asks_malloc: bool) -> Option<Resident> {
        assert_unlocked();
        let status = read_text("/proc/self/status")?;
        let field = |name| kibibytes(&status, name);
        let bytes = field("VmRSS:")?;
        let asks_malloc = asks_malloc && probe.host.sees_allocations;
        Some(Resident {
            bytes,
            peak_bytes: field("VmHWM:").unwrap_or(bytes),
            anonymous_bytes: field("RssAnon:").unwrap_or(bytes),
            data_bytes: field("VmData:")?,
            idle_bytes: asks_malloc.then(|| self.idle_bytes(probe)).flatten(),
            tensor_bytes: probe.blocks.host_bytes(),
            recorder_bytes: own_memory::probe_bytes(),
            limit_bytes: *self.limit_bytes.get_or_init(limit_bytes),
            time: probe.recorder.now(),
        })
    }

    fn idle_bytes(&self, probe: &Probe) -> Option<u64> {
        let start = probe.recorder.now();
        if self.malloc_ns.load(Relaxed) > MALLOC_BUDGET_NS + (start.0 as f64 * MALLOC_SHARE) as u64
        {
            return None;
        }
        let bytes = own_memory::idle_bytes();
        self.malloc_ns.fetch_add(probe.recorder.now().ns_since(start), Relaxed);
        bytes
    }
}

/// The least of the machine's memory and the limits of the control groups that the process is in.
fn limit_bytes() -> Option<u64> {
    let mut limits = Vec::from_iter(kibibytes(&read_text("/proc/meminfo")?, "MemTotal:"));
    for line in read_text("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let texts = groups.filter_map(|group| read_text(Path::new(root).join(group).join(file)));
        limits.extend(texts.filter_map(|text| text.trim().parse::<u64>().ok()));
    }
    limits.into_iter().min()
}

/// As `ulimit -v` sets it.
fn address_space_limit() -> Option<u64> {
    let limits = read_text("/proc/self/limits")?;
    let values = limits.lines().find_map(|line| line.strip_prefix("Max address space"))?;
    values.split_whitespace().next()?.parse().ok()
}

/// A process's name can hold any bytes.
fn read_text(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn kibibytes(table: &str, name: &str) -> Option<u64> {
    let value = table.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
