//! The operation cache.
//!
//! It notes every result's identity, but holds a result only once its source has been seen to
//! repeat. Code that repeats nothing therefore keeps its memory.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use dltop_trace::Identity;
use foldhash::fast::RandomState;

use crate::context::Site;
use crate::statistics::COUNTERS;
use crate::{Mechanism, Tensor};

/// The notes after which the cache ages by itself, for a program that marks no steps.
const GENERATION_LIMIT: usize = 1 << 16;

/// A source that has not repeated for this many generations is no longer held.
const PATIENCE: u64 = 2;

/// One op at one place in the program. A layer runs many ops for one line, of which few may repeat.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Source([usize; 2]);

impl Source {
    pub fn new(site: Site, op: &'static str) -> Self {
        Self([std::ptr::from_ref(site).addr(), op.as_ptr().addr()])
    }
}

struct Entry {
    source: Source,
    used_in: u64,
    flops: usize,
    hits: u32,
    result: Option<Tensor>,
}

impl Entry {
    /// The work that each held byte is expected to save, and then the result's age to break ties.
    fn worth(&self) -> Option<(u64, u64)> {
        let storage = &self.result.as_ref()?.storage;
        let saved = self.flops as f64 * f64::from(self.hits.saturating_add(1));
        // The bits of floats that are not negative order as the floats do.
        Some(((saved / storage.bytes().max(1) as f64).to_bits(), storage.origin.serial))
    }
}

pub(crate) struct Cache {
    entries: DashMap<Identity, Entry, RandomState>,
    /// The generation in which each source last repeated.
    repeating: DashMap<Source, u64, RandomState>,
    generation: AtomicU64,
    notes: AtomicUsize,
    held_bytes: AtomicUsize,
    /// The least that all tensors have held since graphs were last looked over.
    least_live_bytes: AtomicUsize,
    budget: AtomicUsize,
}

pub(crate) static CACHE: LazyLock<Cache> = LazyLock::new(|| Cache {
    entries: DashMap::default(),
    repeating: DashMap::default(),
    generation: AtomicU64::new(0),
    notes: AtomicUsize::new(0),
    held_bytes: AtomicUsize::new(0),
    least_live_bytes: AtomicUsize::new(usize::MAX),
    budget: AtomicUsize::new(256 << 20),
});

/// Sets the most bytes of results that the operation cache holds: 256 MiB at first.
///
/// Past the budget it lets go of those that save the least work for their size.
pub fn set_cache_budget(bytes: usize) {
    CACHE.budget.store(bytes, Relaxed);
    CACHE.keep_to_budget();
}

/// What the cache knows of a computation.
pub(crate) enum Lookup {
    New,
    /// It was done in this step or the last, and its result is gone.
    Seen,
    Held(Tensor),
}

impl Cache {
    pub fn look_up(&self, identity: Identity, asking: Source) -> Lookup {
        let Some(mut entry) = self.entries.get_mut(&identity) else { return Lookup::New };
        let generation = self.generation.load(Relaxed);
        let found = match &entry.result {
            Some(result) if Mechanism::Cache.is_on() => Lookup::Held(result.clone()),
            _ => Lookup::Seen,
        };
        let is_held = matches!(found, Lookup::Held(_));
        if !is_held || entry.hits == 0 || entry.used_in != generation {
            self.repeating.insert(entry.source, generation);
        }
        entry.used_in = generation;
        if is_held {
            entry.hits = entry.hits.saturating_add(1);
            COUNTERS.cache_hits.add(1);
            COUNTERS.cache_flops_saved.add(entry.flops);
        } else if asking != entry.source {
            self.repeating.insert(asking, generation);
        }
        found
    }

