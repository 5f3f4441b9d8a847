//! Batch norm, with the channels anywhere in memory.

use std::sync::Arc;

use super::blocks::Blocks;
use super::simd::{each_vector, vectorized};
use super::{copy, rows, scratch, threads};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::Split;
use crate::plan::planned;
use crate::{DType, Device, Tensor};

/// The maximum number of values that are summed in single precision, and read twice while cached.
const RUN: usize = 2048;

/// That maximum in rows, for a channels-last layout.
const ROWS: usize = 32;

fn plan(input: &Tensor, training: bool) -> Result<Arc<Blocks>, OpError> {
    planned("batch_norm", &[1, training.into()], &[input], || Blocks::new(&input.layout, 1, 4))
}

/// The running moments of one channel.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    /// Merges in `count` more values, given their mean and their sum of squared deviations.
    #[inline(always)]
    fn merge(&mut self, count: usize, (mean, squares): (f32, f32)) {
        let (count, distance) = (count as f64, f64::from(mean) - self.mean);
        let share = count / (self.count + count);
        self.squares += f64::from(squares) + distance * distance * self.count * share;
        self.mean += distance * share;
        self.count += count;
    }
}

/// Two rows: each channel's mean, and its variance.
pub(crate) fn moments(input: &Tensor) -> Result<KernelOutput, OpError> {
    let plan = plan(input, true)?;
    let Split { length: channels, inner, .. } = plan.split;
    KernelOutput::dense(input, &[2, channels], |output, _| {
        let input = copy::arranged::<f32>(input, &plan.layout)?;
        let (means, variances) = output.host_mut::<f32>()?.split_at_mut(channels);
        let mut all = vec![Moments::default(); channels];
        if inner == 1 {
            input
                .chunks(ROWS * channels)
                .for_each(|rows| merge_rows(rows, &mut all, means, variances));
        } else {
            let share = threads::items_per_thread(channels, input.len() / channels / 6);
            threads::for_each(all.chunks_mut(share).enumerate(), |(part, own)| {
                vectorized!(|simd| for block in input.chunks_exact(channels * inner) {
                    for (moments, values) in
                        own.iter_mut().zip(block[part * share * inner..].chunks(inner))
                    {
                        for run in values.chunks(RUN) {
                            moments.merge(run.len(), rows::moments(simd, run));
                        }
                    }
                });
            });
        }
        for (moments, (mean, variance)) in all.iter().zip(means.iter_mut().zip(variances)) {
            *mean = moments.mean as f32;
            *variance = (moments.squares / moments.count) as f32;
        }
        Ok(())
    })
}

/// Merges in rows of one value for each channel. `means` and `squares` are workspace.
fn merge_rows(values: &[f32], all: &mut [Moments], means: &mut [f32], squares: &mut [f32]) {
    let (channels, count) = (all.len(), values.len() / all.len());
    means.fill(0.0);
    squares.fill(0.0);
    vectorized!(|simd| {
        for row in values.chunks_exact(channels) {
            rows::add_to(simd, means, row);
        }
        rows::scale(simd, means, (count as f32).recip());
        for row in values.chunks_exact(channels) {
            each_vector!(simd, channels, |at| {
                let distance = at.load(row) - at.load(means);
                let sum = distance.mul_add(distance, at.load(squares));
                at.store(squares, sum);
            });
        }
    });
    for (moments, (&mean, &squares)) in all.iter_mut().zip(means.iter().zip(&*squares)) {
        moments.merge(count, (mean, squares));
    }
}

/// `inputs` are the input, and each channel's weight, bias, mean and variance.
pub(crate) fn standardize(
    inputs: [&Tensor; 5],
    epsilon: f32,
    training: bool,
) -> Result<KernelOutput, OpError> {
    let plan = plan(inputs[0], training)?;
    let Split { length: channels, inner, .. } = plan.split;
    KernelOutput::new(Device::Cpu, DType::F32, plan.layout.clone(), |output, layout| {
        let input = copy::arranged::<f32>(inputs[0], layout)?;
        let vector = |position: usize| copy::dense::<f32>(inputs[position]);
        let weights = vector(1)?;
        let biases = vector(2)?;
        let means = vector(3)?;
        let variances = vector(4)?;
        let mut factors = scratch(channels)?;
        let factors = factors.host_mut::<f32>()?;
        for (channel, factor) in factors.iter_mut().enumerate() {
            *factor = weights[channel] / (variances[channel] + epsilon).sqrt();
        }
        let (means, factors, biases) = (&means[..], &*factors, &biases[..]);
        let parts = output.host_mut::<f32>()?.chunks_mut(plan.part).zip(input.chunks(plan.part));
        threads::for_each(parts, |(output, input)| {
            let width = if inner == 1 { channels } else { inner };
            let runs = output.chunks_exact_mut(width).zip(input.chunks_exact(width));
            vectorized!(|simd| for ((output, run), channel) in runs.zip((0..channels).cycle()) {
                let mean = means[channel];
                let factor = factors[channel];
                let bias = biases[channel];
                if inner == 1 {
                    each_vector!(simd, width, |at| {
                        let centred = at.load(run) - at.load(means);
                        at.store(output, centred.mul_add(at.load(factors), at.load(biases)));
                    });
                } else {
                    each_vector!(simd, width, |at| at
                        .store(output, (at.load(run) - mean).mul_add(factor, bias)));
                }
            });
        });
        Ok(())
    })
}
