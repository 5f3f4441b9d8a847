//! Joining tensors.

use crate::call::{Call, Made};
use crate::error::{Refusal, Result};
use crate::{DType, Element, Tensor};

impl Tensor {
    /// Joins tensors along `axis`. They must agree in every other.
    #[track_caller]
    pub fn concat(parts: &[&Self], axis: isize) -> Result<Self> {
        let kernel = || match parts.first().map(|first| first.dtype()) {
            Some(DType::F32) => join::<f32>(parts, axis),
            Some(DType::I64) => join::<i64>(parts, axis),
            None => Err("it needs at least one tensor".to_owned()),
        };
        Call::new("concat", parts).arguments(|recipe| recipe.int(axis as i64)).run(kernel, |all| {
            let along = axis.rem_euclid(all.shape().len() as isize) as usize;
            let mut bounds = vec![0];
            for (position, part) in parts.iter().enumerate() {
                bounds.push(bounds[position] + part.shape()[along]);
            }
            move |gradient: &Self, part: usize| {
                gradient.narrow(axis, bounds[part], bounds[part + 1] - bounds[part])
            }
        })
    }
}

fn join<T: Element>(parts: &[&Tensor], axis: isize) -> Result<Made, Refusal> {
    let axis = parts[0].layout().axis(axis)?;
    let mut shape = parts[0].layout().shape.clone();
    shape[axis] = 0;
    for part in parts {
        let agrees = |other: usize| other == axis || part.shape()[other] == shape[other];
        if part.shape().len() != shape.len() || !(0..shape.len()).all(agrees) {
            return Err(format!("they may differ only in axis {axis}"));
        }
        shape[axis] += part.shape()[axis];
    }
    let mut copied = Ok(0);
    let made = Made::dense::<T>(&shape, |all, dense| {
        copied = parts.iter().try_fold(0, |start, part| {
            let length = part.shape()[axis];
            part.copy_into(all, &dense.narrow(axis, start, length)).map(|()| start + length)
        });
    });
    copied.and(made)
}
