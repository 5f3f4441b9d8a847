//! The optimisers' updates. Each reads the old values from `old` if it is given, and otherwise
//! from the memory that it writes.

use super::simd::{Source, each_wide_vector, vectorized};
use super::{copy, threads};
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
    let old = old.map(copy::dense::<f32>).transpose()?;
    let direction = copy::dense::<f32>(direction)?;
    let part = values_per_thread(direction.len(), 12);
    threads::for_each(values.host_mut::<f32>()?.chunks_mut(part).enumerate(), |(index, values)| {
        let old = source(old.as_deref(), index * part);
        let direction = &direction[index * part..];
        vectorized!(|simd| each_wide_vector!(simd, values.len(), |at| {
            let moved = at.load(direction).mul_add(-rate, at.read(old, values));
            at.store(values, moved);
        }));
    });
    Ok(())
}

/// `moments` holds the means of the gradient, and then those of its square.
pub(crate) fn adam(
    old: Option<&Tensor>,
    values: &mut Buffer,
    gradient: &Tensor,
    moments: &mut Buffer,
    step: AdamStep,
) -> Result<(), OpError> {
    let old = old.map(copy::dense::<f32>).transpose()?;
    let gradient = copy::dense::<f32>(gradient)?;
    let AdamStep { betas: (beta1, beta2), epsilon, rate, deviation_scale, kept } = step;
    let (means, squares) = moments.host_mut::<f32>()?.split_at_mut(gradient.len());
    let part = values_per_thread(gradient.len(), 40);
    let parts = values
        .host_mut::<f32>()?
        .chunks_mut(part)
        .zip(means.chunks_mut(part).zip(squares.chunks_mut(part)));
    threads::for_each(parts.enumerate(), |(index, (values, (means, squares)))| {
        let old = source(old.as_deref(), index * part);
        let gradient = &gradient[index * part..];
        vectorized!(|simd| each_wide_vector!(simd, values.len(), |at| {
            let grad = at.load(gradient);
            let mean = at.load(means).mul_add(beta1, grad * (1.0 - beta1));
            let square = at.load(squares).mul_add(beta2, grad * grad * (1.0 - beta2));
            let direction = mean / square.sqrt().mul_add(deviation_scale, epsilon);
            let moved = direction.mul_add(-rate, at.read(old, values) * kept);
            at.store(means, mean);
            at.store(squares, square);
            at.store(values, moved);
        }));
    });
    Ok(())
}

/// The values that each thread takes, when 64 of them take `block_ns`.
fn values_per_thread(values: usize, block_ns: usize) -> usize {
    threads::items_per_thread(values.div_ceil(64), block_ns) * 64
}

fn source(old: Option<&[f32]>, start: usize) -> Source<'_> {
    old.map_or(Source::Target, |old| Source::Slice(&old[start..]))
}
