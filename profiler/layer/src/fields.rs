//! The fields of one of the runtime's events.

use std::fmt::Debug;
use std::sync::Arc;

use dltop_trace::{Heap, ThreadId, events as target};
use tracing::Metadata;
use tracing::field::{Field, Visit};

/// What an event that the layer records is about.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EventKind {
    Op,
    Pass,
    Plan,
    Alloc(Heap),
    Free,
    Read,
    Load,
    FirstUse,
    Wait,
    Switch,
    Step,
    Metric,
    Launch,
    Kernel,
    Sync,
    Training,
}

impl EventKind {
    pub fn of(metadata: &Metadata<'_>) -> Option<Self> {
        Some(match metadata.target() {
            target::OP => Self::Op,
            target::PASS => Self::Pass,
            target::PLAN => Self::Plan,
            target::ALLOC => Self::Alloc(Heap::System),
            target::REUSE => Self::Alloc(Heap::Pool),
            target::FREE => Self::Free,
            target::READ => Self::Read,
            target::LOAD => Self::Load,
            target::FIRST_USE => Self::FirstUse,
            target::WAIT => Self::Wait,
            target::SWITCH => Self::Switch,
            target::STEP => Self::Step,
            target::METRIC => Self::Metric,
            target::LAUNCH => Self::Launch,
            target::KERNEL => Self::Kernel,
            target::SYNC => Self::Sync,
            target::TRAINING => Self::Training,
            _ => return None,
        })
    }
}

/// Every field that any event has. A field that an event lacks keeps a stale value.
#[derive(Default)]
pub(crate) struct Fields {
    /// The thread that emitted it, and that thread's return addresses if they were taken.
    pub thread: ThreadId,
    pub callers: Option<Arc<[usize]>>,
    /// Of the op, the kernel, the metric, the resource, the mechanism or what is trained.
    pub name: String,
    pub file: String,
    pub line: u32,
    pub column: u32,
    pub duration_ns: u64,
    pub serial: u64,
    pub forward: Option<u64>,
    pub phase: u8,
    pub flags: u32,
    pub identity: u128,
    pub inputs: Vec<u8>,
    pub outputs: Vec<u8>,
    pub block: u64,
    pub bytes: u64,
    pub pooled: bool,
    pub index: u64,
    pub explicit: bool,
    pub live_bytes: u64,
    pub pool_bytes: u64,
    pub cache_bytes: u64,
    pub value: f64,
    pub deferred: bool,
    pub inspected: bool,
    pub ops: Vec<u8>,
    pub record: Vec<u8>,
    pub owner: Option<u64>,
    pub signature: u64,
    pub origin: u8,
    pub on: bool,
    pub workers: u64,
    pub launch: u64,
    pub age_ns: u64,
    pub queued_ns: u64,
    pub bus_id: String,
    pub too_short: bool,
}

impl Fields {
    /// Prepares to visit another event, and keeps the buffers of the last one.
    pub fn reset(&mut self) {
        // These are the ones that an event may leave out.
        self.forward = None;
        self.owner = None;
        self.inspected = false;
        self.queued_ns = 0;
        self.too_short = false;
    }
}

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "line" => self.line = value as u32,
            "column" => self.column = value as u32,
            "serial" => self.serial = value,
            "forward" => self.forward = Some(value),
            "phase" => self.phase = value as u8,
            "flags" => self.flags = value as u32,
            "block" => self.block = value,
            "owner" => self.owner = Some(value),
            "signature" => self.signature = value,
            "origin" => self.origin = value as u8,
            "workers" => self.workers = value,
            "bytes" => self.bytes = value,
            "index" => self.index = value,
            "live_bytes" => self.live_bytes = value,
            "pool_bytes" => self.pool_bytes = value,
            "cache_bytes" => self.cache_bytes = value,
            "launch" => self.launch = value,
            "age_ns" => self.age_ns = value,
            "queued_ns" => self.queued_ns = value,
            _ => {}
        }
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        if field.name() == "identity" {
            self.identity = value;
        }
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        if field.name() == "value" {
            self.value = value;
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        match field.name() {
            "pooled" => self.pooled = value,
            "too_short" => self.too_short = value,
            "deferred" => self.deferred = value,
            "inspected" => self.inspected = value,
            "on" => self.on = value,
            "explicit" => self.explicit = value,
            _ => {}
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "op" | "kernel" | "metric" | "resource" | "mechanism" | "subject" => {
                value.clone_into(&mut self.name);
            }
            "file" => value.clone_into(&mut self.file),
            "bus_id" => value.clone_into(&mut self.bus_id),
            _ => {}
        }
    }

    fn record_bytes(&mut self, field: &Field, value: &[u8]) {
        match field.name() {
            "inputs" => value.clone_into(&mut self.inputs),
            "record" => value.clone_into(&mut self.record),
            "ops" => value.clone_into(&mut self.ops),
            "outputs" => value.clone_into(&mut self.outputs),
            _ => {}
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}
