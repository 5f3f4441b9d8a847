//! Convolution, as a matrix product with the patches of each image.

use std::sync::Arc;

use super::matmul::{PRODUCTS_PER_NS, multiply_shared};
use super::matrix::{Base, Matrix};
use super::taps::{self, Taps};
use super::{copy, scratch, threads};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::{self, Layout};
use crate::ops::WindowSpec;
use crate::plan::planned_with_table;
use crate::{DType, Device, Tensor};

struct Plan {
    taps: Taps,
    layout: Arc<Layout>,
    /// The size of the filters as a matrix.
    filters: [usize; 2],
    /// The size of an image's patches: a row for each value of a filter, and a column for each
    /// position.
    patches: [usize; 2],
    /// The images that each thread takes.
    per_thread: usize,
}

/// `images` is the layout of the memory that the plan's taps will index.
fn plan(
    name: &'static str,
    inputs: [&Tensor; 2],
    images: &Layout,
    spec: WindowSpec,
) -> Result<Arc<Plan>, OpError> {
    let table_bytes = |plan: &Plan| plan.taps.bytes();
    planned_with_table(name, &spec.arguments(), &inputs, table_bytes, || {
        let (taps, batch) = (Taps::new(images, spec)?, images.shape()[0]);
        let outputs = inputs[1].shape()[0];
        let depth = inputs[1].shape()[1..].iter().product();
        let layout = spec.result_layout(images, outputs)?.into();
        let patches = [depth, taps.positions()];
        let image_ns =
            layout::count(&patches)?.saturating_mul(outputs + PRODUCTS_PER_NS) / PRODUCTS_PER_NS;
        Ok(Plan {
            taps,
            layout,
            filters: [outputs, depth],
            patches,
            per_thread: threads::items_per_thread(batch, image_ns),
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
    ) -> Result<(), OpError> {
        let batch = self.layout.shape()[0];
        let each = output.len() / batch;
        let mut workspace =
            scratch(batch.div_ceil(self.per_thread).saturating_mul(self.patch_values()))?;
        let parts = output
            .chunks_mut(self.per_thread * each)
            .zip(workspace.host_mut::<f32>()?.chunks_mut(self.patch_values()));
        threads::for_each(parts.enumerate(), |(part, (output, patches))| {
            for (image, output) in (part * self.per_thread..).zip(output.chunks_exact_mut(each)) {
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
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    let plan = plan("conv2d", [images, filters], &images.layout, spec)?;
    KernelOutput::new(Device::Cpu, DType::F32, plan.layout.clone(), |output, layout| {
        let pixels = images.host::<f32>()?;
        let filters = copy::dense::<f32>(filters)?;
        let filters = Matrix::dense(&filters, plan.filters);
        let bias = bias.map(copy::dense::<f32>).transpose()?;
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

pub(crate) fn backward_images(
    gradient: &Tensor,
    images: &Tensor,
    filters: &Tensor,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(images, images.shape(), |output, layout| {
        let plan = plan("conv2d_backward_images", [images, filters], layout, spec)?;
        let gradient = copy::dense::<f32>(gradient)?;
        let filters = copy::dense::<f32>(filters)?;
        let filters = Matrix::dense(&filters, plan.filters).transposed();
        plan.for_each_image(output.host_mut()?, |image, grads, patches| {
            multiply_shared(patches, Base::Zero, filters, plan.gradient_of(&gradient, image));
            grads.fill(0.0);
            for (grads, patches) in grads
                .chunks_exact_mut(layout.strides()[1])
                .zip(patches.chunks_exact(plan.taps.all().len()))
            {
                for (&term, &offset) in patches.iter().zip(plan.taps.all()) {
                    if let Some(grad) = grads.get_mut(offset) {
                        *grad += term;
                    }
                }
            }
        })
    })
}

pub(crate) fn backward_filters(
    gradient: &Tensor,
    images: &Tensor,
    filters: &Tensor,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(filters, filters.shape(), |output, _| {
        let plan = plan("conv2d", [images, filters], &images.layout, spec)?;
        let gradient = copy::dense::<f32>(gradient)?;
        let mut workspace = scratch(plan.patch_values())?;
        let grads = output.host_mut::<f32>()?;
        grads.fill(0.0);
        for image in 0..images.shape()[0] {
            let patches = plan.unfold(images.host()?, &images.layout, image, workspace.host_mut()?);
            multiply_shared(
                grads,
                Base::Target,
                plan.gradient_of(&gradient, image),
                patches.transposed(),
            );
        }
        Ok(())
    })
}
