//! Softmax along any axis, and cross-entropy.

use std::sync::Arc;

use super::faults::Check;
use super::launch::{Grid, Source};
use super::reduce;
use super::view::View;
use crate::call::KernelOutput;
use crate::error::{BadInput, OpError};
use crate::layout::{Layout, Split};
use crate::plan::planned;
use crate::{DType, Device, Tensor};

pub(super) static SOFTMAX: Source = Source(include_str!("kernels/softmax.cu"));

struct Plan {
    layout: Arc<Layout>,
    split: Split,
    grid: Grid,
}

pub(crate) fn softmax(
    name: &'static str,
    scores: &Tensor,
    axis: usize,
    logarithmic: bool,
) -> Result<KernelOutput, OpError> {
    let values = View::typed(scores, DType::F32)?;
    let plan = planned(name, &[axis], &[scores], || {
        let layout = Arc::new(scores.layout.with_same_axis_order(scores.shape())?);
        let split = layout.split(axis);
        Ok(Plan { layout, split, grid: Grid::rows(split.outer * split.inner, split.length) })
    })?;
    KernelOutput::new(Device::Cuda, DType::F32, plan.layout.clone(), |output, layout| {
        let output = View::new(output, layout)?;
        let values = values.arranged(layout)?;
        let Plan { split: Split { length, inner, .. }, grid, .. } = *plan;
        SOFTMAX.launch(
            "softmax",
            grid,
            &[&output, &values, &grid.blocks, &length, &inner, &logarithmic],
        )
    })
}

pub(crate) fn cross_entropy(scores: &Tensor, targets: &Tensor) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(scores, &[], |output, layout| {
        let losses = View::scratch(&[targets.elements()])?;
        each_row("cross_entropy", &losses, scores, targets, None)?;
        reduce::divided_sum(&losses, &View::new(output, layout)?, targets.elements() as f32)
    })
}

pub(crate) fn cross_entropy_backward(
    gradient: &Tensor,
    scores: &Tensor,
    targets: &Tensor,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(scores, scores.shape(), |output, layout| {
        let output = View::new(output, layout)?;
        let gradient = View::of(gradient)?;
        each_row("cross_entropy_backward", &output, scores, targets, Some(gradient))
    })
}

fn each_row(
    name: &'static str,
    output: &View<'_>,
    scores: &Tensor,
    targets: &Tensor,
    gradient: Option<View<'_>>,
) -> Result<(), OpError> {
    let rows = targets.elements();
    let classes = scores.shape()[scores.rank() - 1];
    let scores = View::values(scores)?;
    let targets = View::typed(targets, DType::I64)?.dense()?;
    // In a backward pass, the targets have been checked already.
    let check = gradient.is_none().then(|| Check::new(BadInput::Index)).transpose()?;
    SOFTMAX.launch(
        name,
        Grid::rows(rows, classes),
        &[output, &scores, &targets, &rows, &classes, &check.as_slice(), &gradient.as_slice()],
    )
}
