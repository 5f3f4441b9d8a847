//! The largest and the smallest elements. NaN beats every number, and of equals the first wins.

use crate::Tensor;
use crate::call::{Call, composite};
use crate::device::kernel;
use crate::error::{Result, require};

#[derive(Clone, Copy, PartialEq)]
enum Extreme {
    Max,
    Min,
}

impl Tensor {
    /// The `count` largest elements along `axis`, largest first, and their positions.
    #[track_caller]
    pub fn top_k(&self, count: usize, axis: isize) -> Result<(Self, Self)> {
        let positions = self.rank_positions("top_k", Extreme::Max, count, axis)?;
        Ok((self.gather(axis, &positions)?, positions))
    }

    /// The position of the largest element along the last axis.
    #[track_caller]
    pub fn argmax(&self) -> Result<Self> {
        self.argmax_along(-1)
    }

    /// The position of the largest element along `axis`.
    #[track_caller]
    pub fn argmax_along(&self, axis: isize) -> Result<Self> {
        self.rank_positions("argmax", Extreme::Max, 1, axis)?.squeeze(axis)
    }

    /// The position of the smallest element along `axis`.
    #[track_caller]
    pub fn argmin_along(&self, axis: isize) -> Result<Self> {
        self.rank_positions("argmin", Extreme::Min, 1, axis)?.squeeze(axis)
    }

    /// The largest elements along `axis`.
    #[track_caller]
    pub fn max_along(&self, axis: isize) -> Result<Self> {
        self.gather(axis, &self.rank_positions("max_along", Extreme::Max, 1, axis)?)?.squeeze(axis)
    }

    /// The smallest elements along `axis`.
    #[track_caller]
    pub fn min_along(&self, axis: isize) -> Result<Self> {
        self.gather(axis, &self.rank_positions("min_along", Extreme::Min, 1, axis)?)?.squeeze(axis)
    }

    /// The largest of all elements.
    #[track_caller]
    pub fn max(&self) -> Result<Self> {
        composite("max", &[self], || Ok(self.reshape(&[self.elements()])?.max_along(0)?))
    }

    /// The smallest of all elements.
    #[track_caller]
    pub fn min(&self) -> Result<Self> {
        composite("min", &[self], || Ok(self.reshape(&[self.elements()])?.min_along(0)?))
    }

    #[track_caller]
    fn rank_positions(
        &self,
        name: &'static str,
        extreme: Extreme,
        count: usize,
        axis: isize,
    ) -> Result<Self> {
        let length = self.layout.axis(axis).map_or(0, |axis| self.shape()[axis]);
        let arguments = [count, axis as usize];
        Call::new(name, &[self]).arguments(&arguments).flops(length / count.max(1)).run_constant(
            || {
                let axis = self.layout.axis(axis)?;
                require!(
                    count <= length,
                    "axis {axis} has {length} elements, and it needs {count}"
                );
                kernel!(self.device(), ranking::rank(self, axis, count, extreme == Extreme::Max))
            },
        )
    }
}
