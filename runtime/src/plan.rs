//! The plan cache: what an op works out from its signature alone is worked out once.

use std::any::Any;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use dltop_trace::PlanOrigin;
use foldhash::fast::RandomState;
use lru::LruCache;
use smallvec::SmallVec;

use crate::cuda::driver::Module;
use crate::error::OpError;
use crate::statistics::COUNTERS;
use crate::{Mechanism, Tensor, events, lock, threads};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// An index table grows with its image, so plans for images of many sizes are bounded in bytes too.
const MAX_TABLE_BYTES: usize = 256 << 20;

/// Kernels have a cache of their own, so that plans for many shapes cannot evict one.
const KERNEL_CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// A first build that is shorter than this is mostly cache misses, which a hit does not save. It is
/// timed again.
const COLD_NS: u64 = 50_000;

type Signature = SmallVec<[usize; 32]>;

type BySignature<T> = LruCache<Box<[usize]>, T, RandomState>;

struct Entry {
    plan: Arc<dyn Any + Send + Sync>,
    build_ns: u64,
    table_bytes: usize,
}

static KERNELS: LazyLock<Mutex<BySignature<Arc<Module>>>> =
    LazyLock::new(|| Mutex::new(LruCache::with_hasher(KERNEL_CAPACITY, RandomState::default())));

static PLANS: LazyLock<Mutex<BySignature<Entry>>> =
    LazyLock::new(|| Mutex::new(LruCache::with_hasher(CAPACITY, RandomState::default())));

/// Sets the maximum number of plans in the plan cache. The default is 256. The least recently used
/// are evicted first.
///
/// Plans are also evicted when the index tables of convolutions and poolings pass 256 MiB in all.
pub fn set_plan_capacity(plans: NonZeroUsize) {
    lock(&PLANS).resize(plans);
}

/// The plan of `op`. `build` may depend on `parameters`, such as the axis and the train flag, on the
/// type, shape, strides and device of `inputs`, and on the number of threads, and on nothing else.
pub(crate) fn planned<P: Any + Send + Sync>(
    op: &'static str,
    parameters: &[usize],
    inputs: &[&Tensor],
    build: impl Fn() -> Result<P, OpError>,
) -> Result<Arc<P>, OpError> {
    planned_with_table(op, parameters, inputs, |_| 0, build)
}

/// As [`planned`], for a plan that holds a table, whose size `table_bytes` gives.
pub(crate) fn planned_with_table<P: Any + Send + Sync>(
    op: &'static str,
    parameters: &[usize],
    inputs: &[&Tensor],
    table_bytes: impl FnOnce(&P) -> usize,
    build: impl Fn() -> Result<P, OpError>,
) -> Result<Arc<P>, OpError> {
    let mut signature = Signature::new();
    describe(op, parameters, inputs, &mut signature);
    let caching = Mechanism::Plans.is_on();
    if caching
        && let Some((plan, build_ns)) = look_up(&signature)
        && let Ok(plan) = plan.downcast()
    {
        COUNTERS.plan_hits.add(1);
        COUNTERS.plan_ns_saved.add(build_ns as usize);
        events::planned(op, &signature, PlanOrigin::Hit, build_ns);
        return Ok(plan);
    }
    let timed = || {
        let started = Instant::now();
        build().map(|plan| (Arc::new(plan), started.elapsed().as_nanos() as u64))
    };
    let (plan, mut build_ns) = timed()?;
    if caching && build_ns < COLD_NS {
        build_ns = build_ns.min(timed()?.1);
    }
    COUNTERS.plans_built.add(1);
    if caching {
        keep(&signature, Entry { plan: plan.clone(), build_ns, table_bytes: table_bytes(&plan) });
    }
    let origin = if caching { PlanOrigin::Miss } else { PlanOrigin::Uncached };
    events::planned(op, &signature, origin, build_ns);
    Ok(plan)
}

/// The GPU kernels that `signature` names. These are kept with the mechanism off too: compiling
/// takes thousands of times as long as launching.
pub(crate) fn compiled(
    signature: &[usize],
    compile: impl FnOnce() -> Result<Module, OpError>,
) -> Result<Arc<Module>, OpError> {
    if let Some(module) = lock(&KERNELS).get(signature) {
        return Ok(module.clone());
    }
    let module = Arc::new(compile()?);
    COUNTERS.kernels_compiled.add(1);
    // Unloading a module waits for the device, so it is dropped after the lock.
    let _evicted = lock(&KERNELS).push(signature.into(), module.clone());
    Ok(module)
}

fn keep(signature: &[usize], entry: Entry) {
    let (mut plans, has_table) = (lock(&PLANS), entry.table_bytes > 0);
    plans.put(signature.into(), entry);
    if !has_table {
        return;
    }
    // The sum costs less than the table did. The newest plan stays, however large.
    let mut held: usize = plans.iter().map(|(_, entry)| entry.table_bytes).sum();
    while held > MAX_TABLE_BYTES && plans.len() > 1 {
        held -= plans.pop_lru().map_or(0, |(_, entry)| entry.table_bytes);
    }
}

fn look_up(signature: &[usize]) -> Option<(Arc<dyn Any + Send + Sync>, u64)> {
    lock(&PLANS).get(signature).map(|entry| (entry.plan.clone(), entry.build_ns))
}

#[inline]
fn describe(op: &'static str, parameters: &[usize], inputs: &[&Tensor], signature: &mut Signature) {
    let mut add = |words: &[usize]| words.iter().for_each(|&word| signature.push(word));
    add(&[op.as_ptr().addr(), op.len(), threads()]);
    add(parameters);
    for input in inputs {
        add(&[input.rank() << 16 | (input.dtype() as usize) << 8 | input.device() as usize]);
        add(input.shape());
        add(input.strides());
    }
}
