//! What the mechanisms have done.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::cache::CACHE;
use crate::memory;

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }
}

/// Lists the counters once, for the process's own and for a reading of them.
macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What the mechanisms have done and saved since the process started, and what they hold.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Statistics {
            $($(#[$doc])* pub $name: u64,)*
            /// Blocks of memory allocated from the system.
            pub allocations: u64,
            /// Blocks reused from the pool instead.
            pub pool_reuses: u64,
            /// The bytes of the reused blocks.
            pub pool_bytes_saved: u64,
            /// Bytes in live tensors now, those that the cache holds included.
            pub live_bytes: u64,
            /// Bytes that the pool holds idle now.
            pub pool_bytes: u64,
            /// Bytes that the operation cache holds now.
            pub cache_bytes: u64,
        }

        pub(crate) struct Counters {
            $(pub $name: Counter,)*
        }

        pub(crate) static COUNTERS: Counters = Counters { $($name: Counter(AtomicU64::new(0)),)* };

        /// Reads the [`Statistics`] of this process.
        pub fn statistics() -> Statistics {
            let memory = memory::totals();
            Statistics {
                $($name: COUNTERS.$name.0.load(Relaxed),)*
                allocations: memory.allocations,
                pool_reuses: memory.reuses,
                pool_bytes_saved: memory.reused_bytes,
                live_bytes: memory.live_bytes as u64,
                pool_bytes: memory.idle_bytes as u64,
                cache_bytes: CACHE.held_bytes() as u64,
            }
        }
    };
}

counters! {
    /// Results that the operation cache returned.
    cache_hits,
    /// Results that it was asked for and did not have.
    cache_misses,
    /// Results that it evicted to stay within its budget.
    cache_evictions,
    /// The estimated floating-point operations of its hits, forward only.
    cache_flops_saved,
    /// Ops that ran inside a later op's pass.
    fused_ops,
    /// Passes that wrote over an input which nobody else held.
    passes_in_place,
    /// The memory that those ops and passes did not allocate.
    fusion_bytes_saved,
    /// Plans that the plan cache had.
    plan_hits,
    /// Plans that were built.
    plans_built,
    /// How long the hits had taken to build.
    plan_ns_saved,
    /// Modules of kernels that were compiled for a GPU.
    kernels_compiled,
    /// Resources that were loaded.
    loads,
    /// Resources that were shared in place of another load.
    loads_shared,
    /// How long the shared resources had taken to load.
    load_ns_saved,
}
