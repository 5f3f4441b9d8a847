//! The plan of an op that works along one axis, and gives a result of its input's shape.

use std::sync::Arc;

use super::threads;
use crate::error::OpError;
use crate::layout::{Layout, Split};

pub(super) struct Blocks {
    pub layout: Arc<Layout>,
    pub split: Split,
    /// The elements that each thread takes.
    pub part: usize,
}

impl Blocks {
    pub fn new(input: &Layout, axis: usize, values_per_ns: usize) -> Result<Self, OpError> {
        let layout = Arc::new(input.with_same_axis_order(input.shape())?);
        let split = layout.split(axis);
        let block = split.length * split.inner;
        Ok(Self {
            layout,
            split,
            part: threads::items_per_thread(split.outer, block / values_per_ns) * block,
        })
    }
}
