//! The `tracing` events through which a runtime talks to dltop's layer.
//!
//! `docs/runtime.md` lists the fields of each.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::TensorFlags;

/// The target of the event for an op that ended.
pub const OP: &str = "dltop::op";
/// The target of the event for a result that the operation cache returned.
pub const HIT: &str = "dltop::hit";
/// The target of the event for a result that the operation cache did not have.
pub const MISS: &str = "dltop::miss";
/// The target of the event for an op that an earlier one had computed, cached or not.
pub const REDUNDANT: &str = "dltop::redundant";
/// The target of the event for memory taken from the system.
pub const ALLOC: &str = "dltop::alloc";
/// The target of the event for memory taken from the pool.
pub const REUSE: &str = "dltop::reuse";
/// The target of the event for memory given back.
pub const FREE: &str = "dltop::free";
/// The target of the event for a step that ended.
pub const STEP: &str = "dltop::step";
/// The target of the event for a number that the program reports.
pub const METRIC: &str = "dltop::metric";

/// A tensor that an op read or made, as the `inputs` and `outputs` fields carry it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operand<'a> {
    /// The serial number of the call that made or last wrote its memory.
    pub origin: u64,
    /// The [`Identity`](crate::Identity) of the value in that memory.
    pub value: u128,
    /// The element type: `f32`.
    pub dtype: &'a str,
    /// The size of one element.
    pub element_bytes: u8,
    /// The device: `cpu`.
    pub device: &'a str,
    /// The length of each axis.
    pub shape: SmallVec<[u64; 5]>,
    /// The stride of each axis, in elements.
    pub strides: SmallVec<[i64; 5]>,
    /// The place of its first element in its memory.
    pub offset: u64,
    /// How the op uses it.
    pub flags: TensorFlags,
}

impl<'a> Operand<'a> {
    /// Appends this operand to a field's bytes.
    pub fn encode(&self, field: &mut Vec<u8>) {
        let written = postcard::to_io(self, field);
        debug_assert!(written.is_ok(), "writing to memory cannot fail");
    }

    /// The operands in a field's bytes, up to the first that does not read.
    pub fn decode(mut field: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (operand, rest) = postcard::take_from_bytes(field).ok()?;
            field = rest;
            Some(operand)
        })
    }
}
