//! Joining tensors.

use std::borrow::Borrow;

use dltop_trace::OpFlags;

use crate::call::{Call, KernelOutput, composite};
use crate::device::kernel;
use crate::error::{OpError, Result, require};
use crate::{Tensor, layout};

impl Tensor {
    /// Joins tensors along `axis`. They must agree in every other.
    #[track_caller]
    pub fn concat(parts: &[impl Borrow<Self>], axis: isize) -> Result<Self> {
        let parts: Vec<&Self> = parts.iter().map(Borrow::borrow).collect();
        Call::new("concat", &parts).arguments(&[axis as usize]).flags(OpFlags::CONCAT).run(
            || join(&parts, axis),
            |_| {
                let mut starts = vec![0];
                for part in &parts {
                    let length = part.layout.axis(axis).map_or(0, |axis| part.shape()[axis]);
                    starts.push(starts[starts.len() - 1] + length);
                }
                move |gradient: &Self, part: usize| {
                    gradient.narrow(axis, starts[part], starts[part + 1] - starts[part])
                }
            },
        )
    }

    /// Joins tensors of one shape along a new axis, which is `axis` in the result.
    #[track_caller]
    pub fn stack(parts: &[impl Borrow<Self>], axis: isize) -> Result<Self> {
        let parts: Vec<&Self> = parts.iter().map(Borrow::borrow).collect();
        composite("stack", &parts, || {
            require!(
                parts.iter().all(|part| part.shape() == parts[0].shape()),
                "their shapes differ"
            );
            let raised =
                parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?;
            Ok(Self::concat(&raised, axis)?)
        })
    }
}

fn join(parts: &[&Tensor], axis: isize) -> Result<KernelOutput, OpError> {
    let first = parts.first().ok_or("there is nothing to join")?;
    let axis = first.layout.axis(axis)?;
    let mut shape = layout::with_length(first.shape(), axis, 0);
    for part in parts {
        part.dtype().expect(first.dtype())?;
        let agrees = |other: usize| other == axis || part.shape()[other] == shape[other];
        require!(
            part.rank() == shape.len() && (0..shape.len()).all(agrees),
            "they differ in an axis other than {axis}"
        );
        shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
    }
    KernelOutput::dense(first, &shape, |output, whole| {
        let mut start = 0;
        for part in parts {
            let length = part.shape()[axis];
            kernel!(
                part.device(),
                copy::copy_into(part, output, &whole.slice(axis, start, length, 1))
            )?;
            start += length;
        }
        Ok(())
    })
}
