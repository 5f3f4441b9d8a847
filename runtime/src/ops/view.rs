//! Views: other ways to see the same memory. A negative axis counts from the end.

use std::ops::{Bound, RangeBounds};

use dltop_trace::OpFlags;

use super::pointwise::unbroadcast;
use crate::Tensor;
use crate::call::{Call, KernelOutput, composite};
use crate::device::kernel;
use crate::error::{OpError, Result, require};
use crate::layout::{self, Axes, Layout};

impl Tensor {
    /// The same elements in another shape. It copies only if strides cannot express that.
    #[track_caller]
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape {
            return Ok(self.unchanged());
        }
        let fits = layout::count(shape).is_ok_and(|count| count == self.elements());
        let view = if fits { self.layout.reshape(shape) } else { None };
        if fits && view.is_none() {
            return self.contiguous()?.reshape(shape);
        }
        Call::new("reshape", &[self]).arguments(shape).flags(OpFlags::VIEW).run(
            || match view {
                Some(layout) => Ok(KernelOutput::View(layout.into())),
                None => Err(format!("{shape:?} has another number of elements").into()),
            },
            |_| {
                let input = self.layout.clone();
                move |gradient: &Self, _| gradient.reshape(input.shape())
            },
        )
    }

    /// The axes from `axis` on as one.
    #[track_caller]
    pub fn flatten_from(&self, axis: isize) -> Result<Self> {
        composite("flatten_from", &[self], || {
            let (kept, merged) = self.shape().split_at(self.layout.axis(axis)?);
            Ok(self.reshape(&[kept, &[merged.iter().product()]].concat())?)
        })
    }

    /// A view with a new axis of length one, which is `axis` in the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        composite("unsqueeze", &[self], || {
            let mut shape = Axes::from_slice(self.shape());
            shape.insert(layout::resolve(axis, self.rank() + 1)?, 1);
            Ok(self.reshape(&shape)?)
        })
    }

    /// A view without `axis`, which has length one.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Result<Self> {
        composite("squeeze", &[self], || {
            let mut shape = Axes::from_slice(self.shape());
            let length = shape.remove(self.layout.axis(axis)?);
            require!(length == 1, "axis {axis} has length {length}, not 1");
            Ok(self.reshape(&shape)?)
        })
    }

    /// A view with two axes swapped.
    #[track_caller]
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let arguments = [first as usize, second as usize];
        Call::new("transpose", &[self]).arguments(&arguments).flags(OpFlags::VIEW).run(
            || {
                let mut order: Axes = (0..self.rank()).collect();
                order.swap(self.layout.axis(first)?, self.layout.axis(second)?);
                Ok(KernelOutput::View(self.layout.select(order).into()))
            },
            |_| move |gradient: &Self, _| gradient.transpose(first, second),
        )
    }

    /// A view whose axes are this one's in `order`.
    #[track_caller]
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        Call::new("permute", &[self]).arguments(order).flags(OpFlags::VIEW).run(
            || {
                let is_whole = order.len() == self.rank()
                    && (0..self.rank()).all(|axis| order.contains(&axis));
                require!(is_whole, "{order:?} does not name each axis once");
                Ok(KernelOutput::View(self.layout.select(order.iter().copied()).into()))
            },
            |_| {
                let mut back: Axes = (0..order.len()).collect();
                back.sort_by_key(|&position| order[position]);
                move |gradient: &Self, _| gradient.permute(&back)
            },
        )
    }

    /// A view of `length` positions of one axis, from `start` on.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, length: usize) -> Result<Self> {
        self.positions("narrow", axis, [start, length, 1])
    }

    /// A view of every `step`th position of `range` along one axis.
    #[track_caller]
    pub fn slice(&self, axis: isize, range: impl RangeBounds<usize>, step: usize) -> Result<Self> {
        composite("slice", &[self], || {
            let length = self.shape()[self.layout.axis(axis)?];
            let start = match range.start_bound() {
                Bound::Included(&start) => start,
                Bound::Excluded(&before) => before.saturating_add(1),
                Bound::Unbounded => 0,
            };
            let end = match range.end_bound() {
                Bound::Included(&last) => last.saturating_add(1),
                Bound::Excluded(&end) => end,
                Bound::Unbounded => length,
            };
            require!(step > 0, "the step is 0");
            require!(start <= end && end <= length, "{start}..{end} is not within 0..{length}");
            Ok(self.positions("slice", axis, [start, (end - start).div_ceil(step), step])?)
        })
    }

    /// A view of one position of `axis`, without that axis.
    #[track_caller]
    pub fn select(&self, axis: isize, position: usize) -> Result<Self> {
        composite("select", &[self], || Ok(self.narrow(axis, position, 1)?.squeeze(axis)?))
    }

    /// A view that repeats axes of length one, and adds leading ones, to have `shape`.
    #[track_caller]
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        Call::new("broadcast_to", &[self]).arguments(shape).flags(OpFlags::VIEW).run(
            || Ok(KernelOutput::View(self.layout.broadcast(shape)?.into())),
            |_| {
                let input = self.layout.clone();
                move |gradient: &Self, _| unbroadcast(gradient.clone(), &input)
            },
        )
    }

    /// The same values in row-major order: itself, if they are contiguous already.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout.is_dense() {
            return Ok(self.unchanged());
        }
        Call::new("contiguous", &[self])
            .run(|| self.dense_copy(), |_| |gradient: &Self, _| Ok(gradient.clone()))
    }

    #[track_caller]
    fn positions(
        &self,
        name: &'static str,
        axis: isize,
        [start, length, step]: [usize; 3],
    ) -> Result<Self> {
        let view = move |whole: &Layout| part(whole, whole.axis(axis)?, start, length, step);
        Call::new(name, &[self])
            .arguments(&[axis as usize, start, length, step])
            .flags(OpFlags::VIEW)
            .run_cumulative(
                || Ok(KernelOutput::View(view(&self.layout)?.into())),
                |_| {
                    let input = self.layout.clone();
                    move |gradient: &Self, _, earlier| {
                        let mut sum = gradient.grad_or_zeros(earlier, input.shape())?;
                        sum.modify(
                            &Call::new("slice_backward", &[gradient]),
                            |_| Ok(()),
                            |sum, whole| {
                                kernel!(
                                    gradient.device(),
                                    reduce::add_into(gradient, sum, &view(whole)?)
                                )
                            },
                        )?;
                        Ok(sum)
                    }
                },
            )
    }
}

/// `length` positions of `axis`, `step` apart and from `start` on.
pub(super) fn part(
    whole: &Layout,
    axis: usize,
    start: usize,
    length: usize,
    step: usize,
) -> Result<Layout, OpError> {
    let limit = whole.shape()[axis];
    let end = start.saturating_add(length.saturating_sub(1) * step + length.min(1));
    require!(end <= limit, "{start}..{end} is not within 0..{limit}");
    Ok(whole.slice(axis, start, length, step))
}
