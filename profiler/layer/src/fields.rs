//! The fields of one of the runtime's events.

use std::fmt::Debug;

use tracing::field::{Field, Visit};

/// Every field that any event has. Those that an event lacks keep their defaults.
#[derive(Default)]
pub(crate) struct Fields {
    /// Of the op or the metric.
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
}

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "line" => self.line = value as u32,
            "column" => self.column = value as u32,
            "duration_ns" => self.duration_ns = value,
            "serial" => self.serial = value,
            "forward" => self.forward = Some(value),
            "phase" => self.phase = value as u8,
            "flags" => self.flags = value as u32,
            "block" => self.block = value,
            "bytes" => self.bytes = value,
            "index" => self.index = value,
            "live_bytes" => self.live_bytes = value,
            "pool_bytes" => self.pool_bytes = value,
            "cache_bytes" => self.cache_bytes = value,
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
            "explicit" => self.explicit = value,
            _ => {}
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "op" | "metric" => value.clone_into(&mut self.name),
            "file" => value.clone_into(&mut self.file),
            _ => {}
        }
    }

    fn record_bytes(&mut self, field: &Field, value: &[u8]) {
        match field.name() {
            "inputs" => value.clone_into(&mut self.inputs),
            "outputs" => value.clone_into(&mut self.outputs),
            _ => {}
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}
