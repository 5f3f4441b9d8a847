//! Pooling.

use super::launch::Grid;
use super::view::View;
use super::walk::Walk;
use super::window::{IMAGES, WindowArgument};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::ops::{Pooling, WindowSpec};
use crate::plan::planned;
use crate::{DType, Device, Tensor};

pub(crate) fn forward(
    images: &Tensor,
    pooling: Pooling,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    let layout = planned("pool2d", &spec.arguments(), &[images], || {
        spec.result_layout(&images.layout, images.shape()[1])
    })?;
    KernelOutput::new(Device::Cuda, DType::F32, layout, |output, layout| {
        let window_argument = WindowArgument {
            spec,
            images: &images.layout,
            positions: spec.positions(images.shape())?,
        };
        let output = View::new(output, layout)?;
        let places = Walk::by_rows([layout])?;
        IMAGES.launch(
            "pool",
            Grid::elements(layout.elements()),
            &[&output, &places, &View::of(images)?, &window_argument, &(pooling == Pooling::Max)],
        )
    })
}

pub(crate) fn backward(
    gradient: &Tensor,
    images: &Tensor,
    pooling: Pooling,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(images, images.shape(), |output, layout| {
        let window_argument = WindowArgument {
            spec,
            images: &images.layout,
            positions: spec.positions(images.shape())?,
        };
        let views = [View::new(output, layout)?, View::values(gradient)?, View::of(images)?];
        let grid = Grid::elements(layout.elements());
        IMAGES.launch(
            "pool_backward",
            grid,
            &[&&views[..], &window_argument, &(pooling == Pooling::Max)],
        )
    })
}
