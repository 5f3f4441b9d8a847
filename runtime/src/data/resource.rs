//! Expensive resources that load lazily, and once per process.

use std::any::{Any, type_name};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use dltop_trace::{Identity, LoadCause};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Failure, catch_panic};
use crate::context::{self, Site};
use crate::events::{self, Loaded};
use crate::statistics::COUNTERS;
use crate::{Error, Mechanism, Result, lock};

/// How to load something heavy, such as a vocabulary. Recipes of one type that serialise to the
/// same bytes are assumed to load the same thing.
pub trait Recipe: Serialize + Send + Sync + 'static {
    /// What it loads.
    type Loaded: Send + Sync + 'static;

    /// What dltop and errors call it.
    fn name(&self) -> String;

    /// Loads it.
    fn load(&self) -> Result<Self::Loaded, Failure>;
}

/// What a [`Recipe`] loads, from the first time that this process uses it until the process ends.
///
/// Threads share one copy, and so do resources made from equal recipes. It serialises as its
/// recipe, so a worker process loads it only if it uses it.
///
/// With [`Mechanism::WarmUp`] off, each one that is made or deserialised loads at once.
pub struct Resource<R: Recipe>(Arc<Handle<R>>);

struct Handle<R: Recipe> {
    recipe: R,
    identity: Identity,
    slot: Arc<Slot<R::Loaded>>,
    site: Site,
    /// Whether it was loaded before anybody asked for it.
    is_eager: bool,
    is_used: AtomicBool,
}

type Slot<T> = OnceLock<Result<(T, Duration), String>>;

static SLOTS: Mutex<BTreeMap<Identity, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// What this thread is in the middle of loading.
    static LOADING: RefCell<Vec<Identity>> = const { RefCell::new(Vec::new()) };
}

impl<R: Recipe> Resource<R> {
    /// A resource that is not loaded yet.
    #[track_caller]
    pub fn new(recipe: R) -> Self {
        let identity = match postcard::to_stdvec(&recipe) {
            Ok(bytes) => dltop_trace::IdentityHasher::new(type_name::<R>()).text(&bytes).finish(),
            Err(_) => Identity::fresh(),
        };
        let is_eager = !Mechanism::WarmUp.is_on();
        let shared = (!is_eager).then(|| {
            lock(&SLOTS)
                .entry(identity)
                .or_insert_with(|| Arc::new(Slot::<R::Loaded>::new()))
                .clone()
        });
        let slot = shared.and_then(|slot| slot.downcast().ok()).unwrap_or_default();
        let handle = Handle {
            recipe,
            identity,
            slot,
            site: context::site(),
            is_eager,
            is_used: false.into(),
        };
        if is_eager && !LOADING.with_borrow(|loading| loading.contains(&identity)) {
            handle.slot.get_or_init(|| handle.load(LoadCause::WarmUp));
        }
        Self(Arc::new(handle))
    }

    /// The loaded thing. A load that fails or panics is an error here, for every thread that waits
    /// for it. A resource that is made afterwards tries again.
    #[track_caller]
    pub fn get(&self) -> Result<&R::Loaded> {
        let handle = &*self.0;
        let outcome = match handle.slot.get() {
            Some(outcome) => outcome,
            None => {
                let Some(_dependency) = Dependency::of(handle.identity) else {
                    return Err(self.error("its load needs the resource itself"));
                };
                handle.slot.get_or_init(|| {
                    handle.is_used.store(true, Relaxed);
                    handle.load(LoadCause::Use)
                })
            }
        };
        match outcome {
            Ok((loaded, duration)) => {
                if !handle.is_used.load(Relaxed) && !handle.is_used.swap(true, Relaxed) {
                    handle.report_first_use(*duration);
                }
                Ok(loaded)
            }
            Err(problem) => Err(self.error(problem)),
        }
    }

    /// Whether this process has loaded it.
    pub fn is_loaded(&self) -> bool {
        self.0.slot.get().is_some_and(Result::is_ok)
    }

    #[track_caller]
    fn error(&self, problem: &str) -> Error {
        Error::new("warm_up", &[], format!("cannot load {}: {problem}", self.0.recipe.name()))
    }
}

/// For each load under way, on any thread, the resource that it is waiting for.
static DEPENDENCIES: Mutex<Vec<(Identity, Identity)>> = Mutex::new(Vec::new());

/// Records, until it is dropped, that this thread's current load is waiting for a resource.
struct Dependency(Option<(Identity, Identity)>);

impl Dependency {
    /// `None` if that resource's load in turn needs one of this thread's, which would deadlock.
    fn of(wanted: Identity) -> Option<Self> {
        LOADING.with_borrow(|loading| {
            let mut dependencies = lock(&DEPENDENCIES);
            let next = |resource: &Identity| {
                dependencies.iter().find(|(by, _)| by == resource).map(|(_, needed)| *needed)
            };
            if std::iter::successors(Some(wanted), next)
                .take(dependencies.len() + 1)
                .any(|each| loading.contains(&each))
            {
                return None;
            }
            let dependency = loading.last().map(|&own| (own, wanted));
            dependencies.extend(dependency);
            Some(Self(dependency))
        })
    }
}

impl Drop for Dependency {
    fn drop(&mut self) {
        lock(&DEPENDENCIES).retain(|dependency| Some(*dependency) != self.0);
    }
}

impl<R: Recipe> Handle<R> {
    fn load(&self, cause: LoadCause) -> Result<(R::Loaded, Duration), String> {
        let started = Instant::now();
        LOADING.with_borrow_mut(|loading| loading.push(self.identity));
        let loaded = catch_panic(|| self.recipe.load());
        LOADING.with_borrow_mut(Vec::pop);
        let loaded = loaded.inspect_err(|_| drop(lock(&SLOTS).remove(&self.identity)))?;
        let duration = started.elapsed();
        COUNTERS.loads.add(1);
        self.report(cause, duration);
        Ok((loaded, duration))
    }

    /// For a resource that was loaded before this handle's first use.
    fn report_first_use(&self, duration: Duration) {
        if self.is_eager {
            return events::first_use(&self.recipe.name());
        }
        COUNTERS.loads_shared.add(1);
        COUNTERS.load_ns_saved.add(duration.as_nanos() as usize);
        self.report(LoadCause::Shared, duration);
    }

    /// A load belongs to the line that made the resource, which is the one to move.
    fn report(&self, cause: LoadCause, duration: Duration) {
        let resource = &self.recipe.name();
        let version = self.identity.to_bits() as u64;
        context::at(self.site, || {
            events::loaded(&Loaded { resource, version, bytes: 0, cause, duration });
        });
    }
}

impl<R: Recipe> Clone for Resource<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: Recipe> Serialize for Resource<R> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.recipe.serialize(serializer)
    }
}

impl<'de, R: Recipe + Deserialize<'de>> Deserialize<'de> for Resource<R> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        R::deserialize(deserializer).map(Self::new)
    }
}
