//! Pooling.

use std::sync::Arc;

use super::copy;
use super::taps::{self, Taps};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::Layout;
use crate::ops::{Pooling, WindowSpec};
use crate::plan::planned_with_table;
use crate::{DType, Device, Tensor};

pub(crate) fn forward(
    images: &Tensor,
    pooling: Pooling,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    let taps = plan("pool2d", images, &images.layout, spec)?;
    let [batch, channels] = [images.shape()[0], images.shape()[1]];
    let area = area(spec);
    let layout = spec.result_layout(&images.layout, channels)?;
    KernelOutput::new(Device::Cpu, DType::F32, layout, |output, layout| {
        let output = output.host_mut::<f32>()?;
        let values = images.host::<f32>()?;
        let step = layout.strides()[3];
        for (image, channel) in (0..batch * channels).map(|at| (at / channels, at % channels)) {
            let pixels = values
                .get(taps::channel_start(&images.layout, image, channel)..)
                .unwrap_or_default();
            let results =
                output[taps::channel_start(layout, image, channel)..].iter_mut().step_by(step);
            for (position, result) in results.take(taps.positions()).enumerate() {
                *result = match pooling {
                    Pooling::Max => {
                        argmax(pixels, &taps, position).map_or(f32::NEG_INFINITY, |it| pixels[it])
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
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(images, images.shape(), |output, layout| {
        let taps = plan("pool2d_backward", images, layout, spec)?;
        let gradient = copy::dense::<f32>(gradient)?;
        let pixels = copy::dense::<f32>(images)?;
        let each = layout.strides()[1];
        let channels =
            output.host_mut::<f32>()?.chunks_exact_mut(each).zip(pixels.chunks_exact(each));
        for ((grads, pixels), gradient) in channels.zip(gradient.chunks_exact(taps.positions())) {
            grads.fill(0.0);
            for (position, &term) in gradient.iter().enumerate() {
                match pooling {
                    Pooling::Max => {
                        if let Some(offset) = argmax(pixels, &taps, position) {
                            grads[offset] += term;
                        }
                    }
                    Pooling::Average => {
                        taps.at(position).for_each(|it| grads[it] += term / area(spec));
                    }
                }
            }
        }
        Ok(())
    })
}

/// `layout` is that of the memory that the taps will index.
fn plan(
    name: &'static str,
    images: &Tensor,
    layout: &Layout,
    spec: WindowSpec,
) -> Result<Arc<Taps>, OpError> {
    let build = || Taps::new(layout, spec);
    planned_with_table(name, &spec.arguments(), &[images], Taps::bytes, build)
}

fn area(spec: WindowSpec) -> f32 {
    (spec.size[0] * spec.size[1]) as f32
}

/// The offset of the first maximal pixel, or of a NaN.
fn argmax(pixels: &[f32], taps: &Taps, position: usize) -> Option<usize> {
    let beats = |it: usize, best: usize| pixels[it] > pixels[best] || pixels[it].is_nan();
    taps.at(position).reduce(|best, it| if beats(it, best) { it } else { best })
}
