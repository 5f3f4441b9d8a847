//! Sums and means. An op along an axis gives a result without that axis.

use crate::call::{Call, KernelOutput, composite};
use crate::device::kernel;
use crate::error::Result;
use crate::{DType, Tensor, layout};

impl Tensor {
    /// The sum of all values or indices. For a mask, the number of places where it holds.
    #[track_caller]
    pub fn sum(&self) -> Result<Self> {
        self.reduce("sum", &[])
    }

    /// The mean of all elements.
    #[track_caller]
    pub fn mean(&self) -> Result<Self> {
        composite("mean", &[self], || {
            Ok(self.to_dtype(DType::F32)?.sum()?.div(self.elements() as f32)?)
        })
    }

    /// Sums over each axis that `shape` lacks or has with length one: the inverse of broadcasting.
    #[track_caller]
    pub fn sum_to(&self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape && self.dtype() != DType::Bool {
            return Ok(self.unchanged());
        }
        self.reduce("sum_to", shape)
    }

    /// The sums along `axis`.
    #[track_caller]
    pub fn sum_along(&self, axis: isize) -> Result<Self> {
        composite("sum_along", &[self], || {
            let shape = layout::with_length(self.shape(), self.layout.axis(axis)?, 1);
            Ok(self.reduce("sum_along", &shape)?.squeeze(axis)?)
        })
    }

    /// The means along `axis`.
    #[track_caller]
    pub fn mean_along(&self, axis: isize) -> Result<Self> {
        composite("mean_along", &[self], || {
            let length = self.shape()[self.layout.axis(axis)?];
            Ok(self.to_dtype(DType::F32)?.sum_along(axis)?.div(length as f32)?)
        })
    }

    /// The mean squared distances from the mean along `axis`, without Bessel's correction.
    #[track_caller]
    pub fn variance_along(&self, axis: isize) -> Result<Self> {
        composite("variance_along", &[self], || {
            Ok(self.sub(self.mean_along(axis)?.unsqueeze(axis)?)?.square()?.mean_along(axis)?)
        })
    }

    #[track_caller]
    fn reduce(&self, name: &'static str, shape: &[usize]) -> Result<Self> {
        if self.dtype() == DType::Bool {
            return self.to_dtype(DType::I64)?.reduce(name, shape);
        }
        let terms = self.elements() / layout::count(shape).unwrap_or(1).max(1);
        Call::new(name, &[self]).arguments(shape).flops(terms).run(
            || {
                let sums = layout::Layout::dense(shape)?;
                let spread = sums.broadcast(self.shape())?;
                KernelOutput::new(self.device(), self.dtype(), sums, |sums, _| {
                    kernel!(self.device(), reduce::sum(self, sums, &spread))
                })
            },
            |_| {
                let input = self.layout.clone();
                move |gradient: &Self, _| gradient.broadcast_to(input.shape())
            },
        )
    }
}
