//! The operation cache.
//!
//! It notes every result's identity, but holds a result only once its line has been seen to repeat.
//! Code that repeats nothing therefore keeps its memory.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use dashmap::{DashMap, DashSet};
use dltop_trace::Identity;
use foldhash::fast::RandomState;

use crate::context::Site;
use crate::{Mechanism, Tensor};

/// The most that held results may take, in bytes.
const BUDGET: usize = 256 << 20;

/// The notes after which the cache ages by itself, for a program that marks no steps.
const GENERATION_LIMIT: usize = 1 << 16;

struct Entry {
    site: Site,
    used_in: u64,
    result: Option<Tensor>,
}

#[derive(Default)]
pub(crate) struct Cache {
    entries: DashMap<Identity, Entry, RandomState>,
    repeating_sites: DashSet<Site, RandomState>,
    generation: AtomicU64,
    notes: AtomicUsize,
    held_bytes: AtomicUsize,
}

pub(crate) static CACHE: LazyLock<Cache> = LazyLock::new(Cache::default);

/// What the cache knows of a computation.
pub(crate) enum Lookup {
    New,
    /// It was done in this step or the last, and its result is gone.
    Seen,
    Held(Tensor),
}

impl Cache {
    pub fn look_up(&self, identity: Identity) -> Lookup {
        let Some(mut entry) = self.entries.get_mut(&identity) else { return Lookup::New };
        entry.used_in = self.generation.load(Relaxed);
        match &entry.result {
            Some(result) if Mechanism::Cache.is_on() => Lookup::Held(result.clone()),
            _ => {
                self.repeating_sites.insert(entry.site);
                Lookup::Seen
            }
        }
    }

    /// Notes a result, and holds it if its line repeats and the budget allows.
    pub fn note(&self, site: Site, result: &Tensor) {
        let hold = Mechanism::Cache.is_on()
            && self.repeating_sites.contains(site)
            && self.held_bytes.load(Relaxed) + result.memory_bytes() <= BUDGET;
        if hold {
            self.held_bytes.fetch_add(result.memory_bytes(), Relaxed);
        }
        let used_in = self.generation.load(Relaxed);
        let entry = Entry { site, used_in, result: hold.then(|| result.clone()) };
        let replaced = self.entries.insert(result.identity(), entry);
        if let Some(result) = replaced.and_then(|entry| entry.result) {
            self.held_bytes.fetch_sub(result.memory_bytes(), Relaxed);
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
        // Dropping a result emits an event, which must not run under the map's lock.
        let mut released = Vec::new();
        self.entries.retain(|_, entry| {
            let recent = entry.used_in >= ended;
            released.extend(entry.result.take_if(|result| !recent || result.requires_grad()));
            recent
        });
        self.held_bytes.fetch_sub(released.iter().map(Tensor::memory_bytes).sum(), Relaxed);
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes.load(Relaxed) as u64
    }
}
