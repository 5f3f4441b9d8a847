//! Layer norm. The gradient finds each row's moments again, which is faster than storing them.

use super::simd::{Simd, each_vector, splat, vectorized};
use super::{copy, rows, scratch, threads};
use crate::Tensor;
use crate::call::Made;
use crate::error::Refusal;
use crate::memory::Buffer;

/// The most rows whose gradients for the weight and the bias are summed in single precision.
const ROWS: usize = 512;

pub(crate) fn forward(
    input: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    epsilon: f32,
) -> Result<Made, Refusal> {
    Made::dense(input, input.shape(), |output, _| {
        let [input, weight, bias] =
            [copy::dense::<f32>(input)?, copy::dense(weight)?, copy::dense(bias)?];
        let (weight, bias, width) = (&weight[..], &bias[..], weight.len());
        let part = threads::share(input.len() / width, width / 3 + 20) * width;
        threads::for_each(
            output.host_mut::<f32>()?.chunks_mut(part).zip(input.chunks(part)),
            |(output, input)| {
                vectorized!(|simd| for (output, row) in
                    output.chunks_exact_mut(width).zip(input.chunks_exact(width))
                {
                    let (mean, factor) = standardizers(simd, row, epsilon);
                    each_vector!(simd, width, |at| {
                        at.store(
                            output,
                            ((at.load(row) - mean) * factor)
                                .mul_add(at.load(weight), at.load(bias)),
                        );
                    });
                });
            },
        );
        Ok(())
    })
}

/// `inputs` are the gradient, the input and the weight. `slopes` are for the input, the weight and
/// the bias.
pub(crate) fn backward(
    inputs: [&Tensor; 3],
    epsilon: f32,
    slopes: [&mut Buffer; 3],
) -> Result<(), Refusal> {
    let [gradient, input, weight] =
        [copy::dense::<f32>(inputs[0])?, copy::dense(inputs[1])?, copy::dense(inputs[2])?];
    let ([for_input, for_weight, for_bias], width) = (slopes, weight.len().max(1));
    let part = threads::share(input.len() / width, width / 2 + 30) * width;
    // Each thread has its own sums for the weight and the bias, for each block of its rows.
    let own_sums = (part / width).div_ceil(ROWS) * 2 * width;
    let mut sums = scratch(input.len().div_ceil(part) * own_sums)?;
    let sums = sums.host_mut::<f32>()?;
    sums.fill(0.0);
    let parts = for_input
        .host_mut::<f32>()?
        .chunks_mut(part)
        .zip(input.chunks(part).zip(gradient.chunks(part)));
    threads::for_each(
        parts.zip(sums.chunks_mut(own_sums)),
        |((slopes, (input, gradient)), sums)| {
            let given = input.chunks_exact(width).zip(gradient.chunks_exact(width));
            vectorized!(|simd| for (number, (slopes, (row, gradient))) in
                slopes.chunks_exact_mut(width).zip(given).enumerate()
            {
                let sums = &mut sums[number / ROWS * 2 * width..];
                backward_row(simd, [row, gradient, &weight], epsilon, slopes, sums);
            });
        },
    );
    for (slopes, start) in [(for_weight, 0), (for_bias, width)] {
        for (position, slope) in slopes.host_mut::<f32>()?.iter_mut().enumerate() {
            let blocks = sums.iter().skip(start + position).step_by(2 * width);
            *slope = blocks.map(|&sum| f64::from(sum)).sum::<f64>() as f32;
        }
    }
    Ok(())
}

#[inline(always)]
fn backward_row<S: Simd>(
    simd: S,
    given: [&[f32]; 3],
    epsilon: f32,
    slopes: &mut [f32],
    sums: &mut [f32],
) {
    let width = slopes.len();
    let [row, gradient, weight] = [&given[0][..width], &given[1][..width], &given[2][..width]];
    let (for_weight, for_bias) = sums[..2 * width].split_at_mut(width);
    let (mean, factor) = standardizers(simd, row, epsilon);
    let (mut plain, mut weighted) = (splat(simd, 0.0), splat(simd, 0.0));
    each_vector!(simd, width, |at| {
        let (standard, gradient) =
            (at.padded((at.load(row) - mean) * factor, 0.0), at.load(gradient));
        let sums = [gradient.mul_add(standard, at.load(for_weight)), gradient + at.load(for_bias)];
        at.store(for_weight, sums[0]);
        at.store(for_bias, sums[1]);
        let scaled = gradient * at.load(weight);
        (plain, weighted) = (plain + scaled, scaled.mul_add(standard, weighted));
    });
    let (shift, slant) = (plain.sum() / width as f32, weighted.sum() / width as f32 * factor);
    each_vector!(simd, width, |at| {
        let centred = at.load(gradient).mul_add(at.load(weight), -shift);
        at.store(slopes, (at.load(row) - mean).mul_add(-slant, centred) * factor);
    });
}

/// The mean, and one over the standard deviation.
#[inline(always)]
fn standardizers<S: Simd>(simd: S, row: &[f32], epsilon: f32) -> (f32, f32) {
    let (mean, squares) = rows::moments(simd, row);
    (mean, (squares / row.len() as f32 + epsilon).sqrt().recip())
}
