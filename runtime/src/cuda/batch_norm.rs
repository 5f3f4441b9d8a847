//! Batch norm, with the channels anywhere in memory.

use std::sync::Arc;

use smallvec::smallvec;

use super::map::Map;
use super::reduce::divided_sum;
use super::view::View;
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::{Axes, Layout};
use crate::plan::planned;
use crate::{DType, Device, Tensor};

struct Plan {
    layout: Arc<Layout>,
    /// The shape in which a value for each channel is broadcast over the input.
    per_channel: Axes,
}

fn plan(input: &Tensor, training: bool) -> Result<Arc<Plan>, OpError> {
    planned("batch_norm", &[1, training.into()], &[input], || {
        let mut per_channel: Axes = smallvec![1; input.rank() - 1];
        per_channel[0] = input.shape()[1];
        Ok(Plan { layout: input.layout.with_same_axis_order(input.shape())?.into(), per_channel })
    })
}

/// Two rows: each channel's mean, and its variance.
pub(crate) fn moments(input: &Tensor) -> Result<KernelOutput, OpError> {
    let (plan, channels) = (plan(input, true)?, input.shape()[1]);
    KernelOutput::dense(input, &[2, channels], |output, layout| {
        let both = View::new(output, layout)?;
        let count = (input.elements() / channels) as f32;
        let row = |row| both.narrow(0, row, 1).reshape(&plan.per_channel);
        let (input, means) = (View::of(input)?, row(0)?);
        divided_sum(&input, &means, count)?;
        let squares = View::workspace(DType::F32, Layout::clone(&plan.layout))?;
        Map::new("deviations", &[&squares, &input, &means]).run("v0 = (v1 - v2) * (v1 - v2);")?;
        divided_sum(&squares, &row(1)?, count)
    })
}

/// `inputs` are the input, and each channel's weight, bias, mean and variance.
pub(crate) fn standardize(
    inputs: [&Tensor; 5],
    epsilon: f32,
    training: bool,
) -> Result<KernelOutput, OpError> {
    let plan = plan(inputs[0], training)?;
    KernelOutput::new(Device::Cuda, DType::F32, plan.layout.clone(), |output, layout| {
        let vector = |position: usize| View::of(inputs[position])?.reshape(&plan.per_channel);
        let output = View::new(output, layout)?;
        let input = View::of(inputs[0])?;
        let operands = [&output, &input, &vector(1)?, &vector(2)?, &vector(3)?, &vector(4)?];
        Map { constants: &[epsilon], ..Map::new("batch_norm", &operands) }
            .run("v0 = fmaf(v1 - v4, v2 / sqrtf(v5 + c0), v3);")
    })
}
