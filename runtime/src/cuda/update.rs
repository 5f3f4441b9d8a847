//! The optimisers' updates. Each reads the old values from `old` if it is given, and otherwise
//! from the memory that it writes.

use super::map::Map;
use super::view::View;
use crate::Tensor;
use crate::error::OpError;
use crate::memory::Buffer;
use crate::optimizer::AdamStep;

pub(crate) fn descend(
    old: Option<&Tensor>,
    values: &mut Buffer,
    direction: &Tensor,
    rate: f32,
) -> Result<(), OpError> {
    let values = View::whole(values, direction.shape())?;
    let old = old.map_or_else(|| Ok(values.clone()), View::of)?;
    Map { constants: &[rate], ..Map::new("sgd", &[&values, &old, &View::of(direction)?]) }
        .run("v0 = fmaf(v2, -c0, v1);")
}

/// `moments` holds the means of the gradient, and then those of its square.
pub(crate) fn adam(
    old: Option<&Tensor>,
    values: &mut Buffer,
    gradient: &Tensor,
    moments: &mut Buffer,
    step: AdamStep,
) -> Result<(), OpError> {
    let AdamStep { betas: (beta1, beta2), epsilon, rate, deviation_scale, kept } = step;
    let values = View::whole(values, gradient.shape())?;
    let means = View::whole(moments, gradient.shape())?;
    let old = old.map_or_else(|| Ok(values.clone()), View::of)?;
    let numbers = &[gradient.elements()];
    let constants = &[beta1, beta2, deviation_scale, epsilon, rate, kept];
    Map { numbers, constants, ..Map::new("adamw", &[&values, &old, &View::of(gradient)?, &means]) }
        .run("v0 = fmaf(adam_direction(v2, v3, (&v3)[n0], c0, c1, c2, c3), -c4, v1 * c5);")
}
