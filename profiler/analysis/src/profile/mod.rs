//! Where a process's time and memory went: by op, call stack, module and shape.
//!
//! One table counts every op. The report's totals, the screens, `diff` and `check` all sum its rows.

mod by_activity;
pub(crate) mod by_op;
mod durations;
mod holders;
mod profiler;
mod redundant;
mod settings;
pub(crate) mod spans;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{ActivityId, OpFlags, Phase};

pub use durations::Durations;
pub(crate) use profiler::Profiler;
pub use settings::Setting;

use crate::Place;
use crate::resolve::{ResolvedKernel, ResolvedOp};

/// How much of a [`Profile`] to keep. All of it costs time and memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Granularity {
    /// None of it. The summary still has each op's totals.
    #[default]
    Ops,
    /// All of it.
    Full,
}

/// One process's costs. [`Granularity`] says which parts are filled in.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// The frames outside the framework, each after its caller.
    pub calls: Vec<Call>,
    /// The top-level ops, by where they ran.
    pub sites: Vec<SiteCost>,
    /// The same ops, by the types of their inputs.
    pub shapes: Vec<ShapeCost>,
    /// The ops that ran inside others, and those that only hold others, by name.
    pub inner: Vec<(Arc<str>, Cost)>,
    /// The step in which tensors held most, if it was in one.
    pub peak_step: Option<u64>,
    /// The time of the first step.
    pub first_step_ns: Option<u64>,
    /// The files and resources that were loaded, the slowest first.
    pub loads: Vec<LoadCost>,
    /// The steps under each setting of a runtime's optimisations, the latest last.
    pub settings: Vec<Setting>,
    by_activity: BTreeMap<ActivityId, by_activity::ActivityCosts>,
}

impl Profile {
    /// A site's innermost frame outside the framework.
    pub fn place(&self, site: &SiteCost) -> Option<&Place> {
        Some(&self.calls[site.call?].place)
    }
}

/// A frame.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The position of its caller in [`Profile::calls`]. Decorators are passed over.
    pub caller: Option<usize>,
    /// Where it stands.
    pub place: Place,
}

/// One op at one call stack, in one module.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SiteCost {
    /// The op.
    pub op: Arc<str>,
    /// The module or span around it, or for a backward op, around its forward op.
    pub scope: Option<Arc<str>>,
    /// The position of its innermost frame in [`Profile::calls`].
    pub call: Option<usize>,
    /// The part of a step that it belongs to.
    pub phase: Phase,
    /// What it cost over the whole run.
    pub cost: Cost,
    /// What it cost in the [measured steps](crate::ProcessSummary::measured_steps). Percentiles,
    /// repeats, device time and memory at the peak are only in `cost`.
    pub measured: Cost,
}

/// One op on inputs of one type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShapeCost {
    /// The op.
    pub op: Arc<str>,
    /// Its first inputs: `f32[4, 8] f32[8]`.
    pub inputs: Arc<str>,
    /// What it cost.
    pub cost: Cost,
}

/// The loads of one file or resource.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadCost {
    /// Its path or name.
    pub resource: Arc<str>,
    /// How often it was loaded.
    pub loads: u64,
    /// How long that took in all.
    pub duration_ns: u64,
}

macro_rules! cost {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// What some ops cost.
        #[derive(Clone, Debug, Default)]
        #[non_exhaustive]
        pub struct Cost {
            $($(#[$doc])* pub $field: u64,)*
            /// The maximum of the process's live bytes just after one of their allocations.
            pub high_water_bytes: u64,
            /// How long each call took.
            pub durations: Durations,
        }

        impl Cost {
            /// Adds what other ops cost.
            pub fn add(&mut self, other: &Self) {
                $(self.$field = self.$field.saturating_add(other.$field);)*
                self.high_water_bytes = self.high_water_bytes.max(other.high_water_bytes);
                self.durations.add(&other.durations);
            }
        }
    };
}

cost! {
    /// Their number.
    calls,
    /// Their time, without that of the ops inside them.
    self_ns,
    /// Their time, with it.
    total_ns,
    /// The time of the kernels that they launched on a device.
    device_ns,
    /// The launches that were too short to time, and so are not in that.
    too_short,
    /// The size of their results, views left out.
    result_bytes,
    /// The calls that were redundant.
    repeats,
    /// The calls that the operation cache answered.
    cache_hits,
    /// The blocks that they allocated from the system.
    allocations,
    /// The size of those blocks.
    allocated_bytes,
    /// The blocks that they allocated from a pool.
    reuses,
    /// The size of those blocks.
    reused_bytes,
    /// How much of their memory was alive at the process's peak.
    peak_bytes,
}

impl Cost {
    fn count_call(&mut self, self_ns: u64, total_ns: u64) {
        self.calls += 1;
        self.self_ns = self.self_ns.saturating_add(self_ns);
        self.total_ns = self.total_ns.saturating_add(total_ns);
    }

    /// Takes back a call, but not its self time.
    fn uncount_call(&mut self, total_ns: u64) {
        self.calls = self.calls.saturating_sub(1);
        self.total_ns = self.total_ns.saturating_sub(total_ns);
        self.durations.uncount(total_ns);
    }

    fn count_kernel(&mut self, kernel: &ResolvedKernel) {
        self.device_ns = self.device_ns.saturating_add(kernel.timed_ns().unwrap_or(0));
        self.too_short += u64::from(kernel.timed_ns().is_none());
    }

    fn count_op(&mut self, op: &ResolvedOp) {
        let memory = &op.memory;
        self.count_call(op.self_ns, op.duration_ns);
        self.result_bytes = self.result_bytes.saturating_add(op.result_bytes());
        self.cache_hits += u64::from(op.flags.contains(OpFlags::CACHE_HIT));
        self.allocations += memory.from_system.blocks;
        self.allocated_bytes = self.allocated_bytes.saturating_add(memory.from_system.bytes);
        self.reuses += memory.from_pool.blocks;
        self.reused_bytes = self.reused_bytes.saturating_add(memory.from_pool.bytes);
        self.high_water_bytes = self.high_water_bytes.max(memory.high_water_bytes);
    }
}
