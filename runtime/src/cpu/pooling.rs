//! Pooling.

use std::sync::Arc;

use super::copy;
use super::taps::{self, Taps};
use crate::call::Made;
use crate::error::Refusal;
use crate::layout::Layout;
use crate::ops::{Pooling, Sweep};
use crate::plan::planned_with_table;
use crate::{DType, Device, Tensor};

pub(crate) fn forward(images: &Tensor, pooling: Pooling, sweep: Sweep) -> Result<Made, Refusal> {
    let taps = plan("pool2d", images, &images.layout, sweep)?;
    let ([batch, channels], area) = ([images.shape()[0], images.shape()[1]], area(sweep));
    let layout = sweep.result_layout(&images.layout, channels)?;
    Made::new(Device::Cpu, DType::F32, layout, |output, layout| {
        let (output, values, step) =
            (output.host_mut::<f32>()?, images.host::<f32>()?, layout.strides()[3]);
        for (image, channel) in (0..batch * channels).map(|at| (at / channels, at % channels)) {
            let pixels = values
                .get(taps::channel_start(&images.layout, image, channel)..)
                .unwrap_or_default();
            let results =
                output[taps::channel_start(layout, image, channel)..].iter_mut().step_by(step);
            for (position, result) in results.take(taps.positions()).enumerate() {
                *result = match pooling {
                    Pooling::Max => {
                        greatest(pixels, &taps, position).map_or(f32::NEG_INFINITY, |it| pixels[it])
                    }
                    Pooling::Average => {
                        taps.at(position).map(|offset| pixels[offset]).sum::<f32>() / area
                    }
                };
            }
        }
        Ok(())
    })
}

pub(crate) fn backward(
    gradient: &Tensor,
    images: &Tensor,
    pooling: Pooling,
    sweep: Sweep,
) -> Result<Made, Refusal> {
    Made::dense(images, images.shape(), |output, layout| {
        let taps = plan("pool2d_backward", images, layout, sweep)?;
        let (gradient, pixels, each) =
            (copy::dense::<f32>(gradient)?, copy::dense::<f32>(images)?, layout.strides()[1]);
        let channels =
            output.host_mut::<f32>()?.chunks_exact_mut(each).zip(pixels.chunks_exact(each));
        for ((slopes, pixels), gradient) in channels.zip(gradient.chunks_exact(taps.positions())) {
            slopes.fill(0.0);
            for (position, &term) in gradient.iter().enumerate() {
                match pooling {
                    Pooling::Max => greatest(pixels, &taps, position)
                        .into_iter()
                        .for_each(|it| slopes[it] += term),
                    Pooling::Average => {
                        taps.at(position).for_each(|it| slopes[it] += term / area(sweep));
                    }
                }
            }
        }
        Ok(())
    })
}

/// `layout` is how the images lie in the memory that the taps are used on.
fn plan(
    name: &'static str,
    images: &Tensor,
    layout: &Layout,
    sweep: Sweep,
) -> Result<Arc<Taps>, Refusal> {
    let build = || Taps::new(layout, sweep);
    planned_with_table(name, &sweep.arguments(), &[images], Taps::bytes, build)
}

fn area(sweep: Sweep) -> f32 {
    (sweep.size[0] * sweep.size[1]) as f32
}

/// The offset of the first greatest pixel, or of a NaN.
fn greatest(pixels: &[f32], taps: &Taps, position: usize) -> Option<usize> {
    let beats = |it: usize, best: usize| pixels[it] > pixels[best] || pixels[it].is_nan();
    taps.at(position).reduce(|best, it| if beats(it, best) { it } else { best })
}
