//! Softmax along any axis, and cross-entropy.

use super::blocks::Blocks;
use super::simd::{Simd, Source, each_vector, splat, vectorized};
use super::{copy, index, rows, scratch, threads};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::Split;
use crate::plan::planned;
use crate::{DType, Device, Tensor};

pub(crate) fn softmax(
    name: &'static str,
    scores: &Tensor,
    axis: usize,
    logarithmic: bool,
) -> Result<KernelOutput, OpError> {
    scores.dtype().expect(DType::F32)?;
    let plan = planned(name, &[axis], &[scores], || Blocks::new(&scores.layout, axis, 2))?;
    KernelOutput::new(Device::Cpu, DType::F32, plan.layout.clone(), |output, layout| {
        let scores = copy::arranged::<f32>(scores, layout)?;
        let Split { length, inner, .. } = plan.split;
        let parts = output.host_mut::<f32>()?.chunks_mut(plan.part).zip(scores.chunks(plan.part));
        threads::for_each(parts, |(output, scores)| {
            let blocks =
                output.chunks_exact_mut(length * inner).zip(scores.chunks_exact(length * inner));
            vectorized!(|simd| for (output, scores) in blocks {
                match inner {
                    1 => along_row(simd, scores, logarithmic, output),
                    _ => down_columns(simd, scores, inner, logarithmic, output),
                }
            });
        });
        Ok(())
    })
}

#[inline(always)]
fn along_row<S: Simd>(simd: S, scores: &[f32], logarithmic: bool, output: &mut [f32]) {
    let top = rows::max(simd, scores);
    let total = rows::exponentials(simd, Source::Slice(scores), top, 1.0, output);
    if logarithmic {
        let shift = splat(simd, total).log();
        each_vector!(simd, output.len(), |at| at.store(output, at.load(scores) - top - shift));
    } else {
        rows::scale(simd, output, total.recip());
    }
}

/// For an axis that is not the innermost: each lane has a column of its own.
#[inline(always)]
fn down_columns<S: Simd>(
    simd: S,
    scores: &[f32],
    width: usize,
    logarithmic: bool,
    output: &mut [f32],
) {
    each_vector!(simd, width, |at| {
        let mut top = splat(simd, f32::NEG_INFINITY);
        let mut total = splat(simd, 0.0);
        for row in scores.chunks_exact(width) {
            top = top.at_least(at.load(row));
        }
        for (output, row) in output.chunks_exact_mut(width).zip(scores.chunks_exact(width)) {
            let weights = (at.load(row) - top).exp_of_negative();
            at.store(output, weights);
            total = total + weights;
        }
        let (shift, factor) = (total.log(), total.recip());
        for (output, row) in output.chunks_exact_mut(width).zip(scores.chunks_exact(width)) {
            let result =
                if logarithmic { at.load(row) - top - shift } else { at.load(output) * factor };
            at.store(output, result);
        }
    });
}

pub(crate) fn cross_entropy(scores: &Tensor, targets: &Tensor) -> Result<KernelOutput, OpError> {
    let classes = scores.shape()[scores.rank() - 1];
    let values = copy::dense::<f32>(scores)?;
    let targets = index::checked(targets, classes)?;
    let mut weights = scratch(classes)?;
    let (weights, mut total) = (weights.host_mut::<f32>()?, 0.0);
    vectorized!(
        |simd| for (row, &target) in values.chunks_exact(classes.max(1)).zip(targets.iter()) {
            let top = rows::max(simd, row);
            let sum = rows::exponentials(simd, Source::Slice(row), top, 1.0, weights);
            total += f64::from(sum.ln() + (top - row[target as usize]));
        }
    );
    KernelOutput::dense(scores, &[], |output, _| {
        copy::fill(output, (total / targets.len() as f64) as f32)
    })
}

pub(crate) fn cross_entropy_backward(
    gradient: &Tensor,
    scores: &Tensor,
    targets: &Tensor,
) -> Result<KernelOutput, OpError> {
    let classes = scores.shape()[scores.rank() - 1];
    let values = copy::dense::<f32>(scores)?;
    let targets = index::checked(targets, classes)?;
    let factor = copy::dense::<f32>(gradient)?[0] / targets.len() as f32;
    KernelOutput::dense(scores, scores.shape(), |output, _| {
        let output = output.host_mut::<f32>()?;
        let count = threads::items_per_thread(targets.len(), classes / 2);
        let parts = output
            .chunks_mut(count * classes)
            .zip(values.chunks(count * classes))
            .zip(targets.chunks(count));
        threads::for_each(parts, |((output, values), targets)| {
            let pairs = output.chunks_exact_mut(classes).zip(values.chunks_exact(classes));
            vectorized!(|simd| for ((grads, row), &target) in pairs.zip(targets) {
                let total =
                    rows::exponentials(simd, Source::Slice(row), rows::max(simd, row), 1.0, grads);
                rows::scale(simd, grads, factor / total);
                grads[target as usize] -= factor;
            });
        });
        Ok(())
    })
}
