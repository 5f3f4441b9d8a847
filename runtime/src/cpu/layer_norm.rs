//! Layer norm. The gradient recomputes each row's moments, which is faster than storing them.

use super::simd::{Simd, each_wide_vector, splat, vectorized};
use super::{copy, rows, scratch, threads};
use crate::Tensor;
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::memory::Buffer;

/// The maximum number of rows whose gradients for the weight and the bias are summed in single
/// precision.
const ROWS: usize = 512;

pub(crate) fn forward(
    input: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    epsilon: f32,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(input, input.shape(), |output, _| {
        let [input, weight, bias] =
            [copy::dense::<f32>(input)?, copy::dense(weight)?, copy::dense(bias)?];
        let (weight, bias, width) = (&weight[..], &bias[..], weight.len());
        let part = threads::items_per_thread(input.len() / width, width / 3 + 20) * width;
        threads::for_each(
            output.host_mut::<f32>()?.chunks_mut(part).zip(input.chunks(part)),
            |(output, input)| {
                vectorized!(|simd| for (output, row) in
                    output.chunks_exact_mut(width).zip(input.chunks_exact(width))
                {
                    let (mean, factor) = standardizers(simd, row, epsilon);
                    each_wide_vector!(simd, width, |at| {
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

/// `inputs` are the gradient, the input and the weight. `grads` are for the input, the weight and
/// the bias.
pub(crate) fn backward(
    inputs: [&Tensor; 3],
    epsilon: f32,
    grads: [&mut Buffer; 3],
) -> Result<(), OpError> {
    let [gradient, input, weight] =
        [copy::dense::<f32>(inputs[0])?, copy::dense(inputs[1])?, copy::dense(inputs[2])?];
    let [input_grad, weight_grad, bias_grad] = grads;
    let width = weight.len().max(1);
    let part = threads::items_per_thread(input.len() / width, width / 2 + 30) * width;
    // Each thread has its own sums for the weight and the bias, for each block of its rows.
    let own_sums = (part / width).div_ceil(ROWS) * 2 * width;
    let mut sums = scratch(input.len().div_ceil(part) * own_sums)?;
    let sums = sums.host_mut::<f32>()?;
    sums.fill(0.0);
    let parts = input_grad
        .host_mut::<f32>()?
        .chunks_mut(part)
        .zip(input.chunks(part).zip(gradient.chunks(part)));
    threads::for_each(
        parts.zip(sums.chunks_mut(own_sums)),
        |((grads, (input, gradient)), sums)| {
            let given = input.chunks_exact(width).zip(gradient.chunks_exact(width));
            vectorized!(|simd| for (number, (grads, (row, gradient))) in
                grads.chunks_exact_mut(width).zip(given).enumerate()
            {
                let sums = &mut sums[number / ROWS * 2 * width..];
                backward_row(simd, [row, gradient, &weight], epsilon, grads, sums);
            });
        },
    );
    for (grads, start) in [(weight_grad, 0), (bias_grad, width)] {
        for (position, grad) in grads.host_mut::<f32>()?.iter_mut().enumerate() {
            let blocks = sums.iter().skip(start + position).step_by(2 * width);
            *grad = blocks.map(|&sum| f64::from(sum)).sum::<f64>() as f32;
        }
    }
    Ok(())
}

#[inline(always)]
fn backward_row<S: Simd>(
    simd: S,
    given: [&[f32]; 3],
    epsilon: f32,
    grads: &mut [f32],
    sums: &mut [f32],
) {
    let width = grads.len();
    let [row, gradient, weight] = [&given[0][..width], &given[1][..width], &given[2][..width]];
    let (weight_grad, bias_grad) = sums[..2 * width].split_at_mut(width);
    let (mean, factor) = standardizers(simd, row, epsilon);
    let (mut plain, mut weighted) = (splat(simd, 0.0), splat(simd, 0.0));
    each_wide_vector!(simd, width, |at| {
        let standard = at.padded((at.load(row) - mean) * factor, 0.0);
        let gradient = at.load(gradient);
        let sums =
            [gradient.mul_add(standard, at.load(weight_grad)), gradient + at.load(bias_grad)];
        at.store(weight_grad, sums[0]);
        at.store(bias_grad, sums[1]);
        let scaled = gradient * at.load(weight);
        for (scaled, standard) in scaled.parts().into_iter().zip(standard.parts()) {
            plain = plain + scaled;
            weighted = scaled.mul_add(standard, weighted);
        }
    });
    let shift = plain.sum() / width as f32;
    let slant = weighted.sum() / width as f32 * factor;
    each_wide_vector!(simd, width, |at| {
        let centred = at.load(gradient).mul_add(at.load(weight), -shift);
        at.store(grads, (at.load(row) - mean).mul_add(-slant, centred) * factor);
    });
}

/// The mean, and one over the standard deviation.
#[inline(always)]
fn standardizers<S: Simd>(simd: S, row: &[f32], epsilon: f32) -> (f32, f32) {
    let (mean, squares) = rows::moments(simd, row);
    (mean, (squares / row.len() as f32 + epsilon).sqrt().recip())
}