    /// Notes a result, and holds it if its source repeats.
    pub fn note(&self, source: Source, result: &Tensor, flops: usize) {
        let (caching, bytes) = (Mechanism::Cache.is_on(), result.storage.bytes());
        let hold =
            caching && bytes <= self.budget.load(Relaxed) && self.repeating.contains_key(&source);
        COUNTERS.cache_misses.add(caching.into());
        if hold {
            result.keep();
            self.held_bytes.fetch_add(bytes, Relaxed);
        }
        let used_in = self.generation.load(Relaxed);
        let entry = Entry { source, used_in, flops, hits: 0, result: hold.then(|| result.clone()) };
        let replaced = self.entries.insert(result.identity, entry);
        self.release(replaced.and_then(|entry| entry.result));
        if hold {
            self.keep_to_budget();
        }
        if hold && result.requires_grad() {
            self.release_lonely_graphs();
        }
        if self.notes.fetch_add(1, Relaxed) == GENERATION_LIMIT {
            self.age();
        }
    }

    /// Forgets what the step just ended did not use, and lets go of every graph: the weights in it
    /// are about to change.
    pub fn age(&self) {
        let ended = self.generation.fetch_add(1, Relaxed);
        self.notes.store(0, Relaxed);
        self.repeating.retain(|_, repeated_in| *repeated_in + PATIENCE > ended);
        let mut released = Vec::new();
        self.entries.retain(|_, entry| {
            let recent = entry.used_in >= ended;
            released.extend(entry.result.take_if(|result| !recent || result.requires_grad()));
            recent
        });
        self.release(released);
    }

    pub fn release_all(&self) {
        let results = self.entries.iter_mut().filter_map(|mut entry| entry.result.take());
        self.release(results.collect::<Vec<_>>());
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Relaxed)
    }

    /// A small result can keep a large graph alive. So whenever tensors have grown by the budget,
    /// it lets go of the graphs that nothing else leads to.
    fn release_lonely_graphs(&self) {
        let live_bytes = || crate::statistics().live_bytes as usize;
        let now = live_bytes();
        if now.saturating_sub(self.least_live_bytes.fetch_min(now, Relaxed))
            <= self.budget.load(Relaxed)
        {
            return;
        }
        let with_graphs = self.entries.iter().filter_map(|entry| {
            entry
                .result
                .as_ref()
                .filter(|result| result.requires_grad())
                .map(|result| (result.storage.origin.serial, *entry.key()))
        });
        let mut with_graphs: Vec<_> = with_graphs.collect();
        // The latest go first, which may leave those that they were computed from lonely too.
        with_graphs.sort_unstable();
        let is_lonely = |result: &mut Tensor| {
            result.node.as_ref().is_some_and(|node| Arc::strong_count(node) == 1)
        };
        for (_, identity) in with_graphs.into_iter().rev() {
            let evicted = self
                .entries
                .get_mut(&identity)
                .and_then(|mut entry| entry.result.take_if(is_lonely));
            COUNTERS.cache_evictions.add(evicted.iter().len());
            self.release(evicted);
        }
        self.least_live_bytes.store(live_bytes(), Relaxed);
    }

    /// Evicts a quarter of the budget at once, as finding what to evict means reading every entry.
    fn keep_to_budget(&self) {
        let budget = self.budget.load(Relaxed);
        if self.held_bytes() <= budget {
            return;
        }
        let held = self.entries.iter().filter_map(|entry| Some((entry.worth()?, *entry.key())));
        let mut held: Vec<_> = held.collect();
        held.sort_unstable();
        for (_, identity) in held {
            if self.held_bytes() <= budget - budget / 4 {
                break;
            }
            let evicted = self.entries.get_mut(&identity).and_then(|mut entry| entry.result.take());
            COUNTERS.cache_evictions.add(evicted.iter().len());
            self.release(evicted);
        }
    }

    /// Dropping a result emits an event, so this must not run under a lock of the map.
    fn release(&self, results: impl IntoIterator<Item = Tensor>) {
        for result in results {
            self.held_bytes.fetch_sub(result.storage.bytes(), Relaxed);
        }
    }
}
