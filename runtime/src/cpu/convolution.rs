//! Convolution, as a matrix product with the patches of each image.

use std::sync::Arc;

use super::matmul::{PRODUCTS_PER_NS, multiply_shared};
use super::matrix::{Base, Matrix};
use super::taps::{self, Taps};
use super::{copy, scratch, threads};
use crate::call::Made;
use crate::error::Refusal;
use crate::layout::{self, Layout};
use crate::ops::Sweep;
use crate::plan::planned_with_table;
use crate::{DType, Device, Tensor};

struct Plan {
    taps: Taps,
    layout: Arc<Layout>,
    /// Of the filters as a matrix.
    filters: [usize; 2],
    /// Of an image's patches: a row for each value of a filter, and a column for each position.
    patches: [usize; 2],
    /// The images that each thread takes.
    share: usize,
}

/// `images` is how they lie in the memory that the plan's taps are used on.
fn plan(
    name: &'static str,
    inputs: [&Tensor; 2],
    images: &Layout,
    sweep: Sweep,
) -> Result<Arc<Plan>, Refusal> {
    let table_bytes = |plan: &Plan| plan.taps.bytes();
    planned_with_table(name, &sweep.arguments(), &inputs, table_bytes, || {
        let (taps, batch) = (Taps::new(images, sweep)?, images.shape()[0]);
        let (outputs, depth) = (inputs[1].shape()[0], inputs[1].shape()[1..].iter().product());
        let layout = sweep.result_layout(images, outputs)?.into();
        let patches = [depth, taps.positions()];
        let image_ns =
            layout::count(&patches)?.saturating_mul(outputs + PRODUCTS_PER_NS) / PRODUCTS_PER_NS;
        Ok(Plan {
            taps,
            layout,
            filters: [outputs, depth],
            patches,
            share: threads::share(batch, image_ns),
        })
    })
}

impl Plan {
    fn patch_values(&self) -> usize {
        (self.patches[0] * self.patches[1]).max(1)
    }

    fn unfold<'a>(
        &self,
        values: &[f32],
        images: &Layout,
        image: usize,
        patches: &'a mut [f32],
    ) -> Matrix<'a> {
        for (channel, patches) in
            patches.chunks_exact_mut(self.taps.all().len()).take(images.shape()[1]).enumerate()
        {
            let pixels =
                values.get(taps::channel_start(images, image, channel)..).unwrap_or_default();
            for (place, &offset) in patches.iter_mut().zip(self.taps.all()) {
                *place = pixels.get(offset).copied().unwrap_or(0.0);
            }
        }
        Matrix::dense(patches, self.patches)
    }

    /// Runs `work` on each image's part of `output`, with a workspace for its patches.
    fn for_each_image(
        &self,
        output: &mut [f32],
        work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) -> Result<(), Refusal> {
        let batch = self.layout.shape()[0];
        let (each, mut workspace) = (
            output.len() / batch,
            scratch(batch.div_ceil(self.share).saturating_mul(self.patch_values()))?,
        );
        let parts = output
            .chunks_mut(self.share * each)
            .zip(workspace.host_mut::<f32>()?.chunks_mut(self.patch_values()));
        threads::for_each(parts.enumerate(), |(part, (output, patches))| {
            for (image, output) in (part * self.share..).zip(output.chunks_exact_mut(each)) {
                work(image, output, patches);
            }
        });
        Ok(())
    }

    /// One image's part of a row-major gradient.
    fn gradient_of<'a>(&self, gradient: &'a [f32], image: usize) -> Matrix<'a> {
        let size = [self.filters[0], self.patches[1]];
        Matrix::dense(&gradient[image * size[0] * size[1]..], size)
    }
}

pub(crate) fn forward(
    images: &Tensor,
    filters: &Tensor,
    bias: Option<&Tensor>,
    sweep: Sweep,
) -> Result<Made, Refusal> {
    let plan = plan("conv2d", [images, filters], &images.layout, sweep)?;
    Made::new(Device::Cpu, DType::F32, plan.layout.clone(), |output, layout| {
        let (pixels, filters) = (images.host::<f32>()?, copy::dense::<f32>(filters)?);
        let (filters, bias) =
            (Matrix::dense(&filters, plan.filters), bias.map(copy::dense::<f32>).transpose()?);
        plan.for_each_image(output.host_mut()?, |image, output, patches| {
            let patches = plan.unfold(pixels, &images.layout, image, patches);
            match bias.as_deref() {
                bias if !layout.is_dense() => {
                    multiply_shared(
                        output,
                        bias.map_or(Base::Zero, Base::Row),
                        patches.transposed(),
                        filters.transposed(),
                    );
                }
                Some(bias) => {
                    output
                        .chunks_exact_mut(plan.patches[1])
                        .zip(bias)
                        .for_each(|(row, &it)| row.fill(it));
                    multiply_shared(output, Base::Target, filters, patches);
                }
                None => multiply_shared(output, Base::Zero, filters, patches),
            }
        })
    })
}

pub(crate) fn for_images(
    gradient: &Tensor,
    images: &Tensor,
    filters: &Tensor,
    sweep: Sweep,
) -> Result<Made, Refusal> {
    Made::dense(images, images.shape(), |output, layout| {
        let plan = plan("conv2d_backward_images", [images, filters], layout, sweep)?;
        let (gradient, filters) = (copy::dense::<f32>(gradient)?, copy::dense::<f32>(filters)?);
        let filters = Matrix::dense(&filters, plan.filters).transposed();
        plan.for_each_image(output.host_mut()?, |image, slopes, patches| {
            multiply_shared(patches, Base::Zero, filters, plan.gradient_of(&gradient, image));
            slopes.fill(0.0);
            for (slopes, patches) in slopes
                .chunks_exact_mut(layout.strides()[1])
                .zip(patches.chunks_exact(plan.taps.all().len()))
            {
                for (&term, &offset) in patches.iter().zip(plan.taps.all()) {
                    if let Some(slope) = slopes.get_mut(offset) {
                        *slope += term;
                    }
                }
            }
        })
    })
}

pub(crate) fn for_filters(
    gradient: &Tensor,
    images: &Tensor,
    filters: &Tensor,
    sweep: Sweep,
) -> Result<Made, Refusal> {
    Made::dense(filters, filters.shape(), |output, _| {
        let plan = plan("conv2d", [images, filters], &images.layout, sweep)?;
        let (gradient, mut workspace) =
            (copy::dense::<f32>(gradient)?, scratch(plan.patch_values())?);
        let slopes = output.host_mut::<f32>()?;
        slopes.fill(0.0);
        for image in 0..images.shape()[0] {
            let patches = plan.unfold(images.host()?, &images.layout, image, workspace.host_mut()?);
            multiply_shared(
                slopes,
                Base::Target,
                plan.gradient_of(&gradient, image),
                patches.transposed(),
            );
        }
        Ok(())
    })
}
