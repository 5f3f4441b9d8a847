//! The largest and smallest elements along an axis.

use std::cmp::Ordering;

use ndarray::Axis;

use super::general::{view, view_mut};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::{self, Layout};
use crate::memory::{Stored, with_stored};
use crate::{DType, Device, Tensor};

/// The positions of the `count` largest or smallest elements along `axis`, in order.
pub(crate) fn rank(
    input: &Tensor,
    axis: usize,
    count: usize,
    largest: bool,
) -> Result<KernelOutput, OpError> {
    let layout = Layout::dense(&layout::with_length(input.shape(), axis, count))?;
    KernelOutput::new(Device::Cpu, DType::I64, layout, |output, layout| {
        let mut output = view_mut::<i64>(output, layout)?;
        with_stored!(input.dtype(), T => {
            let input = view::<T>(input, input.shape())?;
            let mut ranked = Vec::new();
            let order = |a: &(i64, T), b: &(i64, T)| {
                comes_first(a.1, b.1, largest).then(a.0.cmp(&b.0))
            };
            let lanes = output.lanes_mut(Axis(axis)).into_iter().zip(input.lanes(Axis(axis)));
            for (mut positions, lane) in lanes {
                let candidates = (0..).zip(lane.iter().copied());
                ranked.clear();
                if count == 1 {
                    ranked.extend(candidates.min_by(order));
                } else {
                    ranked.extend(candidates);
                    ranked.select_nth_unstable_by(count - 1, order);
                    ranked[..count].sort_unstable_by(order);
                }
                positions.iter_mut().zip(&ranked).for_each(|(place, it)| *place = it.0);
            }
        });
        Ok(())
    })
}

fn comes_first<T: Stored>(a: T, b: T, largest: bool) -> Ordering {
    let is_number = |value: T| value.partial_cmp(&value).is_some();
    match a.partial_cmp(&b) {
        Some(order) if largest => order.reverse(),
        Some(order) => order,
        None => is_number(a).cmp(&is_number(b)),
    }
}
