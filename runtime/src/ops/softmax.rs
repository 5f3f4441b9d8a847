//! Softmax and cross-entropy, over the last axis.

use super::check_indices;
use crate::Tensor;
use crate::call::{Call, Made};
use crate::error::{Refusal, Result};

impl Tensor {
    /// Turns each row of scores along the last axis into probabilities.
    #[track_caller]
    pub fn softmax(&self) -> Result<Self> {
        let scores = self.contiguous()?;
        Call::new("softmax", &[&scores]).run(
            || map_rows(&scores, |_, row| softmax(row)),
            |result| {
                let result = result.detach();
                move |gradient: &Self, _| {
                    let gradient = gradient.contiguous()?;
                    Call::new("softmax_backward", &[&gradient, &result])
                        .run_constant(|| softmax_backward(&gradient, &result))
                }
            },
        )
    }

    /// The mean negative log-likelihood of `targets`, of shape `[...]`, under these scores, of
    /// shape `[..., classes]`.
    #[track_caller]
    pub fn cross_entropy(&self, targets: &Self) -> Result<Self> {
        let (scores, targets) = (self.contiguous()?, targets.contiguous()?);
        Call::new("cross_entropy", &[&scores, &targets]).run(
            || cross_entropy(&scores, &targets),
            |_| {
                let (scores, targets) = (scores.detach(), targets.clone());
                move |gradient: &Self, _| {
                    let weight = gradient.item()? / targets.layout().elements() as f32;
                    Call::new("cross_entropy_backward", &[gradient, &scores, &targets])
                        .run_constant(|| cross_entropy_backward(weight, &scores, &targets))
                }
            },
        )
    }
}

fn width(rows: &Tensor) -> Result<usize, Refusal> {
    match rows.shape().last() {
        Some(&width @ 1..) => Ok(width),
        _ => Err("it needs a last axis that is not empty".to_owned()),
    }
}

/// A copy of `input` in which `change` has rewritten each row, given its position.
fn map_rows(input: &Tensor, change: impl Fn(usize, &mut [f32])) -> Result<Made, Refusal> {
    let (width, values) = (width(input)?, input.dense_elements::<f32>()?);
    Made::dense(input.shape(), |result: &mut [f32], _| {
        result.copy_from_slice(values);
        result.chunks_exact_mut(width).enumerate().for_each(|(at, row)| change(at, row));
    })
}

fn greatest(row: &[f32]) -> f32 {
    row.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn softmax(row: &mut [f32]) {
    let greatest = greatest(row);
    row.iter_mut().for_each(|score| *score = (*score - greatest).exp());
    let total: f32 = row.iter().sum();
    row.iter_mut().for_each(|weight| *weight /= total);
}

fn softmax_backward(gradient: &Tensor, result: &Tensor) -> Result<Made, Refusal> {
    let result = result.dense_elements::<f32>()?;
    map_rows(gradient, |at, slopes| {
        let weights = &result[at * slopes.len()..];
        let mean: f32 = slopes.iter().zip(weights).map(|(slope, weight)| slope * weight).sum();
        slopes
            .iter_mut()
            .zip(weights)
            .for_each(|(slope, weight)| *slope = (*slope - mean) * weight);
    })
}

fn cross_entropy(scores: &Tensor, targets: &Tensor) -> Result<Made, Refusal> {
    let classes = width(scores)?;
    if scores.shape()[..scores.shape().len() - 1] != *targets.shape() {
        return Err("it needs one target for each row of scores".to_owned());
    }
    let (scores, targets) = (scores.dense_elements::<f32>()?, targets.dense_elements::<i64>()?);
    check_indices(targets, classes)?;
    let losses = scores.chunks_exact(classes).zip(targets).map(|(row, &target)| {
        let greatest = greatest(row);
        let total: f32 = row.iter().map(|score| (score - greatest).exp()).sum();
        f64::from(total.ln() + (greatest - row[target as usize]))
    });
    Made::dense(&[], |mean, _| mean[0] = (losses.sum::<f64>() / targets.len() as f64) as f32)
}

fn cross_entropy_backward(weight: f32, scores: &Tensor, targets: &Tensor) -> Result<Made, Refusal> {
    let targets = targets.dense_elements::<i64>()?;
    map_rows(scores, |at, row| {
        softmax(row);
        row[targets[at] as usize] -= 1.0;
        row.iter_mut().for_each(|slope| *slope *= weight);
    })
}
