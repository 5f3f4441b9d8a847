//! Other views of the same memory, and the copy that makes one dense.

use crate::call::{Call, Made};
use crate::error::{Refusal, Result};
use crate::layout::{self, Layout};
use crate::{DType, Element, Tensor};

impl Tensor {
    /// The same elements in another shape. It copies only if they are not dense.
    #[track_caller]
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let dense = self.contiguous()?;
        let kernel = || {
            if layout::count(shape)? != dense.layout().elements() {
                return Err(format!("{shape:?} has another number of elements"));
            }
            Ok(Made::View(Layout { offset: dense.layout().offset, ..Layout::dense(shape) }))
        };
        Call::new("reshape", &[&dense]).view().sizes(shape).run(kernel, |_| {
            let shape = self.layout().shape.clone();
            move |gradient: &Self, _| gradient.reshape(&shape)
        })
    }

    /// A view with two axes swapped. A negative axis counts from the end.
    #[track_caller]
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let kernel = || {
            let mut swapped = self.layout().clone();
            let (first, second) = (swapped.axis(first)?, swapped.axis(second)?);
            swapped.shape.swap(first, second);
            swapped.strides.swap(first, second);
            Ok(Made::View(swapped))
        };
        Call::new("transpose", &[self])
            .view()
            .arguments(|recipe| recipe.int(first as i64).int(second as i64))
            .run(kernel, |_| move |gradient: &Self, _| gradient.transpose(first, second))
    }

    /// A view of `length` positions of one axis, from `start` on.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, length: usize) -> Result<Self> {
        let kernel = || {
            let axis = self.layout().axis(axis)?;
            if start.saturating_add(length) > self.shape()[axis] {
                return Err(format!("{length} from {start} on is past the end of axis {axis}"));
            }
            Ok(Made::View(self.layout().narrow(axis, start, length)))
        };
        Call::new("narrow", &[self]).view().sizes(&[axis as usize, start, length]).run(
            kernel,
            |_| {
                let shape = self.layout().shape.clone();
                move |gradient: &Self, _| {
                    Call::new("narrow_backward", &[gradient])
                        .run_constant(|| pad(gradient, &shape, axis, start))
                }
            },
        )
    }

    /// A view that repeats axes of length one, and adds leading ones, to have `shape`.
    #[track_caller]
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        Call::new("broadcast_to", &[self]).view().sizes(shape).run(
            || self.layout().broadcast(shape).map(Made::View),
            |_| {
                let shape = self.layout().shape.clone();
                move |gradient: &Self, _| gradient.sum_to(&shape)
            },
        )
    }

    /// The same values in row-major order: itself, if they lie so already.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout().is_dense() {
            return Ok(self.clone());
        }
        let kernel = || match self.dtype() {
            DType::F32 => copy::<f32>(self),
            DType::I64 => copy::<i64>(self),
        };
        Call::new("contiguous", &[self]).run(kernel, |_| |gradient: &Self, _| Ok(gradient.clone()))
    }
}

fn copy<T: Element>(source: &Tensor) -> Result<Made, Refusal> {
    let mut copied = Ok(());
    let made = Made::dense::<T>(source.shape(), |all, dense| copied = source.copy_into(all, dense));
    copied.and(made)
}

/// Zeros of `shape`, with `part` at `start` of one axis.
fn pad(part: &Tensor, shape: &[usize], axis: isize, start: usize) -> Result<Made, Refusal> {
    let axis = part.layout().axis(axis)?;
    let mut copied = Ok(());
    let made = Made::dense(shape, |all, dense| {
        all.fill(0.0_f32);
        copied = part.copy_into(all, &dense.narrow(axis, start, part.shape()[axis]));
    });
    copied.and(made)
}
