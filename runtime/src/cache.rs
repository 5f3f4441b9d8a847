//! The operation cache.
//!
//! It records every result's identity, but holds a result only once its op site has been seen to
//! repeat. Code that repeats nothing therefore uses no extra memory.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use dltop_trace::Identity;
use foldhash::fast::RandomState;

use crate::context::Site;
use crate::statistics::COUNTERS;
use crate::{Mechanism, Tensor};

/// The cache ages by itself after this many results, for a program that marks no steps.
const GENERATION_LIMIT: usize = 1 << 16;

/// Results of an op site that has not repeated for this many generations are no longer held.
const MAX_IDLE_GENERATIONS: u64 = 2;

/// One op at one place in the program. A layer runs many ops for one line, of which few may repeat.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct OpSite([usize; 2]);

impl OpSite {
    pub fn new(site: Site, op: &'static str) -> Self {
        Self([std::ptr::from_ref(site).addr(), op.as_ptr().addr()])
    }
}

struct Entry {
    op_site: OpSite,
    used_in: u64,
    flops: usize,
    hits: u32,
    result: Option<Tensor>,
}

impl Entry {
    /// The work that each held byte is expected to save, and then the result's age to break ties.
    fn retention_score(&self) -> Option<(u64, u64)> {
        let storage = &self.result.as_ref()?.storage;
        let saved = self.flops as f64 * f64::from(self.hits.saturating_add(1));
        // The bits of floats that are not negative order as the floats do.
        Some(((saved / storage.bytes().max(1) as f64).to_bits(), storage.origin.serial))
    }
}

pub(crate) struct Cache {
    entries: DashMap<Identity, Entry, RandomState>,
    /// The generation in which each op site last repeated.
    repeating: DashMap<OpSite, u64, RandomState>,
    generation: AtomicU64,
    records: AtomicUsize,
    held_bytes: AtomicUsize,
    /// The minimum of the live tensor bytes since graphs were last released.
    min_live_bytes: AtomicUsize,
    budget: AtomicUsize,
}

pub(crate) static CACHE: LazyLock<Cache> = LazyLock::new(|| Cache {
    entries: DashMap::default(),
    repeating: DashMap::default(),
    generation: AtomicU64::new(0),
    records: AtomicUsize::new(0),
    held_bytes: AtomicUsize::new(0),
    min_live_bytes: AtomicUsize::new(usize::MAX),
    budget: AtomicUsize::new(256 << 20),
});

/// Sets the maximum bytes of results that the operation cache holds. The default is 256 MiB.
///
/// Past the budget it evicts the results that save the least work for their size.
pub fn set_cache_budget(bytes: usize) {
    CACHE.budget.store(bytes, Relaxed);
    CACHE.evict_to_budget();
}

/// What the cache knows of a computation.
pub(crate) enum Lookup {
    New,
    /// It was done in this step or the last, and its result is gone.
    Seen,
    Held(Tensor),
}

impl Cache {
    pub fn look_up(&self, identity: Identity, caller: OpSite) -> Lookup {
        let Some(mut entry) = self.entries.get_mut(&identity) else { return Lookup::New };
        let generation = self.generation.load(Relaxed);
        let found = match &entry.result {
            Some(result) if Mechanism::Cache.is_on() => Lookup::Held(result.clone()),
            _ => Lookup::Seen,
        };
        let is_held = matches!(found, Lookup::Held(_));
        if !is_held || entry.hits == 0 || entry.used_in != generation {
            self.repeating.insert(entry.op_site, generation);
        }
        entry.used_in = generation;
        if is_held {
            entry.hits = entry.hits.saturating_add(1);
            COUNTERS.cache_hits.add(1);
            COUNTERS.cache_flops_saved.add(entry.flops);
        } else if caller != entry.op_site {
            self.repeating.insert(caller, generation);
        }
        found
    }

    /// Records a result, and holds it if its op site repeats.
    pub fn record(&self, op_site: OpSite, result: &Tensor, flops: usize) {
        let caching = Mechanism::Cache.is_on();
        let bytes = result.storage.bytes();
        let hold =
            caching && bytes <= self.budget.load(Relaxed) && self.repeating.contains_key(&op_site);
        COUNTERS.cache_misses.add(caching.into());
        if hold {
            result.keep();
            self.held_bytes.fetch_add(bytes, Relaxed);
        }
        let used_in = self.generation.load(Relaxed);
        let entry =
            Entry { op_site, used_in, flops, hits: 0, result: hold.then(|| result.clone()) };
        let replaced = self.entries.insert(result.identity, entry);
        self.release(replaced.and_then(|entry| entry.result));
        if hold {
            self.evict_to_budget();
        }
        if hold && result.requires_grad() {
            self.release_unreferenced_graphs();
        }
        if self.records.fetch_add(1, Relaxed) == GENERATION_LIMIT {
            self.age();
        }
    }

    /// Forgets what the step just ended did not use, and releases every graph, as the weights in it
    /// are about to change.
    pub fn age(&self) {
        let ended = self.generation.fetch_add(1, Relaxed);
        self.records.store(0, Relaxed);
        self.repeating.retain(|_, repeated_in| *repeated_in + MAX_IDLE_GENERATIONS > ended);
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
    /// this releases the graphs that only the cache refers to.
    fn release_unreferenced_graphs(&self) {
        let live_bytes = || crate::statistics().live_bytes as usize;
        let now = live_bytes();
        if now.saturating_sub(self.min_live_bytes.fetch_min(now, Relaxed))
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
        // Release the newest first, which may leave their inputs unreferenced too.
        with_graphs.sort_unstable();
        let is_unreferenced = |result: &mut Tensor| {
            result.node.as_ref().is_some_and(|node| Arc::strong_count(node) == 1)
        };
        for (_, identity) in with_graphs.into_iter().rev() {
            let evicted = self
                .entries
                .get_mut(&identity)
                .and_then(|mut entry| entry.result.take_if(is_unreferenced));
            COUNTERS.cache_evictions.add(evicted.iter().len());
            self.release(evicted);
        }
        self.min_live_bytes.store(live_bytes(), Relaxed);
    }

    /// Evicts a quarter of the budget at once, as finding what to evict means reading every entry.
    fn evict_to_budget(&self) {
        let budget = self.budget.load(Relaxed);
        if self.held_bytes() <= budget {
            return;
        }
        let held =
            self.entries.iter().filter_map(|entry| Some((entry.retention_score()?, *entry.key())));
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
