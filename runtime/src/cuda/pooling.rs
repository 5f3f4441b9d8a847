//! Pooling.

use super::launch::Grid;
use super::view::View;
use super::walk::Walk;
use super::window::{IMAGES, Swept};
use crate::call::Made;
use crate::error::Refusal;
use crate::ops::{Pooling, Sweep};
use crate::plan::planned;
use crate::{DType, Device, Tensor};

pub(crate) fn forward(images: &Tensor, pooling: Pooling, sweep: Sweep) -> Result<Made, Refusal> {
    let layout = planned("pool2d", &sweep.arguments(), &[images], || {
        sweep.result_layout(&images.layout, images.shape()[1])
    })?;
    Made::new(Device::Cuda, DType::F32, layout, |output, layout| {
        let swept = Swept(sweep, &images.layout, sweep.positions(images.shape())?);
        let (output, places) = (View::new(output, layout)?, Walk::by_rows([layout])?);
        IMAGES.launch(
            "pool",
            Grid::elements(layout.elements()),
            &[&output, &places, &View::of(images)?, &swept, &(pooling == Pooling::Max)],
        )
    })
}

pub(crate) fn backward(
    gradient: &Tensor,
    images: &Tensor,
    pooling: Pooling,
    sweep: Sweep,
) -> Result<Made, Refusal> {
    Made::dense(images, images.shape(), |output, layout| {
        let swept = Swept(sweep, &images.layout, sweep.positions(images.shape())?);
        let views = [View::new(output, layout)?, View::values(gradient)?, View::of(images)?];
        let grid = Grid::elements(layout.elements());
        IMAGES.launch("pool_backward", grid, &[&&views[..], &swept, &(pooling == Pooling::Max)])
    })
}
